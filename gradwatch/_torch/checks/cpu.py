"""Recomputes sampled operators on the CPU, in the background. It finds a kernel that is wrong in every precision."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.errors import attempt
from gradwatch._numerics.verdict import Explained, Verdict, is_suspect, screen
from gradwatch._torch import devices
from gradwatch._torch.localize.causes import Affected, affected_by, renamed
from gradwatch._torch.localize.operator import judge_backward
from gradwatch._torch.recording import Call, Kind, Recording
from gradwatch._torch.replay.paths import CPU
from gradwatch._torch.replay.trial import CallProgram, ReplayTrial, named
from gradwatch._torch.sampling.rotation import Rotation

PATH = "cpu"
MOST_PENDING = 2


@dataclass(frozen=True)
class _Job:
    step: int
    calls: list[tuple[Call, Affected]]
    screened: Future[list[list[Verdict]]]


class CpuCheck:
    """The worker touches only host copies. What it suspects is confirmed on the training thread, by `finished`."""

    def __init__(self) -> None:
        self._rotation, self._jobs = Rotation(), list[_Job]()

    def run(self, recording: Recording, request: Request) -> Result:
        places = {device for node in recording.nodes for device in node.devices}
        is_news = request.options.wants(PATH) or any(devices.for_float64(each) != devices.CPU for each in places)
        if not is_news or len(self._jobs) >= MOST_PENDING:  # else the float64 path has run on the CPU
            return Result()
        if recording.complete:
            recording = self._rotation.sample(recording)
            self._rotation.review(recording)
        calls = [call for call in recording.calls_of(Kind.OPERATOR) if call.outgoing and not call.without_dropout]
        worker = ThreadPoolExecutor(1, "gradwatch")
        screened = worker.submit(lambda: [attempt(lambda: _screen(call)) or [] for call in calls])  # noqa: B023
        worker.shutdown(wait=False)
        affected = [affected_by(recording, call, request.names) for call in calls]
        self._jobs.append(_Job(recording.step, list(zip(calls, affected, strict=True)), screened))
        return Result()

    @property
    def pending(self) -> bool:
        return bool(self._jobs)

    def finished(self, wait: bool) -> list[tuple[int, Result]]:
        """By step."""
        done = []
        while self._jobs and (wait or self._jobs[0].screened.done()):
            job, result = self._jobs.pop(0), Result()
            for (call, affected), verdicts in zip(job.calls, job.screened.result(), strict=True):
                result.add(self._confirm(call, affected, verdicts))
            done.append((job.step, result))
        return done

    def _confirm(self, call: Call, affected: Affected, verdicts: list[Verdict]) -> Result:
        if not any(map(is_suspect, verdicts)):
            return Result(renamed(verdicts, affected))
        judged = attempt(lambda: judge_backward(call, PATH, CPU, Explained(), None))
        if judged is None:
            return Result()
        if not (judged.faults and judged.cause) or judged.cause.deliberate:
            return Result(renamed([each for each in judged.verdicts if not each.kind], affected))
        self._rotation.faulty.add(call.node.key)
        return Result(renamed(judged.verdicts, affected), [Finding(renamed(judged.faults, affected), judged.cause)])


def _screen(call: Call) -> list[Verdict]:
    on_host = replace(call, node=replace(call.node, devices=[devices.CPU] * len(call.node.devices)))
    trial = ReplayTrial(PATH, CallProgram(on_host), CPU, named(call.outgoing or {}))
    return screen(trial, list(map(str, call.wanted)), Explained())
