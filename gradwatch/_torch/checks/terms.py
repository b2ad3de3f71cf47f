"""`no_gradient` for the loss's terms: one that is a constant, and one that an operator cuts off from some weights."""

from collections.abc import Hashable, Iterator

from gradwatch._core.checks import Request, Result
from gradwatch._core.records import Notice, list_names
from gradwatch._core.stages import RULED_OUT
from gradwatch._torch.recipe.cuts import DERIVATIVE, SUMS, Term
from gradwatch._torch.recipe.flat import NAMES
from gradwatch._torch.recipe.objective import Objective
from gradwatch._torch.recipe.wording import place_of
from gradwatch._torch.recording import Kind, Node, Recording, all_sources

_LINEAR = (*SUMS, "neg", "sum", "mean")
_SCALINGS = ("mul", "truediv", "div")


class TermCheck:
    def __init__(self) -> None:
        self._is_flat: dict[Hashable, bool] = {}
        """By line, in every call so far. A dimension of one may come with a single batch."""

    def run(self, recording: Recording, request: Request) -> Result:
        objective = recording.objective
        if objective is None or recording.enclosing or not recording.parameters:
            return Result()
        if objective.failures:
            return Result(notices=objective.failures)
        sums, terms = _decompose(recording)
        flat = self._always_flat(recording, objective, needs_repeat=request.is_budgeted)
        notices = [*_constant_terms(objective, sums, terms), *_flat_operators(recording, flat, terms)]
        is_whole = all(term.kind is Kind.OPERATOR for term in terms)
        reason = RULED_OUT if is_whole else "the loss is put together in compiled or hand-written code"
        return Result(notices=notices, examined={"terms": reason})

    def _always_flat(self, recording: Recording, objective: Objective, needs_repeat: bool) -> dict[Node, str]:
        known = set(self._is_flat)
        nodes = [node for node in recording.nodes if node.operator.name in NAMES and recording.live[node].reached]
        for node in nodes:
            self._is_flat[node.signature] = self._is_flat.get(node.signature, True) and node in objective.flat
        nodes = [node for node in nodes if node.signature in known or not needs_repeat]
        return {node: objective.flat[node] for node in nodes if self._is_flat[node.signature]}


def _flat_operators(recording: Recording, flat: dict[Node, str], terms: list[Node]) -> Iterator[Notice]:
    """One beside which a term reaches the same weights in another way, as in sign(x) * abs(x), does no harm."""
    if not flat:
        return
    around = {leaf: 1 << index for index, leaf in enumerate(recording.leaves)}
    for node in recording.nodes:
        around.setdefault(node, 0)
        beside = all_sources(node)
        if node in flat:  # a layer norm still trains its bias
            beside = beside[1:] if node.operator.name == "layer_norm" else []
        for source, _ in beside:
            around[node] |= around.get(source, 0)
    lost = 0
    for term in terms:
        lost |= recording.upstream[term] & ~around[term]
    for node in {each.signature: each for each in flat}.values():
        if names := recording.names(recording.upstream[node] & lost)[::-1]:
            text = (
                f"{node.operator.name} ({place_of(node.site)}) gets a gradient and always passes on zero, so the loss "
                f"behind it does not train {list_names(names)}: {flat[node]}."
            )
            yield Notice(text, "no_gradient", names, key=f"flat {node.site.location}")


def _decompose(recording: Recording) -> tuple[list[Node], list[Node]]:
    """The sums and scalings that end in the loss, and the terms that enter them."""
    found = {node for node, _ in recording.roots}
    sums: list[Node] = []
    terms: list[Node] = []
    for node in reversed(recording.nodes):
        if node not in found:
            continue
        sources = [source[0] for source in node.sources if source]
        name = node.operator.name
        if name in _LINEAR or node.operator.cast or (name in _SCALINGS and len(sources) == 1):
            sums.append(node)
            found.update(sources)
        else:
            terms.append(node)
    return sums, terms


def _constant_terms(objective: Objective, sums: list[Node], terms: list[Node]) -> Iterator[Notice]:
    constants = {node: term for node in sums if (term := objective.cuts.terms.get(node))}
    orders = {node.order for node in (*sums, *terms)}
    # A constant that is made from the loss itself changes its value on purpose, as in x + (y - x).detach().
    if any(cut.near & orders for term in constants.values() for cut in term.cuts):
        return
    for node, term in constants.items():
        if not any(cut.is_target for cut in term.cuts) and float(term.value):
            yield _constant(node, term)


def _constant(node: Node, term: Term) -> Notice:
    cut = term.cuts[0]
    remedy = "Pass create_graph=True" if cut.how == DERIVATIVE else "Compute it with gradients, or leave it out"
    text = (
        f"a term of the loss ({place_of(node.site)}; its size is {float(term.value):.3g}) was computed from trainable "
        f"weights and carries no gradient, so it only changes the printed loss. It lost its gradient in {cut.how} "
        f"({place_of(cut.site)}). {remedy}."
    )
    return Notice(text, "no_gradient", key=f"constant term {node.site.location}")
