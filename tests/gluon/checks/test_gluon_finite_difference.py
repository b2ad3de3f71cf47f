"""The slopes of the float64 loss."""

import pytest
from gluon_loops import scalars, train
from gluon_nets import classifier
from mxnet import nd
from mxnet.gluon import nn

import gradwatch


def test_a_fault_that_only_slopes_show_stays_in_view():
    watch = train(classifier(nn.Dense(4, prefix="low_"), nn.SELU()), every_n_steps=1)
    assert {alert.step for alert in watch.alerts} == {0, 1, 2, 3}
    errors = scalars("log", "relative_error/finite_difference")
    assert set(errors) == {0, 1, 2, 3}
    assert min(errors.values()) > 0.01


def test_on_a_healthy_net_they_are_rare():
    train(classifier(nn.Dense(4, "tanh")), every_n_steps=1)
    assert set(scalars("log", "relative_error/finite_difference")) == {0}


AWKWARD = {
    "symmetric": lambda x: nd.linalg.potrf(nd.linalg.syrk(x) + nd.eye(12)),
    "edge_of_a_domain": lambda x: x.relu() ** 1.5,
    "float32_inside": lambda x: nd.LeakyReLU(x / 4 - 6, act_type="gelu"),
    "flat": lambda x: nd.log_softmax(x + 80 * (nd.arange(4) == 0))[:, :1],
    "masked": lambda x: nd.softmax(x + nd.array([0, 0, -1e18, float("-inf")])),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_right_formula_passes_at_awkward_values(name):
    report = gradwatch.check(*classifier(nn.Dense(4), nn.Lambda(AWKWARD[name])))
    assert (report.alerts, report.coverage) == ([], 1)


def test_alone_they_cover_nothing():
    report = gradwatch.check(*classifier(), paths=["finite_difference"])
    assert report.comparisons
    assert report.coverage == 0
    assert "not training's own" in report.uncovered[0].reason
