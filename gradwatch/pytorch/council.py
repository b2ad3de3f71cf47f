"""When the ranks meet, and what they decide there."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor, nn

from gradwatch.causes import Cause
from gradwatch.examination import Examination, Findings, History
from gradwatch.monitor import Monitor
from gradwatch.pytorch import parallel, team
from gradwatch.pytorch.sites import parameters_by_name
from gradwatch.pytorch.team import Message, Team

MOST_UNSENT = 100


class Council:
    """Meetings are planned from what all ranks know alike. Only a NaN calls one that is not."""

    def __init__(self, monitor: Monitor, model: nn.Module) -> None:
        self._monitor, self._model = monitor, model
        self._team: Team | None = Team()
        self._updates = 0
        self._unsent: list[Findings] = []
        self._awaiting_workers = False
        self._roll_calls_work = True

    def message(self, step: int, checked: bool, parameters: Sequence[Tensor], local: Mapping[str, Tensor]) -> Message:
        if not checked:
            return Message()
        self._monitor.schedule.checked(step)
        wanted = parallel.replicated_ids(self._model).intersection(map(id, parameters))
        named = parameters_by_name(self._model)
        reduced = {name: each.grad for name, each in named.items() if id(each) in wanted and each.grad is not None}
        digests = team.digests(reduced), team.digests({name: local[name] for name in reduced if name in local})
        return Message([], True, self._monitor.schedule.forecast(step), False, False, *digests)

    def confer(self, step: int, message: Message, planned: bool, saw_nan: bool) -> tuple[list[Findings], bool]:
        """Returns the findings to act on, and whether the step counts as checked."""
        self._updates += 1
        if self._team and self._updates == 1 and not self._team.is_complete():
            self._disband("not every rank is watched")
        if self._team is None:
            return message.findings, message.checked
        meets = planned or self._awaiting_workers
        if not meets and saw_nan and self._roll_calls_work:
            meets = self._roll_calls_work = self._team.roll_call(self._updates)
        if not meets:
            return self._keep(message.findings), False
        messages = self._team.meet(self._updates, self._with_unsent(message))
        if messages is None:
            self._disband("a rank did not answer")
            return message.findings, message.checked
        self._awaiting_workers = any(each.pending for each in messages)
        if checked := any(each.checked for each in messages):
            self._monitor.schedule.checked(step)
            self._monitor.schedule.agreed_step = max(each.next_check for each in messages)
        return [*team.merged(messages), *self._judge_reduction(step, messages)], checked

    def adjourn(self, findings: list[Findings], failed: bool) -> list[Findings]:
        """After a failure the other ranks may be gone, or stuck in a collective, so nobody waits for them."""
        if self._team is None:
            return findings
        messages = self._team.meet("last", self._with_unsent(Message(findings)), 0 if failed else team.PATIENCE_SECONDS)
        self._team.leave(team.ROLL_CALL_SECONDS)
        return findings if messages is None else team.merged(messages)

    def _keep(self, findings: list[Findings]) -> list[Findings]:
        """Only rank 0 writes, so the others hold their findings for the next meeting."""
        if not self._monitor.rank:
            return findings
        self._unsent = [*self._unsent, *findings][:MOST_UNSENT]
        return []

    def _with_unsent(self, message: Message) -> Message:
        unsent, self._unsent = self._unsent, []
        return replace(message, findings=[*unsent, *message.findings])

    def _disband(self, reason: str) -> None:
        self._team, self._monitor.schedule.agreed_step = None, None
        self._monitor.notice(
            f"{reason}, so each rank now checks and acts on its own, and only rank 0's findings are written. "
            "Add gradwatch on every rank."
        )

    def _judge_reduction(self, step: int, messages: Sequence[Message]) -> list[Findings]:
        found = []
        for rank, names in team.dissenters(messages).items():
            examination = Examination(self._monitor.options, History(), step, [], rank)
            detail = "ranks must agree after the reduction; look at no_sync, communication hooks and edits of .grad"
            examination.blame(
                examination.unmeasured(names, "diverged", "reduction"), Cause("all_reduce", details=(detail,))
            )
            found.append(examination.findings())
        return found
