"""What a run could not check keeps it from being healthy, and is given with its true reason."""

import copy
import threading

import pytest
import torch
import torch.utils.checkpoint
from drawn_loops import Reversed
from loops import codes
from torch import nn, optim

import gradwatch
from gradwatch._core import schedule
from gradwatch._reporting.folders import open_folder
from gradwatch._reporting.run_report import RunReport


def backward(model, head=torch.sin):
    model.zero_grad()
    head(model(torch.randn(8, 4))).square().mean().backward()


def totals(directory):
    return RunReport.read(open_folder(directory / "gradwatch")).totals


@pytest.fixture
def only_the_first_step(monkeypatch):
    monkeypatch.setattr(schedule, "STARTUP_SECONDS", -1e6)


def test_what_the_budget_leaves_out_is_named(only_the_first_step, tmp_path):
    nets = nn.ModuleDict({"actor": nn.Linear(4, 4), "critic": nn.Linear(4, 4)})
    actor, critic = (optim.SGD(net.parameters(), 0.1) for net in nets.values())
    with gradwatch.watch(nets, actor, log_dir=tmp_path, budget=1e-9):
        for _ in range(2):
            backward(nets.actor)
            actor.step()
        backward(nets.critic, Reversed.apply)
        critic.step()
    run = totals(tmp_path)
    assert (run.verdict, run.coverage) == ("unchecked", 0.5)
    assert run.unchecked_optimizers == ["SGD of critic.weight and 1 more"]
    assert "critic.weight, critic.bias: they trained only on steps that were not checked" in run.gaps[0]
    assert "hand-written backward of Reversed (" in run.gaps[1] and "drawn_loops.py" in run.gaps[1]


def test_a_function_inside_a_reentrant_checkpoint_is_named_too(only_the_first_step, tmp_path):
    model = nn.Linear(4, 4)
    optimizer = optim.SGD(model.parameters(), 0.1)
    with gradwatch.watch(model, optimizer, log_dir=tmp_path, budget=1e-9):
        for head in (torch.sin, Reversed.apply):
            backward(model, lambda x, head=head: torch.utils.checkpoint.checkpoint(head, x, use_reentrant=True))
            optimizer.step()
    assert [name.split()[0] for name in totals(tmp_path).unchecked_backwards] == ["Reversed"]


def through_a_copy(model):
    backward(twin := copy.deepcopy(model))
    for own, other in zip(model.parameters(), twin.parameters(), strict=True):
        own.grad = other.grad


def without_autograd(model):
    for each in model.parameters():
        each.grad = torch.randn_like(each)


def on_another_thread(model):
    thread = threading.Thread(target=backward, args=[model])
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("gradients", "reason"),
    [
        (through_a_copy, "no backward pass reached them"),
        (without_autograd, "no backward pass ran"),
        (on_another_thread, "runs on another thread"),
    ],
)
def test_an_update_that_cannot_be_checked(gradients, reason, tmp_path):
    model = nn.Linear(4, 4)
    optimizer = optim.SGD(model.parameters(), 0.1)
    with gradwatch.watch(model, optimizer, log_dir=tmp_path) as watch:
        for _ in range(4):
            gradients(model)
            optimizer.step()
    (gap,) = totals(tmp_path).gaps
    assert totals(tmp_path).verdict == "unchecked" and reason in gap
    assert len(watch.notices) == 1 and reason in watch.notices[0]


@pytest.mark.parametrize("to_none", [True, False])
def test_gradients_that_are_cleared_before_the_update(to_none):
    model = nn.Linear(4, 4)
    optimizer = optim.SGD(model.parameters(), 0.1)
    with gradwatch.watch(model, optimizer) as watch:
        backward(model)
        optimizer.zero_grad(to_none)
        optimizer.step()
    assert codes(watch) == {"no_gradient"} and "between backward() and step()" in watch.notices[0]


@pytest.mark.parametrize(("error", "verdict"), [(KeyError, "unchecked"), (KeyboardInterrupt, "healthy")])
def test_a_crash_is_not_healthy_but_an_interruption_may_be(error, verdict, tmp_path):
    model = nn.Linear(4, 4)
    optimizer = optim.SGD(model.parameters(), 0.1)
    with pytest.raises(error), gradwatch.watch(model, optimizer, log_dir=tmp_path):
        backward(model)
        optimizer.step()
        raise error
    assert totals(tmp_path).verdict == verdict


def test_a_new_optimizer_at_each_step_counts_as_one(tmp_path):
    model = nn.Linear(4, 4)
    with gradwatch.watch(model, optim.SGD(model.parameters(), 0.1), log_dir=tmp_path, every_n_steps=4):
        for _ in range(9):
            backward(model)
            optim.SGD(model.parameters(), 0.1).step()
    run = totals(tmp_path)
    assert (run.verdict, run.steps, run.checked_steps) == ("healthy", 9, 3)


def test_the_only_update_of_a_late_optimizer_with_a_closure_is_checked():
    model = nn.Linear(4, 4)
    optimizer = optim.Adam(model.parameters())
    with gradwatch.watch(model, optimizer, every_n_steps=100) as watch:
        for _ in range(3):
            backward(model)
            optimizer.step()
        optim.SGD(model.parameters(), 0.1).step(lambda: backward(model, Reversed.apply))
    assert {alert.operation for alert in watch.alerts} == {"Reversed"}


def test_a_forward_pass_that_runs_a_step_ahead_is_checked():
    model = nn.ParameterDict({"shift": nn.Parameter(torch.ones(4))})
    optimizer = optim.SGD(model.parameters(), 0.1)
    ahead = Reversed.apply(model.shift + torch.randn(8, 4)).sum()
    with gradwatch.watch(model, optimizer) as watch:
        for _ in range(3):
            loss, ahead = ahead, Reversed.apply(model.shift + torch.randn(8, 4)).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert {alert.operation for alert in watch.alerts} == {"Reversed"}


def test_a_batch_that_is_an_iterator_is_not_run_again():
    model = nn.Linear(4, 4)
    optimizer = optim.SGD(model.parameters(), 0.1)
    batches = iter([torch.ones(4), torch.full((4,), torch.nan), torch.zeros(4)])
    with gradwatch.watch(model, optimizer, every_n_steps=10) as watch:
        for _ in range(2):
            watch.forward(lambda model, batches: model(next(batches)).sum(), batches).backward()
            optimizer.step()
    assert watch.alerts and not next(batches).any()


@pytest.mark.parametrize(("options", "is_found"), [({}, False), ({"every_n_steps": 1}, True)])
def test_a_kernel_that_is_too_slow_to_test_holds_up_only_a_run_that_asks_for_it(options, is_found, monkeypatch):
    monkeypatch.setattr("gradwatch._torch.checks.kernel.LONGEST_SECONDS", 0)
    model = nn.Linear(4, 4)
    optimizer = optim.SGD(model.parameters(), 0.1)
    with gradwatch.watch(model, optimizer, **options) as watch:
        backward(model, Reversed.apply)
        optimizer.step()
    assert bool(watch.alerts) == is_found and any("takes too long" in each for each in watch.notices) != is_found


def test_a_line_whose_first_calls_lead_nowhere_is_covered():
    def loss_fn(model, batch):
        hidden = model(batch)
        attempts = [(hidden * scale).sin() for scale in range(1, 6)]
        return attempts[2].sum()

    assert gradwatch.check(nn.Linear(4, 4), loss_fn, torch.randn(8, 4)).coverage == 1


class IntoSlot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        stages = value.new_zeros(2, *value.shape)
        stages.data[1] = value.sin()
        ctx.save_for_backward(value)
        return stages

    @staticmethod
    def backward(ctx, gradient):
        return gradient[1] * ctx.saved_tensors[0].cos()


def test_a_kernel_that_writes_through_data_is_not_blamed_for_it():
    report = gradwatch.check(nn.Linear(4, 4), lambda m, x: IntoSlot.apply(m(x)).square().sum(), torch.randn(8, 4))
    assert not report.alerts and not report.notices and report.coverage == 1
