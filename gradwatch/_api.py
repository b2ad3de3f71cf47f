"""`check` and `watch`: they hand the model to its framework's backend."""

import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, cast

from typing_extensions import Unpack

from gradwatch._core.options import TWIN, LossFunction, OptionKeywords, Options
from gradwatch._core.records import Report, Skipped
from gradwatch._core.watch import Watch
from gradwatch._reporting import bundles_in, open_monitor, validate_notify

# A model's framework is already imported, so finding it imports nothing.
_BACKENDS = (("torch.nn", "Module", "gradwatch._torch"), ("mxnet.gluon", "Block", "gradwatch._gluon"))


def check(model: Any, loss_fn: LossFunction, batch: Any, **options: Unpack[OptionKeywords]) -> Report:
    """Checks the gradients of `loss_fn(model, batch)` once, and leaves the model as it was.

    Takes `params`, `paths`, `scope`, `reference` and `ignore`. With `log_dir`, it writes repro bundles there.
    """
    parsed = parse_options(options)
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (model, batch), not {type(loss_fn).__name__}")
    bundles = None
    if parsed.log_dir and parsed.repro_bundles:
        bundles = bundles_in(parsed.log_dir, allows_data=parsed.repro_bundles == "data")
    report = cast(Report, _backend(model, parsed).check(model, loss_fn, batch, parsed, bundles))
    if Skipped(TWIN, "reference") in report.skipped:
        raise ValueError(TWIN)
    return report


def watch(model: Any, optimizer: Any, **options: Unpack[OptionKeywords]) -> Watch:
    """Watches a training loop. Use it in a `with` block around the loop.

    `optimizer` is a torch optimizer, a list of them, or a Gluon Trainer. docs/options.md lists the options.
    """
    parsed = parse_options(options)
    return cast(Watch, _backend(model, parsed).watch(model, optimizer, parsed, partial(open_monitor, parsed)))


def parse_options(given: Mapping[str, Any]) -> Options:
    options = Options.parse(given)
    validate_notify(options.notify)
    return options


def _backend(model: object, options: Options) -> ModuleType:
    if isinstance(options.reference, type(model)) and model is not None:
        raise TypeError(TWIN)
    for framework, base, backend in _BACKENDS:
        if framework in sys.modules and isinstance(model, getattr(sys.modules[framework], base)):
            return import_module(backend)
    raise TypeError(f"the model must be a torch.nn.Module or a Gluon Block, not {type(model).__name__}")
