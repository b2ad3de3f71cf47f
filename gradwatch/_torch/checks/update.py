"""The `update` path: the optimizer's step against that of a float64, contiguous, unfused copy."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch._core import wiring
from gradwatch._core.causes import FLOAT16_REMEDY, Cause, percent
from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.errors import NotCheckable, attempt
from gradwatch._core.records import Notice
from gradwatch._numerics.gap import norm
from gradwatch._numerics.tolerances import FLOAT32_UNIT, MARGIN, NOTEWORTHY_PRECISION_LOSS
from gradwatch._numerics.update import PATH
from gradwatch._numerics.verdict import Compared, Fault, Passed, Unchecked, excused
from gradwatch._torch import devices, private
from gradwatch._torch.distributed.terms import placements_of
from gradwatch._torch.model import Model, parameters_of
from gradwatch._torch.replay.calls import Roll
from gradwatch._torch.replay.optimizer import OptimizerCopy, Sample, holds_objects
from gradwatch._torch.replay.optimizer_trial import OptimizerTrial, Samples
from gradwatch._torch.replay.paths import FLOAT64, TRAINING
from gradwatch._torch.tensors import flatten, is_finite, relative_distance, size_of, tensors_in

SAMPLE_SIZE = 2**18  # numbers of all sampled weights
SLICE_SIZE = 2**13
LARGEST_WHOLE = 2**24  # for an optimizer that mixes a weight's rows, such as Muon
MOST_TENSORS = 48
MOST_SLICES = 12  # of a large model, which is checked as a share of its training time
ROOM_ON_DEVICE = 8  # times the weights: for the optimizer's new state, its temporaries, and the samples
LOST_SHARE = 0.9
MOST_SIMULATED_STEPS = 300
_NOT_TORCHS = "only the gradients are checked, and not how they are applied: no optimizer of torch's applies them."


@dataclass(frozen=True)
class OptimizerStep:
    """One optimizer's step, about to happen."""

    model: Model
    optimizer: Optimizer | None
    """None for a framework's own."""
    parameters: Mapping[str, Tensor]
    afterwards: list[Callable[[], Result]]
    """What a check leaves to be done once the step has been taken."""
    spans: Mapping[str, slice] = field(default_factory=dict)
    """Where parameters lie, if the optimizer holds them in flat tensors."""


class UpdateCheck:
    def __init__(self) -> None:
        self._turn = 0
        self._checked_at: dict[str, int] = {}
        self._mixes_rows: set[type] = set()
        self._lost: dict[str, float] = {}
        """By parameter, the learning rate at which its last checked update was rounded away."""

    def run(self, update: OptimizerStep, request: Request) -> Result:
        optimizer = update.optimizer
        if optimizer is None:
            return Result(notices=[Notice(_NOT_TORCHS)])
        self._turn += 1
        trained = {
            name: each for name, each in update.parameters.items() if name in request.names and each.grad is not None
        }
        # A gradient that is still to be summed over ranks is no input for one rank's copy.
        trained = {name: each for name, each in trained.items() if placements_of(each) == placements_of(each.grad)}
        chosen = dict(self._choose_spans(trained, update.spans) if update.spans else self._choose(optimizer, trained))
        # On the host a small sample costs one wait. An optimizer that needs whole weights is far faster on the device.
        on_host = sum(_size(trained[name], rows) for name, rows in chosen.items()) <= 2 * SAMPLE_SIZE
        needed = ROOM_ON_DEVICE * sum(map(size_of, parameters_of(optimizer)))
        on_host = on_host or any(devices.free_bytes(each) < needed for each in devices.accelerators(trained.values()))
        samples = {name: Sample.of(optimizer, trained[name], rows, on_host) for name, rows in chosen.items()}
        if samples:
            with_gradient = sum(each.grad is not None for each in update.parameters.values())
            is_all = len(samples) == with_gradient and all(map(_is_whole, samples.values()))
            twin = OptimizerCopy(update.model, optimizer)
            update.afterwards.append(partial(self._judge, optimizer, twin, samples, is_all))
        return Result()

    def _choose(self, optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> Iterator[tuple[str, slice | None]]:
        """Those that have waited longest, and their rows. One with a finding stays in view."""
        room = SAMPLE_SIZE
        is_large = sum(each.numel() for each in parameters.values()) > SAMPLE_SIZE
        waiting = sorted(parameters, key=lambda name: self._checked_at.get(name, 0))
        for name in waiting[: MOST_SLICES if is_large else MOST_TENSORS]:
            parameter = parameters[name]
            local = private.local_shard(parameter)
            rows = None
            if is_large and local.numel() > SLICE_SIZE and self._can_cut(optimizer, parameter):
                length = max(SLICE_SIZE * len(local) // local.numel(), 2)
                start = self._turn * length % max(len(local) - length, 1)
                rows = slice(start, start + length)
            size = _size(parameter, rows)
            self._checked_at[name] = self._turn
            if 0 < size <= LARGEST_WHOLE and (type(parameter) in (Tensor, nn.Parameter) or local is not parameter):
                yield name, rows
                room -= size
                if room <= 0:
                    return

    def _can_cut(self, optimizer: Optimizer, parameter: Tensor) -> bool:
        """Whether some of its rows can take their step without the others."""
        state = optimizer.state.get(parameter, {})
        is_dense = parameter.grad is not None and parameter.grad.layout == torch.strided
        if type(optimizer) in self._mixes_rows or not is_dense or holds_objects(state):
            return False
        return all(each.numel() == 1 or each.shape == parameter.shape for each in tensors_in(dict(state)))

    def _choose_spans(self, held: Mapping[str, Tensor], spans: Mapping[str, slice]) -> Iterator[tuple[str, slice]]:
        """One parameter of each flat tensor, the one that has waited longest."""
        waiting = sorted(held.keys() & spans.keys(), key=lambda name: (self._checked_at.get(name, 0), name))
        for name in list({id(held[name]): name for name in reversed(waiting)}.values())[-MOST_SLICES:]:
            self._checked_at[name] = self._turn
            yield name, slice(spans[name].start, min(spans[name].stop, spans[name].start + SLICE_SIZE))

    def _judge(self, optimizer: Optimizer, twin: OptimizerCopy, samples: dict[str, Sample], is_all: bool) -> Result:
        after = {
            name: Sample.of(optimizer, each.parameter, each.rows, each.weight.is_cpu) for name, each in samples.items()
        }
        for device in devices.accelerators(each.parameter for each in samples.values()):
            devices.wait(device)
        if not is_finite(tensor for each in samples.values() for tensor in (each.weight, each.gradient)):
            return Result()
        try:
            trial = OptimizerTrial(twin, samples, after)
        except NotCheckable:
            if any(each.rows for each in samples.values()):  # a square weight's preconditioner was cut with it
                self._mixes_rows.add(type(optimizer))
            raise
        result = self._verdicts(optimizer, twin, trial, samples, is_all)
        moved = math.hypot(*(norm(flatten(after[name].weight) - flatten(samples[name].weight)) for name in samples))
        if size := math.hypot(*(norm(flatten(each.weight)) for each in samples.values())):
            result.scalars["update_ratio"] = moved / size
        healthy = {verdict.parameter for verdict in result.verdicts if isinstance(verdict, Passed)}
        passed = {name: each for name, each in samples.items() if name in healthy}
        result.add(self._lost_updates(optimizer, twin, passed, after, trial.expected))
        return result

    def _verdicts(
        self, optimizer: Optimizer, twin: OptimizerCopy, trial: OptimizerTrial, samples: Samples, is_all: bool
    ) -> Result:
        result = Result(examined=_own_formula(optimizer))
        findings: dict[str | None, list[Fault]] = {}  # by the key of the wrong state; None is the weight
        for name in samples:
            verdicts = trial.verdicts(name)
            part = next((key for key, verdict in verdicts.items() if verdict.kind), None)
            verdict = verdicts[part]
            if isinstance(verdict, Passed):
                result.verdicts.append(verdict)
            elif not is_all and _depends_on_the_rest(twin, optimizer, name, samples):
                result.verdicts += self._coupled(optimizer, samples[name])
            elif trial.is_own_rounding(name, verdicts):
                result.verdicts.append(excused(verdict, MARGIN * verdict.gap.error))
                result.notices += _precision_loss(optimizer, samples[name], verdicts[None])
            else:
                findings.setdefault(part, []).append(verdict)
                self._checked_at[name] = -1
        for part, faults in findings.items():
            result.add(Result(list(faults), [Finding(faults, _cause(optimizer, part, samples[faults[0].parameter]))]))
        return result

    def _coupled(self, optimizer: Optimizer, sample: Sample) -> list[Unchecked]:
        if sample.rows:
            self._mixes_rows.add(type(optimizer))  # the next check takes whole tensors
            return []
        return [
            Unchecked(f"{type(optimizer).__name__} couples its parameters, and they are too many to copy.", path=PATH)
        ]

    def _lost_updates(
        self, optimizer: Optimizer, twin: OptimizerCopy, samples: Samples, after: Samples, expected: Samples
    ) -> Result:
        """At two checks, without a warm-up between them, and also over many steps of a copy in the same dtype."""
        rates = {id(p): float(group.get("lr") or 0) for group in optimizer.param_groups for p in group["params"]}
        twice = []
        for name, sample in samples.items():
            before = self._lost.pop(name, None)
            rate = rates[id(sample.parameter)]
            is_narrow = sample.unit > FLOAT32_UNIT
            if is_narrow and _lost_share(sample, after[name].weight, expected[name].weight) > LOST_SHARE:
                self._lost[name] = rate
                self._checked_at[name] = -1
                if before is not None and rate <= before:
                    twice.append(name)
        if not twice or twin.drew:
            return Result()
        name = min(twice, key=lambda name: samples[name].weight.numel())
        sample = samples[name]
        if not _stays_lost(twin, name, sample, after[name], expected[name]):
            return Result()
        self._checked_at.update(dict.fromkeys(twice, self._turn))
        return Result(notices=[wiring.lost_update(twice, str(sample.weight.dtype).removeprefix("torch."))])


def _stays_lost(twin: OptimizerCopy, name: str, sample: Sample, after: Sample, expected: Sample) -> bool:
    """Over as many steps as should move the weight by a few roundings."""
    step = relative_distance(expected.weight, sample.weight)
    times = min(math.ceil(4 * sample.unit / step), MOST_SIMULATED_STEPS)
    narrow, wide = (attempt(partial(twin.step, {name: sample}, path, Roll(), times)) for path in (TRAINING, FLOAT64))
    if not (narrow and wide) or twin.drew or _lost_share(sample, narrow[name].weight, wide[name].weight) <= LOST_SHARE:
        return False
    # An optimizer that keeps more state for 16 bits has a compensation or a master copy there.
    if len(narrow[name].state) > len(wide[name].state):
        return False
    fresh = twin.step({name: replace(sample, state={})}, FLOAT64)[name]
    return len(after.state) <= len(fresh.state)


def _own_formula(optimizer: Optimizer) -> dict[str, str]:
    """The copy runs the optimizer's own code, so it shares any mistake in that."""
    kind = type(optimizer)
    if kind.__module__.startswith("torch."):
        return {}
    return {"optimizer_formula": f"{kind.__name__} is not torch's, and was compared only with itself"}


def _precision_loss(optimizer: Optimizer, sample: Sample, verdict: Compared) -> list[Notice]:
    if sample.weight.dtype != torch.bfloat16 or verdict.gap.error <= NOTEWORTHY_PRECISION_LOSS:
        return []
    text = (
        f"{type(optimizer).__name__}'s update of {verdict.parameter} is {percent(verdict.gap.error)} off float64's, "
        "from its own rounding or epsilon in bfloat16. If training suffers, keep the weights in float32."
    )
    return [Notice(text, "precision_loss", [verdict.parameter], key="precision loss in the update")]


def _size(parameter: Tensor, rows: slice | None) -> int:
    local = private.local_shard(parameter)
    return (local[rows] if rows else local).numel()


def _is_whole(sample: Sample) -> bool:
    return sample.weight.shape == sample.parameter.shape


def _lost_share(sample: Sample, after: Tensor, expected: Tensor) -> float:
    before = flatten(sample.weight)
    movement = (flatten(expected, before.device) - before).square()
    return float(movement[flatten(after, before.device) == before].sum() / movement.sum().clamp(min=1e-300))


def _depends_on_the_rest(twin: OptimizerCopy, optimizer: Optimizer, name: str, samples: Samples) -> bool:
    """Whether the copy's step changes with what else it holds. Then a sample of the weights says nothing."""
    sample = samples[name]
    half = len(sample.weight) // 2 if sample.weight.dim() and not _is_whole(sample) else None
    others = [p for group in optimizer.param_groups for p in group["params"] if p is not sample.parameter]
    loud = {"": replace(sample, parameter=others[0], gradient=sample.gradient * 1000)} if others else {}
    variants = [{name: sample}, {**loud, name: sample}, samples]
    if half:
        louder = replace(sample, gradient=torch.cat([sample.gradient[:half], sample.gradient[half:] * 1000]))
        variants += [{name: sample.first_half()}, {name: louder}]
    results = []
    settings = []
    group = _group_of(optimizer, sample)
    for variant in variants:  # with the same draws
        if (stepped := attempt(partial(twin.step, variant, FLOAT64))) is None:
            return True
        weight = stepped[name].weight
        state = stepped[name].state
        if half and any(each.numel() > 1 and each.shape != weight.shape for each in tensors_in(dict(state))):
            return True  # factored state, which did not exist when the rows were chosen
        settings.append(twin.last_settings[group])  # some keep a global norm there
        own = variant[name].weight.to(weight.device)
        parts = [weight - own, *(each for each in tensors_in(dict(state)) if each.shape == weight.shape)]
        results.append([each[:half] if half else each for each in parts])
    pairs = (pair for each in results[1:] for pair in zip(each, results[0], strict=False))
    differ = any(each != settings[0] for each in settings) or any(relative_distance(*pair) > 1e-6 for pair in pairs)
    return differ and not twin.drew


def _group_of(optimizer: Optimizer, sample: Sample) -> int:
    groups = enumerate(optimizer.param_groups)
    return next(index for index, group in groups if any(each is sample.parameter for each in group["params"]))


def _cause(optimizer: Optimizer, part: str | None, sample: Sample) -> Cause:
    group = optimizer.param_groups[_group_of(optimizer, sample)]
    details = [f"the figures are those of its state {part!r}"] if part else []
    details += [f"it runs with {key}=True; try without" for key in ("fused", "foreach") if group.get(key)]
    if not sample.parameter.is_contiguous():
        details.append("the parameter is not contiguous; try .contiguous()")
    if sample.weight.dtype == torch.float16 and isinstance(eps := group.get("eps"), float):
        lost = "the squares of small gradients" if eps >= 2**-24 else f"eps={eps:g} and the squares of small gradients"
        details.insert(0, f"the weights are float16, in which {lost} round to zero. {FLOAT16_REMEDY}")
    code = getattr(inspect.unwrap(type(optimizer).step), "__code__", None)
    location = code and f"{code.co_filename}:{code.co_firstlineno}"
    return Cause(f"{type(optimizer).__name__}.step", None, location, tuple(details))
