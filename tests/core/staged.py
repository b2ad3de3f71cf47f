"""Made-up verdicts, alerts and outcomes, as a backend would hand them over."""

import math

from gradwatch._core.coverage import Coverage
from gradwatch._core.outcome import Outcome
from gradwatch._core.records import Alert, Notice, Skipped
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.verdict import Fault, Passed

NAMES = ("stem.weight", "stem.bias", "body.weight", "head.weight")
NO_FLOAT64 = "fft has no float64. Use another operator."


def right(name, error=1e-6, path="float64"):
    return Passed(name, path, Gap(1.0, 1.0, error), math.nan, 0.01)


def flipped(name, sample=([-1.0, 2.0, -3.0], [1.0, -2.0, 3.0]), path="float64"):
    return Fault(name, path, Gap(1.0, 1.0, 2.0), 1e-6, 0.01, kind="sign_flip", persistent=True, sample=sample)


def alert(step, name, kind="sign_flip", operation="mul", rank=0):
    path = "sentinel" if kind == "nonfinite" else "float64"
    return Alert(kind, step, name, path, f"step {step}: {name} is wrong\n  in {operation}", operation, rank=rank)


def spike(step):
    return Notice(f"step {step}: the norm jumps", "spike", ["head.weight"], step, key="spike")


def outcome(step, names=NAMES, wrong=(), operation="mul", rank=0, uncovered=()):
    verdicts = [flipped(name) if name in wrong else right(name) for name in names if name not in uncovered]
    alerts = [alert(step, name, operation=operation, rank=rank) for name in wrong]
    gaps = [Skipped(NO_FLOAT64, None, tuple(uncovered))] if uncovered else []
    return Outcome(step, Coverage([each.parameter for each in verdicts], gaps), verdicts, alerts)


def sentinel(monitor, step, nan_in=()):
    monitor.schedule.due(step)
    monitor.record_norm(step, math.nan if nan_in else 1.0 + step, len(nan_in))
    if nan_in:
        monitor.settle([Outcome(step, alerts=[alert(step, name, "nonfinite", None) for name in nan_in])])


def check(monitor, step, *args, **kwargs):
    sentinel(monitor, step)
    return monitor.settle([outcome(step, *args, **kwargs)])
