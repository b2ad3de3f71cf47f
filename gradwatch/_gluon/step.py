"""Takes the backward passes before one update through the checks, each as it ends, and adds up the results."""

from collections.abc import Sequence
from dataclasses import replace

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Request, Result
from gradwatch._core.errors import contained
from gradwatch._gluon.capture.recording import BackwardPass
from gradwatch._gluon.capture.window import Mean, Window
from gradwatch._gluon.checks import Checks
from gradwatch._gluon.checks.skipping import skipping
from gradwatch._gluon.localize.audit import Replayed
from gradwatch._gluon.localize.nonfinite import explain_nonfinite
from gradwatch._gluon.replay.means import main_means
from gradwatch._gluon.replay.replayed import comparable, replay_of
from gradwatch._numerics.verdict import Fault, Unchecked

MOST_PASSES = 64  # of one accumulation window
TOO_MANY_PASSES = f"only the first {MOST_PASSES} backward passes of a step are replayed"
_NONFINITE = "a gradient was NaN or infinite, so there was nothing to compare. See that alert."


class CheckedStep:
    def __init__(self, checks: Checks, request: Request, window: Window | None = None) -> None:
        self.request = request
        self.window = window
        self.result = Result()
        self.trained: set[str] = set()
        self.operations: set[str] = set()
        self.nonfinite: Cause | None = None
        """Why a pass left a NaN or Inf. Whether that is an alert is known only at the update."""
        self.passes = 0
        self._checks = checks

    @property
    def is_full(self) -> bool:
        return self.passes > MOST_PASSES

    def add(self, ended: BackwardPass, names: Sequence[str]) -> None:
        """Call it through `isolation.aside`. `names` are the parameters to compare."""
        self.passes += 1
        self.trained |= ended.trained
        if self.is_full:
            self.result.verdicts.append(Unchecked(TOO_MANY_PASSES))
            return
        means = []
        if ended.nonfinite:
            self._explain_nonfinite(ended)
        else:
            means = self._compare(ended, names)
        if self.window:
            self.window.add(ended, means)

    def _explain_nonfinite(self, ended: BackwardPass) -> None:
        self.result.verdicts.append(Unchecked(_NONFINITE, tuple(ended.trained), quiet=True))
        if self.nonfinite is None:
            self.nonfinite = Cause()
            with contained("the search for a NaN's origin", self.result.notices.append):
                self.nonfinite = explain_nonfinite(ended)

    def _compare(self, ended: BackwardPass, names: Sequence[str]) -> list[Mean]:
        """Runs the checks of one pass, and returns the means in its loss if the window needs them."""
        recording = ended.recording
        # A buffer that an earlier pass left wrong starts this one wrong, so comparing it again would say nothing.
        accumulating = {leaf.parameter for leaf in recording.leaves if leaf.grad_req == "add"}
        wrong = accumulating & {each.parameter for each in self.result.verdicts if isinstance(each, Fault)}
        read = {leaf.parameter for leaf in recording.leaves} - wrong
        operations = {call.name for call in recording.calls}
        self.operations |= operations
        is_new = self._checks.meet(operations)  # the rare checks test formulas, so they are due for a new one
        compared = [name for name in names if name in read]
        request = replace(self.request, names=compared, thorough=self.request.thorough or is_new)
        found = Result()
        means = []
        with skipping(None, found, request.names), replay_of(recording) as replay:
            observed, caveats = comparable(ended, replay)
            found.add(caveats)
            found.add(self._checks.run(Replayed(replay, observed, self.passes == 1 or is_new), request))
            if self.window and accumulating:
                means = main_means(replay)
        self.result.add(found)
        return means
