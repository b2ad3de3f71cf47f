"""The table of checks, by what each is shown. Where two find the same gradient wrong, the earlier names the cause."""

from functools import partial

from gradwatch._core.checks import Cadence, Row
from gradwatch._torch.capture.window import Window
from gradwatch._torch.checks.accumulation import AccumulationCheck, WeightsCheck
from gradwatch._torch.checks.aten import AtenCheck
from gradwatch._torch.checks.compiled import CompiledCheck
from gradwatch._torch.checks.finite_difference import FiniteDifferenceCheck
from gradwatch._torch.checks.gradients import (
    ClearedCheck,
    ClippingCheck,
    EditsCheck,
    StaleCastCheck,
    StaleGradientCheck,
    SteppedTwiceCheck,
)
from gradwatch._torch.checks.hooks import HookCheck
from gradwatch._torch.checks.kernel import KernelCheck
from gradwatch._torch.checks.nonfinite import NonfiniteCheck
from gradwatch._torch.checks.operator import OperatorCheck
from gradwatch._torch.checks.recomputation import CutOffCheck, LeakCheck, RecomputationCheck
from gradwatch._torch.checks.second_loss import SecondLossCheck
from gradwatch._torch.checks.terms import TermCheck
from gradwatch._torch.checks.tokens import TokenCheck
from gradwatch._torch.checks.update import OptimizerStep, UpdateCheck
from gradwatch._torch.recording import Recording
from gradwatch._torch.replay.paths import FLOAT64, NATIVE

ALWAYS = Cadence.ALWAYS
ON_REQUEST = Cadence.ON_REQUEST

AFTER_BACKWARD: list[Row[Recording]] = [
    Row("nonfinite", NonfiniteCheck, ALWAYS, 0.1, is_path=False),
    Row("recomputation", RecomputationCheck, ALWAYS, 0.0, is_path=False),
    Row("leak", LeakCheck, ALWAYS, 0.0, is_path=False),
    Row("kernel", KernelCheck, ALWAYS, 0.5, is_path=False),
    Row("eager", CompiledCheck, ALWAYS, 0.1, is_path=False),
    Row("aten", AtenCheck, ALWAYS, 2.0, is_path=False),
    Row("float64", partial(OperatorCheck, "float64", FLOAT64), ALWAYS, 3.0),
    Row("native", partial(OperatorCheck, "native", NATIVE), ON_REQUEST, 1.5),
    Row("unfused", partial(OperatorCheck, "unfused", NATIVE), ON_REQUEST, 1.5, is_alias=True),
    Row("finite_difference", FiniteDifferenceCheck, ALWAYS, 0.5),
    Row("hook", HookCheck, ALWAYS, 0.0, is_path=False),
    Row("loss terms", TermCheck, ALWAYS, 0.0, is_path=False),
    Row("token targets", TokenCheck, ALWAYS, 0.0, is_path=False),
]
BEFORE_UPDATE: list[Row[Window]] = [
    Row("checkpoint", CutOffCheck, ALWAYS, 0.0, is_path=False),
    Row("autocast", StaleCastCheck, ALWAYS, 0.0, is_path=False),
    Row("stale gradient", StaleGradientCheck, ALWAYS, 0.0, is_path=False),
    Row("cleared gradient", ClearedCheck, ALWAYS, 0.0, is_path=False),
    Row("clipping", ClippingCheck, ALWAYS, 0.0, is_path=False),
    Row("edited gradient", EditsCheck, ALWAYS, 0.0, is_path=False),
    Row("stepped twice", SteppedTwiceCheck, ALWAYS, 0.0, is_path=False),
    Row("loss weight", WeightsCheck, ALWAYS, 0.0, is_path=False),
    Row("accumulation", AccumulationCheck, ON_REQUEST, 4.0),
    Row("reference", SecondLossCheck, ON_REQUEST, 2.0),
]
AROUND_UPDATE: list[Row[OptimizerStep]] = [Row("update", UpdateCheck, ALWAYS, 0.1)]
