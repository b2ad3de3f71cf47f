"""Keeps running statistics, such as BatchNorm's, from the last good update. A skipped step must not spoil them."""

from collections.abc import Mapping

import mxnet as mx

from gradwatch._gluon import arrays
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.private import Array, Parameter


class Statistics:
    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._parameters = [parameter for parameter in parameters.values() if private.is_statistic(parameter)]
        self._saved: dict[Parameter, list[Array]] = {}
        self.save()

    def save(self) -> None:
        self._saved = {each: list(map(arrays.snapshot, private.weight_arrays(each))) for each in self._parameters}

    def restore(self) -> None:
        with mx.autograd.pause():
            for parameter, saved in self._saved.items():
                for index, array in enumerate(map(arrays.legacy, private.weight_arrays(parameter))):
                    if not arrays.is_finite(array):
                        (saved[index] if saved else _initial(parameter, array)).copyto(array)


def _initial(parameter: Parameter, like: Array) -> Array:
    """For the first step of a net whose initialization was deferred."""
    return mx.nd.full(like.shape, float(parameter.name.endswith("var")), like.context, like.dtype)
