"""What is often a bug and sometimes meant: each beside healthy jobs that look alike."""

import copy

import logs
import pytest
import torch
import torch.nn.functional as F
from awkward_models import Experts, Lookup
from loops import codes, repeated
from torch import nn, optim
from torch_cases import Faulty, around, assert_same_state, regression

import gradwatch


def run(case, steps=24, optimizer=None, **options):
    watch = repeated(*case, steps, optimizer, **{"every_n_steps": 100, **options})
    assert not watch.alerts
    return watch


def test_a_layer_behind_a_detach_gets_no_gradient():
    (notice,) = run(around(torch.Tensor.detach)).notices
    assert (notice.code, notice.parameters) == ("no_gradient", ("0.weight", "0.bias"))


def test_frozen_layers_unrouted_experts_sparse_rows_and_a_zero_start_are_healthy():
    experts, zero = Experts(), nn.Linear(16, 16)
    experts.gate.bias.data[0] = -100
    nn.init.zeros_(zero.weight)
    assert not run(around(nn.Linear(16, 16).requires_grad_(False), experts, Lookup(sparse=True), zero)).notices


class Unmerging(nn.Linear):
    """Takes an adapter out of its weight again after the forward pass, as PEFT does for attention."""

    def forward(self, x):
        y = super().forward(x)
        self.weight.data -= 0.1
        return y


@pytest.mark.parametrize("scope", ["step", "operators"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_saved_weight_that_is_edited_through_data_is_not_blamed_on_the_hardware(scope, frozen):
    case = around(Unmerging(16, 16).requires_grad_(not frozen))
    (notice,) = run(case, steps=2, scope=scope, every_n_steps=1).notices
    assert notice.code == "altered_gradient" and "changed through .data" in notice


def test_a_layer_that_no_optimizer_holds():
    case = around(nn.Tanh())
    (notice,) = run(case, 8, optim.SGD(case[0][0].parameters(), 0.01)).notices
    assert (notice.code, notice.parameters) == ("not_optimized", ("2.weight", "2.bias"))


@pytest.mark.filterwarnings("ignore:optimizer contains")
def test_a_parameter_listed_twice():
    case = around(nn.Tanh())
    (notice,) = run(case, 2, optim.SGD([*case[0].parameters(), case[0][0].bias], 0.01)).notices
    assert (notice.code, notice.parameters) == ("stepped_twice", ("0.bias",))


def test_a_parameter_in_two_optimizers():
    model, loss_fn, batch = around(nn.Tanh())
    optimizers = [optim.SGD(model.parameters(), 0.01), optim.SGD([model[2].bias], 0.01)]
    with gradwatch.watch(model, optimizers) as watch:
        loss_fn(model, batch).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert [(notice.code, notice.parameters) for notice in watch.notices] == [("stepped_twice", ("2.bias",))]


def test_vanishing_gradients():
    assert codes(run(around(lambda x: x * 1e-12))) == {"vanishing"}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_clipping_before_unscaling(unscale, fused):
    model, loss_fn, batch = around(nn.Tanh())
    optimizer, scaler = optim.Adam(model.parameters(), fused=fused), torch.GradScaler("cpu", init_scale=1024.0)
    with gradwatch.watch(model, optimizer) as watch:
        scaler.scale(loss_fn(model, batch)).backward()
        if unscale:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.001)
        scaler.step(optimizer)
    assert not watch.alerts and codes(watch) == (set() if unscale else {"clipping"})


def accumulate(lengths, weigh, afterwards=1, scope="auto"):
    model = nn.Embedding(9, 9)
    optimizer = optim.SGD(model.parameters(), 0.1)
    with gradwatch.watch(model, optimizer, scope=scope) as watch:
        for length in lengths:
            tokens, labels = torch.randint(9, (2, 20))
            labels[length:] = -100
            (F.cross_entropy(model(tokens), labels) * weigh(length)).backward()
        model.weight.grad /= afterwards
        optimizer.step()
    return " ".join(watch.notices)


@pytest.mark.parametrize("scope", ["step", "operators"])
def test_accumulation(scope):
    assert "summed, not averaged" in accumulate([9, 9, 9], lambda n: 1, scope=scope)
    assert "over 2 to 20 items" in accumulate([2, 20, 8], lambda n: 1 / 3, scope=scope)
    assert not accumulate([2, 20, 8], lambda n: n / 30, scope=scope)
    assert not accumulate([9, 9, 9], lambda n: 1, afterwards=3, scope=scope)


def spiking(sizes, glitch=None, **options):
    torch.manual_seed(0)
    glitches = []
    model, _, (x, y) = around(lambda x: Faulty.apply(x, lambda g: g * (glitches.pop() if glitches else 1)))
    optimizer, before = optim.SGD(model.parameters(), 0.001), None
    with gradwatch.watch(model, optimizer, every_n_steps=1000, **options) as watch:
        for step, size in enumerate(sizes):
            before, glitches[:] = copy.deepcopy(model), [1e3] * (step == glitch)
            optimizer.zero_grad()
            (watch.forward(regression, (x, size * y)) / 4).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return watch, before, model


def test_a_spike_names_its_layers_is_marked_and_can_be_skipped(tmp_path):
    watch, before, after = spiking([1] * 30 + [1e4], on_alert={"spike": "skip"}, log_dir=tmp_path, rerun_spikes=True)
    (notice,) = watch.notices
    assert (notice.code, notice.step) == ("spike", 30) and "2.weight" in notice.parameters and not watch.alerts
    assert_same_state(before, after)
    assert any(list(points) == [30] for tag, points in logs.scalars(tmp_path).items() if "spike" in tag)


def test_only_a_named_suspicion_is_acted_on():
    _, before, after = spiking([1] * 30 + [1e4], on_alert="skip")
    assert not torch.equal(before[0].weight, after[0].weight)


def test_a_spike_that_does_not_repeat_is_a_transient_alert():
    alerts = spiking([1] * 31, glitch=30, rerun_spikes=True)[0].alerts
    assert {(alert.step, alert.persistent, alert.parameter[0]) for alert in alerts} == {(30, False, "0")}
