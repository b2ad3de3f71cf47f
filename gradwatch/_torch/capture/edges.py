"""Which recorded node each tensor came from."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor, nn
from torch.autograd.graph import Node as AutogradNode
from torch.utils.weak import WeakIdKeyDictionary

from gradwatch._torch import private
from gradwatch._torch.capture.intercept import is_in_compiled_code
from gradwatch._torch.engines import table
from gradwatch._torch.model import Model
from gradwatch._torch.operators import Operator, named
from gradwatch._torch.recording import Edge, Kind, Node, Recording
from gradwatch._torch.tensors import is_inexact, tensors_in

AutogradEdge = tuple[AutogradNode, int]

_UNSEEN = (
    "their gradient passes through code that gradwatch cannot record: another thread (as under DataParallel), a "
    "C++ extension with its own autograd, a tensor subclass, or a derivative by torch.func.vjp, "
    "forward mode, a vectorized jacobian or backward(create_graph=True). Wrapped in an autograd.Function or a "
    "torch.library operator, such code is checked."
)
_COMPILED_STEP = (
    "backward() is called inside torch.compile, where only the graphs of a backend such as inductor or aot_eager can "
    "be followed. Compile the model or the loss, and call backward() outside."
)
_EARLIER = "their gradient passes through a tensor that was computed before the check began."


class Edges(Protocol):
    def of(self, tensor: Tensor) -> Edge | None:
        """None for a constant."""

    def mark(self, tensor: Tensor, edge: Edge) -> bool:
        """False if no gradient is followed through this tensor, or it is an input that was passed on unchanged."""


class AutogradEdges:
    """Marks are kept on autograd's own nodes, so a forward pass that is dropped takes its recording with it."""

    def __init__(self, model: Model, view_of: Callable[[Tensor, Tensor], Edge]) -> None:
        """`view_of` records a view of a base that has been written to since the view was made."""
        self._model = model
        self._view_of = weakref.WeakMethod(view_of)
        self._key = object()
        self._base_key = object()
        # By `id`, since `swap_tensors` refuses a tensor that has a weak reference. A graph keeps its leaves alive, so
        # an id is reused only where no gradient can come any more.
        self._leaves: dict[int, Node] = {}
        self._names: dict[int, tuple[Tensor, str | None]] = {}
        self._read_names()
        self._first_counts: dict[int, int] = {}
        self._updated: set[Node] = set()

    def begin(self) -> None:
        """As the recorder opens on this thread."""
        self._first_counts.setdefault(threading.get_ident(), private.autograd_node_count())

    def note_update(self, parameters: Iterable[Tensor]) -> None:
        self._updated.update(map(self.leaf, parameters))

    def began_earlier(self, recording: Recording, outer: Recording | None) -> bool:
        """Not once the parameter has been updated: a tensor that outlasts that will be there at every step.

        `outer` is the pass in whose unrecorded part this one runs, as that of a reentrant checkpoint does.
        """
        names = recording.parameters if outer and _earlier_in(outer) else recording.behind(_earlier_in(recording))
        return any(recording.parameters[name] not in self._updated for name in names)

    def name(self, leaf: Tensor, name: str | None) -> None:
        self._names[id(leaf)] = leaf, name  # holding it keeps the id its own
        if node := self._leaves.get(id(leaf)):
            node.name = name

    def _read_names(self) -> None:
        for name, parameter in self._model.parameters().items():
            self.name(parameter, name)

    def leaf(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._leaves:
            self.name_newcomers([tensor])
            _, name = self._names.get(id(tensor), (None, None))
            self._leaves[id(tensor)] = Node(Kind.LEAF, Operator("leaf"), name=name)
        return self._leaves[id(tensor)]

    def name_pieces(self, flat: Tensor, pieces: Sequence[Tensor]) -> None:
        """FSDP1 splits its flat parameter before each forward pass, and the pieces are the model's parameters."""
        names = table.names_in_flat(flat, self._model.module_names())
        for name, piece in zip(names, table.pieces_of_flat(flat, pieces), strict=True):
            if piece.grad_fn:
                node = Node(Kind.LEAF, Operator("leaf"), name=name, value=piece.detach())
                self._add(piece.grad_fn, piece.output_nr, (node, 0))

    def name_newcomers(self, leaves: Iterable[Tensor]) -> None:
        """FSDP, lazy modules and the user bring in parameters as the step goes."""
        if any(isinstance(each, nn.Parameter) and id(each) not in self._names for each in leaves):
            self._read_names()

    def marks_on(self, function: AutogradNode) -> Sequence[tuple[int, Edge]]:
        """By output number. A compiled region's mark follows that of its last graph."""
        if isinstance(leaf := getattr(function, "variable", None), Tensor):
            return [(0, (self.leaf(leaf), 0))]
        return private.notes_on(function).get(self._key, ())  # type: ignore[no-any-return]

    def at(self, function: AutogradNode, number: int) -> list[Edge]:
        return [edge for marked, edge in self.marks_on(function) if marked == number]

    def of(self, tensor: Tensor) -> Edge | None:
        if not tensor.requires_grad:
            return None
        if (function := tensor.grad_fn) is None:
            return self.leaf(tensor), 0
        if marks := self.at(function, tensor.output_nr):
            return marks[-1]
        base = private.base_of(tensor)
        view_of = self._view_of()
        if view_of and base is not None and base.dtype == tensor.dtype and function.name() == "AsStridedBackward0":
            return view_of(tensor, base)
        return self.of_autograd(function, tensor.output_nr)

    def of_autograd(self, function: AutogradNode, number: int) -> Edge:
        if marks := self.at(function, number):
            return marks[-1]
        if viewed := private.notes_on(function).get(self._base_key):
            self._add(function, number, viewed)
            edge = Node(Kind.OPERATOR, named("view"), viewed[0].site, [viewed]), 0
        elif function.name() == private.FSDP_IDENTITY:  # it runs unseen inside a block that was compiled in place
            passed = self.of_autograd(*function.next_functions[number])  # type: ignore[arg-type]
            edge = Node(Kind.OPERATOR, named("view"), passed[0].site, [passed]), 0
        else:
            sources = self.frontier([(function, number)])
            unseen = _COMPILED_STEP if is_in_compiled_code() else _UNSEEN
            reason = _EARLIER if self._is_earlier(function, [node for node, _ in sources]) else unseen
            edge = Node(Kind.UNRECORDED, Operator(function.name()), sources=list(sources), name=reason), 0
        self._add(function, number, edge)
        return edge

    def _is_earlier(self, function: AutogradNode, behind: list[Node]) -> bool:
        """Each thread counts its own nodes, so a low number also needs nothing newer behind it."""
        if private.nodes_made_before(function) >= self._first_counts.get(threading.get_ident(), 0):
            return False
        if not all(node.kind is Kind.LEAF or node.name == _EARLIER for node in behind):
            return False
        parameters = {node for node in behind if node.name}
        return not (parameters and parameters <= self._updated)

    def mark(self, tensor: Tensor, edge: Edge, over: int | None = None) -> bool:
        """`over` lets it cover the marks of nodes from that order on."""
        function = tensor.grad_fn
        number = tensor.output_nr
        if function is None or any(over is None or node.order < over for node, _ in self.at(function, number)):
            return False
        self._add(function, number, edge)
        # `linear` returns a view of a result that no one else sees. A write to the view sends the gradient around it.
        base = private.base_of(tensor)
        if base is None or base.grad_fn is None or base.numel() != tensor.numel():
            return True
        if base.is_contiguous() and tensor.is_contiguous() and not self.marks_on(base.grad_fn):
            private.notes_on(base.grad_fn).setdefault(self._base_key, edge)
            edge[0].shapes[edge[1]] = tensor.shape
        return True

    def mark_context(self, context: AutogradNode, result: Any, node: Node) -> list[bool]:
        """Autograd numbers all that a Function returns, and follows the tensors that are not inside a container."""
        marked: list[bool] = []
        for number, item in enumerate(result if isinstance(result, tuple) else [result]):
            is_followed = isinstance(item, Tensor) and is_inexact(item)
            if is_followed:
                self._add(context, number, (node, len(marked)))
            marked += [is_followed for _ in tensors_in(item)]
        return marked

    def _add(self, function: AutogradNode, number: int, edge: Edge) -> None:
        private.notes_on(function).setdefault(self._key, []).append((number, edge))

    def frontier(self, starts: Iterable[AutogradEdge], before: float = float("inf")) -> list[Edge]:
        """The leaves, and the marks of nodes older than `before`, that gradient from these edges meets first."""
        stack: list[Any] = list(starts)
        seen: set[AutogradNode] = set()
        found: dict[Edge, None] = {}
        while stack:
            function, number = stack.pop()
            if function is None:
                continue
            marks = [edge for edge in self.at(function, number) if edge[0].order < before or edge[0].kind is Kind.LEAF]
            if marks:
                found[marks[-1]] = None
            elif function not in seen:
                seen.add(function)
                stack += function.next_functions
        return list(found)


class BodyEdges:
    """Inside a Function's forward pass, where autograd is off."""

    def __init__(self, view_of: Callable[[Tensor, Tensor], Edge]) -> None:
        self._marks = WeakIdKeyDictionary()
        self._view_of = weakref.WeakMethod(view_of)

    def of(self, tensor: Tensor) -> Edge | None:
        edge, version = self._marks.get(tensor, (None, None))
        base = private.base_of(tensor)
        view_of = self._view_of()
        stale = version != private.version(tensor)
        if view_of and stale and base is not None and base in self._marks and base.dtype == tensor.dtype:
            return view_of(tensor, base)
        return edge  # type: ignore[no-any-return]

    def mark(self, tensor: Tensor, edge: Edge) -> bool:
        if is_inexact(tensor):
            self._marks[tensor] = edge, private.version(tensor)
        return is_inexact(tensor)


def _earlier_in(recording: Recording) -> list[Node]:
    return [node for node in recording.nodes if node.kind is Kind.UNRECORDED and node.name == _EARLIER]


def walk(starts: Iterable[AutogradNode | None]) -> Iterator[AutogradNode]:
    stack = list(starts)
    seen = set()
    while stack:
        if (function := stack.pop()) is not None and function not in seen:
            seen.add(function)
            yield function
            stack += [following for following, _ in function.next_functions]


def leaves_among(functions: Iterable[AutogradNode]) -> list[Tensor]:
    """The tensors whose gradients these nodes accumulate."""
    variables = (getattr(function, "variable", None) for function in functions)
    return [each for each in variables if isinstance(each, Tensor)]


def autograd_edges(tensors: Iterable[Tensor]) -> list[AutogradEdge]:
    return [(tensor.grad_fn, tensor.output_nr) for tensor in tensors if tensor.grad_fn is not None]
