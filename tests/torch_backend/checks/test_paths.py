"""Finite differences, `reference=`, `accumulation` and the other single paths."""

import logs
import pytest
import torch
import torch.nn.functional as F
from loops import train
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_cases import around, assert_healthy, autocast, left_padded_attention, overwriting, plant, regression

import gradwatch


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


reverse = Reversal.apply


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


class OwnTarget(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16))
        self.register_buffer("level", torch.zeros(16))

    def forward(self, x):
        with torch.no_grad():
            target = Scaling.apply(x, self.weight).tanh()
            self.level[:] = x.mean(0)
        return Scaling.apply(x, self.weight) * target + self.level + self.weight.data


def zeroed(layer):
    nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
    return layer


MEANT = {
    "detach": lambda: [lambda x: x * x.detach()],
    "straight through": lambda: [lambda x: x + (x.sign() - x).detach()],
    "item": lambda: [lambda x: x * x.abs().max().item() + torch.tensor(x.mean(0).tolist())],
    "numpy": lambda: [lambda x: x * torch.from_numpy(x.detach().double().numpy() ** 2).float()],
    "no_grad": lambda: [OwnTarget()],
    "relu at zero": lambda: [zeroed(nn.Linear(16, 16)), nn.ReLU()],
    "ties in max": lambda: [zeroed(nn.Linear(16, 16)), lambda x: x + x.amax(1, keepdim=True) + x.abs()],
    "kinks that cancel": lambda: [zeroed(nn.Linear(16, 16)), lambda x: x.relu() - (-x).relu()],
    "rounding": lambda: [lambda x: x + (3 * x).round()],
    "spectral norm": lambda: [nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))],
    "padding": lambda: [Padded(3, 16, padding_idx=0)],
    "a zero without memory": lambda: [lambda x: x + x.sgn()],
    "float8": lambda: [lambda x: x + 0 * x.to(torch.float8_e4m3fn).float()],
    "vmap": lambda: [torch.vmap(lambda row: row.sin())],
}


@pytest.mark.parametrize("name", MEANT)
def test_cuts_and_kinks_are_no_disagreement(name):
    report = assert_healthy(*around(*MEANT[name]()), paths="all")
    assert "finite_difference" in {each.path for each in report.comparisons} and not report.notices


def hooked(x):
    x.register_hook(lambda gradient: gradient * 2)
    return x


def with_backward_hook():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 2,))
    return layer


class Padded(nn.Embedding):
    def forward(self, x):
        return x + super().forward(torch.arange(len(x)) % 3)


DELIBERATE = {
    "Reversal": lambda: reverse,
    "a tensor's gradient hook": lambda: hooked,
    "a module's backward hook": with_backward_hook,
    "gumbel_softmax": lambda: lambda x: F.gumbel_softmax(x, hard=True),
    "embedding": lambda: Padded(3, 16, scale_grad_by_freq=True),
}


@pytest.mark.parametrize("operation", DELIBERATE)
def test_a_gradient_altered_on_purpose_is_a_notice_until_asked_otherwise(operation):
    case = around(DELIBERATE[operation]())
    report = gradwatch.check(*case)
    (notice,) = report.notices
    assert not report.alerts
    assert f"first wrong in {operation}" in notice and f"ignore={operation!r}" in notice and 'paths="all"' in notice
    assert {alert.operation for alert in gradwatch.check(*case, paths="all").alerts} == {operation}
    silenced = gradwatch.check(*case, paths="all", ignore=operation)
    assert not silenced.alerts and not silenced.notices


def test_an_ignored_reversal_hides_no_other_fault():
    case = around(overwriting, nn.Linear(16, 16), reverse)
    alerts = gradwatch.check(*case, ignore="Reversal").alerts
    assert {(alert.parameter, alert.operation) for alert in alerts} == {
        ("0.weight", "index_put"),
        ("0.bias", "index_put"),
    }


def test_ctc_on_log_probabilities_is_not_blamed_for_a_reversal():
    def loss_fn(model, batch):
        scores = model(batch[0]).view(8, 4, 4).log_softmax(-1)
        return F.ctc_loss(scores, torch.ones(4, 2, dtype=torch.long), [8] * 4, [2] * 4)

    model, _, batch = around(reverse)
    report = gradwatch.check(model, loss_fn, batch)
    assert not report.alerts and "Reversal" in report.notices[0]


def test_a_parameter_that_moves_the_loss_but_gets_no_gradient():
    model, _, batch = around(nn.Tanh())
    alerts = gradwatch.check(
        model, lambda m, b: F.mse_loss(m[2](checkpoint(m[0], b[0], use_reentrant=True)), b[1]), batch
    ).alerts
    assert {(alert.kind, alert.parameter, alert.operation) for alert in alerts} == {
        ("zero", "0.weight", "checkpoint"),
        ("zero", "0.bias", "checkpoint"),
    }


def test_finite_differences_run_at_the_first_check_and_then_rarely(tmp_path):

    train(steps=52, every_n_steps=1, log_dir=tmp_path)
    assert list(logs.scalars(tmp_path)["gradwatch/relative_error/finite_difference"]) == [0, 50]


@pytest.mark.parametrize("precision", [lambda f: f, autocast])
def test_reference(precision):
    def by_hand(scale):
        return lambda m, b: scale * sum((m(x) - y).square().mean() for x, y in zip(*b, strict=True)) / 32

    model, loss_fn, batch = around(nn.Tanh(), nn.Dropout(0.5))
    assert not gradwatch.check(model, precision(loss_fn), batch, reference=by_hand(1)).alerts
    alerts = gradwatch.check(model, precision(loss_fn), batch, reference=by_hand(1.09)).alerts
    assert {(alert.kind, alert.path) for alert in alerts} == {("scale", "reference")}


def accumulate(reduction, lengths, **options):
    model, optimizer = (model := nn.Embedding(9, 9)), torch.optim.SGD(model.parameters(), 0.1)

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]).mT, batch[1], reduction=reduction)

    with gradwatch.watch(model, optimizer, **options) as watch:
        for length in lengths:
            tokens, labels = torch.randint(9, (2, 1, 20))
            labels[:, length:] = -100
            (watch.forward(loss_fn, (tokens, labels)) / len(lengths)).backward()
        optimizer.step()
    return watch


@pytest.mark.parametrize(("reduction", "lengths"), [("mean", [9, 9, 9]), ("sum", [2, 20, 9])])
def test_right_accumulation_is_quiet(reduction, lengths):
    watch = accumulate(reduction, lengths, paths="all")
    assert (watch.alerts, watch.notices) == ([], [])


def test_a_mean_of_unequal_means_is_an_alert_only_when_asked_for():
    assert not accumulate("mean", [2, 20, 9]).alerts
    assert [alert.path for alert in accumulate("mean", [2, 20, 9], paths=["accumulation"]).alerts] == ["accumulation"]


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def accumulate_through(layer, halves=False, widths=(4, 4, 4), **options):
    model, optimizer = (model := nn.Sequential(nn.Linear(3, 4), layer)), torch.optim.SGD(model.parameters(), 0.1)

    def halve(bias):
        bias.grad /= 2

    if halves:
        model[0].bias.register_post_accumulate_grad_hook(halve)
    with gradwatch.watch(model, optimizer, paths=["accumulation"], **options) as watch:
        for width in widths:
            (watch.forward(lambda m, b: m(b).exp().mean(), torch.randn(5, width, 3)) / len(widths)).backward()
        optimizer.step()
    return watch


@pytest.mark.parametrize("layer", [nn.Dropout(), Noise()], ids=["joined", "not joined"])
def test_a_total_that_is_not_the_sum_of_its_parts(layer):
    assert not accumulate_through(layer).alerts
    (alert,) = accumulate_through(layer, halves=True).alerts
    assert (alert.parameter, alert.path) == ("0.bias", "accumulation")
    assert "not the sum of its micro-batches" in alert.message
    assert not accumulate_through(layer, halves=True, params="*weight").alerts


@pytest.mark.parametrize(
    ("layer", "widths", "reason"),
    [
        (nn.BatchNorm1d(4), (4, 4), "batch statistics"),
        (Noise(), (4, 4), "random draws"),
        (nn.Tanh(), (4, 6), "padded to different lengths"),
    ],
)
def test_micro_batches_that_cannot_be_joined_say_why(layer, widths, reason):
    watch = accumulate_through(layer, widths=widths)
    assert not watch.alerts
    assert any(reason in notice for notice in watch.notices)


@pytest.mark.parametrize("path", ["native", "unfused", "float64"])
def test_a_named_path_is_the_only_one_run(path):
    report = gradwatch.check(*around(left_padded_attention), paths=[path])
    assert {each.path for each in report.comparisons} == {alert.path for alert in report.alerts} == {path}


def test_all_paths_run_the_native_one_once():
    paths = {each.path for each in gradwatch.check(*around(), paths="all").comparisons}
    assert paths & {"native", "unfused"} == {"native"}


@pytest.mark.parametrize(("path", "reason"), [("cpu", "already runs"), ("eager", "compiled"), ("accumulation", "one")])
def test_a_named_path_that_does_not_apply_says_so(path, reason):
    (skipped,) = gradwatch.check(*around(), paths=[path]).skipped
    assert skipped.path == path and reason in skipped.reason


def test_with_one_layer_chosen_the_replays_stop_there():
    (model, loss_fn, batch), reached = around(nn.Tanh()), []
    plant(model[0], lambda gradient: reached.append(gradwatch.is_replaying()) or gradient)
    report = gradwatch.check(model, loss_fn, batch, params="2.*")
    assert {each.parameter for each in report.comparisons} == {"2.weight", "2.bias"} and reached == [False]


def test_a_coarse_operator_loosens_only_what_lies_behind_it():
    def tail(x):  # 2% of the slope goes through expm1, whose float32 gradient is zero there
        return x + (lost := torch.expm1(x * 1e-3 - 19)).sub(lost.detach()) * 3.6e9

    model, loss_fn, batch = around(lambda x: x.bfloat16().float(), nn.Linear(16, 16), tail)
    model[0].requires_grad_(False).bias.requires_grad_()
    assert "2.weight" in {alert.parameter for alert in gradwatch.check(model, loss_fn, batch, paths=["float64"]).alerts}


def test_a_tiny_gradient_with_the_wrong_sign_is_still_wrong():
    model, _, batch = around(nn.Tanh())
    plant(model[0], torch.neg)
    assert {alert.kind for alert in gradwatch.check(model, lambda m, b: 1e-20 * regression(m, b), batch).alerts} == {
        "sign_flip"
    }


def test_what_torchs_own_samples_showed_to_be_no_fault():
    def check(function, value):
        model = nn.ParameterList([value])
        return gradwatch.check(model, lambda m, _: function(m[0]).cos().sum() - value.numel(), None)

    assert not check(lambda x: torch.linalg.pinv(x @ x.T), torch.randn(6, 2)).alerts  # its cut-off follows the dtype
    assert not check(lambda x: torch.special.ndtr(x) + 1, torch.tensor([-9.5])).alerts  # too flat to measure
    assert not check(lambda x: torch.cholesky_inverse(x), torch.eye(3) + 0.1).alerts
    assert not check(lambda x: F.layer_norm(x, [1]) + 1, torch.randn(3, 1)).alerts  # its true gradient is zero
    for decompose in (torch.linalg.eigh, torch.linalg.svd):  # each precision picks its own signs
        report = check(lambda x, f=decompose: f(x + x.mT)[-1], torch.randn(16, 5, 5))
        assert not report.alerts and report.coverage == 1
    assert not check(torch.linalg.cholesky, torch.eye(3) + 0.1).alerts  # it reads one triangle
