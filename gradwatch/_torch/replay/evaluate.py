"""Runs one recorded operator, or a body of them, on a path."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from gradwatch._core.errors import NotCheckable, foreign
from gradwatch._torch import devices, operators
from gradwatch._torch.capture.draws import ReuseDraws
from gradwatch._torch.recording import Body, Call, Edge, Gradients, Kind, Node, values_of
from gradwatch._torch.replay.formulas import FORMULAS, with_defaults
from gradwatch._torch.replay.paths import CPU, Path
from gradwatch._torch.tensors import map_leaves, tensors_in, uniform


def path_for(node: Node, path: Path) -> Path:
    """No vendor library has a float64 kernel on the CPU, so that is how one is bypassed without its flag."""
    bypasses = path.native and path.dtype != torch.float64 and node.operator.vendor
    return CPU if bypasses else path


def prepared(node: Node, values: Sequence[Tensor], path: Path) -> list[Tensor]:
    """Fresh leaves for the node's inputs."""
    inputs = [path.convert(value, home) for value, home in zip(values, node.devices, strict=True)]
    return [each.requires_grad_() if source else each for each, source in zip(inputs, node.sources, strict=False)]


def evaluate(call: Call, inputs: Sequence[Tensor], path: Path) -> list[Tensor]:
    node = call.node
    inputs = list(inputs)
    with foreign(node.operator.name), torch.enable_grad():
        if node.kind is Kind.DERIVATIVE:
            return _derivative(call, inputs, path)
        if node.view and call.whole:
            base = inputs[0].new_empty_strided(inputs[0].shape, node.view.base_strides).copy_(inputs[0])
            inputs = [base, *inputs[1:], base.as_strided(*node.view[1:])]
        elif node.written is not None:
            inputs[node.written] = inputs[node.written].clone()
        autocast = node.autocast if path.dtype is None else devices.NO_AUTOCAST
        with (
            autocast.entered(),
            ReuseDraws(call.draws) if call.draws and not node.hides_draws else nullcontext(),
        ):
            result = _apply(call, inputs, path)
        outputs = tensors_in(result) if node.written is None else [inputs[node.written]]
        if node.operator.ambiguous and len(outputs) == len(call.outputs):
            return list(map(_with_recorded_signs, outputs, call.outputs))
        return outputs


def _with_recorded_signs(vectors: Tensor, recorded: Tensor | None) -> Tensor:
    """An eigenvector or a singular vector is as right with the other sign. They are the columns, or else the rows."""
    if recorded is None or vectors.dim() < 2 or not vectors.is_floating_point() or vectors.shape != recorded.shape:
        return vectors
    products = vectors.detach() * recorded.to(vectors.device).to(vectors.dtype)
    sums = [products.sum(dim, keepdim=True) for dim in (-2, -1)]
    agreement = max(sums, key=lambda each: float(each.abs().sum()))
    return vectors * torch.where(agreement < 0, -1, 1)


def _apply(call: Call, inputs: list[Tensor], path: Path) -> Any:
    node = call.node
    operator = call.node.operator
    args, kwargs = node.filled(inputs, call.arguments)
    function: Any = FORMULAS.get(operator.name, node.function) if path.native else node.function
    if node.hides_draws:
        args, kwargs = operators.without_dropout(operator, args, kwargs)
    elif call.draws is None and operators.may_draw(operator, args, kwargs):
        raise NotCheckable(f"the random draws of {operator.name} were not recorded.")
    if operator.name in ("detach", "data"):  # inside a kernel, where it cuts nothing
        return args[0]
    if path.dtype is not None or path.cpu:
        if operator.cast:
            return args[0].clone()
        args, kwargs = map_leaves(lambda each: _on_path(each, path, inputs[0].device), (args, kwargs))
        kwargs = with_defaults(operator.name, args, kwargs, node.unit)
    if isinstance(out := kwargs.get("out"), Tensor):  # autograd refuses `out=`, which is common inside kernels
        return out.copy_(function(*args, **{key: value for key, value in kwargs.items() if key != "out"}))
    result = function(*args, **kwargs)
    if operator.dim and path.dtype is not None and len(call.outputs) == 2 and args[0].dim():
        return _with_recorded_choice(call, args, kwargs, result)
    return result


def _on_path(value: Any, path: Path, device: torch.device) -> Any:
    if isinstance(value, torch.dtype):
        return path.widen(value)
    return device if isinstance(value, torch.device) else value


def _with_recorded_choice(call: Call, args: Any, kwargs: Any, result: Any) -> Any:
    """Each dtype and device breaks ties in its own way, and 16-bit scores tie often."""
    place = call.node.operator.dim
    indices = call.outputs[1]
    if place is None or indices is None or indices.shape != result[1].shape:
        return result
    dim = operators.argument(place, args, kwargs, -1)
    indices = indices.to(result[1].device)
    values = args[0].gather(dim, indices if indices.dim() == args[0].dim() else indices.unsqueeze(dim))
    values = values.reshape(indices.shape)
    # After a re-roll the recorded choice is no longer a tie, and the operator's own is right.
    return (values, indices) if torch.equal(values, result[0]) else result


def run_body(body: Body, inputs: Sequence[Tensor], path: Path) -> list[Tensor | None]:
    """Each operator continues from the one before, so the outputs can be differentiated by the inputs."""
    values: dict[Edge | None, Tensor] = {edge: each for edge, each in zip(body.inputs, inputs, strict=True) if edge}
    for node in body.nodes:
        if node.inputs is None:
            raise NotCheckable("its recording is no longer whole.")
        given = zip(node.sources, node.inputs, node.devices, strict=True)
        operands = [values[edge] if edge in values else path.convert(kept.tensor, home) for edge, kept, home in given]  # type: ignore[union-attr]
        call = Call(node, [], values_of(node.outputs), {}, None, [], node.draws, node.body)
        values.update({(node, index): output for index, output in enumerate(evaluate(call, operands, path))})
    return [values.get(edge) if edge else None for edge in body.outputs]


def _derivative(call: Call, inputs: list[Tensor], path: Path) -> list[Tensor]:
    assert call.body is not None
    inputs = [each if each.requires_grad else each.detach().requires_grad_() for each in inputs]
    (roots, factors, targets), _ = call.node.filled(run_body(call.body, inputs, path))
    factors = [factor.to(root.device).to(root.dtype) for factor, root in zip(factors, roots, strict=True)]
    return tensors_in(torch.autograd.grad(roots, targets, factors, create_graph=True, allow_unused=True))


def differentiate(
    outputs: Sequence[Tensor | None], incoming: Gradients, inputs: Sequence[Tensor], wanted: Sequence[int]
) -> Gradients:
    """The gradients of  sum_i <incoming[i], outputs[i]>  by the wanted inputs."""
    given = [(outputs[index], gradient) for index, gradient in incoming.items()]
    pairs = [(output, gradient) for output, gradient in given if output is not None and output.requires_grad]
    if not pairs or not wanted:
        return {}
    with foreign("its backward pass"), devices.NO_AUTOCAST.entered():
        roots = [root for root, _ in pairs]
        factors = [fitted(factor, root) for root, factor in pairs]
        gradients = torch.autograd.grad(roots, [inputs[index] for index in wanted], factors, allow_unused=True)
    return {index: gradient for index, gradient in zip(wanted, gradients, strict=True) if gradient is not None}


def fitted(gradient: Tensor, output: Tensor) -> Tensor:
    """A corner whose output is not a part of the whole call's gets a random gradient."""
    if gradient.shape != output.shape:
        return uniform(output, "incoming").to(output.dtype)
    if gradient.is_cpu:  # float64 is narrowed and widened on the host, since MPS has none
        return gradient.to(output.dtype).to(output.device)
    return gradient.to(output.device).to(output.dtype)
