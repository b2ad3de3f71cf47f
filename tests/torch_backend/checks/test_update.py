"""The `update` path."""

import copy
from collections import deque

import logs
import pytest
import torch
from loops import codes, repeated
from torch import nn, optim
from torch_cases import assert_same_state, regression

import gradwatch
from gradwatch._torch.checks import update

BUILT_IN = [name for name in optim.__all__ if name[0].isupper() and name not in ("Optimizer", "LBFGS", "SparseAdam")]


def case(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32, bias=False), nn.Tanh(), nn.Linear(32, 4, bias=False)).to(dtype)
    return model, regression, (torch.randn(32, 8).to(dtype), torch.randn(32, 4).to(dtype))


def train(make, dtype=torch.float32, steps=5, **options):
    model, loss_fn, batch = case(dtype)
    optimizer = make(model.parameters())
    return model, optimizer, repeated(model, loss_fn, batch, steps, optimizer, **options)


@pytest.fixture(params=["whole", "sampled"])
def sampling(request, monkeypatch):
    if request.param == "sampled":
        monkeypatch.setattr(update, "SLICE_SIZE", 64)
        monkeypatch.setattr(update, "SAMPLE_SIZE", 64)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_optimizer_of_torchs_is_quiet_and_unchanged(tmp_path, name, sampling):
    bare, own, _ = train(getattr(optim, name))
    model, optimizer, watch = train(getattr(optim, name), every_n_steps=1, log_dir=tmp_path)
    assert not watch.alerts and not watch.notices
    assert_same_state(bare, model)
    torch.testing.assert_close(own.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    assert 4 in logs.scalars(tmp_path)["gradwatch/relative_error/update"]
    assert 0 < logs.scalars(tmp_path)["gradwatch/update_ratio"][4] < 0.5


def wrong_in_float32(kind, spoil):
    class Faulty(kind):
        def step(self):
            weights = [each for group in self.param_groups for each in group["params"]]
            before = [each.detach().clone() for each in weights]
            super().step()
            for weight, start in zip(weights, before, strict=True):
                if weight.dtype == torch.float32 and weight.shape[1] == 8:
                    spoil(weight.data, start, self.state[weight])

    return Faulty


def overstep(weight, start, state):
    weight.add_(weight - start, alpha=0.2)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adafactor", "Muon"])
def test_a_kernel_that_oversteps(name, sampling):
    watch = train(lambda p: wrong_in_float32(getattr(optim, name), overstep)(p, lr=0.02), every_n_steps=1)[2]
    assert {(a.parameter, a.path, a.operation) for a in watch.alerts} == {("0.weight", "update", "Faulty.step")}


def on_small_gradients(make, scale, dtype=torch.float32):
    model, _, batch = case(dtype)
    optimizer = make(model.parameters())
    return repeated(model, lambda m, b: scale * regression(m, b), batch, 4, optimizer, every_n_steps=1)


@pytest.mark.parametrize("scale", [1e-3, 1e-7, 1e-22])
@pytest.mark.parametrize("name", BUILT_IN)
def test_small_gradients_give_no_false_alarm(name, scale, sampling):
    watch = on_small_gradients(getattr(optim, name), scale)
    assert not watch.alerts and not watch.notices


def test_a_kernel_that_oversteps_on_small_gradients():
    watch = on_small_gradients(wrong_in_float32(optim.Adafactor, overstep), 1e-3)
    assert {alert.parameter for alert in watch.alerts} == {"0.weight"}


def test_a_wrong_decay_that_large_gradients_would_dwarf():
    watch = on_small_gradients(wrong_in_float32(optim.SGD, lambda weight, *_: weight.mul_(0.999)), 1e-3)
    assert {alert.parameter for alert in watch.alerts} == {"0.weight"}


def test_a_fused_kernel_with_a_wrong_epsilon():
    class Faulty(optim.Adam):
        def step(self):
            self.param_groups[0]["eps"] = 1e-4 if self.param_groups[0]["fused"] else 1e-8
            super().step()

    watch = on_small_gradients(lambda p: Faulty(p, fused=True), 1e-3)
    assert {alert.parameter for alert in watch.alerts} == {"0.weight", "2.weight"}


def test_an_epsilon_taken_from_bfloat16_is_precision_loss():
    watch = on_small_gradients(lambda p: optim.Adafactor(p, 0.1), 0.1, torch.bfloat16)
    assert not watch.alerts and any("Adafactor's update" in each and "epsilon" in each for each in watch.notices)
    assert "precision_loss" in codes(watch)


def test_a_second_moment_that_underflows_in_float16_is_an_alert():
    watch = on_small_gradients(lambda p: optim.Adam(p, 0.01, eps=1e-4), 0.01, torch.float16)
    assert {alert.path for alert in watch.alerts} == {"update"}


def test_wrong_state_behind_a_right_movement():
    watch = train(wrong_in_float32(optim.Adam, lambda w, s, state: state["exp_avg_sq"].mul_(2)), every_n_steps=2)[2]
    assert "'exp_avg_sq'" in watch.alerts[0].message


def test_an_alert_acts_at_the_next_step():
    faulty = wrong_in_float32(optim.SGD, overstep)
    assert_same_state(train(faulty, every_n_steps=1, on_alert="stop")[0], train(faulty, steps=1)[0])


class Langevin(optim.SGD):
    def step(self):
        super().step()
        for each in self.param_groups[0]["params"]:
            each.data.add_(torch.randn_like(each), alpha=1e-3)


class ClipsInside(optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
        super().step()


class EightBit(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            momentum = 0.9 * state.get("codes", 0) * state.get("scale", 0) + each.grad
            state["scale"] = momentum.abs().max() / 127
            state["codes"] = (momentum / state["scale"]).round().to(torch.int8)
            each.sub_(state["codes"] * state["scale"], alpha=0.01)


class Stochastic(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-5})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            exact = each.double() - 1e-5 * each.grad.sign()
            if each.dtype == torch.bfloat16:
                bits = exact.float().view(torch.int32) + torch.randint(1 << 16, each.shape, dtype=torch.int32)
                exact = (bits & -65536).view(torch.float32)
            each.copy_(exact)


class Compensated(Stochastic):
    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            exact = self.state[each].setdefault(
                "master", each.detach().to(torch.promote_types(each.dtype, torch.float32), copy=True)
            )
            each.copy_(exact.sub_(each.grad.sign(), alpha=1e-5))


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((kind, torch.float32) for kind in (Langevin, ClipsInside, EightBit)),
        (Stochastic, torch.bfloat16),
        (Compensated, torch.bfloat16),
    ],
)
def test_random_coupled_and_quantised_optimizers_give_no_false_alarm(kind, dtype, sampling):
    model, _, watch = train(kind, dtype, every_n_steps=1)
    assert not watch.alerts and codes(watch) <= {"unchecked"}
    assert_same_state(model, train(kind, dtype)[0])


class Rule(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.sub_(self.direction(each, self.state[each]), alpha=0.01)


class Delayed(Rule):
    def direction(self, weight, state):
        state.setdefault("gradients", deque(maxlen=3)).append(weight.grad.clone())
        return state["gradients"][0]


class Projector:
    """As GaLore keeps one, with a basis that it renews at every third step."""

    def __init__(self, optimizer):
        self.optimizer, self.calls = optimizer, 0

    def project(self, gradient):
        if self.calls % 3 == 0:
            self.basis = torch.linalg.svd(gradient)[0][:, :2]
        self.calls += 1
        self.optimizer.projections = getattr(self.optimizer, "projections", 0) + 1
        return self.basis @ self.basis.T @ gradient


class Projected(Rule):
    def direction(self, weight, state):
        return state.setdefault("projector", Projector(self)).project(weight.grad)


class WithFunctions(Rule):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.squash, self.double, self.direction = torch.tanh, lambda x: 2 * x, self.counted
        self.calls = 0

    def counted(self, weight, state):
        self.calls += 1
        return self.double(self.squash(weight.grad))


class SignOfNothing(Rule):
    def direction(self, weight, state):
        return (weight - weight * 0.01 / 0.01).sign() + weight.grad


class InverseOfSingular(Rule):
    def direction(self, weight, state):
        values, vectors = torch.linalg.eigh(weight.grad @ weight.grad.T)
        return vectors * (values.abs() + 1e-12).reciprocal() @ vectors.T @ weight.grad * 1e-3


class Trailing(Rule):
    """Its state is rounded several times, and hardly moves."""

    def direction(self, weight, state):
        state.setdefault("average", weight.clone()).mul_(1 / 0.003 - 1).add_(weight).mul_(0.003)
        return 1e-3 * weight.grad


class AddsCrumbs(Rule):
    """Each of its additions loses the same part of a unit in the last place."""

    def direction(self, weight, state):
        total = state.setdefault("total", torch.ones_like(weight))
        for _ in range(5):
            total.add_(1.4 * 2.0**-23)
        return weight.grad


class TrustRatio(Rule):
    def direction(self, weight, state):
        return weight.grad * weight.norm() / weight.grad.norm()


class ColumnStatistics(Rule):
    def direction(self, weight, state):
        state.setdefault("columns", torch.zeros_like(weight[0])).add_(weight.grad.abs().sum(0))
        return weight.grad


class Preconditioned(Rule):
    def direction(self, weight, state):
        return state.setdefault("left", torch.eye(len(weight), dtype=weight.dtype)) @ weight.grad


class GlobalRate(Rule):
    """The rate drops once the norm of all weights passes a limit that no sample of them reaches."""

    def step(self):
        group = self.param_groups[0]
        group["norm"] = float(sum(each.detach().square().sum() for each in group["params"]))
        group.setdefault("limit", 0.9 * group["norm"])
        super().step()

    def direction(self, weight, state):
        return weight.grad * (0.1 if self.param_groups[0]["norm"] > self.param_groups[0]["limit"] else 1)


def on_square_weights(kind, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(8)))
    batch = tuple(torch.randn(2, 32, 8))
    return repeated(model, regression, batch, 8, kind(model.parameters()), every_n_steps=1, **options)


@pytest.fixture
def few_rows(monkeypatch):
    monkeypatch.setattr(update, "SLICE_SIZE", 32)
    monkeypatch.setattr(update, "SAMPLE_SIZE", 128)


@pytest.mark.parametrize("kind", [TrustRatio, ColumnStatistics, Preconditioned])
def test_an_optimizer_that_mixes_rows_is_checked_on_whole_weights(tmp_path, kind, few_rows):
    watch = on_square_weights(kind, log_dir=tmp_path)
    assert {6, 7} <= logs.scalars(tmp_path)["gradwatch/relative_error/update"].keys()
    assert not watch.alerts and not any("couples" in each for each in watch.notices)
    assert len({alert.parameter for alert in on_square_weights(wrong_in_float32(kind, overstep)).alerts}) > 1


def test_a_global_norm_that_is_kept_in_a_group_is_a_gap(few_rows):
    watch = on_square_weights(GlobalRate)
    assert not watch.alerts and any("couples its parameters" in each for each in watch.notices)


@pytest.mark.parametrize("kind", [Delayed, Projected, WithFunctions])
def test_objects_and_functions_in_an_optimizer_are_copied_too(kind, sampling):
    bare, own, _ = train(kind)
    model, optimizer, watch = train(kind, every_n_steps=1)
    assert not watch.alerts and not watch.notices
    assert_same_state(bare, model)
    assert all(getattr(own, count, 0) == getattr(optimizer, count, 0) for count in ("calls", "projections"))
    assert train(wrong_in_float32(kind, overstep), every_n_steps=1)[2].alerts


def test_a_closure_in_an_optimizer_is_not_called_by_its_copy():
    calls = []

    def with_closure(parameters):
        (optimizer := Rule(parameters)).direction = lambda weight, _: calls.append(1) or weight.grad
        return optimizer

    assert codes(train(with_closure, every_n_steps=1)[2]) == {"unchecked"} and len(calls) == 2 * 5


@pytest.mark.parametrize("kind", [SignOfNothing, InverseOfSingular, Trailing, AddsCrumbs])
def test_an_optimizer_that_magnifies_rounding_gives_no_false_alarm(kind):
    watch = train(kind, every_n_steps=1)[2]
    assert not watch.alerts and not watch.notices


def test_updates_that_bfloat16_swallows():
    assert codes(train(lambda p: optim.AdamW(p, 1e-6), torch.bfloat16, every_n_steps=2)[2]) == {"lost_update"}
    assert not train(lambda p: optim.AdamW(p, 1e-2), torch.bfloat16, every_n_steps=2)[2].notices


def test_a_warm_up_from_zero_loses_no_update():
    def warming(parameters):
        optimizer = optim.AdamW(parameters, 1e-3)
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 1000)
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        return optimizer

    _, optimizer, watch = train(warming, torch.bfloat16, every_n_steps=1)
    assert not watch.alerts and not watch.notices and optimizer.param_groups[0]["lr"] == pytest.approx(5e-6)


def test_hooks_that_clip_and_project_are_no_part_of_the_step():
    calls = []

    def hooked(parameters):
        optimizer = optim.SGD(parameters := list(parameters), 0.1)
        optimizer.register_step_pre_hook(lambda *_: calls.append(nn.utils.clip_grad_norm_(parameters, 0.1)))
        optimizer.register_step_post_hook(lambda *_: [each.data.clamp_(-0.1, 0.1) for each in parameters])
        return optimizer

    assert not train(hooked, every_n_steps=1)[2].alerts and len(calls) == 5


def test_after_a_resume():
    state = train(optim.AdamW)[1].state_dict()

    def resumed(parameters):
        (optimizer := wrong_in_float32(optim.AdamW, overstep)(parameters)).load_state_dict(copy.deepcopy(state))
        return optimizer

    assert {alert.parameter for alert in train(resumed, steps=1, every_n_steps=1)[2].alerts} == {"0.weight"}


def test_sparse_gradients(tmp_path):
    model = nn.Embedding(50, 4, sparse=True)
    optimizer = optim.SparseAdam(model.parameters())
    watch = repeated(
        model,
        lambda m, b: m(b).square().sum(),
        torch.tensor([1, 1, 7]),
        3,
        optimizer,
        every_n_steps=1,
        log_dir=tmp_path,
    )
    assert (
        not watch.alerts and not watch.notices and len(logs.scalars(tmp_path)["gradwatch/relative_error/update"]) == 3
    )


def test_one_that_cannot_be_copied_is_a_gap():
    def locked(parameters):
        (optimizer := optim.SGD(parameters)).stream = (each for each in ())
        return optimizer

    (notice,) = train(locked, every_n_steps=1)[2].notices
    assert notice.code == "unchecked" and "copying the optimizer" in notice and not gradwatch.is_replaying()
