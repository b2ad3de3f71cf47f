"""A program's float64 loss as finite differences need it: smooth in the weights, with detached values held fixed."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradwatch.pytorch import private
from gradwatch.pytorch.intercept import Listener, Operation, is_plain, map_tensors, tensors_in
from gradwatch.pytorch.replay import Program, Run, Setup
from gradwatch.pytorch.routes import FLOAT64
from gradwatch.pytorch.snapshot import Copier
from gradwatch.pytorch.trials import Flat, uniform
from gradwatch.records import NotCheckable

SHIFT = 1e-4  # off the real weights, which often sit exactly on a kink
_TO_PYTHON = frozenset({"item", "tolist", "__float__", "__bool__", "__int__"})


class Holding(Listener):
    """Wherever the step cuts its own graph, later runs get the first run's value: the cut is meant."""

    sees_functions = True

    def __init__(self, held: dict[Hashable, Any], recording: bool) -> None:
        self._held, self._recording = held, recording
        self._copier = Copier()

    def call(self, operation: Operation, run: Callable[[Operation], Any]) -> Any:
        if private.in_backward() or private.in_function_forward() or private.in_transform():
            return run(operation)
        enabled = torch.is_grad_enabled()
        if not (any(each.requires_grad for each in operation.inputs) or (operation.custom and not enabled)):
            return run(operation)
        result = run(operation)
        if operation.name in _TO_PYTHON:
            return self._held.setdefault(operation.key, result)
        writes = operation.in_place or "out" in operation.kwargs
        outputs = tensors_in(operation.args[0] if operation.name == "__setitem__" else result)
        if self._recording:
            cut = [is_plain(each) and not (each.requires_grad and (enabled or writes)) for each in outputs]
            if any(cut):
                copies = zip(outputs, cut, strict=True)
                self._held[operation.key] = [self._copier.copy(each) if is_cut else None for each, is_cut in copies]
            return result
        held = self._held.get(operation.key)
        if held is None or len(held) != len(outputs):
            return result
        if writes:
            for output, value in zip(outputs, held, strict=True):
                if value is not None:
                    output.data.copy_(value)
            return result
        values = iter(held)
        return map_tensors(lambda output: output if (value := next(values)) is None else value.clone(), result)


class Objective:
    """Implements `differences.Objective`."""

    def __init__(
        self, program: Program, names: list[str], muted: frozenset[str] = frozenset(), shift: float = SHIFT
    ) -> None:
        leaves = program.leaves
        self._program = program
        self._route = replace(FLOAT64, cpu=any(leaf.is_mps for leaf in leaves.values()), muted=muted)
        self._point = {name: self._route.convert(leaves[name]) for name in names if is_plain(leaves[name])}
        self._sizes = {name: _sizes(value) for name, value in self._point.items()}
        for name, value in self._point.items():
            self._point[name] = value + shift * _shaped(self.direction(name, -1), value)
        self._held: dict[Hashable, Any] = {}
        base = self.run({}, Holding(self._held, recording=True), backward=True)
        self.gradients = Flat(base.gradients, self._point)
        self.names = [name for name, value in self._point.items() if _untouched(base.leaves[name], value)]
        """Those that the step does not overwrite."""
        self._centre = self.run({}, self.holding()).objective
        if abs(self._centre - base.objective) > 1e-11 * abs(base.objective):
            raise NotCheckable("the step edits its weights through `.data`, or its loss varies from run to run.")

    def holding(self) -> Holding:
        return Holding(self._held, recording=False)

    def run(self, offsets: Mapping[str, Tensor], listener: Listener, backward: bool = False) -> Run:
        saved = self._program.leaves

        def move(name: str, value: Tensor) -> Tensor:
            if name not in self._point:
                return value
            point = self._point[name]
            if value is not saved[name]:  # an optimizer's update inside the step
                point = point + (self._route.convert(value) - self._route.convert(saved[name]))
            return point + _shaped(offsets[name], point) if name in offsets else point

        return self._program.run(Setup(self._route, listener, move, backward=backward))

    def direction(self, name: str, seed: int) -> Tensor:
        return (self._sizes[name] * uniform(self._sizes[name], name, seed)).double()

    def loss(self, offsets: Mapping[str, Tensor]) -> float:
        return self.run(offsets, self.holding()).objective if offsets else self._centre


def _sizes(value: Tensor) -> Tensor:
    """Each number's own size, flat. Zeros get a typical one, and masks none."""
    sizes = (torch.view_as_real(value) if value.is_complex() else value).reshape(-1).abs()
    usable = sizes < 1e8
    sizes = torch.where(usable, sizes, 0)
    return torch.where(usable & (sizes == 0), float(sizes.mean().nan_to_num()) or 0.01, sizes).float()


def _shaped(flat: Tensor, like: Tensor) -> Tensor:
    return (torch.view_as_complex(flat.reshape(-1, 2)) if like.is_complex() else flat).reshape(like.shape)


def _untouched(after: Tensor, before: Tensor) -> bool:
    return after.shape == before.shape and bool(((after == before) | before.isnan()).all())
