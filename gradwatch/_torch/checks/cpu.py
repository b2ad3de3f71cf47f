"""Recomputes sampled operators on the CPU, in the background. It finds a kernel that is wrong in every precision."""

import math
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from gradwatch._core import memory
from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.errors import attempt
from gradwatch._core.options import Options
from gradwatch._core.records import Notice
from gradwatch._core.schedule import LONGEST_WAIT_SECONDS, STARTUP_SECONDS
from gradwatch._numerics.verdict import Explained, Verdict, is_suspect, screen
from gradwatch._torch import devices
from gradwatch._torch.localize.causes import Affected, affected_by, renamed
from gradwatch._torch.localize.operator import Judged, judge_backward, judge_forward
from gradwatch._torch.recording import Call, Gradients, Kind, Recording
from gradwatch._torch.replay.paths import CPU, TRAINING
from gradwatch._torch.replay.step import strays
from gradwatch._torch.replay.trial import CallProgram, ReplayTrial, backward_of, named
from gradwatch._torch.sampling.rotation import MOST_BYTES, SHARE_OF_HOST, Rotation
from gradwatch._torch.tensors import is_finite, size_of

PATH = "cpu"
MOST_PENDING = 2
BYTES_PER_NUMBER = 32  # in float64: the value, what autograd saves, the gradient and the comparison
_NO_MEMORY = "the cpu path left out operators that the host's free memory cannot hold. Free some, or raise its limit."


@dataclass
class _Task:
    """One call, all on the host. The worker fills in the last two fields."""

    call: Call
    observed: Gradients
    affected: Affected
    verdicts: list[Verdict] | None = None
    """None if the time ran out before its turn."""
    output_differs: bool = False


@dataclass(frozen=True)
class _Job:
    step: int
    tasks: list[_Task]
    seconds: Future[float]


@dataclass
class _Allowance:
    """The worker competes with the data loaders and for the interpreter, so its time obeys the budget too."""

    spent: float = 0.0
    started: float = field(default_factory=lambda: time.perf_counter())

    def for_next_job(self, options: Options) -> float:
        """In seconds. Zero until the budget has paid for the earlier jobs."""
        if options.every_n_steps:
            return math.inf
        earned = STARTUP_SECONDS + options.budget * (time.perf_counter() - self.started)
        return max(STARTUP_SECONDS, options.budget * LONGEST_WAIT_SECONDS) if earned > self.spent else 0.0


class CpuCheck:
    """The worker touches only host copies. What it suspects is confirmed on the training thread, by `finished`."""

    def __init__(self) -> None:
        self._rotation, self._allowance, self._jobs = Rotation(), _Allowance(), list[_Job]()
        self._turns: Counter[Hashable] = Counter()
        """By signature, how many calls have been recomputed."""

    def run(self, recording: Recording, request: Request) -> Result:
        places = {device for node in recording.nodes for device in node.devices}
        # Where float64 is computed on the CPU anyway, that path has made this comparison.
        is_news = request.options.wants(PATH) or any(devices.for_float64(each) != devices.CPU for each in places)
        seconds = self._allowance.for_next_job(request.options)
        if not is_news or not seconds or len(self._jobs) >= MOST_PENDING:
            return Result()
        free = memory.free_host_bytes()
        calls = self._sample(recording, free) if recording.complete else recording.calls_of(Kind.OPERATOR)
        fitting = [call for call in calls if BYTES_PER_NUMBER * sum(map(Tensor.numel, _tensors(call))) <= free / 2]
        tasks = [
            _Task(call, observed, affected_by(recording, call, request.names))
            for call in map(_without_draws, self._by_urgency(fitting))
            if call and (observed := attempt(partial(_observed, call)))
        ]
        if tasks:
            worker = ThreadPoolExecutor(1, "gradwatch")
            self._jobs.append(_Job(recording.step, tasks, worker.submit(_screen_all, tasks, seconds)))
            worker.shutdown(wait=False)
        return Result(notices=[Notice(_NO_MEMORY)] if len(fitting) < len(calls) else [])

    def _sample(self, recording: Recording, free: float) -> list[Call]:
        """This check is rare, so it takes turns of the rotation for as long as they bring operators that are new."""
        recording = replace(recording, calls=recording.calls_of(Kind.OPERATOR))
        calls, room, known = list[Call](), min(MOST_BYTES, SHARE_OF_HOST * free), set(self._turns)
        while room > 0:
            sampled, rounds = self._rotation.sample(recording), self._rotation.rounds
            self._rotation.review(sampled)
            taken = {call.node for call in calls}
            turn = [call for call in sampled.calls_of(Kind.OPERATOR) if call.node not in taken]
            calls += turn
            room -= sum(size_of(tensor) for call in turn for tensor in _tensors(call))
            new = {call.node.signature for call in turn} - known
            if not new or self._rotation.rounds > rounds:
                break
            known |= new
        return calls

    def _by_urgency(self, calls: Iterable[Call]) -> list[Call]:
        """The time may run out, so known faults come first, and then the operators that have had the fewest turns."""
        turns, ranks = self._turns.copy(), {}
        for call in calls:
            ranks[call] = call.node.key not in self._rotation.faulty, turns[call.node.signature]
            turns[call.node.signature] += 1
        return sorted(ranks, key=ranks.__getitem__)

    @property
    def pending(self) -> bool:
        return bool(self._jobs)

    def finished(self, wait: bool) -> list[tuple[int, Result]]:
        """By step."""
        done = []
        while self._jobs and (wait or self._jobs[0].seconds.done()):
            job, result = self._jobs.pop(0), Result()
            self._allowance.spent += job.seconds.result()
            for task in job.tasks:
                if task.verdicts is not None:
                    self._turns[task.call.node.signature] += 1
                    result.add(self._confirm(task, task.verdicts))
            done.append((job.step, result))
        return done

    def _confirm(self, task: _Task, screened: list[Verdict]) -> Result:
        call, judged = task.call, Judged(screened)
        if any(map(is_suspect, screened)):
            judged = attempt(lambda: judge_backward(call, PATH, CPU, Explained(), None)) or Judged([])
        if task.output_differs and not judged.faults:
            forward = attempt(lambda: judge_forward(call, PATH, CPU))
            judged = forward if forward and forward.faults else judged
        if not (judged.faults and judged.cause) or judged.cause.deliberate:
            return Result(renamed([each for each in judged.verdicts if not each.kind], task.affected))
        self._rotation.faulty.add(call.node.key)
        faults = renamed(judged.faults, task.affected)
        return Result(renamed(judged.verdicts, task.affected), [Finding(faults, judged.cause)] if faults else [])


def _tensors(call: Call) -> list[Tensor]:
    return [*call.inputs, *call.incoming.values()]


def _without_draws(call: Call) -> Call | None:
    """Reusing draws takes a dispatch mode, and entering one sets flags that the training thread's compiler reads."""
    if not call.draws:
        return call
    return replace(call, draws=None, muted=True) if call.node.operator.family else None


def _observed(call: Call) -> Gradients:
    """Where training's own gradients cannot be compared, a repeat on its device stands in."""
    if call.outgoing is not None and not call.without_dropout:
        return call.outgoing
    repeated = backward_of(call, call.inputs, call.incoming, TRAINING)[1]
    return {index: gradient.cpu() for index, gradient in repeated.items()}


def _screen_all(tasks: Sequence[_Task], seconds: float) -> float:
    """Returns the time that it took."""
    start = time.perf_counter()
    for task in tasks:
        if time.perf_counter() - start > seconds:
            break
        task.verdicts = attempt(partial(_screen, task)) or []
    return time.perf_counter() - start


def _screen(task: _Task) -> list[Verdict]:
    call = replace(task.call, node=replace(task.call.node, devices=[devices.CPU] * len(task.call.node.devices)))
    if not is_finite([*call.incoming.values(), *task.observed.values()]):
        return []  # the sentinel's business
    outputs, expected = backward_of(call, call.inputs, call.incoming, CPU)
    task.output_differs = not call.without_dropout and strays(call, outputs)
    trial = ReplayTrial(PATH, CallProgram(call), CPU, named(task.observed), expected=named(expected))
    return screen(trial, list(map(str, call.wanted)), Explained())
