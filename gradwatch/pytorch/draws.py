"""Records a replay's random draws, and hands them to another: one seed draws differently in each dtype and device."""

import functools
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from gradwatch.pytorch import private
from gradwatch.pytorch.intercept import tensors_in
from gradwatch.records import NotCheckable

# Their backward passes subtract nearly equal numbers once the output saturates. That is rounding, though steady.
_SATURATING = frozenset({"tanh", "tanh_", "sigmoid", "sigmoid_", "_softmax", "_safe_softmax"})


class Draws:
    def __init__(self) -> None:
        self.values: dict[Hashable, list[Tensor]] = {}
        self.hidden = False
        """A fused kernel drew a dropout mask that it does not show."""


class DrawMode(private.TorchDispatchMode):
    """Works below autograd, where dropout inside attention and recurrent layers is visible."""

    supports_higher_order_operators = True

    def __init__(self, draws: Draws, recording: bool, blur: float = 0.0) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.scope: Hashable = None
        self._draws, self._recording, self._blur = draws, recording, blur
        self._seen: Counter[Hashable] = Counter()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name, random = _classify(func)
        if random and any(word in name for word in ("attention", "rnn", "lstm", "dropout_state")):
            rates = (private.argument(func, args, kwargs or {}, each) for each in ("dropout_p", "dropout"))
            self._draws.hidden |= self._recording and any(rates)
        elif random:
            self._pin(name, args, tensors_in(result))
        elif self._blur:
            self._smear(name, args, result)
        return result

    def _pin(self, name: str, args: tuple[Any, ...], outputs: list[Tensor]) -> None:
        drawn = outputs
        if name == "native_dropout":  # its mask is what `bernoulli_` gives on the CPU
            drawn = outputs[1:]
        elif name.startswith("rrelu_with_noise"):
            drawn = [args[1]]
        site = self.scope, tuple(tensor.numel() for tensor in drawn)
        self._seen[site] += 1
        key = site, self._seen[site]
        if self._recording:
            self._draws.values[key] = [tensor.clone() for tensor in drawn]
            return
        if key not in self._draws.values:
            if private.in_backward():  # recomputation stops a little later on this path; nothing reads the rest
                return
            raise NotCheckable("the step draws other random numbers on this path, so the two cannot be compared.")
        for tensor, recorded in zip(drawn, self._draws.values[key], strict=True):
            tensor.copy_(recorded.reshape(tensor.shape))
        if name == "native_dropout" and args[2] is not False and args[1] < 1:
            outputs[0].copy_(args[0] * drawn[0] / (1 - args[1]))
        elif name == "rrelu_with_noise" and len(args) > 4 and args[4]:
            outputs[0].copy_(args[0] * drawn[0])

    def _smear(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        if name in _SATURATING:
            result.mul_(1 - self._blur)
        elif name == "_log_softmax":
            result.sub_(self._blur)
        elif name == "gelu_backward":
            result.add_(args[0], alpha=self._blur)


@functools.cache
def _classify(func: Any) -> tuple[str, bool]:
    if not isinstance(func, private.OpOverload):
        return "", False
    return func.overloadpacket.__name__, func.namespace == "aten" and torch.Tag.nondeterministic_seeded in func.tags
