"""`gradwatch.compare`: where two runs first differ by more than rounding. It reads traces, and knows no framework."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from statistics import median

from gradwatch._compare.alignment import Alignment, align
from gradwatch._compare.judge import FEW_BUCKETS, Judge, Place
from gradwatch._compare.result import RunComparison, describe_distance, label
from gradwatch._compare.settings import different_settings
from gradwatch._core.records import list_names
from gradwatch._core.summary import counted
from gradwatch._core.trace import Trace
from gradwatch._numerics.sketch import VALUES_PER_BUCKET
from gradwatch._numerics.tolerances import FLOAT32_UNIT, precision_name
from gradwatch._reporting import traces
from gradwatch._reporting.folders import Location, open_folder
from gradwatch._reporting.run_report import find_runs

__all__ = ["RunComparison", "compare"]

APART = 0.5  # beyond this, the two runs have taken other steps, and their next gradients differ for that reason


def compare(a: Location, b: Location) -> RunComparison:
    """Each is a run's log directory, as a path or a URL. Raises ValueError for one that holds no readable trace."""
    runs = str(open_folder(a)), str(open_folder(b))
    ours, theirs = _traces_at(a), _traces_at(b)
    results = [_compare(runs, ours[step], theirs[step]) for step in ours if step in theirs]
    if not results:
        starts = [", ".join(map(str, each)) for each in (ours, theirs)]
        note = f"A was traced from step {starts[0]}, and B from step {starts[1]}. Start both from the same checkpoint."
        return RunComparison(runs, "incomparable", notes=[note])
    if unlike := next((each for each in results if each.verdict != "same"), None):
        return unlike
    notes = list(dict.fromkeys(note for each in results for note in each.notes))
    return replace(results[0], notes=notes, places=[place for each in results for place in each.places])


def _traces_at(location: Location) -> dict[int, Trace]:
    folder = open_folder(location)
    runs = [folder] if folder.exists() and traces.names_in(folder) else find_runs(folder)
    if len(runs) > 1:
        raise ValueError(f"{folder} holds {len(runs)} runs. Give one of them: {list_names(list(map(str, runs)), 5)}")
    if found := traces.read(runs[0]):
        return {trace.first_step: trace for trace in found}
    raise ValueError(
        f"{folder} has no trace. It is from an older gradwatch, ran with trace=False, or ended before an update. "
        "Run it again with `gradwatch run --steps 3`."
    )


def _compare(runs: tuple[str, str], a: Trace, b: Trace) -> RunComparison:
    if missing := a.missing_ranks or b.missing_ranks:
        side = "A" if a.missing_ranks else "B"
        note = f"The trace of {side} lacks {counted(missing, 'rank')}, which ended too early or came too late."
        return RunComparison(runs, "incomparable", notes=[note])
    alignment = align(a, b)
    if a.weights and b.weights and not alignment.parameters:
        note = "No weight of A is one of B's. Start both from the same weights."
        return RunComparison(runs, "incomparable", unaligned=alignment.unaligned, notes=[note])
    places, notes = _measure(a, b, alignment)
    first = next((each for each in places if each.differs), None)
    if first and first.stage == "weights" and not first.kind and _has_other_seed(a, alignment):
        position = places.index(first)
        first = places[position] = replace(first, kind="seeds")
    settings = different_settings(a, b, alignment, first)
    notes += _notes_on_places(places, first)
    notes += _notes_on_traces(a, b, alignment)
    notes += _notes_on_precision(a, b, places, first)
    return RunComparison(runs, _verdict(places, first), first, settings, alignment.unaligned, notes, places)


def _measure(a: Trace, b: Trace, alignment: Alignment) -> tuple[list[Place], list[str]]:
    """The places up to the first update that differs, and a note if rounding ends the comparison before that."""
    judge = Judge(a, b, alignment)
    places: list[Place] = []
    for index in range(min(len(a.updates), len(b.updates))):
        new = judge.places(index)
        places += new
        if any(each.differs for each in new):
            break
        apart = median([each.distance for each in new if each.stage == "update"] or [0.0])
        if apart > APART:
            note = (
                f"Rounding alone sets the updates of step {new[-1].step} {describe_distance(apart)} apart, so no later "
                "one is compared. Weights in 16 bits lose small steps, which can harm training."
            )
            return places, [note]
    return places, []


def _verdict(places: list[Place], first: Place | None) -> str:
    if first:
        return "incomparable" if first.kind == "masks" else "differs"
    has_gradients = any(each.stage == "gradient" and each.kind != "nonfinite" for each in places)
    return "same" if has_gradients else "incomparable"


def _has_other_seed(trace: Trace, alignment: Alignment) -> bool:
    matrices = [match for name, match in alignment.parameters.items() if len(trace.weights[name].shape) > 1]
    return sum(not match.agrees for match in matrices) > max(len(matrices) / 2, 1)


def _notes_on_places(places: list[Place], first: Place | None) -> Iterator[str]:
    for stage, what in (("data", "The inputs' hashes"), ("forward", "The values at {}"), ("loss", "The losses")):
        if harmless := [each for each in places if each.is_harmless and each.stage == stage]:
            names = list_names(list(dict.fromkeys(map(label, harmless))), 2)
            yield f"{what.format(names)} differ at step {harmless[0].step}, but what follows from them agrees."
    if first is None:
        for stage in ("data", "forward", "loss", "gradient", "update"):
            if not any(each.stage == stage for each in places):
                yield f"The stage {stage} was not compared, since the traces have nothing of it in common."
    if any(each.kind == "nonfinite" and not each.distance for each in places):
        yield "Where both runs have a NaN or an Inf, nothing was compared."


def _notes_on_precision(a: Trace, b: Trace, places: list[Place], first: Place | None) -> Iterator[str]:
    unit = max(update.unit for update in (*a.updates, *b.updates))
    if unit <= FLOAT32_UNIT:
        if first and first.stage in ("forward", "loss") and any(each.settings.get("compiled") for each in (a, b)):
            yield "An autocast block inside compiled code is not seen, and its rounding would read as a difference."
    elif first is None:
        yield f"Rounding to {precision_name(unit)} hides small differences. Run both in float32 to see more."
    elif first.stage == "gradient" and not first.kind and _magnifies_rounding(a, places):
        yield (
            f"In {precision_name(unit)}, rounding alone can do this to a small parameter's gradient, or to one behind "
            "batch normalisation of a few rows. Compare in float32, or see whether either run has an alert."
        )


def _magnifies_rounding(trace: Trace, places: list[Place]) -> bool:
    """Whether the gradients that differ are of the kinds in which rounding can be far larger than in the others."""
    if any("BatchNorm" in str(settings.get("class")) for settings in trace.modules.values()):
        return True
    names = [each.name for each in places if each.stage == "gradient" and each.differs and each.name]
    return all(prod(trace.weights[name].shape) < FEW_BUCKETS * VALUES_PER_BUCKET for name in names)


def _notes_on_traces(a: Trace, b: Trace, alignment: Alignment) -> Iterator[str]:
    matches = alignment.parameters.items()
    if renamed := [f"{name} as {match.other}" for name, match in matches if name != match.other]:
        yield f"Aligned by their weights: {list_names(renamed, 2)}."
    if transposed := [name for name, match in matches if match.is_transposed]:
        yield f"Transposed in B, so only the norms of weights and gradients were compared: {list_names(transposed, 2)}."
    for side, trace in (("A", a), ("B", b)):
        if trace.settings.get("compiled"):
            yield f"{side} ran compiled code, whose inside is not traced. Run it uncompiled to name a module in there."
        if trace.settings.get("rank") is not None:  # only Gluon's traces have it
            yield f"{side} is one worker of a distributed job, and its trace holds only that worker's share."
        if any(update.is_cut_short for update in trace.updates):
            yield f"{side} calls so many modules that only the first were traced."
        if unread := list(dict.fromkeys(name for update in trace.updates for name in update.unread)):
            yield f"In {side}, the gradient of {list_names(unread)} could not be read."
