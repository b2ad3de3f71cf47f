"""Suspicions about how the net and its Trainer are wired."""

import pytest
from gluon_loops import sgd, through_forward
from gluon_nets import CLASSES, around, chain, classifier, cross_entropy, samples
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import gradwatch


def watched(net, loss_fn, batch, trainer=None, steps=24, after=lambda: None):
    trainer = trainer or sgd(net)
    with gradwatch.watch(net, trainer, every_n_steps=1000, paths=["float64"]) as watch:
        for _ in range(steps):
            through_forward(watch, net, trainer, loss_fn, batch)
            after()
    return {notice.code: set(notice.parameters) for notice in watch.notices if notice.is_suspicion}


LOW = {"low_weight", "low_bias"}


@pytest.mark.parametrize("cut", [lambda x: x.detach(), nd.stop_gradient])
def test_a_layer_that_is_cut_off_has_no_gradient(cut):
    assert watched(*around(nn.Lambda(cut))) == {"no_gradient": LOW}


def test_a_frozen_layer_and_a_zero_start_are_quiet():
    case = classifier(nn.Dense(8, "tanh"), nn.Dense(8), nn.Dense(8, weight_initializer="zeros"))
    case[0][0].collect_params().setattr("grad_req", "null")
    assert watched(*case) == {}


def test_an_expert_that_is_not_routed_to_is_quiet():
    class Mixture(nn.Block):
        def __init__(self):
            super().__init__()
            self.experts = chain(*(nn.Dense(CLASSES, in_units=6) for _ in range(3)))

        def forward(self, x):
            return self.experts[1](x)

    assert watched(Mixture(), cross_entropy, samples(12, 6)) == {}


def test_a_tiny_scale_makes_gradients_vanish():
    assert watched(*around(nn.Lambda(lambda x: x * 1e-12 + 1))) == {"vanishing": {"low_weight"}}


def test_a_layer_in_no_trainer_is_not_optimized():
    net, *_ = case = around(nn.Activation("tanh"))
    assert watched(*case, trainer=sgd(net[2])) == {"not_optimized": LOW}


def test_a_layer_that_something_else_updates_is_quiet():
    net, *_ = case = around(nn.Activation("tanh"))

    def by_hand():
        for parameter in net[0].collect_params().values():
            parameter.data()[:] -= 0.01 * parameter.grad()

    assert watched(*case, trainer=sgd(net[2]), after=by_hand) == {}
    sgd(net[0])  # as a GAN's other Trainer, which may step rarely
    assert watched(*case, trainer=sgd(net[2])) == {}


def test_gluon_itself_refuses_to_step_a_parameter_twice():
    """That is why the Gluon backend has no `stepped_twice`."""
    net, loss_fn, batch = classifier()
    trainer = gluon.Trainer(2 * list(net.collect_params().values()), "sgd")
    with autograd.record():
        loss = loss_fn(net, batch)
    loss.backward()
    with pytest.raises(UserWarning, match="has not been updated by backward"):
        trainer.step(12)
