"""A cast from real to complex numbers only rounds, like any other cast."""

import pytest
import torch
from torch import nn

import gradwatch


@pytest.mark.parametrize("scope", ["step", "operators"])
@pytest.mark.parametrize("name", ["chalf", "cfloat", "cdouble"])
def test_it_is_covered_without_an_alert(name, scope):
    def loss_fn(model, batch):
        return torch.view_as_real(getattr(model(batch), name)()).float().sin().sum()

    report = gradwatch.check(nn.Linear(4, 4), loss_fn, torch.randn(8, 4), scope=scope)
    assert not report.alerts and report.coverage == 1
