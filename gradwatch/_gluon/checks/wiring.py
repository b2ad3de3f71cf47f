"""Suspects parameters that get no gradient, next to none, or one that no Trainer applies."""

import math
import re
import zlib

from gradwatch._core import wiring
from gradwatch._core.checks import Request, Result
from gradwatch._core.records import Notice
from gradwatch._core.wiring import Weight, Wiring
from gradwatch._gluon import arrays
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.norms import Norms
from gradwatch._gluon.capture.private import Block, Parameter

UNCHANGED_UPDATES = 5


class WiringCheck:
    def __init__(self) -> None:
        self._wiring: Wiring | None = None
        self._updates = 0
        self._loose: dict[str, int] = {}
        """A checksum of each parameter that gets a gradient, and that no Trainer holds."""

    def run(self, recording: Norms, request: Request) -> Result:
        if recording.broken:
            return Result()
        self._wiring = self._wiring or _wiring(recording)
        notices = self._wiring.observe(recording.norms, recording.present)
        return Result(notices=notices + self._not_optimized(recording.net))

    def _not_optimized(self, net: Block) -> list[Notice]:
        """A loop may update such parameters by hand, so it is their values that tell."""
        phase = self._updates % wiring.IDLE_UPDATES
        self._updates += 1
        if phase == 0:
            self._loose = _loose_parameters(net)
        elif phase == UNCHANGED_UPDATES and self._loose:
            now = _loose_parameters(net)
            names = [name for name, checksum in self._loose.items() if now.get(name) == checksum]
            return [wiring.not_optimized(names, UNCHANGED_UPDATES)] if names else []
        return []


def _wiring(norms: Norms) -> Wiring:
    places = private.structural_names(norms.net)
    parameters = list(norms.parameters.values())
    weights = [
        Weight(name, math.prod(each.shape or ()), len(each.shape or ()) > 1, _siblings(places.get(each, ""), each))
        for name, each in norms.parameters.items()
    ]
    return Wiring(weights, lambda index: parameters[index].grad_req != "null")


def _siblings(place: str, parameter: Parameter) -> str | None:
    """Alike for `experts.0.weight` and `experts.1.weight`. A net that is itself a Sequential calls all its layers."""
    pattern = re.sub(r"(?<=[^\d])\d+(?=\.)", "#", place)
    return f"{pattern} {parameter.shape}" if pattern != place else None


def _loose_parameters(net: Block) -> dict[str, int]:
    return {
        name: zlib.crc32(arrays.flat(private.weight_arrays(parameter)[0]).tobytes())
        for name, parameter in private.parameters_of(net).items()
        if private.trainer_of(parameter) is None
        and private.has_fresh_gradient(parameter)
        and arrays.flat(arrays.stored_values(private.gradient_arrays(parameter)[0])).any()
    }
