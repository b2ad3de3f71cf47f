"""The `accumulation` path: a window's total against the sum of its parts, and against one large batch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradwatch.causes import Cause
from gradwatch.examination import Examination
from gradwatch.pytorch import private
from gradwatch.pytorch.replay import RecordedStep
from gradwatch.pytorch.routes import ALL_DROPOUT, FLOAT64, TRAINING
from gradwatch.pytorch.trials import ReplayTrial, Subject, in_float64
from gradwatch.pytorch.window import Entry
from gradwatch.records import NotCheckable

PATH = "accumulation"


def compare(examination: Examination, step: RecordedStep, subject: Subject) -> None:
    edited = any(reset is not None for entry in step.entries for reset in entry.resets.values())
    if edited or any(not entry.factors or entry.forward.backwards for entry in step.entries):
        raise NotCheckable("the loop edits gradients between micro-batches, or calls backward inside the step.")

    def summed(subject: Subject) -> Mapping[str, Tensor]:
        totals: dict[str, Tensor] = {}
        for index in range(len(step.entries)):
            part = replace(subject, program=step.part(index), live=None)
            for name, gradient in part.observed.items():
                totals[name] = FLOAT64.convert(gradient.to_dense()) + totals.get(name, 0)
        return totals

    faults = examination.judge(ReplayTrial(PATH, subject, summed))
    examination.blame(faults, Cause(PATH, details=("the total is not the sum of its micro-batches' gradients",)))
    if subject.tape.draws.values:
        subject = Subject(step, replace(TRAINING, muted=ALL_DROPOUT))
    if subject.tape.draws.values or subject.tape.mixes_samples:
        raise NotCheckable("batch statistics or random draws make one large batch differ from its parts.")
    whole = _as_one_batch(step, subject)
    faults = examination.judge(ReplayTrial(PATH, subject, lambda s: in_float64(replace(s, program=whole, live=None))))
    detail = "one large batch gives another gradient: are micro-batch means averaged, though their counts differ?"
    examination.blame(faults, Cause(PATH, details=(detail,), deliberate=True))


def _as_one_batch(step: RecordedStep, subject: Subject) -> RecordedStep:
    first = step.entries[0]
    factors = [factor for entry in step.entries for factor in entry.factors.values()]
    flattened = [private.tree_flatten(entry.forward.batch) for entry in step.entries]
    if sum(factor.numel() for factor in factors) != len(step.entries) or any(
        shape != flattened[0][1] for _, shape in flattened
    ):
        raise NotCheckable("the micro-batches cannot be joined into one.")
    columns = zip(*(leaves for leaves, _ in flattened), strict=True)
    batch = private.tree_unflatten([_join(step, column) for column in columns], flattened[0][1])
    function = first.forward.step.function

    def on_whole_batch(_: Any) -> Any:
        return function(private.tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, batch))

    whole = replace(
        step,
        entries=[Entry(first.forward, dict.fromkeys(first.factors, sum(factors[1:], factors[0])))],
        substitute=on_whole_batch,
    )
    loss, parts = float(Subject(whole, subject.route).twin.losses[0]), [float(each) for each in step.losses]
    if abs(loss - sum(parts)) < abs(loss - sum(parts) / len(parts)):  # the loss is a sum over samples, not a mean
        return replace(whole, entries=[Entry(first.forward, first.factors)])
    return whole


def _join(step: RecordedStep, column: tuple[Any, ...]) -> Any:
    if not isinstance(column[0], Tensor) or not column[0].dim():
        return column[0]
    if len({each.shape[1:] for each in column}) > 1:
        raise NotCheckable("the micro-batches are padded to different lengths, so they cannot be joined into one.")
    return torch.cat([entry.forward.snapshot.saved(each) for entry, each in zip(step.entries, column, strict=True)])
