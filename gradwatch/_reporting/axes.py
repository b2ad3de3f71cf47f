"""Where the labels of an axis go."""

import math


def ticks(low: float, high: float, most: int, least_gap: float = 0.0) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten, from `low` to `high`."""
    wanted = max((high - low) / most, least_gap, 1e-12)
    power = 10.0 ** math.floor(math.log10(wanted))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= wanted)
    return [number * gap for number in range(math.ceil(low / gap - 1e-9), math.floor(high / gap + 1e-9) + 1)]


def step_ticks(first: int, last: int, most: int = 7) -> list[int]:
    return [round(tick) for tick in ticks(first, last, most, least_gap=1)]
