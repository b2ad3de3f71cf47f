"""An operator's warning names the same line on a checked step as without gradwatch, and is shown as often."""

import contextlib
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradwatch
from gradwatch._torch.capture import attribution

WARNING_LOSSES = {
    "from C++": lambda y: y[torch.ones(4, dtype=torch.uint8)].square().sum(),
    "without a gradient": lambda y: torch.tensor(y).sum() + y.square().sum(),
    "from an attribute": lambda y: (y.grad or y).square().sum(),
    "from Python": lambda y: F.mse_loss(y, torch.ones(4)),
    "through a loss module": lambda y: nn.MSELoss()(y, torch.ones(4)),
    "far up the stack": lambda y: nn.Softmax()(y).square().sum(),
}


def train(loss_of, log_dir=None):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    watching = gradwatch.watch(model, optimizer, log_dir=log_dir, every_n_steps=1) if log_dir else None
    with watching or contextlib.nullcontext():
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(model(torch.randn(4, 4))).backward()
            optimizer.step()


def shown_by(work):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        work()
        assert attribution._OWN_WARNINGS not in warnings.filters
    # While the first updates are traced, torch's `Module.__call__` goes through another of its lines.
    return [
        (each.filename, each.filename == __file__ and each.lineno, str(each.message))
        for each in shown
        if each.category is UserWarning
    ]


@pytest.fixture(autouse=True)
def _warn_always():
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(before)


@pytest.mark.parametrize("name", WARNING_LOSSES)
def test_a_watched_run_shows_the_same_warnings(name, tmp_path):
    plain = shown_by(lambda: train(WARNING_LOSSES[name]))
    assert plain
    assert shown_by(lambda: train(WARNING_LOSSES[name], tmp_path)) == plain


def test_check_names_the_users_line_once():
    def loss_fn(model, batch):
        return F.mse_loss(model(batch), torch.ones(4))

    model = nn.Linear(4, 4)
    plain = shown_by(lambda: loss_fn(model, torch.randn(4, 4)))
    assert shown_by(lambda: gradwatch.check(model, loss_fn, torch.randn(4, 4))) == plain


def test_a_filter_for_the_users_module_still_matches(tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Using a target size")
        warnings.filterwarnings("ignore", module=__name__)
        train(WARNING_LOSSES["from Python"], tmp_path)
        with pytest.raises(UserWarning, match="Using a target size"):
            train(WARNING_LOSSES["through a loss module"], tmp_path)


def test_a_debugger_meets_the_users_line_once_a_step(tmp_path):
    entered = []

    def loss_of(y):
        return y.square().sum()

    def trace(frame, event, argument):
        if frame.f_code.co_filename == __file__ and frame.f_lineno == loss_of.__code__.co_firstlineno + 1:
            entered.append(event)
        return trace if frame.f_code is loss_of.__code__ else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        train(loss_of, tmp_path)
    finally:
        sys.settrace(before)
    assert entered == ["line", "return"] * 2
