"""A computation on tensors, as the gradient theorem needs it."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from gradwatch._numerics.tolerances import FLOAT32_UNIT, MASKED
from gradwatch._torch import devices
from gradwatch._torch.recording import Gradients
from gradwatch._torch.replay.evaluate import fitted
from gradwatch._torch.tensors import laid_out_as, uniform

Run = Callable[[Sequence[Tensor], Gradients], tuple[Sequence[Tensor | None], Gradients]]
"""From the inputs and the incoming gradient to the outputs and the inputs' gradients."""
LARGE = 2**22  # numbers; from here on, the vectors of a 16-bit function are kept in float32


class TensorFunction:
    """Implements `slopes.Function`. Its inputs are named by their position."""

    def __init__(
        self,
        run: Run,
        inputs: Sequence[Tensor],
        wanted: Sequence[int],
        incoming: Gradients,
        unit: float,
        device: torch.device = devices.CPU,
        is_local: bool = False,
    ) -> None:
        """The vectors live on `device`. If it `is_local`, paths are so short that one gradient serves for all."""
        self._run = run
        self._inputs = list(inputs)
        self.unit = unit
        self._device = device
        self._is_local = is_local
        is_large = unit > FLOAT32_UNIT and any(each.numel() > LARGE for each in inputs)
        self._dtype = torch.float32 if is_large else torch.float64
        outputs = run(inputs, {})[0]
        present = {index: output.detach().to_dense() for index in incoming if (output := outputs[index]) is not None}
        given = {index: fitted(incoming[index], output).to_dense() for index, output in present.items()}
        self._incoming = {
            index: each if _is_unmasked(present[index]) else torch.where(present[index].abs() < MASKED, each, 0)
            for index, each in given.items()
        }
        self.weights = self._joined(self._incoming)
        self._ignored = None if bool(self.weights.all()) else self.weights == 0
        flat = {str(i): self._flat(inputs[i]) for i in wanted if inputs[i].layout == torch.strided}
        self._masks = {name: ~(each.abs() < MASKED) for name, each in flat.items() if not _is_unmasked(each)}
        self.point = {name: self._unmasked(name, each) for name, each in flat.items()}
        self._first: dict[str, Tensor] | None = None

    def input_unit(self, name: str) -> float:
        return torch.finfo(self._inputs[int(name)].dtype).eps / 2

    def uniform(self, name: str, seed: int) -> Tensor:
        return uniform(self.point[name], name, seed).to(self._dtype)

    def rounded(self, name: str, values: Tensor) -> Tensor:
        return self._unmasked(name, values.to(self._inputs[int(name)].dtype.to_real()).to(self._dtype))

    def forward(self, moved: Mapping[str, Tensor]) -> Tensor:
        return self._outputs(self._run(self._with(moved), {})[0])

    def backward(self, moved: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        if self._is_local and self._first is not None:
            return self.forward(moved), self._first
        outputs, gradients = self._run(self._with(moved), self._incoming)
        flat = {str(index): self._flat(each) for index, each in gradients.items() if str(index) in self.point}
        if self._is_local:
            self._first = flat
        return self._outputs(outputs), flat

    def _with(self, moved: Mapping[str, Tensor]) -> list[Tensor]:
        inputs = list(self._inputs)
        for name, values in moved.items():
            like = inputs[int(name)]
            if name in self._masks:
                values = torch.where(self._masks[name], self._flat(like), values)
            values = torch.view_as_complex(values.reshape(-1, 2)) if like.is_complex() else values
            inputs[int(name)] = laid_out_as(like, values.reshape(like.shape).to(like.dtype).to(like.device))
        return inputs

    def _outputs(self, outputs: Sequence[Tensor | None]) -> Tensor:
        flat = self._joined({index: outputs[index] for index in self._incoming})  # type: ignore[misc]
        if len(flat) != len(self.weights):  # its shapes depend on its values
            return torch.full_like(self.weights, torch.nan)
        return flat if self._ignored is None else flat.masked_fill(self._ignored, 0)

    def _joined(self, tensors: Gradients) -> Tensor:
        parts = [self._flat(each) for each in tensors.values()]
        if not parts:
            return torch.zeros(0, dtype=self._dtype, device=self._device)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _flat(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach().to(self._device).to_dense().resolve_conj()
        return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).to(self._dtype).reshape(-1)

    def _unmasked(self, name: str, values: Tensor) -> Tensor:
        return values.masked_fill(self._masks[name], 0) if name in self._masks else values


def _is_unmasked(tensor: Tensor) -> bool:
    return bool((tensor.abs() < MASKED).all())
