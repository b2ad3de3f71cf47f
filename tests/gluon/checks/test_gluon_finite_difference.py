"""The slopes of the float64 loss."""

from gluon_loops import scalars, train
from gluon_nets import classifier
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


def test_alone_they_cover_nothing():
    report = gradwatch.check(*classifier(), paths=["finite_difference"])
    assert report.comparisons
    assert report.coverage == 0
    assert "not training's own" in report.uncovered[0].reason
