"""What `gradwatch.compare` returns, and its words."""

from dataclasses import asdict, dataclass, field
from itertools import groupby
from statistics import median_high
from typing import Any

from gradwatch._compare.judge import STAGES, Place
from gradwatch._compare.settings import DifferentSetting
from gradwatch._core.causes import percent
from gradwatch._core.records import in_columns, list_names
from gradwatch._core.summary import counted
from gradwatch._reporting.text import printable, shortened

JSON_VERSION = 1
MOST_SETTINGS = 20
_PIN_SEEDS = "Seed the framework, NumPy and Python's random alike in both"
ADVICE = {
    "weights": "The runs start from other weights. Load one checkpoint in both, or look at this weight's initializer.",
    "seeds": f"Most weights differ, as with another seed or another order of draws. {_PIN_SEEDS}, or load one "
    "checkpoint.",
    "shape": "It has {a:.0f} values in A and {b:.0f} in B.",
    "edited": "It changed otherwise since the last update. Look for a clamp, an average or a load.",
    "by_hand": "Its gradient agrees, and the loop's own update of it does not. Look at the rate and the formula.",
    "data": (
        f"The model was given other data. {_PIN_SEEDS}, pin the loader's order and augmentation, and keep the "
        "rows of all ranks and micro-batches together, and their padding, the same."
    ),
    "forward": "All that ran before agrees, so look at this module's own code and settings.",
    "input": "The {label} differs and all that ran before agrees, so look at the code that computes it.",
    "one_draws": "Only one run draws random numbers here. Look at dropout, and at train and eval mode.",
    "masks": (
        "Both runs draw random numbers here, such as dropout masks, and not the same ones. Set dropout to 0 in both, "
        "or keep the seed, device, precision, compilation and micro-batches alike."
    ),
    "loss": "The loss is {a:.6g} in A and {b:.6g} in B. Look at its formula, its targets and what it is divided by.",
    "factor": (
        "The loss agrees, but B's gradients are {b:.4g} times A's. Look at clipping, and at how they are summed "
        "over ranks and micro-batches."
    ),
    "gradient": (
        "Its size is {a:.3g} in A and {b:.3g} in B, and the gradients nearer the loss agree. Look for a detach, "
        "a frozen weight or a wrong backward pass just after it."
    ),
    "update": (
        "Its gradient agrees, and its step in B is {ratio:.4g} times as large. Look at the optimizer's settings "
        "and state, and at the schedule."
    ),
    "nonfinite": "One run has a NaN or an Inf here. If a loss scaler skipped this update, lower its initial scale.",
}


@dataclass(frozen=True)
class Hidden:
    """How large a difference in one stage would have passed as rounding, over all its places and steps."""

    typical: float
    most: float
    at: str
    unseen: list[str]
    """Where it is 100% or more, as in a gradient that is zero in truth. The figures are for the others, if any."""

    @classmethod
    def among(cls, places: list[Place]) -> "Hidden":
        unseen = list(dict.fromkeys(label(each) for each in places if each.could_hide >= 1))
        others = [each for each in places if label(each) not in unseen] or places
        worst = max(others, key=lambda each: each.could_hide)
        return cls(median_high(each.could_hide for each in others), worst.could_hide, label(worst), unseen)

    def __str__(self) -> str:
        typical, most = describe_distance(self.typical), describe_distance(self.most)
        text = most if typical == most else f"typically {typical}, at worst {most} ({self.at})"
        if self.unseen and self.most < 1:
            text += f"; 100% or more in {list_names(self.unseen, 2)}"
        return text


@dataclass(frozen=True, repr=False)
class RunComparison:
    """Where two runs first differ by more than rounding. docs/compare.md describes the fields."""

    runs: tuple[str, str]
    verdict: str
    first: Place | None = None
    settings: list[DifferentSetting] = field(default_factory=list)
    unaligned: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    notes: list[str] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    """All that was measured, up to the end of the first update that differs."""

    @property
    def headline(self) -> str:
        if first := self.first:
            start = "The runs first differ at" if self.verdict == "differs" else "The runs cannot be compared past"
            where = f"{first.stage} of {first.name}" if first.name else first.stage
            return f"{start} step {first.step}: {where}"
        if self.verdict == "incomparable":
            return "The runs cannot be compared"
        steps = sorted({each.step for each in self.places})
        noun = "steps" if len(steps) > 1 else "step"
        return f"The runs are the same up to rounding at {noun} {', '.join(map(str, steps))}"

    @property
    def could_hide(self) -> dict[str, Hidden]:
        """By stage. It is empty unless the verdict is `same`."""
        if self.verdict != "same":
            return {}
        # A common factor is seen far more sharply than a change to one gradient.
        measured = [each for each in self.places if each.kind not in ("factor", "nonfinite")]
        by_stage = {stage: [each for each in measured if each.stage == stage] for stage in STAGES}
        return {stage: Hidden.among(places) for stage, places in by_stage.items() if places and stage != "data"}

    @property
    def explanation(self) -> list[str]:
        if hidden := self.could_hide:
            lines = [f"{stage}: {each}" for stage, each in hidden.items()]
            return ["A difference of up to this size could have passed as rounding:", *lines]
        first = self.first
        if first is None:
            return []
        a, b = first.sizes
        advice = ADVICE[first.kind or ("input" if first.is_input else first.stage)]
        lines = [advice.format(a=a, b=b, ratio=b / a if a else float("inf"), label=label(first))]
        if first.stage != "data":
            explained = describe_distance(first.explained)
            lines.append(f"distance {describe_distance(first.distance)}, where rounding explains up to {explained}")
        return lines + [f"in {side}: {each}" for side, each in zip("AB", first.locations, strict=True) if each]

    @property
    def remarks(self) -> list[str]:
        sides = zip("AB", self.unaligned, strict=True)
        return self.notes + [f"Not aligned, only in {side}: {list_names(names, 8)}." for side, names in sides if names]

    def stage_rows(self) -> list[list[str]]:
        """For each stage up to the first difference, the place that came nearest to being one."""
        rows = [["step", "stage", "compared", "distance", "rounding explains", "at"]]
        for (step, stage), group in groupby(self.places, lambda each: (each.step, each.stage)):
            places = list(group)
            is_last = any(each is self.first for each in places)
            nearest = max(places, key=lambda each: (not each.is_harmless, each.distance / (each.explained or 1)))
            shown = self.first if self.first and is_last else nearest
            numbers = [describe_distance(shown.distance), describe_distance(shown.explained)]
            if stage == "data":
                numbers = ["other rows" if shown.distance else "same rows", ""]
            where = label(shown) if shown.distance and stage not in ("data", "loss") else ""
            rows.append([str(step), stage, str(len(places)), *numbers, where])
            if is_last:
                break
        return rows if self.places else []

    def setting_rows(self) -> list[list[str]]:
        rows = [[each.name, _setting_text(each.a), _setting_text(each.b)] for each in self.settings]
        return [["setting", "A", "B"], *rows] if rows else []

    def as_json(self) -> dict[str, Any]:
        first = self.first and {
            **{key: getattr(self.first, key) for key in ("step", "stage", "name", "distance", "explained")},
            "location": self.first.locations[0] or self.first.locations[1],
            "locations": list(self.first.locations),
            "message": self.explanation[0],
        }
        return {
            "version": JSON_VERSION,
            "verdict": self.verdict,
            "first": first,
            "settings": [asdict(each) for each in self.settings],
            "unaligned": dict(zip("ab", self.unaligned, strict=True)),
            "notes": self.notes,
            "could_hide": {stage: asdict(each) for stage, each in self.could_hide.items()},
        }

    def __repr__(self) -> str:
        settings = _table(self.setting_rows()[: MOST_SETTINGS + 1])
        if len(self.settings) > MOST_SETTINGS:
            settings.append(f"and {counted(len(self.settings) - MOST_SETTINGS, 'more setting')}, which --json lists")
        blocks = [
            [f"A: {self.runs[0]}", f"B: {self.runs[1]}"],
            [self.headline, *(f"  {line}" for line in self.explanation)],
            _table(self.stage_rows()),
            settings,
            self.remarks,
        ]
        return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


def label(place: Place, side: int = 0) -> str:
    if place.labels:
        name = place.labels[side] or "the model"
        return f"input of {name}" if place.is_input else name
    return "a common factor" if place.kind == "factor" else f"the {place.stage}"


def describe_distance(distance: float) -> str:
    if distance > 2:  # no distance is larger
        return "anything"
    if distance >= 1e-4:
        return percent(distance)
    return f"{distance:.0e}" if distance else "0"


def _setting_text(value: object) -> str:
    return "none" if value is None else str(value)


def _table(rows: list[list[str]]) -> list[str]:
    return in_columns([[shortened(cell, 70) for cell in row] for row in rows])
