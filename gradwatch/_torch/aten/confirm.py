"""Gives the verdict on a call whose quick score was too high: rounding, a sum kept in 16 bits, or a fault."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradwatch._core.errors import attempt, foreign
from gradwatch._numerics import stability
from gradwatch._numerics.tolerances import FLOAT16_UNIT, MARGIN, PRECISION_LOSS_LIMIT, floor
from gradwatch._numerics.verdict import Compared, Fault, Passed, excused
from gradwatch._torch.aten import residuals, tiles
from gradwatch._torch.aten.call import AtenCall
from gradwatch._torch.aten.rules import rule_for
from gradwatch._torch.tensors import copy_of, is_inexact, relative_distance, uniform

NARROW_SUM = "a sum that is kept in 16 bits"
MOST_ROLLS = 8
FEW_NUMBERS = 256
PARTS = (8, 64)  # a sum is split into so many; into more only if that changed it, or if the sum has stopped growing


def confirm(call: AtenCall, path: str, unit: float, home: torch.device, device: torch.device) -> dict[int, Compared]:
    """By output. Training ran the kernel on `home`, and the reference runs on `device`."""
    verdicts = _judged(call, path, unit, device)
    faults = {index: each for index, each in verdicts.items() if isinstance(each, Fault)}
    if not faults:
        return verdicts
    at_home = call if device == home else call.mapped(lambda each: each.to(home))
    again = attempt(lambda: _judged(_repeated(at_home), path, unit, device))
    for index, fault in faults.items():
        fault = replace(fault, persistent=None if again is None else bool(again[index].kind))
        explained = attempt(partial(_as_narrow_sum, at_home, fault, device)) if unit >= FLOAT16_UNIT else None
        verdicts[index] = explained or fault
    return verdicts


def _judged(call: AtenCall, path: str, unit: float, device: torch.device) -> dict[int, Compared]:
    """One roll may leave a short row or a few sums where they were by chance, so a fault in those gets several."""

    def with_rolls(rolls: int) -> dict[int, Compared]:
        found = residuals.residuals(call, unit, device, rolls)
        return {index: stability.judge(str(index), path, each, unit) for index, each in found.items()}

    def is_doubtful(index: int, verdict: Compared) -> bool:
        is_small = (output := call.outputs[index]) is not None and output.numel() < FEW_NUMBERS
        return bool(verdict.kind) and verdict.gap.error < verdict.allowance * (MARGIN if is_small else 1)

    verdicts = with_rolls(1)
    doubtful = [index for index, each in verdicts.items() if is_doubtful(index, each)]
    again = with_rolls(MOST_ROLLS) if doubtful else {}
    return verdicts | {index: again[index] for index in doubtful}


def _repeated(call: AtenCall, **changed: Tensor) -> AtenCall:
    with foreign(f"running {call.name} again"):
        if torch.Tag.nondeterministic_seeded in call.kernel.tags and "attention" not in call.name:
            raise ValueError("it would draw other numbers")
        return call.repeated(copy_of, **changed)


def _as_narrow_sum(call: AtenCall, fault: Fault, device: torch.device) -> Compared | None:
    """An error that goes once the terms are summed in parts, and the parts in float32, is the accumulator's."""
    terms = [name for name, each in call.arguments.items() if isinstance(each, Tensor) and is_inexact(each)]
    rule = rule_for(call.kernel)
    if not fault.persistent or rule.axes is tiles.elementwise or rule.factors or not terms:
        return None
    index = int(fault.parameter)
    name = next((each for each in terms if each in ("source", "src", "values", "mat1")), terms[0])
    error = fault.gap.error
    for count in PARTS:
        outputs = list(call.outputs)
        outputs[index] = total = _summed_in_parts(call, name, index, count)
        rest = _judged(replace(call, outputs=outputs), fault.path, fault.unit, device)[index]
        if isinstance(rest, Passed) and rest.gap.error <= error / 2:
            break
        # A wrong kernel gives the same result in parts. A narrow sum gives another, though by chance no better one.
        has_changed = relative_distance(total, call.outputs[index]) > 0.3 * error  # type: ignore[arg-type]
        if not ((has_changed and rest.gap.error < 2 * error) or error > PRECISION_LOSS_LIMIT):
            break
    if rest.gap.error > fault.gap.error / 2:
        return None
    if fault.gap.error > PRECISION_LOSS_LIMIT > MARGIN * fault.noise:  # else the true sum is nearly zero
        return replace(fault, detail=NARROW_SUM)
    return excused(fault, max(floor(fault.unit), 2 * rest.gap.error), precision_loss=True, detail=NARROW_SUM)


def _summed_in_parts(call: AtenCall, name: str, index: int, count: int) -> Tensor:
    """Each part has zeros in place of the other terms, so no shape or index changes."""
    terms = call.arguments[name]
    owners = ((uniform(terms, "parts") + 1) * count / 2).floor().clamp(max=count - 1)

    def output(part: int) -> Tensor:
        result = _repeated(call, **{name: torch.where(owners == part, terms, 0)}).outputs[index]
        assert result is not None
        return result.float()

    without_terms = output(-1)
    total = without_terms.clone()
    for part in range(count):
        total += output(part) - without_terms
    return total
