"""When the ranks meet, and what they agree on: the findings to act on, and the next step to check."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.distributed.algorithms.join import Join

from gradwatch._core.monitor import Monitor
from gradwatch._core.outcome import Outcome, conclude
from gradwatch._core.patch import patch
from gradwatch._torch.checks.ranks import RanksCheck
from gradwatch._torch.distributed.crossings import Crossings
from gradwatch._torch.distributed.digests import Digests
from gradwatch._torch.distributed.exchange import Exchange
from gradwatch._torch.distributed.repeats import Repeats

PATIENCE_SECONDS = 60.0  # for a rank that is busy with a check, beyond some times this rank's own step
LONGEST_PATIENCE_SECONDS = 300.0  # well under the process group's own timeout
SHORT_PATIENCE_SECONDS = 10.0  # for a rank that has just left the same backward pass
LAST_EPOCH = -1  # ranks may reach the end from different ones
MOST_UNSENT = 100
MOST_SHARED = 8  # outcomes in the reply, which every rank reads


@dataclass(frozen=True)
class Message:
    outcomes: list[Outcome] = field(default_factory=list)
    checked: bool = False
    next_check: float = 0
    pending: bool = False
    """It has results still to come, from its worker or from the update."""
    digests: Digests | None = None


class Ranks:
    """Meetings are planned from what all ranks know alike. Only a NaN calls one that is not."""

    def __init__(self, monitor: Monitor, exchange: Exchange, resume: Callable[[int], None], step: Callable[[], int]):
        self._monitor = monitor
        self._resume = resume
        self._step = step
        self._exchange: Exchange | None = exchange
        self._check = RanksCheck()
        self._updates = 0
        self.crossings = Crossings(Repeats(exchange.store))
        self._planned_at = time.monotonic()
        self._unsent: list[Outcome] = []
        self._has_met = False
        self._awaits_results = False
        self._meets_unplanned = True
        self._unpatch = patch(Join, "__exit__", self._on_join)

    def plan(self, step: int, is_planned: bool) -> None:
        """As a step begins. If its check `is_planned`, the other ranks make it too."""
        self._planned_at = time.monotonic()
        self.crossings.plan(step, is_planned and self._exchange is not None)

    def detach(self) -> None:
        self._unpatch()
        self.crossings.repeats.close()

    def agree(self, step: int, message: Message, planned: bool, saw_nan: bool) -> Message:
        self._updates += 1
        exchange = self._exchange
        planned = planned or self._awaits_results
        if exchange is None:
            return message
        if not self._has_met and not exchange.ask("hello", None, lambda _: (True, None), 3 * SHORT_PATIENCE_SECONDS)[0]:
            self._go_on_alone(exchange, "not every rank is watched")
            return message
        self._has_met = True
        if not planned and not (saw_nan and self._meets_unplanned):
            return replace(message, outcomes=self._hold(message.outcomes))
        patience = self._patience(exchange) if planned else SHORT_PATIENCE_SECONDS
        reply = self._meet(exchange, step, self._updates, message, patience)
        if reply is None:
            self._meets_unplanned &= planned
            if planned and not exchange.someone_is_away:
                self._go_on_alone(exchange, "a rank did not answer")
            if message.checked and self._exchange:
                self._monitor.schedule.agreed_step = message.next_check
            return message if planned else replace(message, outcomes=self._hold(message.outcomes))
        self._awaits_results = reply.pending
        if reply.checked:
            self._monitor.schedule.agreed_step = reply.next_check
        return reply

    def _patience(self, exchange: Exchange) -> float:
        """A rank that skips this update keeps the others waiting for so long, once. Rank 0 needs time for each."""
        step = time.monotonic() - self._planned_at
        return min(PATIENCE_SECONDS + 3 * step + exchange.size / 5, LONGEST_PATIENCE_SECONDS)

    def close(self, outcomes: list[Outcome], failed: bool) -> list[Outcome]:
        """After a failure the other ranks may be gone, or stuck in a collective, so nobody waits for them."""
        exchange = self._exchange
        reply = None
        if exchange and self._has_met:
            exchange.step_out()
            exchange.epoch = LAST_EPOCH
            if failed:
                exchange.step_out()
            elif exchange.rank:  # rank 0's script may be waiting for this process to end
                exchange.tell("last", self._with_unsent(exchange, Message(outcomes)))
            else:
                reply = self._meet(exchange, self._step(), "last", Message(outcomes), LONGEST_PATIENCE_SECONDS)
            exchange.leave(0 if failed else SHORT_PATIENCE_SECONDS)
        return reply.outcomes if reply else outcomes

    def _meet(self, exchange: Exchange, step: int, topic: object, message: Message, patience: float) -> Message | None:
        message = self._with_unsent(exchange, message)
        reply, everything = exchange.ask(topic, message, lambda messages: self.decide(step, messages), patience)
        return reply and replace(reply, outcomes=everything or reply.outcomes)  # type: ignore[no-any-return]

    def _with_unsent(self, exchange: Exchange, message: Message) -> Message:
        outcomes = [*self._unsent, *message.outcomes]
        self._unsent = []
        if exchange.rank:  # rank 0's own verdicts fill the curves; of the others' only faults matter
            outcomes = [replace(each, verdicts=[v for v in each.verdicts if v.kind]) for each in outcomes]
        return replace(message, outcomes=outcomes)

    def decide(self, step: int, messages: Sequence[Message]) -> tuple[Message, list[Outcome]]:
        """On rank 0: the reply, and all outcomes."""
        outcomes = _nan_only_where_it_arose(messages)
        digests = [each.digests for each in messages if each.digests]
        if len(digests) == len(messages):
            results = self._check.run(digests).items()
            outcomes += [conclude(result, self._monitor.options, step, rank) for rank, result in results]
        reply = Message(
            _to_share(outcomes),
            any(each.checked for each in messages),
            max(each.next_check for each in messages),
            any(each.pending for each in messages),
        )
        return reply, outcomes

    def _hold(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Only rank 0 writes, so the others keep their findings for the next meeting."""
        if not self._monitor.rank:
            return outcomes
        self._unsent = [*self._unsent, *outcomes][:MOST_UNSENT]
        return []

    def _go_on_alone(self, exchange: Exchange, reason: str) -> None:
        exchange.step_out()
        self._exchange = None
        self._monitor.schedule.agreed_step = None
        self._monitor.notice(
            f"{reason}, so each rank now checks and acts on its own, and only rank 0's findings are written. "
            "Add gradwatch on every rank."
        )

    def _on_join(self, proceed: Callable[..., Any], join: Join, kind: Any, *details: Any) -> Any:
        """A rank that has run out of data shadows the others' collectives in here, and comes to no meeting."""
        if (exchange := self._exchange) is None or kind is not None:
            return proceed(join, kind, *details)
        with self._monitor.guard("leaving the other ranks"):
            exchange.step_out()
        try:
            return proceed(join, kind, *details)
        finally:
            with self._monitor.guard("joining the other ranks again"):
                exchange.epoch = exchange.epoch + 1
                self._updates = 0
                self._awaits_results = False
                step, _ = exchange.ask("step", self._step(), lambda steps: (max(steps), None), SHORT_PATIENCE_SECONDS)
                self._resume(self._step() if step is None else step)


def _to_share(outcomes: list[Outcome]) -> list[Outcome]:
    """The first few with findings, and the first of each kind, since the kind decides what all ranks do."""
    news = [each for each in outcomes if each.alerts or each.notices]
    first_of_kind: dict[str, Outcome] = {}
    for each in reversed(news):
        kinds = [*(alert.kind for alert in each.alerts), *(notice.code for notice in each.notices)]
        first_of_kind.update(dict.fromkeys(kinds, each))
    shared = {id(each): each for each in (*news[:MOST_SHARED], *first_of_kind.values())}
    return [Outcome(each.step, alerts=each.alerts, notices=each.notices) for each in shared.values()]


def _nan_only_where_it_arose(messages: Sequence[Message]) -> list[Outcome]:
    """Averaging brings one rank's NaN to all. Only the ranks that found its origin report it, or else the first."""
    nans = [[a for each in message.outcomes for a in each.alerts if a.kind == "nonfinite"] for message in messages]
    reporters = [rank for rank, alerts in enumerate(nans) if any(a.operation or a.persistent for a in alerts)]
    reporters = reporters or [rank for rank, alerts in enumerate(nans) if alerts][:1]
    return [
        each if rank in reporters else replace(each, alerts=[a for a in each.alerts if a.kind != "nonfinite"])
        for rank, message in enumerate(messages)
        for each in message.outcomes
    ]
