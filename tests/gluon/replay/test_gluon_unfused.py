"""The written-out recurrent layer, against MXNet's own."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd

from gradwatch._gluon.replay.unfused import UnfusedRNN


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
