"""Runs a recorded kernel again: on copies, and with only training's device, dtype and strides."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradwatch._core.errors import NotCheckable, foreign
from gradwatch._torch import devices, private
from gradwatch._torch.recording import Call, Gradients, Slot
from gradwatch._torch.replay.evaluate import differentiate, fitted, prepared, run_body
from gradwatch._torch.replay.function import TensorFunction
from gradwatch._torch.replay.paths import FLOAT64, TRAINING, Path
from gradwatch._torch.replay.sandbox import Sandbox
from gradwatch._torch.tensors import copy_of, relative_distance, tensors_in


class OutOfTime(Exception):
    """Not a `NotCheckable`, which a test on the way may take for an answer."""


class KernelProgram:
    """The kernel itself on training's path, and its recorded body in float64."""

    def __init__(self, call: Call, sandbox: Sandbox, deadline: float = math.inf) -> None:
        """The sandbox must be `protecting` the model."""
        self.call = call
        self._sandbox = sandbox
        self._deadline = deadline
        self._has_generators = True

    def of_body(self, values: Sequence[Tensor], incoming: Gradients) -> tuple[list[Tensor | None], Gradients]:
        """The outputs and gradients of the forward pass's recording. No user code runs."""
        assert self.call.body is not None
        inputs = prepared(self.call.node, values, FLOAT64)
        outputs = run_body(self.call.body, inputs, FLOAT64)
        return outputs, differentiate(outputs, incoming, inputs, self.call.wanted)

    def as_function(self, wanted: Sequence[int]) -> TensorFunction:
        call = self.call
        node = self.call.node
        inputs = [each.to(home) for each, home in zip(call.inputs, node.devices, strict=True)]
        device = devices.for_float64(node.devices[wanted[0]])
        return TensorFunction(self._run_often, inputs, wanted, call.incoming, node.unit, device)

    def _run_often(self, values: Sequence[Tensor], incoming: Gradients) -> tuple[list[Tensor | None], Gradients]:
        """Following Python code is slow, so it is followed again only if an earlier run has shown a generator."""
        self._sandbox.follows = self._has_generators
        try:
            return self.run(values, incoming)
        finally:
            self._sandbox.follows = True

    def overwritten_inputs(self) -> list[int]:
        """Those that it writes to, in either pass."""
        after: list[Tensor] = []
        self.run(self.call.inputs, self.call.incoming, inputs_after=after)
        return [index for index, each in enumerate(after) if relative_distance(each, self.call.inputs[index]) > 0]

    def run(
        self,
        values: Sequence[Tensor],
        incoming: Gradients,
        fill: float | None = None,
        backward_dtype: torch.dtype | None = None,
        inputs_after: list[Tensor] | None = None,
    ) -> tuple[list[Tensor | None], Gradients]:
        """`fill` is put into the memory that it allocates. `backward_dtype` is for its incoming gradient alone."""
        node = self.call.node
        kernel = self.call.node.kernel
        sandbox = self._sandbox
        if kernel and kernel.is_graph and private.uses_cuda_graphs():
            raise NotCheckable("running a CUDA graph again would overwrite the live step's results.")
        if time.monotonic() > self._deadline:
            raise OutOfTime
        leaves = prepared(node, values, TRAINING)
        sandbox.stand_in = self._stand_in_for(leaves)
        sandbox.fill = fill
        sandbox.random_states = node.random_states
        sandbox.drew = False
        sandbox.device_modes = kernel.device_modes if kernel else []
        sandbox.refuses_pointers = backward_dtype is not None
        with sandbox.running(), foreign(f"running {node.operator.name} again"):
            if kernel and kernel.draws:
                sandbox.before_draw(devices.CPU)
            inputs = [each.clone() if kernel and kernel.dirty else each for each in leaves]
            args, kwargs = node.filled(inputs)
            with node.autocast.entered():
                outputs = tensors_in(node.function(*args, **kwargs))  # type: ignore[misc]
            kept: list[Tensor | None] = [copy_of(each) for each in outputs]
            incoming = {index: copy_of(gradient, outputs[index].device) for index, gradient in incoming.items()}
            if backward_dtype is not None:
                gradients = self._backward_alone(outputs, incoming, backward_dtype)
            else:
                gradients = differentiate(outputs, incoming, leaves, self.call.wanted)
            gradients = {index: copy_of(each) for index, each in gradients.items()}  # it may reuse a buffer
            if inputs_after is not None:  # before the sandbox undoes its writes
                inputs_after += map(copy_of, inputs)
        if incoming:
            self._has_generators = sandbox.has_found_generators
        return kept, gradients

    def _stand_in_for(self, leaves: list[Tensor]) -> Callable[[Tensor], Tensor] | None:
        """Where the kernel reaches one of its live inputs by itself, it must get this run's."""
        kernel = self.call.node.kernel
        if kernel is None:
            return None
        stand_ins = dict(zip(map(id, kernel.closure[::-1]), leaves[::-1], strict=False))
        for index, reference in kernel.originals.items():
            if (original := reference()) is not None:
                stand_ins[id(original)] = leaves[index]
        return (lambda tensor: stand_ins.get(id(tensor), tensor)) if stand_ins else None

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
        return KernelProgram(replace(self.call, incoming=incoming, outgoing=None), self._sandbox, self._deadline)

    @property
    def drew(self) -> bool:
        return self._sandbox.drew
