"""Every threshold of a verdict, with its reason. docs/verdict.md says how they work together."""

FLOAT32_UNIT = 2.0**-24
TF32_UNIT = 2.0**-11

FLOOR = 0.01  # a smaller error changes training less than the choice of batch does
FLOOR_16_BIT = 0.025  # a healthy bfloat16 ResNet-50 has a median error of 1.1%
KERNEL_FLOOR_16_BIT = 0.04  # finite differences of healthy bfloat16 kernels are up to 2% off
PRECISION_LOSS_LIMIT = 0.5  # healthy trained models reach 48% in 16 bits
NOTEWORTHY_PRECISION_LOSS = 0.1
ONLY_ROUNDING = 10  # such an error means a gradient that is nearly zero in truth
BLIND_NOISE = 2 / 3  # above this, a reversed gradient (relative error 2) is within three times the noise

STEADY = 3  # a fault's mean error over its spread between re-rolls
TRANSIENT = 10  # a one-off fault's error over that of the re-rolls
CERTAIN = 10  # a float64 finite difference's disagreement over its own error estimate
GARBAGE = 1e6  # an error over the norm of all gradients
MOST_ROLLS = 12  # pure noise in a single number passes STEADY once in two million at this count
OPERATOR_ERROR = 64 * FLOAT32_UNIT  # logsumexp's steady error at logits of 100; it shows where gradients cancel
SATURATED = 0.03  # a kernel's gradient over that at half its inputs; a memorised loss has under 0.01
UNDERFLOW = 1e-30  # float32 starts to lose digits here, so float64 proves nothing


def floor(unit: float) -> float:
    """The relative error that passes at once, for a precision with this rounding unit."""
    return FLOOR_16_BIT if unit > FLOAT32_UNIT else FLOOR


def kernel_floor(unit: float) -> float:
    """The same for finite differences at training's precision."""
    return KERNEL_FLOOR_16_BIT if unit > FLOAT32_UNIT else FLOOR


def forward_floor(unit: float) -> float:
    """Beyond this relative error, one operator's output is wrong, not rounded."""
    return 0.1 if unit > FLOAT32_UNIT else 0.003


def jitter(unit: float) -> float:
    """The relative change of inputs that re-rolls rounding. Long float32 sums absorb a single unit."""
    return max(2 * unit, 2.0**-16)


def half_steps(unit: float) -> tuple[float, ...]:
    """For finite differences at training's precision, relative to the input's size. The first is tried first."""
    return (
        (2.0**-3, 2.0**-5)
        if unit > 2.0**-10
        else (2.0**-5, 2.0**-7)
        if unit > FLOAT32_UNIT
        else (2.0**-8, 2.0**-12, 2.0**-5)
    )
