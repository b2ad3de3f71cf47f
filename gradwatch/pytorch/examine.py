"""Runs the paths that the options ask for on one recorded window."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from gradwatch import differences
from gradwatch.causes import Cause
from gradwatch.examination import Examination
from gradwatch.gap import Gap
from gradwatch.pytorch import accumulation
from gradwatch.pytorch.localise import derivative, disagreement, nonfinite
from gradwatch.pytorch.localise.search import Scene, blame
from gradwatch.pytorch.objective import Objective
from gradwatch.pytorch.replay import RecordedStep
from gradwatch.pytorch.routes import ALL_DROPOUT, FLOAT64, TRAINING, Route
from gradwatch.pytorch.subject import establish, loss_gap
from gradwatch.pytorch.trials import Flat, Reference, ReplayTrial, Subject, in_float64, without_cast_cache
from gradwatch.pytorch.window import Window, loss_in
from gradwatch.records import NotCheckable, list_names
from gradwatch.verdict import FLOAT32_UNIT


def examine(examination: Examination, model: nn.Module, parameters: Mapping[str, Tensor], window: Window) -> None:
    with examination.attempt():
        if window.failure:
            raise window.failure
        if not window.entries:
            raise NotCheckable("no backward pass went through the watched loss. Return the loss that you optimize.")
        scene = Scene(
            RecordedStep(window.entries, parameters, wanted=frozenset(examination.names)), model, window.compiled
        )
        nonfinite.explain(examination, scene, nonfinite.among(window.gradients, examination.names))
        if leftovers := [name for name in examination.names if name in window.leftovers]:
            examination.notice(
                f"{list_names(leftovers)} already held a gradient when the step's first backward pass began. "
                "That share is not checked; is a zero_grad() missing?",
                key="leftover gradient",
            )
        try:
            live, subject = establish(scene.step, window, examination)
        except RuntimeError as error:
            if not (window.compiled and "modified by an inplace operation" in str(error)):
                raise
            faults = examination.unmeasured(
                [n for n in examination.names if n in window.gradients], "diverged", "eager"
            )
            blame(examination, faults, disagreement.refusal(scene, faults, error))
            return
        Check(examination, scene, subject).run(live)


@dataclass
class Check:
    examination: Examination
    scene: Scene
    subject: Subject
    has_float64: bool = True

    def run(self, live: Subject) -> None:
        examination = self.examination
        if live is not self.subject and live.live is not None:
            with examination.attempt("repeat"):
                examination.blame(examination.judge(ReplayTrial("repeat", live, _repeated), covers=False), Cause())
        for path, (method, applies) in PATHS.items():
            automatic = examination.options.paths == "auto" and path == "float64"
            rare = examination.takes_rare_paths and path in ("cpu", "finite_difference") and self.has_float64
            if not (automatic or rare or examination.wants(path)):
                continue
            with examination.attempt(path):
                if applies is None or (reason := applies(self)) is None:
                    method(self)
                elif path in examination.options.named_paths:
                    raise NotCheckable(reason)

    def compare(self, path: str, reference: Reference, covers: bool = True) -> ReplayTrial:
        trial = ReplayTrial(path, self.subject, reference)
        faults = self.examination.judge(trial, covers=covers)
        blame(self.examination, faults, disagreement.search(self.scene, trial, reference, faults))
        return trial

    def float64(self) -> None:
        try:
            trial = self.compare("float64", in_float64)
        except Exception:
            self.has_float64 = False
            if self.examination.options.paths == "auto":
                with self.examination.attempt("native"):
                    self.native(covers=False)
            raise
        if self.scene.compiled and trial.unit > FLOAT32_UNIT:
            self._compiled_precision(trial)
        if self.subject.tape.touches_weights and any(each.precision_loss for each in self.examination.verdicts):
            self._stale_casts()

    def _stale_casts(self) -> None:
        """The float32 repeat casts no weights, so it also takes an outdated cast for precision loss."""
        if loss_gap(without_cast_cache(self.subject).losses, self.subject.twin.losses):
            strict = ReplayTrial("float64", self.subject, lambda s: without_cast_cache(s).gradients, FLOAT32_UNIT)
            faults = self.examination.judge(strict)
            blame(self.examination, faults, disagreement.search(self.scene, strict, in_float64, faults))

    def _compiled_precision(self, trial: ReplayTrial) -> None:
        """The float32 repeat runs eagerly, so it takes a compiler's fault for precision loss. Eager 16 bits tell."""
        eager = Flat(self.subject.twin.gradients, self.scene.step.leaves)
        names = [
            verdict.parameter
            for verdict in self.examination.verdicts
            if verdict.precision_loss
            and verdict.gap.error > 0.05
            and verdict.gap.error > 5 * Gap.between(*(g.get(verdict.parameter) for g in (eager, trial.reference))).error
        ]
        if names:
            strict = ReplayTrial("eager", self.subject, _eager, unit=FLOAT32_UNIT)
            faults = self.examination.judge(strict, names)
            blame(self.examination, faults, disagreement.search(self.scene, strict, in_float64, faults))

    def cpu(self) -> None:
        self.compare("cpu", lambda subject: subject.follow(replace(FLOAT64, cpu=True)))

    def native(self, covers: bool = True, path: str = "native") -> None:
        self.compare(path, lambda subject: subject.follow(Route(native=True)), covers)

    def unfused(self) -> None:
        self.native(path="unfused")

    def eager(self) -> None:
        self.compare("eager", _eager)

    def accumulation(self) -> None:
        accumulation.compare(self.examination, self.scene.step, self.subject)

    def finite_difference(self) -> None:
        examination, scene = self.examination, replace(self.scene, step=self.scene.step.part(-1))
        if not (names := examination.unaccounted(examination.names)):
            return
        exact = Objective(scene.step, names, self.subject.route.muted, shift=0)
        if (written := [name for name in names if name not in exact.names]) and not scene.step.entries[
            0
        ].forward.updates:
            examination.skip("they are sparse, or the step overwrites them.", differences.PATH, written)
        if not exact.names:
            return
        outcome = differences.differentiate(exact, exact.names)
        if outcome.agrees:
            examination.adopt(outcome)
            return
        # Weights often sit exactly on a kink (a zero bias before ReLU), where any slope between two is right.
        nearby = Objective(scene.step, exact.names, self.subject.route.muted)
        if faults := examination.differentiate(nearby, nearby.names):
            blame(examination, faults, derivative.search(scene, nearby, faults))
        elif faults := examination.pending(outcome.verdicts):
            for claimed, cause in derivative.search(scene, exact, faults):
                if cause.operation and not derivative.has_kinks(cause.operation):
                    examination.blame(examination.adopt(differences.Outcome(list(claimed))), cause)
                break

    def reference(self) -> None:
        step, model, other = self.scene.step, self.scene.model, self.examination.options.reference
        assert other is not None
        if not all(entry.factors and entry.forward.step.outputs is loss_in for entry in step.entries):
            raise NotCheckable(
                "it needs a step that returns one loss, as with watch.forward or automatic optimization."
            )
        user_batch = step.entries[0].forward.step.user_batch
        second = replace(step, substitute=lambda batch: other(model, user_batch(batch)))
        subject = self.subject
        if subject.tape.draws.values:  # two spellings of a loss need not draw the same masks
            subject = Subject(step, replace(TRAINING, muted=ALL_DROPOUT))

        def reference(subject: Subject) -> Mapping[str, Tensor]:
            alike = Subject(second, subject.route, move=subject.move, stretch=subject.stretch)
            if alike.twin.stream_position != subject.twin.stream_position:
                raise NotCheckable("it draws other random numbers than the step does.")
            return in_float64(alike) if self.has_float64 else alike.twin.gradients

        faults = self.examination.judge(ReplayTrial("reference", subject, reference))
        detail = "the step and reference= do not compute the same gradient"
        self.examination.blame(faults, Cause(details=(detail,)))


def _eager(subject: Subject) -> Mapping[str, Tensor]:
    return subject.twin.gradients


def _repeated(subject: Subject) -> Mapping[str, Tensor]:
    return subject.program.run(subject.setup(TRAINING)).gradients


def _needs_accelerator(check: Check) -> str | None:
    on_cpu = all(parameter.device == torch.device("cpu") for parameter in check.scene.step.parameters.values())
    return "training already runs on the CPU." if on_cpu else None


def _needs_compiling(check: Check) -> str | None:
    return None if check.scene.compiled else "nothing in the step is compiled."


def _needs_several(check: Check) -> str | None:
    return None if len(check.scene.step.entries) > 1 else "the step has only one micro-batch."


def _needs_naming(check: Check) -> str | None:
    return None if "unfused" in check.examination.options.named_paths else "it is part of native."


Obstacle = Callable[[Check], str | None]
PATHS: dict[str, tuple[Callable[[Check], None], Obstacle | None]] = {
    "float64": (Check.float64, None),
    "cpu": (Check.cpu, _needs_accelerator),
    "native": (Check.native, None),
    "unfused": (Check.unfused, _needs_naming),
    "eager": (Check.eager, _needs_compiling),
    "accumulation": (Check.accumulation, _needs_several),
    "finite_difference": (Check.finite_difference, None),
    "reference": (Check.reference, None),
}
