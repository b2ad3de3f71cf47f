"""Checkpoints of any make: does the recomputation reproduce the forward pass, and does the gradient get in at all?"""

import math
from collections.abc import Iterable, Iterator

from gradwatch._core.causes import shorten
from gradwatch._core.checks import Finding, Request, Result, unmeasured
from gradwatch._core.records import Notice, list_names
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.tolerances import FLOOR
from gradwatch._numerics.verdict import Fault
from gradwatch._torch.capture.window import Window
from gradwatch._torch.localize import bundle
from gradwatch._torch.localize.causes import cause_at, definition_lines
from gradwatch._torch.localize.reach import in_model_order, place_of
from gradwatch._torch.localize.recomputation import Mismatch, first_mismatch, is_checkpoint
from gradwatch._torch.recording import IN_CONTAINER, MOST_NEAREST, OUTSIDE, Edge, Kind, Leak, Node, Recording, ancestors

PATH = "finite_difference"
_INSIDE_CHECKPOINT = (
    "is computed inside it, where a reentrant checkpoint keeps no graph. Return it, or pass use_reentrant=False."
)


class RecomputationCheck:
    """The backward pass through the recomputed block is a recording of its own, and gets every check."""

    def run(self, recording: Recording, request: Request) -> Result:
        result = Result()
        for node in reversed(recording.nodes):
            live = recording.live[node]
            kernel = node.kernel
            if kernel and live.nested is not None and (mismatch := first_mismatch(kernel, live)):
                behind = [*kernel.hidden, *(name for source in node.sources for name in recording.nearest(source))]
                names = [name for name in dict.fromkeys(behind) if name in request.names or name == OUTSIDE]
                if names and mismatch.only_precision:
                    result.notices.append(_other_precision(node, mismatch, names))
                elif names and (kernel.hidden or is_checkpoint(kernel, live)):
                    faults = [Fault(name, PATH, mismatch.gap, allowance=FLOOR) for name in names]
                    cause = cause_at(node, [_describe(mismatch), *definition_lines(node)])
                    result.add(Result(list(faults), [Finding(in_model_order(recording, faults), cause)]))
        return result


def _place(mismatch: Mismatch) -> str:
    place = filter(None, [shorten(mismatch.site.location or ""), mismatch.site.module])
    return f"{mismatch.operator} ({', '.join(place)})"


def _describe(mismatch: Mismatch) -> str:
    return (
        f"recomputing the block gave {_place(mismatch)} another result than its first run did; the figures are that "
        "result's. Look there for dropout without its random state, another autocast, or state that has changed."
    )


def _other_precision(node: Node, mismatch: Mismatch, names: list[str]) -> Notice:
    text = (
        f"{node.operator.name} recomputes {_place(mismatch)} in another precision than its forward pass used, so the "
        "gradient belongs to slightly other values. Restore the autocast state in its backward."
    )
    return Notice(text, "precision_loss", names, key=f"recomputed {node.operator.name}")


class LeakCheck:
    """A tensor left a checkpoint, a Function or a compiled region without its graph, and the loss depends on it."""

    def run(self, recording: Recording, request: Request) -> Result:
        result = Result(notices=list(_lost_branches(recording, request)))
        regions = dict.fromkeys(leak.origin for node in recording.nodes for leak in node.leaks if leak.origin.region)
        for node in (*regions, *(each for each in recording.nodes if each.kernel)):
            for leak, borrower in node.borrowers.items():
                if node.region:
                    names = list(leak.weights)
                    path = "eager"
                    remedy = f"{node.region.mismatch}; it goes away on the eager path"
                elif maker := recording.live[node].remade.get(leak.place):
                    names = _weights_behind(recording, node, maker)
                    path = PATH
                    remedy = f"{place_of(maker)} {_INSIDE_CHECKPOINT}"
                else:
                    continue
                faults = unmeasured((name for name in names if name in request.names), "diverged", path)
                cause = cause_at(node, [f"{place_of(borrower)} uses a tensor from it that carries no gradient", remedy])
                result.findings.append(Finding(in_model_order(recording, faults), cause))
        return result


def _lost_branches(recording: Recording, request: Request) -> Iterator[Notice]:
    """Those that autograd cannot see through a Function, and that nobody has detached."""
    for node in recording.reached(request.names):
        if node.kernel is None or recording.live[node].nested is not None:  # that pass may have served it
            continue
        if node.kernel.strays:
            how = "computes with a tensor from a list, a dictionary or a closure. Pass it as an argument of its own"
            yield from _lost_branch(node, node.kernel.strays, how)
        if borrower := node.borrowers.get(Leak(node, IN_CONTAINER)):
            how = f"returns a tensor inside a container, which {place_of(borrower)} uses. Return it by itself"
            yield from _lost_branch(node, filter(None, node.sources), how)


def _lost_branch(node: Node, edges: Iterable[Edge], how: str) -> list[Notice]:
    names = [each.name for each in reversed(ancestors(edges)) if each.kind is Kind.LEAF and each.name][:MOST_NEAREST]
    text = (
        f"{list_names(names)} get no gradient through one branch of the model: {place_of(node)} {how}, or detach it "
        "if that is meant."
    )
    return [Notice(text, "no_gradient", names, key=f"lost branch {place_of(node)}")] if names else []


def _weights_behind(recording: Recording, checkpoint: Node, maker: Node) -> list[str]:
    inside = [each.name for each in ancestors([(maker, 0)]) if each.kind is Kind.LEAF and each.name]
    return inside or [name for source in checkpoint.sources for name in recording.nearest(source)]


class CutOffCheck:
    """A reentrant checkpoint whose inputs take no gradient is never differentiated, and nor are its parameters."""

    def run(self, window: Window, request: Request) -> Result:
        result = Result()
        for node in window.hidden:
            hidden = [name for name in (node.kernel.hidden if node.kernel else ()) if name in window.parameters]
            names = [name for name in hidden if name in request.names and name not in window.received]
            if names and window.received and not any(node.sources) and any(map(callable, node.arguments[0])):
                faults = [
                    Fault(name, PATH, Gap(0.0, math.nan, math.nan), kind="zero", persistent=True) for name in names
                ]
                detail = "none of its inputs takes a gradient, so its block gets none. Pass use_reentrant=False."
                result.findings.append(Finding(faults, cause_at(node, [detail], bundle.of_checkpoint())))
        return result
