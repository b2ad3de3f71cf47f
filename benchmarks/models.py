"""The models that the benchmarks share. Each builder returns a model, a loss function and a batch."""

import torch
import torch.nn.functional as F
from torch import nn


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.main = nn.Sequential(
            *(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True)),
            *(nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)),
        )
        projection = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
        self.shortcut = nn.Sequential(*projection if stride > 1 else ())

    def forward(self, x):
        return F.relu(self.main(x) + self.shortcut(x))


def resnet18(batch=32, side=96):
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    model = nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)
    data = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    return model, lambda m, b: F.cross_entropy(m(b[0]), b[1]), data


class GPT(nn.Module):
    def __init__(self, layers, width, vocabulary, length):
        super().__init__()
        self.embed, self.position = nn.Embedding(vocabulary, width), nn.Parameter(torch.zeros(length, width))
        nn.init.normal_(self.embed.weight, std=0.02)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids):
        x = self.embed(ids) + self.position
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1], device=ids.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return F.linear(self.norm(x), self.embed.weight)


def small_gpt(layers=4, width=256, batch=16, length=128, vocabulary=2048):
    def loss_fn(model, ids):
        return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    return GPT(layers, width, vocabulary, length), loss_fn, torch.randint(vocabulary, (batch, length + 1))


def own_loss(model, batch):
    return model(**batch).loss


def tokens(name, batch, length):
    import transformers

    text = "\n".join(filter(None, (each.__doc__ for each in vars(nn).values())))  # English that is at hand
    ids = transformers.AutoTokenizer.from_pretrained(name)(text[: 8 * batch * length], return_tensors="pt").input_ids
    return ids[0, : batch * length].view(batch, length)


def language_model(name, batch, length):
    import transformers

    model, ids = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"), tokens(name, batch, length)
    return model.train(), own_loss, {"input_ids": ids, "labels": ids}


def distilgpt2(batch=8, length=128):
    return language_model("distilbert/distilgpt2", batch, length)


def smollm2(batch=4, length=128):
    return language_model("HuggingFaceTB/SmolLM2-135M-Instruct", batch, length)


def distilbert(batch=8, length=128):
    return text_classifier("distilbert/distilbert-base-uncased", batch, length)


def minilm(batch=8, length=128):
    return text_classifier("sentence-transformers/all-MiniLM-L6-v2", batch, length)


def text_classifier(name, batch, length):
    import transformers

    data = {"input_ids": tokens(name, batch, length), "labels": torch.arange(batch) % 2}
    return transformers.AutoModelForSequenceClassification.from_pretrained(name).train(), own_loss, data


def resnet50(batch=16, side=160):
    import transformers
    from sklearn.datasets import load_sample_images

    photos = [torch.tensor(image).permute(2, 0, 1) / 64 - 2 for image in load_sample_images().images]
    crops = [photos[i % 2][:, 12 * i : 12 * i + side, 25 * i : 25 * i + side] for i in range(batch)]
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model.train(), own_loss, {"pixel_values": torch.stack(crops), "labels": torch.randint(1000, (batch,))}


def whisper_tiny():
    import transformers

    name = "openai/whisper-tiny"
    chirp = (torch.arange(48000) / 400).square().sin().numpy()
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(chirp, sampling_rate=16000, return_tensors="pt")
    labels = transformers.AutoTokenizer.from_pretrained(name)("A rising tone.", return_tensors="pt").input_ids
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    return model.train(), own_loss, {"input_features": features.input_features, "labels": labels}


def on_device(build, device):
    torch.manual_seed(0)
    model, loss_fn, batch = build()
    batch = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)
    return model.to(device), loss_fn, batch
