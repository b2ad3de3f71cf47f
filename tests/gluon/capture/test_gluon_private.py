"""What gradwatch assumes about MXNet's internals, and how it patches them."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from gluon_loops import sgd, through_forward
from gluon_nets import HEALTHY, chain, classifier, faulty
from mxnet import nd
from mxnet.gluon import nn

import gradwatch
from gradwatch._core.patch import patched
from gradwatch._gluon.capture import private


def test_an_operator_is_known_by_its_registered_name():
    names = []

    def spy(invoke, handle, *arguments):
        names.append(private.operator_name(handle))
        return invoke(handle, *arguments)

    x = nd.ones(2)
    with patched(*private.OPERATOR_CALL, spy):
        nd.stop_gradient(x)
    assert names == ["BlockGrad"]


def test_operators_are_unpatched_between_checks_and_everything_afterwards():
    def entry_points():
        points = private.OPERATOR_CALL, private.PARAMETER_READ, (nd.NDArray, "backward")
        points += private.HYBRID_CALL, (nd, "Custom")
        return [getattr(*point) for point in points]

    net, loss_fn, batch = faulty()
    trainer, plain = sgd(net), entry_points()
    with gradwatch.watch(net, trainer, every_n_steps=4) as watch:
        for _ in range(3):  # these are traced
            through_forward(watch, net, trainer, loss_fn, batch)
        assert entry_points()[:3] == plain[:3]
        through_forward(watch, net, trainer, loss_fn, batch)
        assert entry_points()[:3] != plain[:3]
    assert entry_points() == plain
    assert not {private.REDUCE, private.UPDATE} & set(vars(trainer))


def test_a_copy_of_a_watched_net_has_a_plain_trainer_of_its_own():
    net = chain(nn.Dense(2, in_units=3))
    with gradwatch.watch(net, trainer := sgd(net)):
        for duplicate in copy.deepcopy(trainer), pickle.loads(pickle.dumps(trainer)):
            assert getattr(duplicate, private.UPDATE).__self__ is duplicate


@pytest.mark.parametrize("steps", [0, 2])
def test_a_watch_that_is_never_closed_frees_the_net_and_mxnet(steps):
    (net, loss_fn, batch), plain = classifier(), nd.NDArray.backward
    watch = gradwatch.watch(net, trainer := sgd(net), every_n_steps=1, rerun_spikes=True)
    for _ in range(steps):
        through_forward(watch, net, trainer, loss_fn, batch)
    references = weakref.ref(net), weakref.ref(net[0].weight)
    del net, trainer, watch
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert nd.NDArray.backward is plain


def test_a_net_is_exported_and_checkpointed_inside_the_block():
    net, loss_fn, batch = HEALTHY["convolutional_hybridized"]()
    with gradwatch.watch(net, trainer := sgd(net), every_n_steps=1) as watch:
        for _ in range(2):
            through_forward(watch, net, trainer, loss_fn, batch)
            net.export("model"), trainer.save_states("states"), trainer.load_states("states")
    loaded = nn.SymbolBlock.imports("model-symbol.json", "data", "model-0000.params")
    np.testing.assert_allclose(loaded(batch[0]).asnumpy(), net(batch[0]).asnumpy(), atol=1e-5)
    assert not (watch.alerts or watch.notices)
