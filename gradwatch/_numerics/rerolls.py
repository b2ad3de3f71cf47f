"""The noise of a whole step: how far its gradients move when the weights are moved by one rounding."""

from collections.abc import Callable, Collection

from gradwatch._numerics.gap import Gap, Gradients, norm
from gradwatch._numerics.verdict import Compared, decide

MOST_ROLLS = 12  # the largest of fewer can be a quarter of one more by chance, if the gradient is a single number

Roll = Callable[[int], tuple[Gradients, Gradients]]
"""A repeat of the step, and what its operators add up to. Each roll moves the weights anew; roll 0 leaves them."""


def is_repeated(gap: Gap, observed: Gradients, repeat: Gradients, name: str) -> bool:
    return norm(observed[name] - repeat[name]) <= gap.distance / 2


def judge(
    names: Collection[str], path: str, unit: float, observed: Gradients, exact: Gradients, roll: Roll
) -> dict[str, Compared]:
    """Whether a step's gradients are what its operators add up to, at training's precision."""
    repeat, expected = roll(0)
    gaps = {name: Gap.between(observed[name], expected[name]) for name in names}
    noises = {name: norm(expected[name] - exact[name]) for name in names}
    verdicts = {name: decide(name, path, gap, unit) for name, gap in gaps.items()}
    for number in range(1, MOST_ROLLS + 1):
        suspects = [name for name in names if verdicts[name].kind]
        if not suspects:
            break
        other_repeat, other_expected = roll(number)
        for name in suspects:
            moved = other_expected[name] - expected[name]
            noise = norm(moved)
            # In a deep net one rounding turns the gradient far, but a fault's error turns with it.
            if is_repeated(gaps[name], observed, repeat, name):
                noise = min(noise, norm(other_repeat[name] - repeat[name] - moved))
            noises[name] = max(noises[name], noise)
            verdicts[name] = decide(name, path, gaps[name], unit, noises[name])
    return verdicts
