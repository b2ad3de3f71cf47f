"""The fused RNN operator, written out in elementary ones. MXNet's own CPU kernel is no reference: it has faults."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gradwatch._gluon.arrays import apply
from gradwatch._gluon.capture.private import Array, invoke
from gradwatch._gluon.operators import is_set

_GATES = {"rnn_relu": 1, "rnn_tanh": 1, "gru": 3, "lstm": 4}


@dataclass
class _Weights:
    """One direction of one layer."""

    input: Array
    hidden: Array
    projection: Array
    input_bias: Array = None
    hidden_bias: Array = None


class UnfusedRNN:
    def __init__(self, attributes: Mapping[str, str]) -> None:
        given = {name: text for name, text in attributes.items() if text != "None"}
        self._mode = given["mode"]
        self._layers = int(given["num_layers"])
        self._size = int(given["state_size"])
        self._directions = 2 if is_set(given, "bidirectional") else 1
        self._projection = int(given.get("projection_size", 0))
        self._clip = [given[name] for name in ("lstm_state_clip_min", "lstm_state_clip_max") if name in given]
        self._has_lengths = is_set(given, "use_sequence_length")
        self._returns_states = is_set(given, "state_outputs")

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        sequence, packed, *states = inputs
        lengths = apply("Cast", states.pop(), dtype=sequence.dtype.__name__) if self._has_lengths else None
        weights = self._unpack(packed, sequence.shape[2])
        first_states = list(zip(*map(_unstack, states), strict=True))
        last_states = []
        for layer in range(self._layers):
            halves = []
            for direction in range(self._directions):
                index = layer * self._directions + direction
                steps = _reverse(sequence, lengths) if direction else sequence
                history = list(self._unroll(steps, first_states[index], weights[index]))
                output = _stack([state[0] for state in history])
                if lengths is None:
                    last_states.append(history[-1])
                else:
                    whole = [_stack(states) for states in zip(*history, strict=True)]
                    last_states.append([apply("SequenceLast", s, lengths, use_sequence_length=True) for s in whole])
                    output = apply("SequenceMask", output, lengths, use_sequence_length=True)
                halves.append(_reverse(output, lengths) if direction else output)
            sequence = apply("Concat", *halves, dim=2)
        if not self._returns_states:
            return [sequence]
        return [sequence, *map(_stack, zip(*last_states, strict=True))]

    def _unpack(self, packed: Array, width: int) -> list[_Weights]:
        """All matrices come first, layer by layer, and then all biases."""
        rows = _GATES[self._mode] * self._size
        output = self._projection or self._size
        offset = 0

        def take(*shape: int) -> Array:
            nonlocal offset
            start = offset
            offset += math.prod(shape)
            return apply("Reshape", apply("slice_axis", packed, axis=0, begin=start, end=offset), shape=shape)

        weights = []
        for index in range(self._layers * self._directions):
            is_first_layer = index < self._directions
            from_input = take(rows, width if is_first_layer else output * self._directions)
            from_state = take(rows, output)
            projection = take(output, self._size) if self._projection else None
            weights.append(_Weights(from_input, from_state, projection))
        for each in weights:
            each.input_bias = take(rows)
            each.hidden_bias = take(rows)
        return weights

    def _unroll(self, sequence: Array, state: Sequence[Array], weights: _Weights) -> Iterator[Sequence[Array]]:
        for from_input in _unstack(_dense(sequence, weights.input, weights.input_bias)):
            state = self._step(from_input, _dense(state[0], weights.hidden, weights.hidden_bias), state)
            if weights.projection is not None:
                state = [_dense(state[0], weights.projection), *state[1:]]
            yield state

    def _step(self, from_input: Array, from_state: Array, state: Sequence[Array]) -> list[Array]:
        if self._mode == "gru":
            reset_x, keep_x, new_x = _split(from_input, 3)
            reset_h, keep_h, new_h = _split(from_state, 3)
            reset = apply("sigmoid", reset_x + reset_h)
            keep = apply("sigmoid", keep_x + keep_h)
            return [(1 - keep) * apply("tanh", new_x + reset * new_h) + keep * state[0]]
        total = from_input + from_state
        if self._mode != "lstm":
            return [apply("relu", total) if self._mode == "rnn_relu" else apply("tanh", total)]
        write, keep, new, read = map(apply, ("sigmoid", "sigmoid", "tanh", "sigmoid"), _split(total, 4))
        cell = keep * state[1] + write * new
        if self._clip:
            cell = apply("clip", cell, a_min=self._clip[0], a_max=self._clip[1])
        return [read * apply("tanh", cell), cell]


def _dense(value: Array, weight: Array, *bias: Array) -> Array:
    return apply("FullyConnected", value, weight, *bias, num_hidden=weight.shape[0], no_bias=not bias, flatten=False)


def _split(value: Array, parts: int) -> list[Array]:
    return invoke("SliceChannel", [value], {"num_outputs": parts, "axis": 1})


def _unstack(value: Array) -> list[Array]:
    return invoke("SliceChannel", [value], {"num_outputs": value.shape[0], "axis": 0, "squeeze_axis": True})


def _stack(values: Sequence[Array]) -> Array:
    return apply("stack", *values, axis=0)


def _reverse(sequence: Array, lengths: Array) -> Array:
    if lengths is None:
        return apply("reverse", sequence, axis=0)
    return apply("SequenceReverse", sequence, lengths, use_sequence_length=True)
