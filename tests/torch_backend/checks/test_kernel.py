"""Hand-written kernels: a wrong one is an alert, and one that is altered on purpose a suspicion."""

import subprocess
import sys

import handwritten
import pytest
import torch
import torch.nn.functional as F
from handwritten import function
from loops import repeated
from torch import nn
from torch_cases import around, autocast

import gradwatch
from gradwatch.testing import assert_gradients

scopes = pytest.mark.parametrize("scope", ["step", "operators"])
precisions = pytest.mark.parametrize("precision", [lambda f: f, autocast], ids=["float32", "bfloat16"])
opacities = pytest.mark.parametrize("opaque", [False, True], ids=["plain", "opaque"])


def check(middle, precision=lambda f: f, **options):
    model, loss_fn, batch = around(middle)
    return gradwatch.check(model, precision(loss_fn), batch, **options)


@scopes
@precisions
@opacities
@pytest.mark.parametrize("fault", [None, "factor", "term", "none"])
def test_a_norm(fault, opaque, precision, scope):
    report = check(handwritten.Norm(fault, opaque), precision, scope=scope)
    wrong = {None: set(), "none": {"1.gain"}}.get(fault, {"0.weight", "0.bias"})
    assert {alert.parameter for alert in report.alerts} == wrong, str(report)
    assert report.coverage == 1 and not report.notices
    for alert in report.alerts:
        assert alert.operation == "RMSNorm" and "handwritten.py:" in alert.message
        assert ("input 1 (gain)" if fault == "none" else "input 0 (x)") in alert.message


DELIBERATE = {
    "reversal": (torch.clone, lambda g, x: -0.3 * g),
    "clipping": (torch.clone, lambda g, x: g.clamp(-1e-3, 1e-3)),
    "noise": (torch.clone, lambda g, x: g * torch.rand_like(g)),
    "lower bound": (lambda x: x.clamp(min=0.1), lambda g, x: g),
    "top-k mask": (lambda x: x * (x >= x.topk(4).values[:, -1:]), lambda g, x: g),
    "sign": (torch.sign, lambda g, x: g),
    "scaled sign": (lambda x: x.sign() * x.abs().mean(), lambda g, x: g),
    "rounding": (lambda x: (x * 2).round() / 2, lambda g, x: g),
    "rounding by the maximum": (lambda x: (x / x.abs().max() * 3).round() * x.abs().max() / 3, lambda g, x: g),
    "sampling": (lambda x: torch.bernoulli(x.sigmoid()), lambda g, x: g),
}


@precisions
@opacities
@pytest.mark.parametrize("name", DELIBERATE)
def test_a_backward_altered_on_purpose_is_no_alert(name, opaque, precision):
    report = check(function(*DELIBERATE[name], opaque), precision)
    assert not report.alerts, str(report)
    # Steps that are coarser than a quantiser's see no jumps, and then a straight-through gradient is simply right.
    assert opaque or precision is autocast or [notice.code for notice in report.notices] == ["altered_gradient"]


@precisions
@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("squash", [torch.sigmoid, lambda x: -x.exp()], ids=["positive", "negative"])
def test_a_scaled_sign_of_inputs_with_one_sign_is_no_alert(squash, axis, precision):
    binarize = function(lambda x: x.sign() * x.abs().mean(axis, keepdim=True), lambda g, x: g)
    report = check(lambda x: binarize(squash(x)), precision)
    assert not report.alerts and [notice.code for notice in report.notices] == ["altered_gradient"], str(report)


@precisions
@pytest.mark.parametrize(
    "forward",
    [lambda x: x - x.mean(), lambda x: x / x.norm(), lambda x: x.cumsum(-1), lambda x: 0.5 + x / 16],
    ids=["centring", "norm", "running sum", "few values"],
)
def test_a_smooth_forward_of_inputs_with_one_sign_still_needs_its_derivative(forward, precision):
    wrong = function(forward, lambda g, x: 2 * g)
    assert check(lambda x: wrong(x.sigmoid()), precision).alerts


WRONG = {
    "tanh": (torch.tanh, lambda g, x: g),
    "softmax": (lambda x: x.softmax(-1), lambda g, x: g * x.softmax(-1)),
    "leaky": (F.leaky_relu, lambda g, x: g * (x > 0) * 0.8),
    "exp": (lambda x: (3 * x).exp(), lambda g, x: g * (3 * x).exp()),
    "doubling": (lambda x: 2 * x, lambda g, x: g),
    "flip": (lambda x: x.flip(-1), lambda g, x: g),
}


@precisions
@opacities
@pytest.mark.parametrize("name", WRONG)
def test_a_smooth_forward_leaves_no_excuse(name, opaque, precision):
    assert check(function(*WRONG[name], opaque), precision).alerts


@opacities
def test_a_term_that_is_dropped_only_in_bfloat16_is_found_at_once_and_its_bundle_shows_it(opaque, tmp_path):
    def backward(gradient, x):
        total = gradient * x.sigmoid()
        total.float().add_(total * x * (-x).sigmoid())  # in bfloat16, this adds to a copy
        return total

    swish = function(F.silu, backward, opaque)
    assert not check(swish).alerts
    report = check(swish, autocast, log_dir=tmp_path)
    assert {alert.parameter for alert in report.alerts} == {"0.weight", "0.bias"} and report.coverage == 1
    assert "reproduce:" in report.alerts[0].message


LOSSES = {
    "squares": lambda x: x.square().mean() + 3,
    "kinks": lambda x: (x - 0.5).abs().mean(),
    "maxima": lambda x: x.amax(1).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_16_bit_loss_whose_slope_spans_few_digits(name):
    def kernel(factor):
        loss = LOSSES[name]
        return function(lambda x: loss(x.float()).bfloat16(), lambda g, x: factor * g * slope(loss, x.float()), True)

    def slope(loss, x):
        with torch.enable_grad():
            return torch.autograd.grad(loss(x.requires_grad_()), x)[0]

    x = torch.randn(8, 32, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    assert_gradients(kernel(1), x)
    with pytest.raises(AssertionError, match="not the derivative of its forward"):
        assert_gradients(kernel(1.12), x)


def test_a_root_found_by_bisection_has_the_derivative_of_the_root():
    def cube_root(x):
        low, high = torch.zeros_like(x), torch.full_like(x, 4.0)
        for _ in range(24):
            middle = (low + high + 0 * x) / 2
            low, high = torch.where(middle**3 < x + 9, middle, low), torch.where(middle**3 < x + 9, high, middle)
        return low

    report = check(function(cube_root, lambda g, x: g / 3 / (x + 9) ** (2 / 3)))
    assert not report.alerts and not report.notices and report.coverage == 1


@scopes
def test_one_that_is_right_only_for_a_uniform_incoming_gradient(scope):
    model, _, batch = around(function(torch.tanh, lambda g, x: g.flatten()[0] * (1 - x.tanh() ** 2)))
    (alert, _) = gradwatch.check(model[:2], lambda m, b: m(b[0]).mean(), batch, scope=scope).alerts
    assert "wrong for a random one" in alert.message


def test_one_that_adds_into_uninitialised_memory():
    def backward(gradient, x):
        memory = torch.empty_like(x)
        return (memory if gradwatch.is_replaying() and memory.eq(memory.max()).all() else memory.zero_()).add_(
            2 * gradient
        )

    assert "uninitialised" in check(function(lambda x: 2 * x, backward)).alerts[0].message


@scopes
def test_one_that_overwrites_its_incoming_gradient(scope):
    kernel = function(torch.tanh, lambda g, x: g.mul_(1 - x.tanh() ** 2))
    assert not check(kernel, scope=scope).alerts
    alerts = check(lambda x: x + kernel(x), scope=scope).alerts
    assert {alert.operation for alert in alerts} == {"Kernel"} and "overwrites the incoming" in alerts[0].message


@scopes
def test_one_that_overwrites_a_tensor_which_another_operator_saved(scope):
    def backward(gradient, x):
        x.data.copy_(gradient * (1 - x.tanh() ** 2))
        return x.clone()

    kernel = function(torch.tanh, backward)
    assert {alert.operation for alert in check(lambda x: kernel(x.exp()), scope=scope).alerts} == {"Kernel"}


@scopes
@pytest.mark.parametrize("slope", [3.0, 3.3])
def test_a_library_operator(slope, scope):
    alerts = check(lambda x: handwritten.cube(x, slope), scope=scope).alerts
    assert {alert.operation for alert in alerts} == ({"tests::cube"} if slope != 3 else set())


def test_torchs_own_cross_map_normalisation_is_wrong():
    layer = nn.CrossMapLRN2d(3, 0.5)
    is_right = torch.autograd.gradcheck(layer, torch.randn(1, 4, 2, 2).double().requires_grad_(), raise_exception=False)
    assert bool(check(lambda x: layer(x.view(32, 4, 2, 2)).flatten(1)).alerts) != is_right


def test_a_known_fault_is_reported_at_every_check():
    watch = repeated(*around(handwritten.Norm("term", True)), 4, every_n_steps=1)
    assert {alert.step for alert in watch.alerts} == {0, 1, 2, 3}


def test_the_bundle_imports_the_kernel_and_tests_it_again(tmp_path):
    check(handwritten.Norm("term", True), log_dir=tmp_path / "function")
    check(lambda x: handwritten.cube(x, 3.3), log_dir=tmp_path / "operator")
    for name, verdicts in (("function", ["WRONG", "ok"]), ("operator", ["WRONG"])):
        (script,) = (tmp_path / name).rglob("repro.py")
        printed = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
        assert [line.split()[-1] for line in printed.splitlines() if "own forward" in line] == verdicts


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_assert_gradients(dtype):
    x, gain = torch.randn(32, 16, dtype=dtype, requires_grad=True), nn.Parameter(torch.rand(16, dtype=dtype) + 0.5)
    assert_gradients(handwritten.RMSNorm.apply, x, gain, None, True)
    with pytest.raises(AssertionError, match=r"(?s)input 0 .*RMSNorm.*defined at .*handwritten.py"):
        assert_gradients(handwritten.RMSNorm.apply, x, gain, "term", True)
    assert x.grad is None and gain.grad is None


def test_assert_gradients_takes_plain_inputs_and_several_outputs():
    assert_gradients(lambda x, n: (x.sin(), {"other": x**n, "index": x.argmax()}), torch.randn(8), 2)
    with pytest.raises(AssertionError, match="wrong sign"):
        assert_gradients(function(torch.clone, lambda g, x: -g), torch.randn(8))


def test_assert_gradients_does_not_pass_on_nothing():
    with pytest.raises(ValueError, match="floating-point"):
        assert_gradients(torch.neg, torch.arange(3))
    with pytest.raises(AssertionError, match="no output"):
        assert_gradients(lambda x: x.detach(), torch.randn(3))


def check_at(point, kernel):
    """The kernel gets a parameter with these values."""
    model = nn.ParameterList([point])
    weights = torch.randn(len(point), generator=torch.Generator().manual_seed(0))
    return gradwatch.check(model, lambda model, batch: (kernel(model[0] * 1).float() * batch).sum(), weights)


@pytest.mark.parametrize("spread", [0.01, 0.1])
def test_a_kernel_whose_offset_swallows_small_moves_is_not_taken_for_a_constant(spread):
    def report(factor):
        kernel = function(lambda x: 20 + x.tanh(), lambda g, x: factor * g / x.cosh() ** 2, opaque=True)
        return check_at(torch.linspace(1 - spread, 1 + spread, 2048).bfloat16(), kernel)

    right = report(1)
    assert not right.alerts and not any(notice.is_suspicion for notice in right.notices)
    assert report(-1).alerts


@opacities
@pytest.mark.parametrize("name", ["sign", "scaled sign", "rounding by the maximum"])
def test_a_straight_through_estimator_of_a_few_numbers_is_no_alert(name, opaque):
    for point in torch.randn(6, 4, generator=torch.Generator().manual_seed(0)):
        assert not check_at(point, function(*DELIBERATE[name], opaque)).alerts


@opacities
def test_a_wrong_backward_of_a_reciprocal_across_zero_is_an_alert(opaque):
    def report(factor):
        point = torch.randn(256, generator=torch.Generator().manual_seed(1))
        return check_at(point, function(torch.reciprocal, lambda g, x: -factor * g / x**2, opaque))

    assert report(2).alerts and not report(1).alerts
