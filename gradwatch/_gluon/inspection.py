"""One check: takes the step's backward passes through the paths that the options ask for."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

import mxnet as mx

from gradwatch._numerics import differences
from gradwatch._core.causes import Cause
from gradwatch._core.errors import describe_error
from gradwatch.examination import Examination
from gradwatch._numerics.gap import Gap, Gradients, norm
from gradwatch._gluon import arrays, isolation, localising, operators, paths
from gradwatch._gluon.erratic import erratic_faults
from gradwatch._gluon.localising import Finding
from gradwatch._gluon.objectives import ProgramObjective
from gradwatch._gluon.paths import Path, PathTrial
from gradwatch._gluon.program import Call, Program
from gradwatch._gluon.recorder import Pass
from gradwatch._gluon.replay import Replay, agree
from gradwatch._core.records import NotCheckable, list_names
from gradwatch._numerics.verdict import Verdict

MOST_PASSES = 64  # of one accumulation window


@contextmanager
def replay_of(program: Program) -> Iterator[Replay]:
    """Inside `isolation.aside`. Only the user's own operators can reach the net or Python's random numbers."""
    runs_user_code = any(call.is_users or call.seeded for call in program.calls)
    with (
        mx.util.np_array(False),
        mx.np_shape(program.numpy_shapes),
        isolation.sandbox() if runs_user_code else nullcontext(),
    ):
        replay = Replay(program)
        replay.require_memory()
        yield replay


def nonfinite_names(gradients: Gradients) -> list[str]:
    return [name for name, gradient in gradients.items() if not math.isfinite(norm(gradient))]


def nonfinite_cause(ended: Pass) -> Cause:
    """Never fails: the alert must be raised with or without its cause."""
    try:
        with replay_of(ended.program) as replay:
            names = nonfinite_names(ended.gradients)
            return localising.explain_nonfinite(replay) or localising.explain_stray_nonfinite(replay, names)
    except Exception as error:
        return Cause(details=(f"the search for its origin failed with {describe_error(error)}",))


class Inspection:
    """Call its methods through `isolation.aside`."""

    def __init__(self, examination: Examination) -> None:
        self.examination = examination
        self.nonfinite: Cause | None = None
        """Why a pass left a NaN or Inf. Whether that is an alert is known only at the update."""
        self.passes = 0
        self._first: tuple[Program, set[Call]] | None = None
        self._wrong_before: set[str] = set()
        """Their buffers start the next pass wrong, so comparing them again would say nothing."""

    def examine(self, ended: Pass) -> None:
        self.passes += 1
        if nonfinite_names(ended.gradients):
            self.nonfinite = self.nonfinite or nonfinite_cause(ended)
        elif self.passes > MOST_PASSES:
            self.examination.skip(f"only the first {MOST_PASSES} backward passes before an update are replayed")
        else:
            with self._attempt(), replay_of(ended.program) as replay:
                observed = self._comparable(ended, replay)
                self._first = self._first or (ended.program, replay.kernels.trusted)
                for path in self._paths(ended.program):
                    with self._attempt(path.name):
                        self._compare(path, replay, observed)
                self._note_precision(replay)
            self._wrong_before = {verdict.parameter for verdict in self.examination.verdicts if verdict.kind}

    @contextmanager
    def _attempt(self, path: str | None = None) -> Iterator[None]:
        with self.examination.attempt(path):
            try:
                yield
            except mx.MXNetError:
                arrays.discard_pending_errors()
                raise

    def _paths(self, program: Program) -> Iterator[Path]:
        examination, options = self.examination, self.examination.options
        for path in paths.PATHS:
            by_default = path is paths.COMBINED or (path is paths.CPU and examination.takes_rare_paths)
            if examination.wants(path.name) or (options.paths == "auto" and by_default):
                if path.applies(program):
                    yield path
                elif path.name in options.named_paths and self.passes == 1:
                    examination.skip(path.otherwise, path.name)

    def _comparable(self, ended: Pass, replay: Replay) -> Gradients:
        """The live gradients where a replay computes the same function, and a repeat's where it does not."""
        losses = [replay.anchors[head] for head in ended.program.heads]
        hidden_draws, live = ended.program.hidden_draws, ended.gradients
        if not hidden_draws and not ended.hidden and all(map(agree, ended.losses, losses)):
            return live
        repeat, losses = replay.whole()
        stand_in = "gradwatch checks a repeat of the step instead of training's own gradients"
        if hidden_draws:
            names = list_names(list(dict.fromkeys(call.name for call in hidden_draws)))
            unchanged = all(Gap.between(live[name], repeat[name]).error < 1e-6 for name in live)
            if unchanged and all(call.lost_dropout for call in hidden_draws):
                self.examination.notice(
                    f"dropout= has no effect in {hidden_draws[0].site.block}: this MXNet kernel ignores it. "
                    "Stack single layers with nn.Dropout between them."
                )
            else:
                self.examination.notice(
                    f"MXNet does not show the random numbers of {names} here, so {stand_in}, with other draws "
                    "(none inside a recurrent layer). That finds wrong kernels but not one-off faults. nn.Dropout "
                    "shows its mask on the CPU, unless it is hybridized with static_alloc."
                )
            return repeat
        if not all(map(agree, ended.losses, losses)):
            self.examination.notice(
                f"a replay gives another loss than training did, so {stand_in}. "
                "Look for an array that is changed in place during the forward pass."
            )
            return repeat
        if ended.hidden:
            self.examination.skip(
                "part of the gradient comes by a route that cannot be replayed (autograd.grad, a block inside an "
                "autograd.Function, or a graph from before the last update). The rest is checked in a repeat.",
                parameters=sorted(ended.hidden),
            )
        return {name: repeat[name] if name in ended.hidden else gradient for name, gradient in live.items()}

    def _compare(self, path: Path, replay: Replay, observed: Gradients) -> None:
        trial, verdicts = PathTrial(path, replay, observed), self.examination.verdicts
        earlier = len(verdicts)
        self.examination.judge(trial, [name for name in self.examination.names if name not in self._wrong_before])
        for excused, fault in list(erratic_faults(trial, replay, verdicts[earlier:])):
            verdicts[verdicts.index(excused, earlier)] = fault
        if not (faults := self.examination.pending(verdicts[earlier:])):
            return
        trusted = len(replay.kernels.trusted)

        def findings() -> Iterator[Finding]:
            truth = trial.reference if path is paths.COMBINED else paths.COMBINED.gradients(replay)
            innocent = [fault for fault in faults if localising.agrees(observed, truth, fault, replay.unit)]
            self._withdraw(innocent, path.name, "that path is itself wrong here, and training agrees with float64")
            for finding in localising.explain_gaps(replay, [f for f in faults if f not in innocent], truth):
                if call := finding.wrong_reference:
                    replay.kernels.trusted.add(call)
                    self.examination.notice(
                        f"{call.name} is wrong in float64 and right in training, by finite differences, "
                        "so the reference uses training's kernel for it."
                    )
                    self._withdraw(faults)
                    return
                yield finding

        self._blame(faults, findings)
        if len(replay.kernels.trusted) > trusted:
            self._compare(path, replay, observed)

    def _withdraw(self, faults: Sequence[Verdict], path: str | None = None, reason: str | None = None) -> None:
        self.examination.withdraw(faults)
        if faults and reason:
            self.examination.skip(reason, path, [fault.parameter for fault in faults])

    def _blame(self, faults: Sequence[Verdict], findings: Callable[[], Iterator[Finding]], meant: bool = False) -> None:
        """A fault is reported even where the search for its cause fails. `meant` is whether it may be deliberate."""
        with suppress(Exception):
            for finding in findings():
                self.examination.blame(finding.faults, finding.cause)
        standing = [fault for fault in faults if any(fault is verdict for verdict in self.examination.verdicts)]
        self.examination.blame(standing, Cause(deliberate=meant))

    def _note_precision(self, replay: Replay) -> None:
        if names := sorted(replay.kernels.without_float64):
            self.examination.notice(
                f"{list_names(names, 8)} cannot run in float64, so the reference keeps float32 there. "
                'Finite differences still cover it: at the first check, rarely after, and always with paths="all".'
            )

    def compare_losses(self, own: Callable[[], list[Pass]], second: Callable[[], list[Pass]]) -> None:
        """`reference=`. Both losses are run again, so that they start from the same state and draws."""
        with self._attempt("reference"):
            programs = [_as_one([ended.program for ended in passes()]) for passes in (own, second)]
            with replay_of(programs[0]) as replay, replay_of(programs[1]) as other:
                if any(call.drawn_once or call.seeded for program in programs for call in program.calls):
                    raise NotCheckable("the two losses draw random numbers that cannot be matched. Use nn.Dropout.")
                if _draws(replay) != _draws(other):
                    raise NotCheckable("the two losses get different dropout masks. Call the net alike in both.")
                trial = PathTrial(replace(paths.COMBINED, name="reference"), replay, other=other)
                faults = self.examination.judge(trial)
                self._blame(faults, lambda: _explain_reference(replay, other, faults))

    def differentiate(self) -> None:
        """Last, since a gradient that the user may have meant to alter is then no longer looked at."""
        examination, first = self.examination, self._first
        if first is None or not (examination.wants(differences.PATH) or examination.takes_rare_paths):
            return
        program, trusted = first
        with self._attempt(differences.PATH), replay_of(program) as replay:
            replay.kernels.trusted = trusted
            for call in program.calls:
                if call.operator in operators.LOSS_LAYERS and call.outputs[0] in program.heads:
                    raise NotCheckable(f"{call.name} never computes the loss that it differentiates. Use gluon.loss.")
            objective, reached = ProgramObjective(replay), {leaf.parameter for leaf in program.leaves}
            faults = examination.differentiate(objective, [name for name in examination.names if name in reached])
            flat = [fault for fault in faults if fault.kind != "zero" and objective.is_saturated(fault.parameter)]
            self._withdraw(flat, differences.PATH, "saturation leaves the loss too flat to show their slope")
            if faults := [fault for fault in faults if fault not in flat]:
                meant = any(map(localising.may_be_meant, program.calls))
                self._blame(faults, lambda: localising.explain_slopes(replay, objective, faults), meant)


def _as_one(programs: Sequence[Program]) -> Program:
    """The sum of a step's backward passes, into empty buffers."""
    if not programs:
        raise NotCheckable("a loss depends on no trainable parameter. Look for detach() or asnumpy().")
    merged = replace(
        programs[0],
        calls=list(dict.fromkeys(call for program in programs for call in program.calls)),
        heads=[head for program in programs for head in program.heads],
        head_gradients=[gradient for program in programs for gradient in program.head_gradients],
        elements=sum(program.elements for program in programs),
    )
    merged.before = {leaf: mx.nd.zeros_like(array) for program in programs for leaf, array in program.before.items()}
    return merged


def _draws(replay: Replay) -> list[bytes]:
    masks = [call.inputs[1].data for call in replay.program.calls if call.label == "Dropout"]
    return [(arrays.flat(mask) != 0).tobytes() for mask in masks]


def _explain_reference(replay: Replay, other: Replay, faults: Sequence[Verdict]) -> Iterator[Finding]:
    if not faults:
        return
    totals = [sum(arrays.flat(each.anchors[head]).sum() for head in each.program.heads) for each in (replay, other)]
    if math.isclose(*totals, rel_tol=1e-3):
        for each, remark in (replay, ()), (other, ("that operator is in the reference, not in training's loss",)):
            for finding in localising.explain_slopes(each, ProgramObjective(each), faults):
                if (cause := finding.cause).operation:  # the user asked for this comparison, so it is an alert
                    yield Finding(finding.faults, replace(cause, details=(*cause.details, *remark), deliberate=False))
    detail = f"the loss sums to {totals[0]:.6g}, and the reference to {totals[1]:.6g}"
    yield Finding(list(faults)[::-1], Cause(details=(detail,)))
