"""Questions about an autograd graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge


def node_of(root: Any) -> Node | None:
    """`root` is a tensor or a GradientEdge."""
    if isinstance(root, Tensor):
        return get_gradient_edge(root).node if root.requires_grad else None
    node: Node = root.node
    return node


def notes_on(node: Node) -> dict[str, Any]:
    """Autograd's place for annotations. Its type stub calls the attribute a method."""
    return cast(dict[str, Any], node.metadata)


def walk(starts: Iterable[Node | None], stops: Callable[[Node, int], object] | None = None) -> Iterator[Node]:
    """Every node that gradient flows to from `starts`, except along the edges for which `stops` is true."""
    stack, seen = list(starts), set()
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            stack.extend(
                after for after, number in node.next_functions if after and not (stops and stops(after, number))
            )


def leaves(nodes: Iterable[Node]) -> list[Tensor]:
    return [leaf for node in nodes if isinstance(leaf := getattr(node, "variable", None), Tensor)]
