"""Trains a small transformer on handwritten digits twice: once healthy, once hit by a real PyTorch bug.

Each image is a sequence of its eight rows, padded on the left. With a causal mask, a padding position can see no
key at all. Mask it with -inf and all is well. Mask it with `finfo.min`, as many models do, and the fused attention
kernel gives the right loss but a wrong gradient.

The digits are scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak).
"""

import logging
import warnings

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from gradwatch.integrations.lightning import GradWatchCallback
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

PADDING, ROWS, WIDTH, HEADS = 4, 8, 64, 4


class RowTransformer(pl.LightningModule):
    def __init__(self, masked_value):
        super().__init__()
        length = PADDING + ROWS
        self.embed, self.position = nn.Linear(8, WIDTH), nn.Parameter(torch.randn(length, WIDTH) / 2)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Flatten())
        self.classify = nn.Linear(length * WIDTH, 10)
        visible = torch.ones(length, length, dtype=torch.bool).tril() & (torch.arange(length) >= PADDING)
        self.register_buffer("mask", torch.zeros(length, length).masked_fill(~visible, masked_value))

    def forward(self, images):
        x = self.embed(F.pad(images, (0, 0, PADDING, 0))) + self.position
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=self.mask)
        return self.classify(self.head(x + attended.transpose(1, 2).flatten(2)))

    def training_step(self, batch):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def train(name, masked_value):
    print(f"\n== {name}", flush=True)
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32) / 16, torch.tensor(digits.target)
    model = RowTransformer(masked_value)
    trainer = pl.Trainer(
        callbacks=[GradWatchCallback()],  # the one line to add
        logger=pl.loggers.TensorBoardLogger("runs", name),
        accelerator="cpu",
        max_epochs=10,
        log_every_n_steps=5,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(TensorDataset(images[:1500], labels[:1500]), 50, shuffle=True))
    accuracy = (model(images[1500:]).argmax(1) == labels[1500:]).float().mean()
    print(f"accuracy on held-out digits: {accuracy:.1%}", flush=True)


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    train("healthy", -torch.inf)
    train("attention_bug", torch.finfo(torch.float32).min)
    print("\nThe accuracy gives no hint. To see the plots:\n  .venv/bin/tensorboard --logdir runs")
