"""Anchoring: one replay records each operator's output, and another continues from those values.

Both backward passes then start from the same activations and decisions, so forward rounding cannot pile up.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from gradwatch.pytorch import private
from gradwatch.pytorch.draws import DrawMode, Draws
from gradwatch.pytorch.intercept import Listener, Operation, is_plain, map_tensors, tensors_in
from gradwatch.pytorch.routes import rounding_unit
from gradwatch.pytorch.snapshot import Copier
from gradwatch.verdict import FLOAT32_UNIT

# They only select or move values, so equal inputs give equal outputs in any precision.
_EXACT = frozenset(
    {
        *("relu", "relu_", "contiguous", "clone", "cat", "stack", "reshape", "flatten", "view", "transpose"),
        *("permute", "split", "chunk", "unbind", "unsqueeze", "squeeze", "expand", "detach", "data", "__getitem__"),
        *("embedding", "max_pool2d", "empty", "empty_like", "new_empty", "register_hook", "grad"),
    }
)
# Their backward does not need their exact output, so it can be overwritten without a copy.
_FORGETFUL = frozenset(
    {"linear", "matmul", "conv1d", "conv2d", "conv3d", "add", "mul", "batch_norm", "layer_norm", "gelu", "dropout"}
)
_SORTING = {"topk": 2, "sort": 1}  # the position of `dim`
SAMPLED_VALUES = 2048


class Tape:
    def __init__(self) -> None:
        self.outputs: dict[Hashable, list[Tensor | None]] = {}
        self.numbers: dict[Hashable, dict[int | str, float]] = {}
        """Float arguments, which may come from `finfo` and so depend on the dtype."""
        self.draws = Draws()
        self.mixes_samples = False
        self.touches_weights = False
        """The step may write to a weight, which autocast's cache would not notice."""
        self.formats: set[tuple[torch.dtype, torch.device]] = set()

    def unit(self, tf32: bool) -> float:
        units = [rounding_unit(*each) if tf32 else torch.finfo(each[0]).eps / 2 for each in self.formats]
        return max(units, default=FLOAT32_UNIT)


class _Taping(Listener):
    def __init__(self, tape: Tape, mode: DrawMode, always_on: bool = False) -> None:
        self._tape, self._mode, self._always_on = tape, mode, always_on

    def during_forward(self) -> AbstractContextManager[object]:
        return self._mode

    def during_backward(self, accumulating: bool, create_graph: bool) -> AbstractContextManager[object]:
        return self._mode if self._always_on and not self._mode_is_on else nullcontext()

    @property
    def _mode_is_on(self) -> bool:
        return private.is_dispatching_to(self._mode)

    def call(self, operation: Operation, run: Callable[[Operation], Any]) -> Any:
        steered = not (operation.differentiating or private.in_transform())
        if steered:
            self._before(operation)
        outer_scope, self._mode.scope = self._mode.scope, operation.key
        try:
            with nullcontext() if self._mode_is_on else self._mode:
                result = run(operation)
        finally:
            self._mode.scope = outer_scope
        if not (steered and operation.inputs) or operation.name in _EXACT:
            return result
        with private.without_dispatch_modes():
            return self._after(operation, result)

    def _before(self, operation: Operation) -> None:
        raise NotImplementedError

    def _after(self, operation: Operation, result: Any) -> Any:
        raise NotImplementedError


class Recording(_Taping):
    def __init__(self, tape: Tape) -> None:
        super().__init__(tape, DrawMode(tape.draws, recording=True))
        self._copier = Copier()

    def _before(self, operation: Operation) -> None:
        if (operation.name == "data" or operation.in_place) and operation.inputs:
            self._tape.touches_weights |= isinstance(operation.inputs[0], torch.nn.Parameter)
        arguments: list[tuple[int | str, Any]] = [*enumerate(operation.args), *operation.kwargs.items()]
        if numbers := {place: value for place, value in arguments if type(value) is float} or _defaults(operation):
            self._tape.numbers[operation.key] = numbers

    def _after(self, operation: Operation, result: Any) -> Any:
        outputs = tensors_in(result)
        self._tape.mixes_samples |= operation.name == "batch_norm" and bool(operation.kwargs.get("training", True))
        self._tape.formats.update((each.dtype, each.device) for each in outputs if each.is_floating_point())
        if any(tensor.is_floating_point() or tensor.is_complex() for tensor in operation.inputs):
            kept = [self._copier.copy(output) if is_own(output, operation) else None for output in outputs]
            self._tape.outputs[operation.key] = kept
        return result


class Anchoring(_Taping):
    def __init__(self, tape: Tape, unit: float, blur: float = 0.0, tolerance: float | None = None) -> None:
        super().__init__(tape, DrawMode(tape.draws, recording=False, blur=blur), always_on=bool(blur))
        # Beyond this, one operator's output is wrong, not rounded, and the gradients must be left to show it.
        self._tolerance = tolerance or (0.1 if unit > FLOAT32_UNIT else 0.003)

    def _before(self, operation: Operation) -> None:
        if numbers := self._tape.numbers.get(operation.key):
            operation.args = tuple(numbers.get(place, value) for place, value in enumerate(operation.args))
            operation.kwargs.update({place: value for place, value in numbers.items() if isinstance(place, str)})

    def _after(self, operation: Operation, result: Any) -> Any:
        recorded = self._tape.outputs.get(operation.key)
        if not recorded or len(recorded) != len(tensors_in(result)):
            return result
        if operation.name in _SORTING and recorded[-1] is not None and operation.inputs[0].dim():
            return _resorted(operation, result, recorded[-1])
        values = iter(recorded)
        return map_tensors(lambda output: self._anchor(output, next(values), operation), result)

    def _anchor(self, output: Tensor, recorded: Tensor | None, operation: Operation) -> Tensor:
        if recorded is None or recorded.shape != output.shape or not is_own(output, operation):
            return output
        if (output.is_floating_point() or output.is_complex()) and not self._agrees(output.detach(), recorded):
            self.strayed(operation)
            return output
        if output.requires_grad and not (operation.in_place or operation.name in _FORGETFUL):
            output = output.clone()  # its own backward keeps the exact value
        output.data.copy_(recorded)
        return output

    def strayed(self, operation: Operation) -> None:
        """Called for an output that is too far from the recorded one."""

    def _agrees(self, output: Tensor, recorded: Tensor) -> bool:
        if output.numel() > SAMPLED_VALUES:
            step = output.numel() // SAMPLED_VALUES | 1
            places = torch.arange(0, output.numel(), step, device=output.device)
            output, recorded = output.take(places), recorded.take(places.to(recorded.device))
        recorded = recorded.to(output)
        gap = torch.where(output == recorded, 0, output - recorded)  # masks hold equal infinities
        return bool(gap.norm() <= self._tolerance * output.nan_to_num(0, 0, 0).norm())


def _defaults(operation: Operation) -> dict[int | str, float]:
    """Thresholds that torch takes from the dtype when none is given."""
    if operation.name not in ("rms_norm", "linalg_pinv", "linalg_matrix_rank"):
        return {}
    x = operation.inputs[0]
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    if operation.name == "rms_norm":
        return {3 if len(operation.args) > 3 else "eps": eps}
    plain = len(operation.args) == 1 and operation.kwargs.keys() <= {"hermitian"}
    return {"rtol": eps * max(x.shape[-2:])} if plain else {}


def is_own(output: Tensor, operation: Operation) -> bool:
    """Whether the operation computed this tensor, and did not just pass on an input or a view of one."""
    if not is_plain(output) or (output.is_leaf and output.requires_grad):
        return False
    address = output.untyped_storage().data_ptr()
    inputs = filter(is_plain, operation.inputs)
    return operation.in_place or all(address != each.untyped_storage().data_ptr() for each in inputs)


def _resorted(operation: Operation, result: Any, indices: Tensor) -> Any:
    """Each dtype and device breaks ties in its own way, and 16-bit scores tie often."""
    if indices.shape != result[1].shape:
        return result
    dim = operation.kwargs.get("dim", (*operation.args, -1, -1)[_SORTING[operation.name]])
    indices = indices.to(result[1].device, copy=True)
    return type(result)((operation.inputs[0].gather(dim, indices), indices))
