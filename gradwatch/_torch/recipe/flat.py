"""The table of calls whose derivative is zero whatever their inputs' values."""

from typing import Any

from torch import Tensor

from gradwatch._torch.operators import argument
from gradwatch._torch.recording import Node

_STEPS = ("round", "floor", "ceil", "trunc", "fix", "sign", "sgn")
_ALONG = {
    "softmax": ((1, "dim"), -1),
    "log_softmax": ((1, "dim"), -1),
    "softmin": ((1, "dim"), -1),
    "gumbel_softmax": ((4, "dim"), -1),
    "normalize": ((2, "dim"), 1),
}
NAMES = {*_STEPS, *_ALONG, "cross_entropy", "layer_norm", "truediv", "div"}


def why_flat(node: Node, args: Any, kwargs: Any, inputs: list[Tensor]) -> str | None:
    name = node.operator.name
    first = inputs[0]
    if name in _STEPS and not first.is_complex():
        return "it is constant between its jumps. Give it a straight-through estimator"
    if name in _ALONG and first.dim():
        place, default = _ALONG[name]
        dim = argument(place, args, kwargs)
        dim = default if dim is None else dim
        if isinstance(dim, int) and first.shape[dim] == 1:
            return f"it normalizes a single value (dimension {dim} of {list(first.shape)}). Normalize before selecting"
    if name == "cross_entropy" and first.dim() > 1 and first.shape[1] == 1:
        return "it has a single class. Use binary_cross_entropy_with_logits"
    if name == "layer_norm" and list(argument((1, "normalized_shape"), args, kwargs)) == [1]:
        return "it normalizes a single feature. Leave it out"
    if name in ("truediv", "div") and len(inputs) == 2 and first.shape == inputs[1].shape and _is_own_sum(node):
        return f"it divides single values ({list(first.shape)}) by their own sums. Do not renormalize a single choice"
    return None


def _is_own_sum(node: Node) -> bool:
    if len(node.sources) != 2 or not node.sources[1]:
        return False
    total = node.sources[1][0]
    if total.operator.name == "add" and len(total.sources) == 1 and total.sources[0]:  # an epsilon
        total = total.sources[0][0]
    return total.operator.name == "sum" and total.sources == node.sources[:1]
