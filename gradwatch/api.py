"""`check` and `watch`: they hand the model to its framework's backend."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from gradwatch.examination import Examination, History
from gradwatch.options import LossFunction, Options
from gradwatch.outputs.bundles import Bundles
from gradwatch.records import Report
from gradwatch.watching import Watch

# A model's framework is already imported, so finding it imports nothing.
_BACKENDS = (("torch.nn", "Module", "gradwatch.pytorch"), ("mxnet.gluon", "Block", "gradwatch.gluon"))


def check(model: Any, loss_fn: LossFunction, batch: Any, **options: Any) -> Report:
    """Checks the gradients of `loss_fn(model, batch)` once, and leaves the model as it was.

    Takes `params`, `paths`, `reference` and `ignore`. With `log_dir`, it writes repro bundles there.
    """
    parsed = Options.parse(options)
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (model, batch), not {type(loss_fn).__name__}")
    backend = _backend(model, "once")
    history = History()
    if parsed.log_dir and parsed.repro_bundles:
        history.bundles = Bundles(Path(parsed.log_dir).expanduser().absolute() / "gradwatch")
    examination: Examination = backend.check(model, loss_fn, batch, parsed, history)
    return examination.report()


def watch(model: Any, optimizer: Any, **options: Any) -> Watch:
    """Watches a training loop. Use it in a `with` block, and compute the loss through `watch.forward`.

    `optimizer` is a torch optimizer, a list of them, or a Gluon Trainer. docs/options.md lists the options.
    """
    parsed = Options.parse(options)
    return cast(Watch, _backend(model, "loop").watch(model, optimizer, parsed))


def _backend(model: object, entry: str) -> ModuleType:
    for framework, base, backend in _BACKENDS:
        if framework in sys.modules and isinstance(model, getattr(sys.modules[framework], base)):
            return import_module(f"{backend}.{entry}")
    raise TypeError(f"the model must be a torch.nn.Module or a Gluon Block, not {type(model).__name__}")
