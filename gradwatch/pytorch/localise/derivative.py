"""Finite differences disagree: which operator's backward is not the derivative of its forward?

Operators are tested along the change that real weights cause, not in arbitrary directions, because many are right
only on the inputs that they are meant for (CTC on log-probabilities, Cholesky on symmetric matrices).
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from gradwatch import differences
from gradwatch.causes import Cause
from gradwatch.gap import Gradients
from gradwatch.pytorch import private
from gradwatch.pytorch.calls import Call
from gradwatch.pytorch.localise import bundle
from gradwatch.pytorch.localise.capture import Balancing, Capturing, Sighting
from gradwatch.pytorch.localise.search import Blame, Scene, cause_at, upstream
from gradwatch.pytorch.objective import Objective
from gradwatch.pytorch.sites import Site, module_names
from gradwatch.pytorch.trials import Flat
from gradwatch.verdict import Verdict

STEP = 1e-7
# Their documentation says that the gradient is other than the derivative: always, or with one of these options.
DOCUMENTED = (
    *(
        "gumbel_softmax",
        "fake_quantize",
        "fused_moving_avg",
        "_standard_gamma",
        "_sample_dirichlet",
        "_Dirichlet",
        "normal",
    ),
    *("gaussian_nll_loss", "binary_cross_entropy", "cosine_similarity", "to_dense", "nextafter"),
    *("cholesky", "linalg_cholesky", "linalg_eigh", "linalg_eigvalsh"),  # they read only one triangle
)
DOCUMENTED_OPTIONS = ("padding_idx", "scale_grad_by_freq", "max_norm")
_KINKED = (
    *("relu", "abs", "clamp", "clip", "max", "min", "median", "where", "sign", "norm", "dist", "hard", "threshold"),
    *("l1", "hinge", "margin", "shrink", "sort", "topk", "pool", "elu", "index", "mask", "grid_sample", "std"),
)


def search(scene: Scene, objective: Objective, faults: Sequence[Verdict]) -> Iterator[Blame]:
    capturing = Capturing(module_names(scene.model), objective.holding())
    run = objective.run({}, capturing, backward=True)
    for sighting, used in capturing.sealed:
        if cut_off := [fault for fault in faults if fault.kind == "zero" and id(run.leaves[fault.parameter]) in used]:
            yield cut_off, _sealed(sighting)
    direction = {fault.parameter: objective.direction(fault.parameter, -2) for fault in faults}
    above, below = (Balancing(capturing.calls, objective.holding()) for _ in range(2))
    higher = objective.run({name: part * STEP for name, part in direction.items()}, above).objective
    lower = objective.run({name: part * -STEP for name, part in direction.items()}, below).objective
    measured = (higher - lower) / (2 * STEP)
    missing = abs(_slope(objective.gradients, direction) - measured)
    missing_unfolded = abs(_slope(Flat(run.gradients, scene.step.leaves), direction) - measured)
    if capturing.checkpoint and missing_unfolded < missing / 10:
        yield faults, cause_at(capturing.checkpoint, ["recomputing the block gives other values than its first run"])
    for call in (each for each in capturing.higher_derivatives() if not may_be_deliberate(each) and _fails(each)):
        detail = f"its derivative of order {call.order + 1} is wrong, in float64 too"
        yield faults, cause_at(call, [detail], bundle.of_call(call, differences.PATH, {}))
    culprits = [call for call in capturing.backwards() if _imbalance(call, above, below) > missing / 20]
    for call in sorted(culprits, key=lambda call: (may_be_deliberate(call), -_imbalance(call, above, below))):
        # With derivatives in the loss, gradient also bypasses the hooks that the balance relies on.
        if call.custom or not capturing.differentiations:
            detail = "its backward is not the derivative of its forward, in float64 too"
            cause = cause_at(call, [detail], bundle.of_call(call, differences.PATH, {}))
            yield upstream(faults, capturing, call, run), replace(cause, deliberate=may_be_deliberate(call))
    hooked = any(private.gradient_hooks(run.leaves[fault.parameter]) for fault in faults)
    if hook := Sighting("a parameter's gradient hook", Site()) if hooked else capturing.hook:
        yield faults, replace(cause_at(hook, ["it changes the gradient"]), deliberate=True)
    if capturing.has_derivatives and not (
        capturing.has_blind_spot or any(map(may_be_deliberate, capturing.calls.values()))
    ):
        yield faults, Cause(details=("the loss holds a derivative, and one of torch's higher derivatives is wrong",))


def _slope(gradients: Gradients, direction: Mapping[str, Tensor]) -> float:
    return sum(float(gradients[name] @ part) for name, part in direction.items() if name in gradients)


def _sealed(sighting: Sighting) -> Cause:
    if sighting.custom is CheckpointFunction:
        detail = "none of its inputs needs a gradient, so its block gets none. Pass use_reentrant=False."
        return cause_at(replace(sighting, name="checkpoint"), [detail], bundle.of_checkpoint)
    return replace(cause_at(sighting, ["it uses parameters that are not among its inputs"]), deliberate=True)


def _imbalance(call: Call, above: Balancing, below: Balancing) -> float:
    if call not in above.balances or call not in below.balances or above.constants[call] != below.constants[call]:
        return 0.0
    return abs(above.balances[call] - below.balances[call]) / (2 * STEP)


def may_be_deliberate(call: Call) -> bool:
    options = (call.arguments[1].get(option) for option in DOCUMENTED_OPTIONS)
    documented = call.name.startswith(DOCUMENTED) and call.name not in ("normalize", "binary_cross_entropy_with_logits")
    return call.hand_written or documented or any(value is not None and value is not False for value in options)


def has_kinks(operation: str) -> bool:
    return any(word in operation for word in _KINKED)


def _fails(call: Call) -> bool:
    with suppress(Exception):  # most operators have no such derivative at all
        objective = Objective(call, list(call.leaves))
        return any(verdict.kind for verdict in differences.differentiate(objective, objective.names).verdicts)
    return False
