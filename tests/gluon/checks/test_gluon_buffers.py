"""Kernels whose result depends on what their buffers held."""

import pytest
from gluon_nets import around, chain, custom, function
from mxnet import nd
from mxnet.gluon import nn

import gradwatch


def write(out, value):
    out[:] = value


def leftovers(out):
    """What the buffer held, bounded: real garbage now and then overflows, and that is another alert."""
    return nd.where(out.abs() < 1e6, out, nd.ones_like(out))


def add(out, value):
    out[:] = leftovers(out) + value


def write_part(out, value):
    out[:] = leftovers(out)
    out[1:] = value[1:]


def write_nonzero(out, value):
    """Right for a zeroed buffer, like the backward pass of a ReLU that skips the dead units."""
    out[:] = nd.where(value != 0, value, leftovers(out))


def relu(store_output, store_gradient):
    return custom(lambda out, x: store_output(out, x.relu()), lambda out, g, x: store_gradient(out, g * (x > 0)))


def blamed(report):
    return {(alert.parameter, (alert.operation or "")[:6].lower()) for alert in report.alerts}


BEHIND = {("low_weight", "kernel"), ("low_bias", "kernel")}


@pytest.mark.parametrize("hybridized", [False, True])
@pytest.mark.parametrize("store", [add, write_part, write_nonzero])
@pytest.mark.parametrize("in_forward", [False, True])
def test_a_custom_operator_that_does_not_overwrite_is_found(in_forward, store, hybridized):
    layer = relu(store, write) if in_forward else relu(write, store)
    assert blamed(gradwatch.check(*around(layer, active=hybridized))) >= BEHIND


def test_leftovers_that_overflow_name_the_operator_and_nothing_counts_as_checked():
    held = [float("inf")]

    def add_to_infinity_once(out, value):
        add(out, value)
        if held:
            out[0, 0] = held.pop()

    report = gradwatch.check(*around(relu(write, add_to_infinity_once)))
    assert blamed(report) == BEHIND
    assert {alert.kind for alert in report.alerts} == {"nonfinite"}
    assert report.coverage == 0


def test_one_that_overwrites_is_quiet():
    report = gradwatch.check(*around(relu(write, write)))
    assert not (report.alerts or report.notices)


def test_one_that_adds_into_a_parameters_zeroed_buffer_is_found():
    """Its own gradient is right here, so only the dirty repeat can show it."""
    net, layer = chain(nn.Dense(3, in_units=2, use_bias=False, prefix="low_")), relu(write, add)
    report = gradwatch.check(net, lambda net, batch: layer(net[0].weight.data()).square(), None)
    assert [(alert.parameter, alert.path) for alert in report.alerts] == [("low_weight", "repeat")]
    assert "adds into the gradient of input 0" in report.alerts[0].message


@pytest.mark.parametrize("store", [add, write_nonzero])
def test_a_function_that_fills_an_empty_array_is_found(store):
    def backward(gradient, x):
        store(out := nd.empty(x.shape, dtype=x.dtype), gradient * (x > 0))
        return out

    assert blamed(gradwatch.check(*around(function(nd.relu, backward)))) == BEHIND


def test_of_several_parameters_in_one_input_only_the_dirty_one_is_named():
    def backward(out, gradient, x):
        out[:2] = gradient[:2]
        out[2:] += gradient[2:]

    net = chain(*(nn.Dense(2, use_bias=False, in_units=3, prefix=prefix) for prefix in ("clean_", "dirty_")))
    kernel = custom(lambda out, x: x.copyto(out), backward)

    def loss_fn(net, x):
        return nd.dot(kernel(nd.concat(*(layer.weight.data() for layer in net), dim=0)), x).square()

    assert {alert.parameter for alert in gradwatch.check(net, loss_fn, nd.ones(3)).alerts} == {"dirty_weight"}
