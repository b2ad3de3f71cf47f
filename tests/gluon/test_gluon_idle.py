"""A watch whose Trainer has stopped stepping says so."""

import pytest
from gluon_loops import behind_the_fault, found, sgd, through_forward, untouched_loop
from gluon_nets import classifier, faulty
from mxnet import autograd

import gradwatch


@pytest.mark.parametrize("step", [through_forward, untouched_loop])
@pytest.mark.parametrize("interval", [1, 100])
def test_a_trainer_that_is_replaced(step, interval):
    net, loss_fn, batch = classifier()
    with gradwatch.watch(net, trainer := sgd(net), every_n_steps=interval) as watch:
        for phase in trainer, None:
            trainer = phase or sgd(net)
            for _ in range(10):
                step(watch, net, trainer, loss_fn, batch)
        said_in_time = bool(watch.notices)
    assert ["another Trainer has updated the net" in notice for notice in watch.notices] == [True]
    assert said_in_time or (step is untouched_loop and interval == 100)


def test_a_loop_that_updates_by_hand_still_gets_its_alerts():
    net, loss_fn, batch = faulty(-1)
    with gradwatch.watch(net, sgd(net), paths=["float64"]) as watch:
        for _ in range(3):
            with autograd.record():
                loss = loss_fn(net, batch)
            loss.backward()
    assert found(watch) == behind_the_fault(0, "sign_flip")
    assert "has not stepped in 3 passes" in watch.notices[0]


@pytest.mark.parametrize("request_", ["write", "add"])
def test_many_passes_without_a_step_are_said_unless_they_accumulate(request_):
    net, loss_fn, batch = classifier()
    net.collect_params().setattr("grad_req", request_)
    with gradwatch.watch(net, trainer := sgd(net), every_n_steps=100) as watch:
        through_forward(watch, net, trainer, loss_fn, batch)
        for _ in range(200):
            with autograd.record():
                watch.forward(loss_fn, batch)
        assert len(watch.notices) == (request_ == "write")
