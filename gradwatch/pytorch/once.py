"""`gradwatch.check` for PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import nn

from gradwatch.causes import Cause
from gradwatch.examination import Examination, History
from gradwatch.memory import NeedsOperators
from gradwatch.options import LossFunction, Options
from gradwatch.pytorch.ambient import autocast_off
from gradwatch.pytorch.examine import examine
from gradwatch.pytorch.localise import nonfinite
from gradwatch.pytorch.operators.rotation import Rotation
from gradwatch.pytorch.recorder import Recorder
from gradwatch.pytorch.sites import parameters_by_name
from gradwatch.pytorch.snapshot import Snapshot
from gradwatch.pytorch.window import Step, loss_in
from gradwatch.records import NotCheckable


def check(model: nn.Module, loss_fn: LossFunction, batch: Any, options: Options, history: History) -> Examination:
    parameters = parameters_by_name(model)
    names = [name for name in options.select(parameters) if parameters[name].requires_grad]
    if not names:
        raise ValueError("none of the chosen parameters requires a gradient")
    examination = Examination(options, history, 0, names)
    full_names = {id(parameter): name for name, parameter in model.named_parameters()}
    examination.full_names = {name: full_names.get(id(parameters[name]), name) for name in names}
    step = Step(lambda batch: loss_fn(model, batch), roots=[loss_fn, options.reference])
    with torch.inference_mode(False), torch.enable_grad():
        if options.scope != "operators":
            with _skipping(examination):
                _whole_step(examination, model, step, batch)
        if options.scope == "operators" or (options.scope == "auto" and examination.needs_operators):
            with _skipping(examination):
                _every_operator(examination, model, step, batch)
    return examination


@contextmanager
def _skipping(examination: Examination) -> Iterator[None]:
    """Other errors come from the first run of the user's own code, and are the user's to see."""
    try:
        yield
    except NotCheckable as reason:
        examination.needs_operators = isinstance(reason, NeedsOperators)
        examination.skip(str(reason))


def _whole_step(examination: Examination, model: nn.Module, step: Step, batch: Any) -> None:
    snapshot = Snapshot([model, batch, *step.roots])
    with _on_stand_ins(snapshot, step, batch) as run, closing(Recorder(model, parameters_by_name(model))) as recorder:
        recorder.open(step, batch, snapshot)
        run(recorder.finish)
        window = recorder.window
    examine(examination, model, parameters_by_name(model), window)


def _every_operator(examination: Examination, model: nn.Module, step: Step, batch: Any) -> None:
    """One whole rotation, with as many passes as that takes."""
    snapshot = Snapshot([model, batch, *step.roots], bytes_per_weight=12)
    with closing(Rotation(model)) as rotation:
        while not rotation.rounds:
            with _on_stand_ins(snapshot, step, batch) as run:
                probe = rotation.probe(examination.names)
                assert probe is not None
                with closing(probe):
                    probe.open()
                    run(lambda _, probe=probe: probe.finish())
                    gradients = {name: p.grad for name, p in parameters_by_name(model).items() if p.grad is not None}
                    examination.blame(examination.unmeasured(nonfinite.among(gradients, examination.names)), Cause())
                    rotation.submit(probe, examination, examination)
                    list(rotation.finished(wait=True))
    worst_last = sorted(examination.verdicts, key=lambda verdict: verdict.comparison.excess)
    examination.verdicts = list({verdict.parameter: verdict for verdict in worst_last}.values())


@contextmanager
def _on_stand_ins(snapshot: Snapshot, step: Step, batch: Any) -> Iterator[Callable[[Callable[..., None]], None]]:
    """Gives a function that runs the step as training would, and calls its argument between forward and backward."""
    with snapshot.installed(lambda _, saved: saved.clone(), defer_signals=False) as shadow:

        def run(finish: Callable[..., None]) -> None:
            result = step.function(shadow.of(batch))
            finish(result)
            if not (losses := loss_in(result)):
                raise ValueError("loss_fn must return a loss that depends on the parameters, or a tuple starting so")
            with autocast_off(), shadow.sparing(losses):
                losses[0].backward(torch.ones_like(losses[0]))

        yield run
