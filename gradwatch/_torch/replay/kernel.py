"""Runs a recorded kernel again: on copies, and with only training's device, dtype and strides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradwatch._core.errors import NotCheckable, foreign
from gradwatch._torch import devices, private
from gradwatch._torch.recording import Call, Gradients, Slot
from gradwatch._torch.replay.evaluate import differentiate, fitted, prepared, run_body
from gradwatch._torch.replay.paths import TRAINING, Path
from gradwatch._torch.replay.sandbox import Sandbox
from gradwatch._torch.replay.trial import Roll, named
from gradwatch._torch.tensors import copy_of, relative_distance, tensors_in


@dataclass
class KernelRun:
    outputs: list[Tensor]
    gradients: Gradients
    overwritten: list[int]
    """The inputs that it wrote to, in either pass."""


class KernelProgram:
    """Implements `trial.Program`: the kernel itself on training's path, and its recorded body in float64."""

    def __init__(self, call: Call, sandbox: Sandbox) -> None:
        """The sandbox must be `protecting` the model."""
        self.call, self._sandbox, self._may_draw = call, sandbox, True
        self.unit, self.device = call.node.unit, next(iter(call.node.devices), devices.CPU)

    def gradients(self, path: Path, roll: Roll) -> Mapping[str, Tensor]:
        values, incoming = roll.inputs(self.call), roll.gradients(self.call.incoming)
        if path.dtype == torch.float64:
            return named(self.of_body(values, incoming, path)[1])
        return named(self.run(values, incoming, path).gradients)

    def of_body(
        self, values: Sequence[Tensor], incoming: Gradients, path: Path
    ) -> tuple[list[Tensor | None], Gradients]:
        """The outputs and gradients of the forward pass's recording. No user code runs."""
        assert self.call.body is not None
        inputs = prepared(self.call.node, values, path)
        outputs = run_body(self.call.body, inputs, path)
        return outputs, differentiate(outputs, incoming, inputs, self.call.wanted, path)

    def forward(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Finite differences call this often, so it is followed again only if it has shown a generator."""
        self._sandbox.follows = self._may_draw
        try:
            outputs = self.run(values, {}).outputs
        finally:
            self._sandbox.follows = True
        self._may_draw = self._sandbox.has_found_generators
        return outputs

    def run(
        self,
        values: Sequence[Tensor],
        incoming: Gradients,
        path: Path = TRAINING,
        fill: float | None = None,
        backward_dtype: torch.dtype | None = None,
    ) -> KernelRun:
        """`fill` is put into the memory that it allocates. `backward_dtype` is for its incoming gradient alone."""
        node, kernel, sandbox = self.call.node, self.call.node.kernel, self._sandbox
        if kernel and kernel.is_graph and private.uses_cuda_graphs():
            raise NotCheckable("running a CUDA graph again would overwrite the live step's results.")
        leaves = prepared(node, values, path)
        closure = dict(zip(map(id, kernel.closure[::-1]), leaves[::-1], strict=False)) if kernel else {}
        sandbox.stand_in = (lambda tensor: closure.get(id(tensor), tensor)) if closure else None
        sandbox.fill, sandbox.random_states, sandbox.drew = fill, node.random_states, False
        sandbox.refuses_pointers = path.dtype is not None or backward_dtype is not None
        with sandbox.running(), foreign(f"running {node.operator.name} again"):
            if kernel and kernel.draws:
                sandbox.before_draw(devices.CPU)
            inputs = [each.clone() if kernel and kernel.dirty else each for each in leaves]
            args, kwargs = node.filled(inputs)
            with (devices.NO_AUTOCAST if path.dtype else node.autocast).entered():
                outputs = tensors_in(node.function(*args, **kwargs))  # type: ignore[misc]
            kept = [copy_of(each) for each in outputs]
            incoming = {index: copy_of(gradient, outputs[index].device) for index, gradient in incoming.items()}
            if backward_dtype is not None:
                gradients = self._backward_alone(outputs, incoming, backward_dtype)
            else:
                gradients = differentiate(outputs, incoming, leaves, self.call.wanted, path)
            gradients = {index: copy_of(each) for index, each in gradients.items()}  # it may reuse a buffer
            changed = [i for i, each in enumerate(inputs) if incoming and relative_distance(each, values[i]) > 0]
        return KernelRun(kept, gradients, changed)

    def _backward_alone(self, outputs: list[Tensor], incoming: Gradients, dtype: torch.dtype) -> Gradients:
        """Autograd would cast the gradient back to the output's dtype, so the backward function is called directly."""
        context = outputs[next(iter(incoming))].grad_fn
        given = [
            fitted(incoming[i], each) if i in incoming else torch.zeros_like(each) for i, each in enumerate(outputs)
        ]
        wide = Path(dtype)
        with torch.no_grad(), devices.NO_AUTOCAST.entered():
            returned = context.apply(*(wide.convert(each, each.device) for each in given))  # type: ignore[union-attr]
        slots = zip(self.call.node.arguments[0], returned if isinstance(returned, tuple) else [returned], strict=False)
        return {slot.index: each for slot, each in slots if type(slot) is Slot and each is not None}

    def with_incoming(self, incoming: Gradients) -> "KernelProgram":
        return KernelProgram(replace(self.call, incoming=incoming, outgoing=None), self._sandbox)

    @property
    def drew(self) -> bool:
        return self._sandbox.drew
