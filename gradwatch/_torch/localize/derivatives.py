"""With a derivative inside the loss: which operator's higher derivative is wrong?"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from gradwatch._core.errors import attempt, foreign
from gradwatch._torch.recording import Call, Gradients, Kind, values_of
from gradwatch._torch.replay.evaluate import differentiate, evaluate, prepared
from gradwatch._torch.replay.formula import judge_formula
from gradwatch._torch.replay.paths import CPU, TRAINING, Path
from gradwatch._torch.tensors import is_finite, uniform


def first_wrong(derivative: Call, is_wrong: Callable[[Call, int], bool]) -> tuple[Call, int] | None:
    """The operator, and how often it is differentiated as part of the forward pass."""
    nodes = derivative.body.nodes if derivative.body else ()
    for order in range(1, 2 + sum(node.kind is Kind.DERIVATIVE for node in nodes)):
        for node in reversed(nodes):
            if node.kind is Kind.OPERATOR and node.inputs and not node.operator.moves:
                wanted = [index for index, source in enumerate(node.sources) if source]
                call = Call(node, values_of(node.inputs), values_of(node.outputs), {}, None, wanted, node.draws)
                if attempt(partial(is_wrong, call, order)):  # most operators have no such derivative at all
                    return call, order
    return None


def is_nonfinite(call: Call, order: int) -> bool:
    inputs = prepared(call.node, call.inputs, TRAINING)
    outputs = _derivative(call, order, TRAINING, inputs)
    if not is_finite(call.inputs):
        return False
    return not is_finite(differentiate(outputs, _weights(outputs), inputs, call.wanted).values())


def disagrees(call: Call, order: int) -> bool:
    function = partial(_derivative, call, order, CPU)
    inputs = prepared(call.node, call.inputs, CPU)
    return any(each.kind for each in judge_formula(function, inputs, call.wanted, _weights(function(inputs)), True))


def _weights(outputs: Sequence[Tensor]) -> Gradients:
    return {index: uniform(each, index).to(each.dtype) for index, each in enumerate(outputs)}


def _derivative(call: Call, order: int, path: Path, inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [inputs[index].requires_grad_() for index in call.wanted]
    outputs = evaluate(call, inputs, path)
    with foreign("its derivative"), torch.enable_grad():
        for _ in range(order):
            outputs = [each for each in outputs if each.requires_grad]
            factors = [weight * (1 + each) for weight, each in zip(_weights(outputs).values(), outputs, strict=True)]
            slopes = torch.autograd.grad(outputs, leaves, factors, create_graph=True, allow_unused=True)
            outputs = [each for each in slopes if each is not None]
    return outputs
