"""The one table of checks. Each is listed under the kind of recording that it takes."""

from functools import partial
from typing import Any

from gradwatch._core.checks import Cadence, Request, Result, Row, Runner
from gradwatch._gluon.capture.norms import Norms
from gradwatch._gluon.capture.updates import Update
from gradwatch._gluon.capture.window import Window
from gradwatch._gluon.checks.buffers import BufferCheck
from gradwatch._gluon.checks.finite_difference import FiniteDifferenceCheck
from gradwatch._gluon.checks.kernel import KernelCheck
from gradwatch._gluon.checks.reference import ReferenceCheck
from gradwatch._gluon.checks.second_loss import SecondLossCheck, TwoLosses
from gradwatch._gluon.checks.sentinel import SentinelCheck
from gradwatch._gluon.checks.spike import SpikeCheck
from gradwatch._gluon.checks.update import UpdateCheck
from gradwatch._gluon.checks.window import ClippingCheck, LossWeightCheck, StaleGradientCheck
from gradwatch._gluon.checks.wiring import WiringCheck
from gradwatch._gluon.localize.audit import Replayed
from gradwatch._gluon.replay import paths

# Of two findings for one parameter, the earlier row's is the alert. So the most specific path comes first.
TABLE: dict[type, list[Row[Any]]] = {
    Replayed: [
        Row("eager", partial(ReferenceCheck, paths.EAGER), Cadence.ON_REQUEST, 2),
        Row("unfused", partial(ReferenceCheck, paths.UNFUSED), Cadence.ON_REQUEST, 3),
        Row("accumulation", partial(ReferenceCheck, paths.ACCUMULATION), Cadence.ON_REQUEST, 2),
        Row("native", partial(ReferenceCheck, paths.NATIVE), Cadence.ON_REQUEST, 7),
        Row("cpu", partial(ReferenceCheck, paths.CPU), Cadence.RARE, 100),
        Row("float64", partial(ReferenceCheck, paths.COMBINED), Cadence.ALWAYS, 7),
        Row("buffers", BufferCheck, Cadence.RARE, 5),
        Row("finite_difference", FiniteDifferenceCheck, Cadence.RARE, 25),
        Row("kernel", KernelCheck, Cadence.ALWAYS, 0),
    ],
    TwoLosses: [Row("reference", SecondLossCheck, Cadence.ON_REQUEST, 12)],
    Norms: [
        Row("sentinel", SentinelCheck, Cadence.ALWAYS, 0, is_path=False),
        Row("spike", SpikeCheck, Cadence.ALWAYS, 0, is_path=False),
        Row("wiring", WiringCheck, Cadence.ALWAYS, 0, is_path=False),
    ],
    Window: [
        Row("stale gradient", StaleGradientCheck, Cadence.ALWAYS, 0, is_path=False),
        Row("clipping", ClippingCheck, Cadence.ALWAYS, 0, is_path=False),
        Row("loss weight", LossWeightCheck, Cadence.ALWAYS, 0, is_path=False),
    ],
    Update: [Row("update", UpdateCheck, Cadence.ALWAYS, 1)],
}


class Checks:
    """The checks of one run."""

    def __init__(self) -> None:
        self._runners = {kind: Runner(rows, gives_coverage=kind is Replayed) for kind, rows in TABLE.items()}
        self._operations: set[str] = set()

    def meet(self, operations: set[str]) -> bool:
        """Whether a pass with these kinds of operators has one that no earlier pass had."""
        is_new = not operations <= self._operations
        self._operations |= operations
        return is_new

    def would_use(self, kind: type, request: Request) -> bool:
        """Whether any check would use such a recording, so that it is worth making."""
        return self._runners[kind].cost(request) > 0

    def run(self, recording: Replayed | TwoLosses | Norms | Window | Update, request: Request) -> Result:
        return self._runners[type(recording)].run(recording, request)
