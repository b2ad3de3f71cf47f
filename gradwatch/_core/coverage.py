"""Derives coverage from a step's verdicts. Nothing else decides what is covered."""

from collections.abc import Collection, Sequence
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


@dataclass(frozen=True)
class Coverage:
    covered: int
    uncovered: list[Skipped]
    smallest_errors: dict[str, float] = field(default_factory=dict)
    """By precision, the smallest relative error that would have shown on the way to every covered parameter."""

    @property
    def total(self) -> int:
        return self.covered + sum(len(each.parameters) for each in self.uncovered)

    @property
    def share(self) -> float:
        return self.covered / max(self.total, 1)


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
    return Coverage(len(covered), uncovered, smallest)


def _too_coarse(verdict: Passed) -> str:
    place = f" in {verdict.detail}" if verdict.detail else ""
    remedy = "Try it in float32." if verdict.unit > FLOAT32_UNIT else "Try it on another batch."
    return f"rounding{place} is so large that an error of {COARSEST:.0%} would not show. {remedy}"
