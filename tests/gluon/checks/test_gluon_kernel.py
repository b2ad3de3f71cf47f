"""Hand-written kernels, against their own forward pass."""

import functools

import numpy as np
import pytest
from gluon_loops import codes, in_the_low_layer, reported, sgd, train
from gluon_nets import HEALTHY, around, chain, classifier, custom, faulty, function, samples
from mxnet import autograd, nd
from mxnet.gluon import nn

import gradwatch


def test_the_users_own_backward_is_a_notice_under_auto_and_an_alert_under_all():
    case = faulty(-1, everywhere=True)
    report = gradwatch.check(*case)
    assert not report.alerts
    assert "first wrong in Scaled" in report.notices[0]
    assert reported(gradwatch.check(*case, paths="all")) == in_the_low_layer("sign_flip")
    assert not gradwatch.check(*case, ignore="Scaled").notices


def rms_norm(x):
    return x / x.square().mean(axis=1, keepdims=True).sqrt()


def rms_norm_backward(gradient, x, dropped=1):
    size, y = x.square().mean(axis=1, keepdims=True).sqrt(), rms_norm(x)
    return (gradient - dropped * y * (gradient * y).mean(axis=1, keepdims=True)) / size


def one_hot(x):
    return nd.one_hot(x.argmax(axis=1), x.shape[1], dtype=x.dtype)


RIGHT = {
    "rms_norm": (rms_norm, rms_norm_backward),
    "relu": (nd.relu, lambda g, x: g * (x > 0)),
    "hard_tanh": (lambda x: x.clip(-0.5, 0.5), lambda g, x: g * (x.abs() < 0.5)),
    "saturated_tanh": (lambda x: nd.tanh(300 * x), lambda g, x: 300 * g * (1 - nd.tanh(300 * x) ** 2)),
    "row_maximum": (lambda x: x.max(axis=1, keepdims=True), lambda g, x: g * one_hot(x)),
    "large_offset": (lambda x: x + 1000, lambda g, x: g),
    "top_k": (lambda x: x * (x >= x.sort(axis=1)[:, -3:-2]), lambda g, x: g * (x >= x.sort(axis=1)[:, -3:-2])),
    "round": (nd.round, lambda g, x: g * 0),
}
WRONG = {
    "dropped_term": (rms_norm, functools.partial(rms_norm_backward, dropped=0)),
    "three_percent": (nd.tanh, lambda g, x: 1.03 * g * (1 - nd.tanh(x) ** 2)),
    "no_gradient": (nd.sin, lambda g, x: g * 0),
    "twice_the_input": (lambda x: 2 * x, lambda g, x: g),
    "leaky_slope": (lambda x: nd.maximum(x, 0.2 * x), lambda g, x: g * (x > 0)),
    "maximum_spread_out": (lambda x: x.max(axis=1, keepdims=True), lambda g, x: g * nd.ones_like(x)),
}
DELIBERATE = {
    "reversal": (nd.identity, lambda g, x: -0.3 * g),
    "clipping": (nd.identity, lambda g, x: g.clip(-1e-3, 1e-3)),
    "sign": (nd.sign, lambda g, x: g * (x.abs() <= 1)),
    "scaled_sign": (lambda x: nd.sign(x) * x.abs().mean(), lambda g, x: g),
    "quantizer": (lambda x: (x * 16).round() / 16, lambda g, x: g),
    "argmax": (one_hot, lambda g, x: g),
    "spike": (lambda x: x > 0, lambda g, x: g / (1 + 5 * x.abs()) ** 2),
    "lower_bound": (lambda x: nd.maximum(x, 0.1), lambda g, x: g * nd.logical_or(x >= 0.1, g < 0)),
    "top_k": (lambda x: x * (x >= x.sort(axis=1)[:, -3:-2]), lambda g, x: g),
    "noise": (nd.identity, lambda g, x: g + nd.array(0.1 * np.random.randn(*g.shape), dtype=g.dtype)),
}


def as_custom(forward, backward, **options):
    return custom(lambda out, x: forward(x).copyto(out), lambda out, g, x: backward(g, x).copyto(out), **options)


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_is_covered_and_never_sees_float64(name):
    (forward, backward), seen = RIGHT[name], set()
    report = gradwatch.check(*around(function(lambda x: seen.add(x.dtype) or forward(x), backward)))
    assert not (report.alerts or report.notices)
    assert report.coverage == 1
    assert seen == {np.float32}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kernel_is_an_alert_by_default(name):
    report = gradwatch.check(*around(function(*WRONG[name])))
    assert {(alert.parameter, alert.operation) for alert in report.alerts} == {
        ("low_weight", "Kernel"),
        ("low_bias", "Kernel"),
    }
    assert "its input 0 (counting from 0)" in report.alerts[0].message
    assert "Kernel.backward is defined at" in report.alerts[0].message
    assert "gluon_nets.py:" in report.alerts[0].message


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_wrong_custom_operator_is_an_alert(hybridized):
    assert not gradwatch.check(*around(as_custom(*RIGHT["rms_norm"]), active=hybridized)).alerts
    alert = gradwatch.check(*around(as_custom(*WRONG["dropped_term"]), active=hybridized)).alerts[0]
    assert alert.operation.startswith("kernel")
    assert "Kernel.backward is defined at" in alert.message


@pytest.mark.parametrize("name", DELIBERATE)
def test_a_gradient_altered_on_purpose_is_a_suspicion(name):
    watch = train(around(function(*DELIBERATE[name])), steps=3, every_n_steps=1)
    assert not watch.alerts
    (suspicion,) = [notice for notice in watch.notices if notice.is_suspicion]
    assert (suspicion.code, set(suspicion.parameters)) == ("altered_gradient", {"low_weight", "low_bias"})


def test_a_reversal_that_the_loop_rescales_for_each_micro_batch_is_no_alert():
    alpha = [0.0]
    net, loss_fn, batch = around(function(nd.identity, lambda g, x: -alpha[0] * g))
    net.collect_params().setattr("grad_req", "add")
    with gradwatch.watch(net, trainer := sgd(net), every_n_steps=1) as watch:
        for index in range(8):
            alpha[0] = index / 100
            with autograd.record():
                loss = watch.forward(loss_fn, batch)
            loss.backward()
            if index % 4 == 3:
                trainer.step(12), net.collect_params().zero_grad()
    assert not watch.alerts
    assert codes(watch) == {"altered_gradient"}


def test_a_kernel_that_is_right_only_for_a_uniform_gradient_is_an_alert():
    net, _, batch = around(function(nd.square, lambda g, x: 2 * x * g.mean()))
    alert = gradwatch.check(net, lambda net, batch: net[1](net[0](batch[0])).mean(), batch).alerts[0]
    assert "right for the gradient that reached it in this step" in alert.message


def test_a_loss_layer_of_the_users_that_ends_the_net_is_a_suspicion():
    """The CustomOp of MXNet's own tutorial: a softmax whose backward pass is that of a cross-entropy."""
    layer = as_custom(nd.softmax, lambda g, x: nd.softmax(x) - one_hot(x), need_top_grad=False)
    report = gradwatch.check(chain(nn.Dense(4), layer), lambda net, x: net(x), samples(6, 3)[0])
    assert not report.alerts
    assert [notice.code for notice in report.notices] == ["altered_gradient"]


def test_a_fault_behind_a_deliberate_kernel_is_still_an_alert():
    layers = (
        nn.Dense(8, prefix="low_"),
        function(*WRONG["three_percent"]),
        nn.Dense(8),
        function(*DELIBERATE["reversal"]),
    )
    report = gradwatch.check(*classifier(*layers))
    assert {alert.parameter for alert in report.alerts} == {"low_weight", "low_bias"}


def test_operators_without_float64_are_covered_by_their_own_slopes():
    report = gradwatch.check(*HEALTHY["normalisations_without_float64"]())
    assert (report.coverage, report.notices) == (1, [])


@pytest.mark.parametrize(("kernel", "is_wrong"), [(RIGHT["row_maximum"], False), (WRONG["maximum_spread_out"], True)])
def test_a_kernel_whose_inputs_all_tie_is_judged_beside_the_tie(kernel, is_wrong):
    tied = nn.Lambda(lambda x: x[:, :1] * nd.ones((1, 4)))
    report = gradwatch.check(*classifier(nn.Dense(8, prefix="low_"), tied, function(*kernel)))
    assert (bool(report.alerts), report.coverage) == (is_wrong, 1)


def test_a_kernel_that_cannot_be_settled_is_missing_from_coverage():
    """Its output is so large that no move of its input shows in float32."""
    kernel = function(lambda x: x.sin() + 3e7, lambda g, x: g * x.cos())
    net = chain(nn.Dense(8, prefix="low_"), kernel, nn.Dense(3))
    report = gradwatch.check(net, lambda net, x: net(x), samples(12, 6)[0])
    assert not report.alerts
    assert report.coverage == 0.5
    assert report.uncovered[0].parameters == ("low_weight", "low_bias")
    assert "rounding in Kernel" in report.uncovered[0].reason


def test_a_wrong_kernel_is_not_covered_by_paths_that_share_it():
    report = gradwatch.check(*around(function(*WRONG["dropped_term"])), paths=["float64"])
    assert (report.alerts, report.coverage) == ([], 0.5)
    assert "its own reference" in report.uncovered[0].reason
