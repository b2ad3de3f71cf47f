"""`gradwatch.check` for PyTorch."""

from typing import Any

import torch
from torch import nn

from gradwatch.examination import Examination, History
from gradwatch.options import LossFunction, Options
from gradwatch.pytorch.ambient import autocast_off
from gradwatch.pytorch.examine import examine
from gradwatch.pytorch.recorder import Recorder, Step, Window, loss_in
from gradwatch.pytorch.sites import parameters_by_name
from gradwatch.pytorch.snapshot import Snapshot
from gradwatch.records import NotCheckable


def check(model: nn.Module, loss_fn: LossFunction, batch: Any, options: Options, history: History) -> Examination:
    parameters = parameters_by_name(model)
    names = [name for name in options.select(parameters) if parameters[name].requires_grad]
    if not names:
        raise ValueError("none of the chosen parameters requires a gradient")
    examination = Examination(options, history, 0, names)
    step = Step(lambda batch: loss_fn(model, batch), roots=[loss_fn, options.reference])
    try:
        with torch.inference_mode(False), torch.enable_grad():
            window = _record(model, step, batch)
    except NotCheckable as reason:
        examination.skip(str(reason))
    else:
        examine(examination, model, parameters, window)
    return examination


def _record(model: nn.Module, step: Step, batch: Any) -> Window:
    """Runs the step once on stand-ins, as training would. Errors in the user's code are the user's to see."""
    snapshot = Snapshot([model, batch, *step.roots])
    with snapshot.installed(lambda _, saved: saved.clone(), defer_signals=False) as shadow:
        recorder = Recorder(model, parameters_by_name(model))
        try:
            loss = loss_in(recorder.forward(step, batch, lambda: step.function(shadow.of(batch)), snapshot))
            if loss is None or not loss.requires_grad:
                raise ValueError("loss_fn must return a loss that depends on the parameters, or a tuple starting so")
            with autocast_off(), shadow.sparing([loss]):
                loss.backward(torch.ones_like(loss))
            return recorder.window
        finally:
            recorder.close()
