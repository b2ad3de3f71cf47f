"""Adam on float16 weights."""

import pytest
import torch
from torch import nn

import gradwatch
from gradwatch._cli import report


@pytest.mark.parametrize(("eps", "words"), [(1e-8, "eps=1e-08 and the squares"), (1e-4, "in which the squares")])
def test_the_alert_names_float16_and_the_remedy(eps, words, capsys):
    model = nn.Linear(8, 8).half()
    optimizer = torch.optim.Adam(model.parameters(), eps=eps)
    with gradwatch.watch(model, optimizer, log_dir="run") as watch:
        (1e-3 * model(torch.randn(4, 8).half()).square().mean()).backward()
        optimizer.step()
    message = watch.alerts[0].message
    assert "the weights are float16" in message and words in message and "Keep the weights in float32" in message
    report("run")
    assert "next: The gradient is not at fault: float16 is too narrow" in capsys.readouterr().out
