"""TF32, the backend flags that ask for it, and devices without float64."""

import contextlib
from operator import attrgetter

import pytest
import rig
import torch
from rig import DEVICE, Job, batch, causes, loss_fn, network

import gradwatch
from gradwatch._numerics.tolerances import FLOAT32_UNIT, TF32_UNIT
from gradwatch._torch import devices

BACKENDS = "cudnn", "cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul"
FLAG_STYLES = {
    "defaults": {},
    "older": {"cuda.matmul.allow_tf32": True, "cudnn.allow_tf32": False},
    "newer": {"cuda.matmul.fp32_precision": "tf32", "cudnn.conv.fp32_precision": "ieee"},
    "both": {"cuda.matmul.allow_tf32": True, "cudnn.rnn.fp32_precision": "ieee"},
}


def precisions():
    return {name: attrgetter(name)(torch.backends).fp32_precision for name in BACKENDS}


def set_flags(flags):
    for name, value in flags.items():
        backend, _, flag = name.rpartition(".")
        setattr(attrgetter(backend)(torch.backends), flag, value)


@pytest.fixture(autouse=True)
def _flags_put_back():
    before = precisions()
    yield
    set_flags({"cuda.matmul.allow_tf32": False, "cudnn.allow_tf32": True})
    set_flags({f"{name}.fp32_precision": value for name, value in before.items()})


def tf32_products():
    """On the simulated device, matrix products keep ten bits of each float32 factor."""

    def product(*factors):
        hosted = map(torch.ops.simulated.host_alias, factors)
        cut = [(each.view(torch.int32) & -(2**13)).view(each.dtype) if each.itemsize == 4 else each for each in hosted]
        return torch.mm(*cut).to(DEVICE)

    return rig.kernel("mm", product) if rig.SIMULATOR else contextlib.nullcontext()


@pytest.mark.simulated
@pytest.mark.on("cuda")
@pytest.mark.parametrize(
    ("flags", "coarse"),
    [
        ({}, {"conv", "rnn"}),
        ({"cudnn.allow_tf32": False}, set()),
        ({"cudnn.conv.fp32_precision": "ieee"}, {"rnn"}),
        ({"cuda.matmul.allow_tf32": True}, {"matmul", "conv", "rnn"}),
        ({"cuda.matmul.fp32_precision": "tf32", "cudnn.allow_tf32": False}, {"matmul", "conv", "rnn"}),
    ],
    ids=str,
)
def test_only_the_operators_that_may_use_tf32_get_its_rounding_unit(flags, coarse):
    set_flags(flags)
    for family in (None, "matmul", "conv", "rnn"):
        assert devices.rounding_unit(torch.float32, DEVICE, family) == (TF32_UNIT if family in coarse else FLOAT32_UNIT)


@pytest.mark.simulated
@pytest.mark.on("cuda")
def test_a_gpu_from_before_tf32_is_judged_as_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(devices, "_has_tf32", devices._has_tf32.__wrapped__)
    assert devices.rounding_unit(torch.float32, DEVICE, "conv") == FLOAT32_UNIT


@pytest.mark.parametrize("scope", ["step", "operators"])
@pytest.mark.parametrize("has_convolution", [False, True])
def test_a_small_fault_in_float32_does_not_hide_behind_tf32_elsewhere(has_convolution, scope):
    model = network(rig.convolution()) if has_convolution else network()
    with rig.wrong_tanh(1.02, unless=[torch.float64]):
        assert causes(gradwatch.check(model, loss_fn, batch(), scope=scope).alerts) == {("tanh", "scale")}


@pytest.mark.on("cuda")
@pytest.mark.parametrize("scope", ["step", "operators"])
def test_tf32_rounding_is_no_fault_and_hides_none(scope):
    set_flags({"cuda.matmul.allow_tf32": True})
    with tf32_products():
        report = gradwatch.check(network(rig.convolution()), loss_fn, batch(), scope=scope)
        assert not report.alerts and not report.skipped, str(report)
        with rig.wrong_tanh(1.02, unless=[torch.float64]):
            assert causes(gradwatch.check(network(), loss_fn, batch(), scope=scope).alerts) == {("tanh", "scale")}


@pytest.mark.on("cuda")
@pytest.mark.parametrize("style", FLAG_STYLES)
def test_backend_flags_stay_as_they_were_set(style):
    set_flags(FLAG_STYLES[style])
    before, during = precisions(), []
    model = network(rig.convolution(), lambda x: during.append(precisions()) or x)
    rig.assert_quiet(Job(model).run(1, paths=["float64", "native", "cpu"]).watch)
    assert all(each == before for each in [*during, precisions()])
    if style in ("defaults", "older"):  # reading these raises once a newer flag has been written
        assert torch.backends.cuda.matmul.allow_tf32 != torch.backends.cudnn.allow_tf32


@pytest.mark.on("cuda")
def test_a_loss_may_switch_cudnn_off_in_the_older_way():
    def without_cudnn(model, batch):
        with torch.backends.cudnn.flags(enabled=False):
            return loss_fn(model, batch)

    rig.assert_quiet(Job(network(rig.convolution()), without_cudnn).run(2, every_n_steps=1).watch)
    assert torch.backends.cudnn.enabled


@pytest.mark.on("mps")
def test_without_float64_the_reference_is_still_exact():
    report = gradwatch.check(network(rig.convolution()), loss_fn, batch())
    errors = [each.relative_error for each in report.comparisons if each.path == "float64"]
    assert not rig.has_float64() and report.coverage == 1
    assert errors and 0 < max(errors) < 1e-4


@pytest.mark.simulated
@pytest.mark.on("cuda", "sim")
@pytest.mark.parametrize("lack", ["none at all", "slow"])
def test_a_device_that_turns_out_poor_at_float64_leaves_it_to_the_cpu(lack, monkeypatch):
    if lack == "slow":
        monkeypatch.setattr(devices, "SLOW_FLOAT64", 4)
        monkeypatch.setattr(devices, "_matmul_seconds", lambda device: 1.0 if device.type == "cpu" else 5.0)
    else:
        monkeypatch.setattr(rig.STATE, "float64", rig.simulator.FLOAT64_RAISES)
    monkeypatch.setattr(devices, "for_float64", devices.for_float64.__wrapped__)
    with rig.wrong_tanh():
        alerts = gradwatch.check(network(), loss_fn, batch()).alerts
    assert {(alert.operation, alert.path) for alert in alerts} == {("tanh", "float64")}
