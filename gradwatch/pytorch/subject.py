"""Decides how far a replay can be trusted to stand for the live step."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from gradwatch.examination import Examination
from gradwatch.gap import Gap
from gradwatch.pytorch.replay import RecordedStep
from gradwatch.pytorch.routes import FUSED_DROPOUT, TRAINING
from gradwatch.pytorch.snapshot import equal
from gradwatch.pytorch.trials import Flat, Subject, flatten
from gradwatch.pytorch.window import Window
from gradwatch.records import NotCheckable, list_names
from gradwatch.verdict import FLOOR

SAME_MASKS = 1e-4  # two losses further apart than this may come from different dropout masks


def loss_gap(one: Sequence[Tensor], other: Sequence[Tensor]) -> float:
    """The largest relative difference; zero only if they are equal to the bit, or both not finite."""
    if [each.shape for each in one] != [each.shape for each in other]:
        return math.inf
    pairs = (pair for pair in zip(one, other, strict=True) if not equal(*pair))
    return max(
        (Gap.between(*(flatten(each).nan_to_num(0, 0, 0) for each in pair)).error for pair in pairs), default=0.0
    )


def establish(step: RecordedStep, window: Window, examination: Examination) -> tuple[Subject, Subject]:
    """Returns the live step, and the subject that references are compared with. Mostly they are one."""
    live = Subject(step, live=window.gradients, untaped=window.compiled)
    twin_gap = loss_gap(live.twin.losses, step.losses)
    if twin_gap and (repeat_gap := loss_gap(live.repeat.losses, step.losses)):
        live = _without_exact_repeat(live, step, repeat_gap, examination)
    elif twin_gap:
        live = live.observing(live.live, untaped=True)
    if window.outside and live.live is not None:
        live = _without_outside_gradient(live, examination)
    drew_otherwise = live.twin.stream_position != step.entries[-1].forward.stream_position
    if window.compiled and (drew_otherwise or (live.tape.draws.values and twin_gap > SAME_MASKS)):
        examination.notice(
            "compiled code draws its own dropout masks, so the step is checked in eager mode, and the compiled "
            "gradient only against a repeat. To compare the two, compile with options={'fallback_random': True}."
        )
        subject = live.observing(None, untaped=False)
    else:
        subject = live
    if subject.tape.draws.hidden:
        examination.notice(
            "a fused attention or recurrent kernel hides its dropout mask, so those layers are checked without "
            "dropout, and the live gradient only against a repeat."
        )
        subject = Subject(step, replace(TRAINING, muted=FUSED_DROPOUT))
    return live, subject


def _without_exact_repeat(live: Subject, step: RecordedStep, gap: float, examination: Examination) -> Subject:
    if gap > max(8 * live.unit, SAME_MASKS):
        raise NotCheckable(
            "a replay gives another loss than the live step did. Either the step depends on something that cannot "
            "be rewound (the clock, a file, a counter outside the model), or the live forward pass was faulty. "
            "Keep such state on the model or in the batch."
        )
    if loss_gap(step.run(live.setup(TRAINING)).losses, live.repeat.losses):
        return live.observing(live.live, untaped=True)  # kernels that add up in any order; re-rolls measure them
    examination.notice(
        "replays give a slightly different loss than the live step did, so they are checked in its place: "
        "a fault that does not repeat would be missed."
    )
    return live.observing(None, live.untaped)


def _without_outside_gradient(live: Subject, examination: Examination) -> Subject:
    leaves, repeated = live.program.leaves, live.repeat.gradients
    observed, inside = Flat(live.observed, leaves), Flat(repeated, leaves)
    gaps = {name: Gap.between(observed.get(name), inside.get(name)) for name in examination.names}
    if changed := [name for name, gap in gaps.items() if gap.error > FLOOR / 100 and math.isfinite(gap.norm)]:
        examination.notice(
            f"gradient reaches {list_names(changed)} from outside the watched loss, or a hook changes it afterwards. "
            "Only the watched loss's share is checked; compute every term inside the step to check them all.",
            key="outside gradient",
        )
    kept = {name: gradient for name, gradient in live.observed.items() if name not in changed}
    return live.observing({**kept, **{name: repeated[name] for name in changed if name in repeated}}, live.untaped)
