"""What a run without alerts has ruled out, stage by stage, and what it has not."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gradwatch._core.options import Options
from gradwatch._numerics.verdict import Compared, Passed

RULED_OUT = ""
"""In a table of what was examined, where any other text says why a fault could not be looked for."""
UNSEEN = (
    "No check can see wrong labels, preprocessing or hyperparameters, a model other than the one that you meant, or a "
    "fault that comes only between checks. Nor can one see a wrong result that no gradient passes through, as in a "
    "frozen encoder, or the arithmetic of a wrapper around the optimizer."
)
COMPARE = "If it trains worse than another run does, `gradwatch compare A B` shows where the two first differ."
_ONE_PROCESS = "no other rank"
_NO_RESUME = "no resume"
_SILENCED = "ignore= silences it"
_NOT_RUN = "no such check ran"


class Mistake(NamedTuple):
    key: str
    words: str
    otherwise: str | None = _NOT_RUN
    """The reason, if no check has given one. None for a caveat, which is listed only where a check gives a reason."""
    suspicions: tuple[str, ...] = ()
    """Those that show it, beside the one that its key names."""


STAGES = {
    "data": [
        Mistake("same_data", "ranks with identical inputs", _ONE_PROCESS),
        Mistake("repeated_data", "a resume that replays identical inputs", _NO_RESUME),
        Mistake("short_replay", "a short replay", None),
    ],
    "objective": [
        Mistake("future_leak", "a position that sees its target"),
        Mistake("label_shift", "shifted labels"),
        Mistake("terms", "a term of the loss without a gradient", suspicions=("no_gradient",)),
        Mistake("train_mode", "a lost train mode"),
        Mistake("nonfinite_loss", "a loss that is not finite"),
    ],
    "kernels": [
        Mistake("kernels", "a wrong gradient in what was covered", suspicions=("altered_gradient", "precision_loss")),
        Mistake("nonfinite", "a gradient that is not finite"),
        Mistake("every_call", "a kernel that is wrong only in some layers", None),
        Mistake("additions", "autograd's own additions, where branches meet", None),
    ],
    "reduction": [
        Mistake("reduction", "replicas whose gradients differ", _ONE_PROCESS),
        Mistake("applied", "an applied gradient that is not the slope of the loss", "no engine or other rank"),
        Mistake("common_factor", "a wrong factor on all gradients", None),
        Mistake("dtensor_rules", "a wrong rule in DTensor", None),
        Mistake("whole_norm", "the norm of the whole gradient", None),
    ],
    "update": [
        Mistake(
            "update",
            "a step of the sampled weights that differs in float64",
            suspicions=("lost_update", "stepped_twice", "stale_gradient"),
        ),
        Mistake("optimizer_formula", "a wrong formula in the optimizer", None),
        Mistake("edits", "a wrong edit of .grad", None),
        Mistake("schedule", "a schedule that does not fit the run", "no scheduler with a length"),
    ],
    "resume": [Mistake("resume", "state that did not come back", _NO_RESUME)],
}


class Stage(NamedTuple):
    name: str
    ruled_out: list[str]
    suspected: list[str]
    """The suspicions' codes."""
    not_examined: dict[str, list[str]]
    """By reason."""

    @property
    def caveats(self) -> list[str]:
        suspected = [f"Suspected: {', '.join(self.suspected)}."] if self.suspected else []
        left = "; ".join(f"{', '.join(each)} ({reason})" for reason, each in self.not_examined.items())
        return [*suspected, f"Not checked: {left}."] if left else suspected

    def __str__(self) -> str:
        ruled_out = [f"Ruled out: {'; '.join(self.ruled_out)}."] if self.ruled_out else []
        return " ".join([f"{self.name}:", *ruled_out, *self.caveats])


def stages_of(examined: Mapping[str, str], suspicions: Collection[str]) -> list[Stage]:
    stages = []
    for name, mistakes in STAGES.items():
        stage = Stage(name, [], [], {})
        stages.append(stage)
        for mistake in mistakes:
            if codes := [code for code in (mistake.key, *mistake.suspicions) if code in suspicions]:
                stage.suspected.extend(codes)
            elif reason := examined.get(mistake.key, mistake.otherwise):
                stage.not_examined.setdefault(reason, []).append(mistake.words)
            elif mistake.otherwise is not None:
                stage.ruled_out.append(mistake.words)
    return stages


def caveats_in(examined: Mapping[str, str]) -> list[str]:
    """For a single check, which lists no stages."""
    caveats = (mistake for each in STAGES.values() for mistake in each if mistake.otherwise is None)
    return [f"not checked: {each.words} ({examined[each.key]})" for each in caveats if examined.get(each.key)]


def in_words(stages: Sequence[Stage]) -> list[str]:
    return [*map(str, stages), UNSEEN, COMPARE]


def shown_by(verdicts: Sequence[Compared], ranks: int) -> dict[str, str]:
    """What one step's comparisons rule out, if none of them gives an alert."""
    paths = {each.path for each in verdicts if isinstance(each, Passed) and not each.blind}
    keys = paths & {"update", "applied"}
    if paths - {"update"}:
        keys |= {"kernels", "nonfinite", "reduction"} if ranks > 1 else {"kernels", "nonfinite"}
    return dict.fromkeys(sorted(keys), RULED_OUT)


def without_silenced(examined: Mapping[str, str], options: Options) -> dict[str, str]:
    mistakes = (mistake for each in STAGES.values() for mistake in each)
    return {**examined, **{each.key: _SILENCED for each in mistakes if options.ignores(each.key, *each.suspicions)}}


def note_examined(table: dict[str, str], news: Mapping[str, str]) -> None:
    """What one check has ruled out stays so, though a later one cannot look for it."""
    table.update({key: reason for key, reason in news.items() if table.get(key) != RULED_OUT})
