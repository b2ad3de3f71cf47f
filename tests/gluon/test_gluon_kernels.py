"""The reference's building blocks, against MXNet's own layers, and what gradwatch assumes about MXNet's internals."""

import mxnet as mx
import numpy as np
import pytest
from gluon_nets import chain, faulty
from mxnet import autograd, nd
from mxnet.gluon import nn, rnn

import gradwatch
from gradwatch._core import memory
from gradwatch._numerics.gap import Gap
from gradwatch._gluon import internals, isolation, paths
from gradwatch._gluon.inspection import replay_of
from gradwatch._gluon.rehearsal import rehearse, rerun_of
from gradwatch._gluon.unfused import UnfusedRNN


def packed(weights):
    ordered = [w for w in weights if w.ndim == 2] + [w for w in weights if w.ndim == 1]
    return nd.concat(*(w.reshape(-1) for w in ordered), dim=0)


@pytest.mark.parametrize("mode", ["lstm", "gru", "rnn_tanh", "rnn_relu"])
@pytest.mark.parametrize("directions", [1, 2])
def test_unfused_matches_the_fused_forward_pass(mode, directions):
    gates = {"lstm": 4, "gru": 3}.get(mode, 1)
    size = directions * gates * 3 * ((2 + 3 + 2) + (3 * directions + 3 + 2))
    states = [nd.random.normal(shape=(2 * directions, 4, 3)) for _ in range(1 + (mode == "lstm"))]
    inputs = [nd.random.normal(shape=(5, 4, 2)), nd.random.normal(0, 0.4, size), *states]
    options = {"mode": mode, "state_size": 3, "num_layers": 2, "bidirectional": directions == 2, "state_outputs": True}
    unfused = UnfusedRNN({key: str(value) for key, value in options.items()})(inputs)
    with autograd.record():
        fused = nd.RNN(*inputs, **options)
    for ours, theirs in zip(unfused, fused, strict=True):
        np.testing.assert_allclose(ours.asnumpy(), theirs.asnumpy(), atol=1e-5)


def test_unfused_projection_and_lengths_match_cells():
    """Only cuDNN has the fused form of these."""
    cell = mx.gluon.contrib.rnn.LSTMPCell(3, 2, input_size=4)
    cell.initialize(mx.init.Normal(0.5))
    x, lengths = nd.random.normal(shape=(5, 2, 4)), nd.array([5, 3])
    output, states = cell.unroll(5, x, layout="TNC", merge_outputs=True, valid_length=lengths)
    weights = packed([each.data() for each in cell.collect_params().values()])
    options = {"mode": "lstm", "state_size": "3", "num_layers": "1", "projection_size": "2"}
    layer = UnfusedRNN({**options, "use_sequence_length": "True", "state_outputs": "True"})
    unfused = layer([x, weights, nd.zeros((1, 2, 2)), nd.zeros((1, 2, 3)), lengths])
    for ours, theirs in zip(unfused, [output, *states], strict=True):
        np.testing.assert_allclose(ours.asnumpy().ravel(), theirs.asnumpy().ravel(), atol=1e-5)


def test_the_cpu_path_moves_each_operator_and_brings_its_gradient_back():
    """cpu(1) stands in for a GPU."""
    context = mx.cpu(1)
    net = chain(nn.Dense(3, flatten=False), rnn.GRU(2), nn.Dense(1), ctx=context)
    x = nd.random.normal(shape=(4, 2, 3), ctx=context)

    def errors():
        (ended,) = rehearse(net, rerun_of(net, lambda net, x: net(x).square(), x))
        with replay_of(ended.program) as replay:
            reference = paths.CPU.gradients(replay)
        return [Gap.between(ended.gradients[name], reference[name]).error for name in net.collect_params()]

    assert max(isolation.aside(errors)) < 1e-4


def test_an_operator_is_known_by_its_registered_name():
    names = []

    def spy(invoke, handle, *arguments):
        names.append(internals.operator_name(handle))
        return invoke(handle, *arguments)

    x = nd.ones(2)
    with internals.patched(*internals.OPERATOR_CALL, spy):
        nd.stop_gradient(x)
    assert names == ["BlockGrad"]


def test_patches_can_be_removed_in_any_order():
    calls, owner = [], nn.Block()
    owner.method = lambda: calls.append("own")
    first, second = (
        internals.patched(owner, "method", lambda original, name=name: (calls.append(name), original()))
        for name in ("first", "second")
    )
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    owner.method()
    second.__exit__(None, None, None)
    owner.method()
    assert calls == ["second", "own", "own"]


def test_a_replay_that_would_not_fit_is_skipped(monkeypatch):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 1000)
    report = gradwatch.check(*faulty(-1))
    assert not report.comparisons
    assert "Free some memory" in report.skipped[0].reason
