"""Takes each aten call as it returns, and leaves a verdict for each of its outputs.

On the CPU that is immediate. A device's scores are read late and in batches, so that the host does not wait; until
then a copy of the call is held, in case its score asks for a closer look.
"""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradwatch._core.errors import NotCheckable, attempt, is_out_of_memory
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.tolerances import COARSEST, FLOAT16_UNIT
from gradwatch._numerics.verdict import Compared, Passed, decide, excused
from gradwatch._torch import devices
from gradwatch._torch.aten import bundle, residuals
from gradwatch._torch.aten.call import AtenCall
from gradwatch._torch.aten.confirm import confirm
from gradwatch._torch.aten.rules import rule_for
from gradwatch._torch.aten.tiles import tiles
from gradwatch._torch.localize.bundle import Writer
from gradwatch._torch.tensors import copy_of, is_inexact, size_of

PATH = "float64"
CPU_PATH = "cpu"
UNDERFLOWS = "a result that underflows float16, which a loss scale would prevent"
BATCH = 64  # calls whose scores travel together
MOST_HELD = 2**28  # bytes, and at most an eighth of the free memory
CPU_TILE = 2**16  # numbers
LARGEST_FOR_CPU = 2**24
_NO_MEMORY = "its float64 reference does not fit in the free memory. Free some, or use a smaller batch."


@dataclass(eq=False)
class Judged:
    """What is kept of one call."""

    name: str
    is_backward: bool
    verdicts: dict[int, Compared] = field(default_factory=dict)
    """By output."""
    reaches: dict[int, set[int]] = field(default_factory=dict)
    """By output of a backward kernel, the operator's inputs whose gradient is made from it."""
    refusal: str | None = None
    is_finite: bool = True
    write_bundle: Writer | None = None


@dataclass
class _Held:
    judged: Judged
    call: AtenCall
    home: torch.device
    unit: float
    line: Hashable
    path: str = PATH
    scored: tuple[list[int], Tensor] | None = None
    """None if the reference runs on the host, once the copy has arrived there."""


@dataclass(frozen=True)
class _Batch:
    calls: list[_Held]
    scores: devices.Transfer
    size: int


class Judge:
    def __init__(self, wants_float64: bool, wants_cpu: bool) -> None:
        self._wants_float64 = wants_float64
        self._wants_cpu = wants_cpu
        self._seen_on_cpu: set[Hashable] = set()
        """The kernels and lines that the cpu path has had."""
        self.left_off_cpu: set[str] = set()
        self._open: list[_Held] = []
        self._batches: deque[_Batch] = deque()
        self._open_bytes = 0
        self._bundled: set[Hashable] = set()

    def submit(self, call: AtenCall, line: Hashable, judged: Judged) -> list[Judged]:
        """Returns what it has added for the cpu path."""
        home = max((each.device for each in call.tensors), key=lambda device: device.type != "cpu")
        family = rule_for(call.kernel).family
        formats = {(each.dtype, each.device) for each in call.tensors if is_inexact(each)}
        units = (devices.rounding_unit(dtype, device, family) for dtype, device in formats)
        held = _Held(judged, call, home, max(units), line)
        try:
            self._take(held)
            return self._take_for_cpu(held) if home.type != "cpu" and self._wants_cpu else []
        except NotCheckable as error:
            judged.refusal = str(error)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            judged.refusal = _NO_MEMORY
        return []

    def _take(self, held: _Held) -> None:
        call = held.call
        device = devices.for_float64(held.home)
        if device == held.home:
            held.scored = residuals.scores(call, held.unit, device)
        elif not self._wants_float64:  # this device's reference is the CPU's anyway
            held.path = CPU_PATH
        size = sum(map(size_of, call.tensors))
        if held.home.type != "cpu" and self._make_room(size, device):
            self._hold(replace(held, call=call.mapped(lambda each: _copy(each, device))), size)
        else:
            self._settle(held, None if held.scored is None else held.scored[1].cpu())

    def _take_for_cpu(self, held: _Held) -> list[Judged]:
        """A kernel that is wrong in every precision agrees with float64 on its own device, but not on the CPU."""
        call = held.call
        key = (held.call.kernel, held.unit, held.line)
        rule = rule_for(call.kernel)
        if key in self._seen_on_cpu or held.scored is None or not rule.has_twin:
            return []
        self._seen_on_cpu.add(key)
        tile = next(tiles(call, rule.axes if call.is_dense else None, CPU_TILE))
        if sum(each.numel() for each in tile.call.tensors) > LARGEST_FOR_CPU:
            self.left_off_cpu.add(call.name)
            return []
        part = tile.call
        if tile.partial:  # its share of a sum is not in training's output
            part = replace(part, outputs=residuals.exact_outputs(part, held.home))
        judged = Judged(call.name, held.judged.is_backward, reaches=held.judged.reaches)
        on_host = part.mapped(lambda each: _copy(each, devices.CPU))
        self._hold(_Held(judged, on_host, held.home, held.unit, held.line, CPU_PATH), 0)
        return [judged]

    def _make_room(self, size: int, device: torch.device) -> bool:
        """Waits only while the device is further behind than the copies can bridge."""
        room = min(MOST_HELD, devices.recently_free_bytes(device) / 8)
        if self._open_bytes + size > room / 2:
            self._send()
        while self._batches and (
            self._batches[0].scores.has_arrived or sum(each.size for each in self._batches) + size > room
        ):
            self._receive()
        return size <= room

    def _hold(self, held: _Held, size: int) -> None:
        if self._open and self._open[0].home != held.home:
            self._send()
        self._open.append(held)
        self._open_bytes += size
        if len(self._open) >= BATCH:
            self._send()

    def _send(self) -> None:
        if self._open:
            rows = [each.scored[1] for each in self._open if each.scored]
            together = torch.cat(rows) if rows else torch.zeros(0, device=self._open[0].home)
            self._batches.append(_Batch(self._open, devices.Transfer(together), self._open_bytes))
            self._open = []
            self._open_bytes = 0

    def _receive(self) -> None:
        batch = self._batches.popleft()
        rows = devices.Waits.for_transfer(batch.scores)
        start = 0
        for held in batch.calls:
            count = len(held.scored[0]) if held.scored else 0
            try:
                self._settle(held, rows[start : start + count] if held.scored else None)
            except NotCheckable as error:
                if held.path == CPU_PATH:
                    self.left_off_cpu.add(held.call.name)
                else:
                    held.judged.refusal = str(error)
            start += count

    def finish(self) -> None:
        """Afterwards every call has its verdict, and nothing is held."""
        self._send()
        while self._batches:
            self._receive()

    def abandon(self) -> None:
        """For when training needs the memory."""
        for held in (*self._open, *(each for batch in self._batches for each in batch.calls)):
            held.judged.refusal = _NO_MEMORY
        self._open = []
        self._open_bytes = 0
        self._batches.clear()

    def _settle(self, held: _Held, rows: Tensor | None) -> None:
        call = held.call
        judged = held.judged
        device = devices.CPU if held.scored is None else held.home
        indices, rows = residuals.scores(call, held.unit, device) if held.scored is None else (held.scored[0], rows)
        assert rows is not None
        by_output: dict[int, list[list[float]]] = {}
        for index, row in zip(indices, rows.tolist(), strict=True):
            by_output.setdefault(index, []).append(row)
        is_suspect = False
        for index, own in by_output.items():
            distances, sizes, products, totals, worst_lines = zip(*own, strict=True)
            distance = sum(distances)
            size = sum(sizes)
            norm = math.sqrt(max(size + 2 * sum(products) + distance, 0))
            gap = Gap(norm, math.sqrt(size), math.sqrt(distance))
            judged.verdicts[index] = verdict = decide(str(index), held.path, gap, held.unit)
            judged.is_finite &= not math.isnan(sum(totals)) and sum(totals) != math.inf
            is_suspect |= bool(verdict.kind) or max(worst_lines) > 1
        if is_suspect:
            screened = judged.verdicts
            judged.verdicts = {}
            for index, verdict in confirm(call, held.path, held.unit, held.home, device).items():
                judged.verdicts[index] = _with_underflow(verdict, screened[index])
            self._keep_bundle(held, device)

    def _keep_bundle(self, held: _Held, device: torch.device) -> None:
        name = held.call.name
        line = held.line
        if (name, line) not in self._bundled and any(each.kind for each in held.judged.verdicts.values()):
            self._bundled.add((name, line))
            held.judged.write_bundle = attempt(lambda: bundle.of_kernel(held.call, held.home, device))


def _with_underflow(verdict: Compared, screened: Compared) -> Compared:
    """The closer look forgives the rounding of the result, and the quick one does not."""
    is_lost = (
        verdict.unit == FLOAT16_UNIT and screened.gap.error > COARSEST and verdict.gap.error < screened.gap.error / 4
    )
    if isinstance(verdict, Passed) and is_lost:
        return excused(screened, screened.gap.error, precision_loss=True, detail=UNDERFLOWS)
    return verdict


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.clone() if tensor.is_cpu else copy_of(tensor, device, non_blocking=True)
