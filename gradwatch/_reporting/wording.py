"""The sentences that the dashboard, the report and the page share."""

from collections.abc import Sequence

from gradwatch._core.causes import FLOAT16_REMEDY
from gradwatch._core.records import list_names
from gradwatch._core.summary import Summary, Suspicion, Uncovered, counted
from gradwatch._reporting.bundles import REPRODUCE
from gradwatch._reporting.grouping import AlertGroup

_SYMPTOMS = {
    "nonfinite": "NaN or Inf",
    "sign_flip": "flipped sign",
    "scale": "wrong scale",
    "zero": "zero gradient",
    "diverged": "wrong direction",
}
_BY_PATH = {
    "update": (
        "The gradient is not at fault: the optimizer's step is. Try it without fused= and foreach=, on contiguous "
        "parameters, and check any state that was loaded from a checkpoint."
    ),
    "reduction": (
        "Check that every rank calls the wrapped model, and not its .module, and that the last backward of a step is "
        "outside no_sync()."
    ),
    "accumulation": "Compare how the micro-batches are scaled and summed with one large batch.",
    "reference": "The two loss functions have different gradients. Check each one's terms, detach() calls and masks.",
}


def tone(summary: Summary) -> str:
    if summary.alert_count:
        return "bad"
    return "good" if summary.verdict == "healthy" and not summary.doubts else "doubtful"


def headline(summary: Summary, causes: Sequence[AlertGroup]) -> str:
    if summary.verdict == "alerts":
        wrong = "updates" if causes and all(cause.paths == ["update"] for cause in causes) else "gradients"
        return f"Wrong {wrong}" + (f", first at step {causes[0].first_step}" if causes else "")
    if not summary.checked_steps:  # which is what the last reservation says
        return "; ".join(["Nothing was checked", *summary.reservations[:-1], *summary.doubts])
    reasons = "; ".join([*summary.doubts, *summary.reservations])
    return f"No alert, but {reasons}" if reasons else "Healthy"


def key_facts(summary: Summary, causes: Sequence[AlertGroup]) -> list[str]:
    """For a place with room for only a few lines."""
    facts = [f"{summary.checked_steps:,} of {summary.steps:,} steps checked, coverage {summary.coverage_text}"]
    if causes:
        facts = [first_cause(causes), list_names(causes[0].parameters, 1), *facts, *summary.doubts]
    return facts


def caveats(summary: Summary) -> list[str]:
    lines = []
    if not summary.finished:
        lines.append("The run has not closed: it is still going, or was killed. The totals may lag behind.")
    if summary.crash:
        lines.append(f"The run ended with {summary.crash}, so this covers only the steps before that.")
    if summary.write_failure:
        lines.append(f"Findings may be missing from this folder ({summary.write_failure}). See the job's own log.")
    if summary.unchecked_optimizers:
        lines.append(f"Stepped, but had no update checked: {list_names(summary.unchecked_optimizers, 8)}.")
    if not (summary.checked_steps or summary.alert_count):
        reason = "The reasons follow." if summary.notices or summary.uncovered else "No check has come to an end."
        lines.append(f"No gradient was compared, so this says nothing about their health. {reason}")
    return lines


def gaps(summary: Summary) -> list[Uncovered]:
    """The rows of a table of what was not covered: parameters, and then hand-written backwards."""
    if not (names := summary.unchecked_backwards):
        return summary.uncovered
    return [*summary.uncovered, Uncovered(reason=summary.gaps[-1], parameters=names, count=len(names))]


def title(cause: AlertGroup) -> str:
    is_update = cause.paths == ["update"]
    where = cause.operation or ("the optimizer's update" if is_update else None)
    symptoms = _SYMPTOMS | {"zero": "no movement"} if is_update else _SYMPTOMS
    text = ", ".join(symptoms.get(kind, kind) for kind in cause.kinds) + (f" in {where}" if where else "")
    return text[:1].upper() + text[1:]


def first_cause(causes: Sequence[AlertGroup]) -> str:
    first = causes[0]
    more = f" (the first of {len(causes)} causes)" if len(causes) > 1 else ""
    return ", ".join(filter(None, [title(first), _file_and_line(first)])) + more


def place(cause: AlertGroup) -> str:
    if cause.operation and cause.location:
        return f"{cause.operation}, {_file_and_line(cause)}"
    return " in ".join(filter(None, [cause.operation, cause.module]))


def _file_and_line(cause: AlertGroup) -> str | None:
    return cause.location and cause.location.rpartition("/")[2]


def evidence(cause: AlertGroup) -> list[str]:
    return [line.strip() for line in cause.message.split("\n") if not line.strip().startswith(REPRODUCE)]


def reproduction(cause: AlertGroup) -> str | None:
    last = cause.message.rpartition("\n")[2].strip()
    return last.removeprefix(REPRODUCE) if last.startswith(REPRODUCE) else None


def next_step(cause: AlertGroup) -> str:
    if cause.persistent is False:
        return (
            f"A repeat did not show it. Run the job on other hardware than that of rank {cause.ranks[0]}; if it comes "
            "back, look for a race or uninitialised memory."
        )
    if FLOAT16_REMEDY in cause.message:
        return f"The gradient is not at fault: float16 is too narrow for this optimizer. {FLOAT16_REMEDY}"
    if cause.paths[0] in _BY_PATH and (not cause.operation or cause.paths[0] == "update"):
        return _BY_PATH[cause.paths[0]]
    if cause.kinds == ["nonfinite"]:
        where = f"the inputs of {cause.operation}" if cause.operation else f"the batch of step {cause.first_step}"
        return (
            f"Look at {where} for a NaN, an overflow, or a zero under a division, log or root. Meanwhile, "
            'on_alert={"nonfinite": "skip"} drops such updates.'
        )
    if cause.operation:
        return (
            f"If {cause.operation} is your own, correct its backward. Otherwise compute it another way, or in another "
            "version of its library, and tell its maintainers."
        )
    return (
        f"No operator was singled out. Start with what uses the output of {cause.module or cause.parameters[0]}, and "
        'run gradwatch.check(..., paths="all") on one batch.'
    )


def occurrence(suspicion: Suspicion) -> str:
    when = "" if suspicion["step"] is None else f"at step {suspicion['step']}"
    if suspicion["count"] <= 1:
        return when
    times = counted(suspicion["count"], "time")
    return f"{times}, first {when}" if when else times
