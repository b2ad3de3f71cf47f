"""Notes the collectives that the script applies to tensors with a gradient, behind autograd's back."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwatch._torch.capture.nodes import Nodes
from gradwatch._torch.distributed.crossings import Unseen
from gradwatch._torch.distributed.terms import placements_of
from gradwatch._torch.localize.causes import cause_at
from gradwatch._torch.operators import Operator
from gradwatch._torch.recording import Kind, Leak, Node, Recording
from gradwatch._torch.tensors import address, is_ordinary, tensors_in

_GATHERS = ("all_gather", "all_gather_into_tensor", "all_gather_single")
_ADVICE = (
    "autograd does not see this collective, so no gradient comes back through it from the other ranks. Use the one in "
    "torch.distributed.nn.functional"
)


class UnseenCollectives:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._calls: list[tuple[Node, bool]] = []
        """Each with whether it takes a mean."""
        self._reduced: set[int] = set()
        self.are_losses_pooled = False

    def note(self, operator: Operator, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if operator.name != "all_reduce" and operator.name not in _GATHERS:
            return
        target, *others = inspect.signature(function).bind(*args, **kwargs).arguments.values()
        source = target if operator.name == "all_reduce" else others[0]
        reduction = kwargs.get("op", args[1] if len(args) > 1 and source is target else dist.ReduceOp.SUM)
        if not is_ordinary(source) or not source.is_floating_point():
            return
        if source is target and address(source) in self._nodes.scalars:
            self.are_losses_pooled |= not source.requires_grad  # through a detached alias, for the log
            self._reduced.add(address(source))
        is_linear = reduction in (dist.ReduceOp.SUM, dist.ReduceOp.AVG)
        if torch.is_grad_enabled() and source.grad_fn is not None and is_linear:
            node = self._nodes.new(Kind.UNRECORDED, operator)
            node.sources = [self._nodes.autograd.of(source)]
            self._calls.append((node, reduction == dist.ReduceOp.AVG))
            if source is not target:
                self._nodes.leaks.mark(tensors_in(target), [Leak(node)])

    def note_roots(self, roots: Sequence[Tensor]) -> None:
        for root in roots:
            is_part = not all(each.is_replicate() for each in placements_of(root))
            is_coarse = root.numel() == 1 and root.element_size() < 4  # other losses round to the same number
            self.are_losses_pooled |= is_part or is_coarse or address(root) in self._reduced

    def found_in(self, recording: Recording) -> Iterator[tuple[Hashable, Unseen]]:
        """Those whose result went into the loss, and not only into a log."""
        for node, averages in self._calls:
            (source,) = node.sources
            if source is None or source[0] not in recording.live:
                continue
            later = (each for each in recording.nodes if each.order > node.order and source in each.sources)
            is_used = bool(node.borrowers) if node.operator.name in _GATHERS else any(later)
            if is_used:
                unseen = Unseen(averages, recording.nearest(source), cause_at(node, [_ADVICE]))
                yield (node.operator.name, node.site.location), unseen
