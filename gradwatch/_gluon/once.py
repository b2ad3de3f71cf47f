"""`gradwatch.check` for a Gluon net."""

from typing import Any

import mxnet as mx

from gradwatch._core.checks import Finding, Request, Result, unmeasured
from gradwatch._core.errors import NotCheckable, contained
from gradwatch._core.options import LossFunction, Options
from gradwatch._core.outcome import BundleWriter, conclude
from gradwatch._core.records import Notice, Report, list_names
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.private import Block
from gradwatch._gluon.checks import Checks
from gradwatch._gluon.checks.second_loss import TwoLosses
from gradwatch._gluon.replay import isolation
from gradwatch._gluon.replay.rerun import micro_batch_of, rerun
from gradwatch._gluon.step import CheckedStep
from gradwatch._numerics.verdict import Unchecked


def check(model: Block, loss_fn: LossFunction, batch: Any, options: Options, bundles: BundleWriter | None) -> Report:
    parameters = private.parameters_of(model)
    trainable = [name for name, parameter in parameters.items() if parameter.grad_req != "null"]
    selected = set(options.select(parameters))
    names = [name for name in trainable if name in selected]
    checks = Checks()
    step = CheckedStep(checks, Request(options, names))
    # Some kernels overwrite where they should add, which only a second backward pass shows.
    times = 2 if any(parameters[name].grad_req == "add" for name in names) else 1
    own = micro_batch_of(model, loss_fn, batch)
    result = step.result

    def work() -> None:
        try:
            passes = rerun(model, [own] * times).passes  # an error in the user's own step is theirs to see
        except NotCheckable as reason:
            result.verdicts.append(Unchecked(str(reason)))
            return
        with contained("the check", result.notices.append):
            for ended in passes:
                step.add(ended, names)
                if step.nonfinite:
                    result.findings.append(Finding(unmeasured(ended.nonfinite), step.nonfinite))
                    return
            if options.reference is not None:
                losses = TwoLosses(model, own, micro_batch_of(model, options.reference, batch))
                result.add(checks.run(losses, step.request))
            result.add(_without_gradient([name for name in names if name not in step.trained]))

    if names:
        mx.nd.waitall()  # the user's pending errors are raised here, not lost inside the check
        isolation.aside(work)
    else:
        result.verdicts.append(Unchecked("no selected parameter is trainable: they all have grad_req='null'"))
    if "update" in options.named_paths:
        result.verdicts.append(Unchecked("it needs a Trainer: use gradwatch.watch", path="update"))
    trained = [name for name in trainable if name in step.trained] or trainable
    return conclude(result, options, 0, None, bundles, trained, selected).report()


def _without_gradient(names: list[str]) -> Result:
    advice = "If it should, look for detach(), BlockGrad, pause() or asnumpy()."
    text = f"the loss passes no gradient to {list_names(names)}. {advice}"
    return Result(notices=[Notice(text, "no_gradient", names)] if names else [])
