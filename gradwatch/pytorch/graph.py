"""Questions about an autograd graph."""

from collections.abc import Container, Iterable, Iterator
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


def walk(starts: Iterable[Node | None], stop_at: Container[Node] = ()) -> Iterator[Node]:
    """Every node that gradient flows to from `starts` without passing a node in `stop_at`."""
    stack, seen = list(starts), set()
    while stack:
        node = stack.pop()
        if node is not None and node not in seen and node not in stop_at:
            seen.add(node)
            yield node
            stack.extend(following for following, _ in node.next_functions)


def leaves(nodes: Iterable[Node]) -> list[Tensor]:
    return [leaf for node in nodes if isinstance(leaf := getattr(node, "variable", None), Tensor)]
