"""Notes an operator's random draws, and hands them to a replay, which then touches no generator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradwatch._core.errors import NotCheckable
from gradwatch._torch import private
from gradwatch._torch.tensors import is_inexact, tensors_in


def draws(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(function, "tags", ()):
        return False
    arguments = private.named_arguments(function, args, kwargs)
    rates = [arguments.get(name) for name in ("dropout_p", "dropout")]
    is_fused = any(word in function.name() for word in ("attention", "rnn", "lstm", "dropout_state"))
    return any(rates) if is_fused else True


def drawn_by(function: Any, args: Sequence[Any], result: Any) -> Tensor | None:
    """None if a fused kernel drew a dropout mask that it does not show."""
    name = function.overloadpacket.__name__
    outputs = tensors_in(result)
    if name == "native_dropout":
        return outputs[1]
    if name.startswith("rrelu_with_noise"):
        return tensors_in(args)[1]
    if len(outputs) == 1:
        return outputs[0].bool() if name == "bernoulli_" else outputs[0]
    return None


class ReuseDraws(private.TorchDispatchMode):
    def __init__(self, values: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._values = iter(values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if not draws(func, args, kwargs):
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        drawn = next(self._values, None)
        like = next(iter(tensors_in(args)), None)
        if drawn is None or (like is not None and name.endswith("_") and like.numel() != drawn.numel()):
            raise NotCheckable("it draws other random numbers on this path.")
        if like is None:
            return drawn.to(kwargs.get("device") or drawn.device, kwargs.get("dtype"), copy=True)
        drawn = drawn.to(like.device)
        if name == "native_dropout":  # its mask is what `bernoulli_` gives on the CPU
            mask = drawn.reshape(like.shape).bool()
            return like * mask / (1 - args[1] or 1), mask
        if name.startswith("rrelu_with_noise"):
            slopes = torch.where(like > 0, 1, _rrelu_slopes(drawn, *args[1:]))
            return like.mul_(slopes) if name.endswith("_") else like * slopes.to(like.dtype)
        if name.endswith("_"):
            return like.copy_(drawn.reshape(like.shape))
        return drawn.to(like.dtype if is_inexact(like) and is_inexact(drawn) else drawn.dtype, copy=True)


def _rrelu_slopes(
    drawn: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any
) -> Tensor | float:
    """For the negative inputs. The arguments after `drawn` are the kernel's, with its defaults."""
    return noise.copy_(drawn) if training else (lower + upper) / 2
