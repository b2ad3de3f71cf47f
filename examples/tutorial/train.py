"""Fits a small network to a smooth function. It knows nothing of gradwatch; docs/tutorial.md investigates it."""

import argparse

import torch
from snake import Snake
from torch import nn

STEPS = 400


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 64)
        self.second = nn.Linear(64, 64)
        self.head = nn.Linear(64, 1)

    def forward(self, x):
        for layer in self.first, self.second:
            x = Snake.apply(layer(x))
        return self.head(x)


def loss_on_new_points(model, count, bfloat16):
    points = torch.randn(count, 4)
    targets = (2 * points).sin().sum(1, keepdim=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        predictions = model(points)
    return nn.functional.mse_loss(predictions.float(), targets)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bfloat16", action="store_true", help="train under autocast")
    bfloat16 = parser.parse_args().bfloat16
    torch.manual_seed(0)
    model = Network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_on_new_points(model, 64, bfloat16).backward()
        optimizer.step()
    with torch.no_grad():
        print(f"held-out loss: {loss_on_new_points(model, 4096, bfloat16):.3f}")


if __name__ == "__main__":
    main()
