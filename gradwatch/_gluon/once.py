"""`gradwatch.check` for a Gluon net."""

from typing import Any

import mxnet as mx

from gradwatch.examination import Examination, History
from gradwatch._gluon import internals, isolation
from gradwatch._gluon.inspection import Inspection, nonfinite_names
from gradwatch._gluon.internals import Block
from gradwatch._gluon.recorder import Pass
from gradwatch._gluon.rehearsal import rehearse, rerun_of
from gradwatch._core.options import LossFunction, Options
from gradwatch._core.records import NotCheckable, list_names


def check(model: Block, loss_fn: LossFunction, batch: Any, options: Options, history: History) -> Examination:
    parameters = internals.parameters_of(model)
    names = [name for name in options.select(parameters) if parameters[name].grad_req != "null"]
    examination = Examination(options, history, 0, names)
    if not names:
        examination.skip("no selected parameter is trainable: they all have grad_req='null'")
        return examination
    # Some kernels overwrite where they should add, which only a second backward pass shows.
    times = 2 if any(parameters[name].grad_req == "add" for name in names) else 1
    rerun, inspection = rerun_of(model, loss_fn, batch), Inspection(examination)

    def work() -> None:
        try:
            passes = rehearse(model, rerun, times)  # an error in the user's own step is theirs to see
        except NotCheckable as reason:
            examination.skip(str(reason))
            return
        for ended in passes:
            inspection.examine(ended)
            if inspection.nonfinite:
                examination.blame(examination.unmeasured(nonfinite_names(ended.gradients)), inspection.nonfinite)
                return
        if (second := options.reference) is not None:
            inspection.compare_losses(lambda: passes[:1], lambda: rehearse(model, rerun_of(model, second, batch)))
        inspection.differentiate()
        _report_unreached(examination, passes)

    mx.nd.waitall()  # the user's pending errors are raised here, not lost inside the check
    isolation.aside(work)
    return examination


def _report_unreached(examination: Examination, passes: list[Pass]) -> None:
    reached = {name for ended in passes for name in ended.hidden}
    reached.update(*(ended.program.reach.get(head, ()) for ended in passes for head in ended.program.heads))
    if unreached := [name for name in examination.names if name not in reached]:
        examination.notice(
            f"the loss passes no gradient to {list_names(unreached)}. "
            "If it should, look for detach(), BlockGrad, pause() or asnumpy()."
        )
