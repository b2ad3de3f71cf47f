"""Opens a replay, and chooses the gradients that are held against it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import mxnet as mx
import numpy as np

from gradwatch._core.checks import Result
from gradwatch._core.records import Notice, list_names
from gradwatch._gluon import arrays
from gradwatch._gluon.capture.recording import BackwardPass, Call, Recording
from gradwatch._gluon.replay.engine import Replay, agree
from gradwatch._gluon.replay.user_code import on_copies
from gradwatch._numerics.gap import Gap, Gradients
from gradwatch._numerics.verdict import Unchecked

_STAND_IN = "gradwatch checks a repeat of the step instead of training's own gradients"
_OTHER_LOSS = (
    f"a replay gives another loss than training did, so {_STAND_IN}. "
    "Look for an array that is changed in place during the forward pass."
)


@contextmanager
def replay_of(recording: Recording) -> Iterator[Replay]:
    """Inside `isolation.aside`. Only the user's own operators can read the net's parameters."""
    runs_user_code = any(call.is_users or call.subgraphs for call in recording.calls)
    with (
        mx.util.np_array(False),
        mx.np_shape(recording.numpy_shapes),
        np.errstate(all="ignore"),  # masks are infinite
        on_copies() if runs_user_code else nullcontext(),
        arrays.kernel_errors("the replay"),
    ):
        replay = Replay(recording)
        replay.require_memory()
        yield replay


def comparable(ended: BackwardPass, replay: Replay) -> tuple[Gradients, Result]:
    """The gradients to check, and what the user is to be told where those are not training's own."""
    losses = [replay.anchors[head] for head in ended.recording.heads]
    hidden_draws = ended.recording.hidden_draws
    live = ended.gradients
    if not hidden_draws and not ended.hidden and all(map(agree, ended.losses, losses)):
        return live, Result()
    repeat, losses = replay.whole()
    observed = repeat
    result = Result()
    if hidden_draws:
        result.notices.append(_about_draws(hidden_draws, live, repeat))
    elif not all(map(agree, ended.losses, losses)):
        result.notices.append(Notice(_OTHER_LOSS))
    else:
        observed = {name: repeat[name] if name in ended.hidden else live[name] for name in live}
    if ended.hidden:
        reason = (
            "part of the gradient comes through calls that cannot be replayed (autograd.grad, a block inside an "
            "autograd.Function, or a graph from before the last update). The rest is checked in a repeat."
        )
        result.verdicts.append(Unchecked(reason, tuple(sorted(ended.hidden))))
    return observed, result


def _about_draws(calls: list[Call], live: Gradients, repeat: Gradients) -> Notice:
    is_unchanged = all(Gap.between(live[name], repeat[name]).error < 1e-6 for name in live)
    if is_unchanged and all(call.lost_dropout for call in calls):
        return Notice(
            f"dropout= has no effect in {calls[0].site.block}: this MXNet kernel ignores it. "
            "Stack single layers with nn.Dropout between them."
        )
    names = list_names(list(dict.fromkeys(call.name for call in calls)))
    return Notice(
        f"MXNet does not show the random numbers of {names} here, so {_STAND_IN}, with other draws (none inside a "
        "recurrent layer). That finds wrong kernels but not one-off faults. nn.Dropout shows its mask on the CPU, "
        "unless it is hybridized with static_alloc."
    )
