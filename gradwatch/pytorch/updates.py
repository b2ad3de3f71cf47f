"""Hooks on an optimizer's step, to act before an update and to drop it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch.pytorch.session import parameters_of
from gradwatch.replaying import is_replaying


def innermost(optimizer: Any) -> Optimizer:
    """Trainers and meta-optimizers wrap the optimizer that takes the step."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and inner is not optimizer:
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch optimizer or a list of them, not {type(optimizer).__name__}")
    return optimizer


class UpdateHooks:
    """`should_drop` runs once the gradients exist, which with a closure is inside the optimizer's step."""

    def __init__(
        self,
        optimizer: Optimizer,
        should_drop: Callable[[Optimizer], bool],
        done: Callable[[Optimizer], None],
    ) -> None:
        self._optimizer, self._should_drop, self._done = optimizer, should_drop, done
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._depth = 0  # a subclass that calls `super().step()` runs the hooks twice
        self.in_closure = False
        self._handles = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._after)),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def reset(self) -> None:
        """Forgets a step that ended in an exception."""
        if not self.in_closure:
            self._depth = 0

    def _before(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_replaying():
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not self._depth and not callable(closure):
            self._decide()
        self._depth += 1
        if self._depth > 1 or not callable(closure):
            return None

        def evaluate() -> Any:
            try:
                self.in_closure = True
                result = closure()
                self._decide()
            except BaseException:
                self._depth = 0
                raise
            finally:
                self.in_closure = False
            return result

        return ((args[0], evaluate, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": evaluate})

    def _decide(self) -> None:
        if self._should_drop(self._optimizer):
            # Optimizers pass over a parameter without a gradient: no decay, no momentum, no step count.
            self._hidden = [(parameter, parameter.grad) for parameter in parameters_of(self._optimizer)]
            for parameter, _ in self._hidden:
                parameter.grad = None

    def _after(self, *_: Any) -> None:
        if is_replaying():
            return
        self._depth = max(self._depth - 1, 0)
        if not self._depth:
            for parameter, gradient in self._hidden:
                parameter.grad = gradient
            self._hidden = []
            self._done(self._optimizer)
