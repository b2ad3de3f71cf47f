"""One check: a backend feeds it trials and causes, and it turns them into a report."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from gradwatch import differences
from gradwatch.causes import SENTINEL, Cause, describe_error, explanation, headline, percent
from gradwatch.gap import Gap, norm
from gradwatch.memory import NeedsOperators
from gradwatch.options import Options
from gradwatch.outputs.bundles import Bundles
from gradwatch.records import Alert, Kind, NotCheckable, Notice, Report, Skipped
from gradwatch.verdict import Explained, Trial, Verdict, judge

NOTEWORTHY_PRECISION_LOSS = 0.1
ONLY_ROUNDING = 10  # such an error means a gradient that is nearly zero in truth
RARE_CHECKS = 50  # costly paths under "auto" run at the first check and then once in this many


@dataclass
class History:
    """What one run's checks pass on to the next."""

    checks: int = 0
    explained: Explained = field(default_factory=Explained)
    bundles: Bundles | None = None


@dataclass(frozen=True)
class Findings:
    """What an examination leaves. In a distributed run it travels between ranks."""

    step: int
    coverage: float | None
    """None if no check was planned, and the sentinel's finding is all there is."""
    verdicts: list[Verdict]
    alerts: list[Alert]
    notices: dict[str, str]


class Examination:
    def __init__(
        self, options: Options, history: History, step: int, names: Sequence[str], rank: int | None = None
    ) -> None:
        """`names` are the parameters to compare: selected by `params`, and trainable at this step."""
        self.options, self.step, self.names = options, step, list(names)
        self.verdicts: list[Verdict] = []
        self.alerts: list[Alert] = []
        self.notices: dict[str, Notice] = {}
        self.skipped: list[Skipped] = []
        self.full_names: dict[str, str] = {}
        """For the report's comparisons, so that they can be looked up in `named_parameters()` of a wrapped model."""
        self.needs_operators = False
        self.takes_rare_paths = options.paths == "auto" and history.checks % RARE_CHECKS == 0
        self._history, self._rank = history, rank
        self._accounted: set[str] = set()
        self._covered: set[str] = set()
        self._without_gradient: set[str] = set()

    def wants(self, path: str) -> bool:
        """Whether the options ask for this path on its own. Under "auto", backends make one combined pass."""
        if path == "reference":
            return self.options.reference is not None
        return self.options.paths == "all" or path in self.options.named_paths

    def pending(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """The faults among `verdicts` that have no cause yet."""
        return [verdict for verdict in verdicts if verdict.kind and verdict.parameter not in self._accounted]

    def judge(self, trial: Trial, names: Sequence[str] | None = None, covers: bool = True) -> list[Verdict]:
        """Compares the parameters, and returns the new faults. Pass them on to `blame`.

        A reference that shares most of training's faults is worth running, but never `covers` a parameter.
        """
        names = self.names if names is None else names
        verdicts = judge(trial, names, self._history.explained)
        self.verdicts += verdicts
        self._covered.update(verdict.parameter for verdict in verdicts if covers and not verdict.blind)
        unjudged = set(names).difference(verdict.parameter for verdict in verdicts)
        broken = tuple(n for n in names if n in unjudged and not math.isfinite(norm(trial.reference.get(n))))
        self._without_gradient |= unjudged.difference(broken)
        if broken:
            self.skip("that path gave NaN or Inf where training did not", trial.path, broken)
        self._note_precision_loss(verdicts)
        return self.pending(verdicts)

    def differentiate(self, objective: differences.Objective, names: Sequence[str] | None = None) -> list[Verdict]:
        """The same for finite differences. Parameters that already have a cause are left out."""
        names = self.unaccounted(self.names if names is None else names)
        if not names:
            return []
        return self.adopt(differences.differentiate(objective, names))

    def unaccounted(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in self._accounted]

    def adopt(self, outcome: differences.Outcome) -> list[Verdict]:
        self.verdicts += outcome.verdicts
        if outcome.inconclusive:
            self.skip("the loss is too rough or too flat around these weights for any step size", differences.PATH)
        if outcome.truncated:
            self.skip("the search stopped at the first wrong parameters; narrow it with params=", differences.PATH)
        return self.pending(outcome.verdicts)

    def unmeasured(self, names: Sequence[str], kind: Kind = "nonfinite", path: str = SENTINEL) -> list[Verdict]:
        """Faults that were found without a comparison, by default the sentinel's. Pass them on to `blame`."""
        unknown = Gap(math.nan, math.nan, math.nan)
        return self.pending([Verdict(name, path, unknown, 0.0, 0.0, kind) for name in names])

    def blame(self, faults: Sequence[Verdict], cause: Cause) -> None:
        """Raises one alert for each fault, all under one cause, the one nearest that cause first."""
        faults = self.pending(faults)
        self._accounted.update(fault.parameter for fault in faults)
        faults = _nearest_first([f for f in faults if not self.options.ignores(f.parameter, cause.operation)], cause)
        if not faults:
            return
        bundles = self._history.bundles
        footer = bundles.write(cause, self.step, self._rank) if bundles else []

        def message(fault: Verdict) -> str:
            lines = [headline(self.step, self._rank, fault), *explanation(cause, fault, len(faults) - 1), *footer]
            return "\n  ".join(lines)

        if cause.deliberate and not self.options.strict:
            silencer = cause.operation or faults[0].parameter
            advice = f'If that is intended, pass ignore={silencer!r}. To make it an alert, pass paths="all".'
            self.notice(f"{message(faults[0])}\n  {advice}", key=f"deliberate {silencer} {cause.location}")
            return
        for fault in faults:
            assert fault.kind is not None
            place = cause.operation, cause.module, cause.location
            details = fault.kind, self.step, fault.parameter, fault.path, message(fault)
            self.alerts.append(Alert(*details, *place, self._rank or 0, fault.persistent))

    def dismiss(self, faults: Sequence[Verdict]) -> None:
        """For faults that another alert already stands for."""
        self._accounted.update(fault.parameter for fault in faults)

    def withdraw(self, faults: Sequence[Verdict]) -> None:
        """For faults that turned out to be the reference's."""
        self.verdicts[:] = [verdict for verdict in self.verdicts if not any(verdict is fault for fault in faults)]

    def notice(self, text: str, key: str | None = None) -> None:
        """Notices with the same key, by default their text, are said once in a run."""
        self.notices.setdefault(key or text, Notice(text))

    def skip(self, reason: str, path: str | None = None, parameters: Sequence[str] = ()) -> None:
        self.skipped.append(Skipped(reason, path, tuple(parameters)))

    @contextmanager
    def attempt(self, path: str | None = None) -> Iterator[None]:
        """Turns a failure into a skip, so that the other paths and training go on."""
        try:
            yield
        except NotCheckable as reason:
            self.needs_operators |= isinstance(reason, NeedsOperators) and path in (None, "float64")
            self.skip(str(reason), path)
        except Exception as error:
            self.needs_operators |= _is_out_of_memory(error) and path in (None, "float64")
            self.skip(f"the replay failed with {describe_error(error)}. {_remedy(error)}", path)

    @property
    def coverage(self) -> float:
        """The share of gradients that were compared sharply enough to show a flipped sign."""
        wanted = set(self.names) - (self._without_gradient - self._covered)
        return len(self._covered) / len(wanted) if wanted else 0.0

    def findings(self) -> Findings:
        skips = {f"{each.path} {each.reason[:30]}": str(each) for each in self.skipped}
        coverage = self.coverage if self.names else None
        return Findings(self.step, coverage, self.verdicts, self.alerts, {**self.notices, **skips})

    def report(self) -> Report:
        comparisons = [
            replace(verdict.comparison, parameter=self.full_names.get(verdict.parameter, verdict.parameter))
            for verdict in self.verdicts
        ]
        return Report(comparisons, list(self.alerts), list(self.notices.values()), list(self.skipped))

    def _note_precision_loss(self, verdicts: Sequence[Verdict]) -> None:
        lossy = [v for v in verdicts if v.precision_loss and NOTEWORTHY_PRECISION_LOSS < v.gap.error < ONLY_ROUNDING]
        if lossy:
            worst = max(lossy, key=lambda verdict: verdict.gap.error)
            self.notice(
                f"step {self.step}: rounding moves the gradient of {worst.parameter} by {percent(worst.gap.error)}, "
                f"and {len(lossy)} in all by over {percent(NOTEWORTHY_PRECISION_LOSS)}. "
                "This is precision loss, from 16 bits or a saturated sigmoid, tanh or softmax. If training suffers, "
                "widen those layers or use a loss that takes logits.",
                key="precision loss",
            )


def _nearest_first(faults: list[Verdict], cause: Cause) -> list[Verdict]:
    """Faults come in the model's order, and a wrong gradient spreads towards the input: the last layer leads."""
    owners = [fault.parameter.rpartition(".")[0] for fault in faults]
    nearest = cause.module if cause.module in owners else next(reversed(owners), None)
    return [fault for _, fault in sorted(zip(owners, faults, strict=True), key=lambda pair: pair[0] != nearest)]


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(words in str(error) for words in ("out of memory", "allocate memory"))


def _remedy(error: Exception) -> str:
    text = str(error).lower()
    if _is_out_of_memory(error):
        return "Free some memory, or use a smaller batch."
    if "double" in text or "float64" in text:
        return 'If an operator has no float64 kernel, paths=["native"] checks at training precision.'
    return "If the step has a side effect that cannot run twice, guard it with gradwatch.is_replaying()."
