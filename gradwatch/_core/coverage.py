"""Derives coverage from the checks' verdicts. Nothing else decides what is covered."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gradwatch._core.options import Options
from gradwatch._core.records import NOT_SELECTED, Skipped
from gradwatch._numerics.tolerances import COARSEST, FLOAT32_UNIT, precision_name
from gradwatch._numerics.verdict import Passed, Unchecked, Verdict

INDEPENDENT_PATHS = ("float64", "cpu", "finite_difference")
"""The others share kernels with training."""
_LIMITING_PATHS = (*INDEPENDENT_PATHS, "eager")  # compiled code is checked through its eager run
_NOT_INDEPENDENT = 'the chosen paths share kernels with training. Add "float64" to paths=, or use the default.'
_NOT_REACHED = "no check reached them; the notices say why."
_BETWEEN_CHECKS = "they trained only on steps that were not checked. Raise budget=, or set every_n_steps=1 for a while."
MOST_GRAPHS = 32


@dataclass(frozen=True)
class Coverage:
    """That of one check."""

    covered: Sequence[str]
    uncovered: list[Skipped]
    smallest_errors: dict[str, float] = field(default_factory=dict)
    """By precision, the smallest relative error that would have shown on the way to every covered parameter."""
    graph: Hashable = None
    """The same for checks whose backward passes had the same kinds of operators."""

    @property
    def total(self) -> int:
        return len(self.covered) + sum(len(each.parameters) for each in self.uncovered)

    @property
    def share(self) -> float:
        return len(self.covered) / max(self.total, 1)


def coverage_of(
    verdicts: Sequence[Verdict], options: Options, trained: Sequence[str], selected: Collection[str] | None
) -> Coverage:
    """A parameter is covered if an independent path reached it, and nothing on its way was unchecked or blind."""
    unchecked = [each for each in verdicts if isinstance(each, Unchecked)]
    compared = [each for each in verdicts if not isinstance(each, Unchecked) and each.path in _LIMITING_PATHS]
    reached = {each.parameter for each in compared if each.path in INDEPENDENT_PATHS}
    limits = [each for each in compared if isinstance(each, Passed) and not each.advisory]
    reasons = {each.parameter: _too_coarse(each) for each in limits if each.blind}
    reasons |= {name: each.reason for each in unchecked for name in each.parameters}
    otherwise = next((each.reason for each in unchecked if not each.parameters), _NOT_REACHED)
    chosen = set(trained if selected is None else selected)
    missing: dict[str, list[str]] = {}
    covered = set()
    for name in trained:
        if name not in chosen:
            missing.setdefault(NOT_SELECTED, []).append(name)
        elif not (options.paths == "auto" or any(map(options.wants, INDEPENDENT_PATHS))):
            missing.setdefault(_NOT_INDEPENDENT, []).append(name)
        elif name in reasons or name not in reached:
            missing.setdefault(reasons.get(name, otherwise), []).append(name)
        else:
            covered.add(name)
    smallest: dict[str, float] = {}
    for each in limits:
        # A formula is tested in float64, whatever training uses.
        if each.parameter in covered and (each.unit >= FLOAT32_UNIT or each.path != "finite_difference"):
            precision = precision_name(each.unit)
            smallest[precision] = max(smallest.get(precision, 0.0), each.allowance)
    uncovered = [Skipped(reason, None, tuple(names)) for reason, names in missing.items()]
    return Coverage([name for name in trained if name in covered], uncovered, smallest)


def _too_coarse(verdict: Passed) -> str:
    place = f" in {verdict.detail}" if verdict.detail else ""
    remedy = "Try it in float32." if verdict.unit > FLOAT32_UNIT else "Try it on another batch."
    return f"rounding{place} is so large that an error of {COARSEST:.0%} would not show. {remedy}"


class RunCoverage:
    """Of all the parameters that have trained, on checked steps or not.

    One is covered once a check has covered it, unless it also trains through another graph in which none has.
    """

    def __init__(self, options: Options) -> None:
        self.why_unchecked = _BETWEEN_CHECKS
        self._options = options
        self._trained: dict[str, str | None] = {}
        """With the reason to give until a check reaches it, if one is known."""
        self._covered: dict[Hashable, set[str]] = {}
        self._gaps: dict[Hashable, dict[str, str]] = {}

    def note_trained(self, names: Iterable[str]) -> None:
        for name in names:
            self._trained.setdefault(name, None)

    def note_unchecked(self, names: Iterable[str], reason: str) -> None:
        """For parameters whose update was to be checked, and could not be."""
        self._trained.update(dict.fromkeys(names, reason))

    def add(self, coverages: Sequence[Coverage]) -> None:
        """Those of one update. A gap on any rank is a gap."""
        graph = coverages[0].graph
        if graph not in self._covered and len(self._covered) >= MOST_GRAPHS:
            graph = None
        gaps = {name: gap.reason for each in coverages for gap in each.uncovered for name in gap.parameters}
        covered = [name for each in coverages for name in each.covered if name not in gaps]
        self.note_trained([*covered, *gaps])
        self._covered.setdefault(graph, set()).update(covered)
        gaps = {**self._gaps.get(graph, {}), **gaps}
        self._gaps[graph] = {name: reason for name, reason in gaps.items() if name not in self._covered[graph]}

    def restore(self, covered: Sequence[str], missing: Mapping[str, Sequence[str]]) -> None:
        self.note_trained(covered)
        self._covered.setdefault("before the resume", set()).update(covered)
        for reason, names in missing.items():
            self.note_unchecked(names, reason)

    def so_far(self) -> Coverage:
        gaps = {name: reason for of_graph in self._gaps.values() for name, reason in of_graph.items()}
        compared = set[str]().union(*self._covered.values())
        covered = []
        missing: dict[str, list[str]] = {}
        for name, known_reason in self._trained.items():
            if name in compared and name not in gaps:
                covered.append(name)
            elif not self._options.selects(name):
                missing.setdefault(NOT_SELECTED, []).append(name)
            else:
                missing.setdefault(gaps.get(name) or known_reason or self.why_unchecked, []).append(name)
        return Coverage(covered, [Skipped(reason, None, tuple(names)) for reason, names in missing.items()])
