"""Computes one recorded call's gradients again, and judges training's against them by backward stability."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradwatch._core.errors import attempt
from gradwatch._numerics import stability
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.stability import Profile, Residual
from gradwatch._numerics.tolerances import FLOAT16_UNIT, UNDERFLOW, jitter
from gradwatch._numerics.verdict import Compared, Fault, decide
from gradwatch._torch import devices
from gradwatch._torch.recording import Call, Gradients
from gradwatch._torch.replay.evaluate import differentiate, evaluate, path_for, prepared
from gradwatch._torch.replay.jitter import Jitter
from gradwatch._torch.replay.paths import Path
from gradwatch._torch.tensors import flatten, gaps_between, is_inexact, laid_out_as, uniform


@dataclass(frozen=True)
class Roll:
    """One re-roll of the rounding: x -> x * (1 - size * u), with u in [0, 2], which keeps a probability one."""

    number: int = 0
    size: float = 0.0

    def moved(self, tensor: Tensor) -> Tensor:
        if not self.number or tensor.layout != torch.strided or not is_inexact(tensor):
            return tensor
        return laid_out_as(tensor, tensor * (1 - self.size * (1 + uniform(tensor, self.number))))


def backward_of(call: Call, values: Sequence[Tensor], incoming: Gradients, path: Path) -> Gradients:
    """The gradients of the call's inputs. One without float64 runs in float32, if training's precision is less."""

    def run(path: Path) -> Gradients:
        inputs = prepared(call.node, values, path)
        return differentiate(evaluate(call, inputs, path), incoming, inputs, call.wanted)

    path = path_for(call.node, path)
    if path.dtype == torch.float64 and call.node.unit >= FLOAT16_UNIT and any(each.itemsize == 2 for each in values):
        return attempt(lambda: run(path)) or run(replace(path, dtype=torch.float32))
    return run(path)


def judge_gradients(
    observed: Gradients,
    exact: Gradients,
    wanted: Sequence[int],
    path: str,
    unit: float,
    jittered: Callable[[int], Gradients],
) -> list[Compared]:
    """By the position of the input. `jittered` computes `exact` again for a roll, and only after a disagreement."""
    gaps = gaps_between(_only(wanted, observed), _only(wanted, exact))
    verdicts = {index: decide(str(index), path, gaps.get(index, Gap(0.0, 0.0, 0.0)), unit) for index in wanted}
    suspects = [index for index, each in verdicts.items() if each.kind not in (None, "nonfinite")]
    rolls = [jittered(roll) for roll in (1, 2)] if suspects else []
    for index in suspects:
        like = exact[index] if index in exact else observed[index]
        ours, theirs, *others = (_array(each.get(index), like) for each in (observed, exact, *rolls))
        noise = torch.maximum(*((each - theirs).nan_to_num(0, 0, 0).square() for each in others))
        squares = theirs.square(), (ours - theirs).square(), noise + (unit * theirs).square() + UNDERFLOW**2
        residual = Residual(gaps[index].norm, *(Profile.of(each.numpy()) for each in squares))
        verdict = stability.judge(str(index), path, residual, unit)
        if isinstance(verdict, Fault):
            verdict = verdict.with_sample(ours.flatten(), theirs.flatten())
        verdicts[index] = verdict
    return list(verdicts.values())


def _only(wanted: Sequence[int], gradients: Gradients) -> Gradients:
    return {index: gradients[index] for index in wanted if index in gradients}


def _array(gradient: Tensor | None, like: Tensor) -> Tensor:
    flat = flatten(like if gradient is None else gradient, devices.CPU)
    return (torch.zeros_like(flat) if gradient is None else flat).reshape(*like.shape[:-1], -1)


def jittered(
    compute: Callable[[list[Tensor], Gradients], Gradients], call: Call, path: Path, inside: bool
) -> Callable[[int], Gradients]:
    """With the inputs moved by one of training's roundings, and if `inside`, every intermediate result too."""
    unit = jitter(call.node.unit)

    def rolled(number: int) -> Gradients:
        roll = Roll(number, unit / 2)
        wide = replace(path, dtype=torch.float64, cpu=True)

        def moved(tensor: Tensor) -> Tensor:
            return roll.moved(wide.convert(tensor, tensor.device))

        inputs = [moved(each) if source else each for each, source in zip(call.inputs, call.node.sources, strict=False)]
        with Jitter(unit / 2, number) if inside else nullcontext():
            return compute(inputs, {index: moved(each) for index, each in call.incoming.items()})

    return rolled
