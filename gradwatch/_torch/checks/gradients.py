"""What the loop does to `.grad` between two updates: clearing it never or too soon, clipping it, applying it twice."""

import math
from collections import Counter

from gradwatch._core import wiring
from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.records import Notice, list_names
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.tolerances import FLOOR_16_BIT
from gradwatch._numerics.verdict import Fault
from gradwatch._torch.capture.window import Window
from gradwatch._torch.distributed.exchange import current_rank
from gradwatch._torch.localize import bundle
from gradwatch._torch.tensors import fingerprint


class StaleGradientCheck:
    def run(self, window: Window, request: Request) -> Result:
        names = [name for name in window.parameters if name in window.carried & window.received]
        if not names:
            return Result()
        text = (
            f"{list_names(names)} already held a gradient, the one that the last update applied, when this step's was "
            "added. Is zero_grad() missing?"
        )
        return Result(notices=[Notice(text, "stale_gradient", names, key="stale_gradient")])


class ClearedCheck:
    def run(self, window: Window, request: Request) -> Result:
        names = [name for name in window.parameters if name in window.received]
        if not (window.was_cleared and names):
            return Result()
        text = (
            f"{list_names(names)} got gradients, which were all gone by the update, so they do not train. Does "
            "zero_grad() come between backward() and step()?"
        )
        return Result(notices=[Notice(text, "no_gradient", names, key=f"no_gradient {names[0]}")])


class ClippingCheck:
    """Clipping a gradient that carries the loss scale s shrinks it by about 1 / s. No other edit comes near that."""

    def run(self, window: Window, request: Request) -> Result:
        factor = window.factor_while_scaled
        if factor is None or window.scale < 64 or not 0 < factor < window.scale**-0.5 / 2:
            return Result()
        text = (
            f"the gradients were clipped while they carried the loss scale of {window.scale:g}, so the update gets "
            f"{factor:.2g} of them. Call scaler.unscale_(optimizer) before clipping."
        )
        names = [name for name in window.parameters if name in window.received]
        return Result(notices=[Notice(text, "clipping", names, key="clipping")])


class EditsCheck:
    """Says so if `.grad` was changed otherwise than by clipping or averaging, since nothing here knows what was meant.

    With several ranks, or under an engine, `AppliedCheck` judges such edits.
    """

    def run(self, window: Window, request: Request) -> Result:
        if window.model.has_engine or current_rank() is not None or not (window.listed and window.received):
            return Result()
        if window.factor is not None:
            if 0 <= window.factor <= 1 + FLOOR_16_BIT:
                return Result()
            return Result(examined={"edits": f"it is multiplied by {window.factor:.3g} after the backward pass"})
        gradients = (each.grad for each in window.parameters.values() if each.grad is not None)
        if not any(fingerprint(each).any() for each in gradients):  # zeros have no factor
            return Result()
        return Result(examined={"edits": "it is changed after the backward pass, by more than a common factor"})


class SteppedTwiceCheck:
    def run(self, window: Window, request: Request) -> Result:
        counts = Counter(map(id, window.listed))
        with_gradient = {name: id(each) for name, each in window.parameters.items() if each.grad is not None}
        if names := [name for name, key in with_gradient.items() if counts[key] > 1]:
            return Result(notices=[wiring.stepped_twice(names, "the optimizer lists them twice")])
        if names := [name for name, key in with_gradient.items() if key in window.updated]:
            return Result(notices=[wiring.stepped_twice(names, "two optimizers hold them")])
        return Result()


class StaleCastCheck:
    def run(self, window: Window, request: Request) -> Result:
        if (stale := window.stale_cast) is None:
            return Result()
        gap = Gap(math.nan, 1.0, stale.distance)
        faults = [Fault(name, "float64", gap, allowance=FLOOR_16_BIT, persistent=True) for name in stale.parameters]
        detail = (
            f"{stale.operator.name} used autocast's cached {stale.dtype} copy of a weight that has changed since. "
            "Leave the autocast block first, or pass cache_enabled=False."
        )
        cause = Cause("autocast", stale.site.module, stale.site.location, (detail,), False, bundle.of_stale_cast())
        return Result(list(faults), [Finding(faults, cause)])
