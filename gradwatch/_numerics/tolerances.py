"""Every threshold of a verdict, with its reason. docs/verdict.md says how they work together."""

FLOAT64_UNIT = 2.0**-53
FLOAT32_UNIT = 2.0**-24
FLOAT16_UNIT = 2.0**-11
TF32_UNIT = 2.0**-10  # ten bits like float16, but tensor cores may truncate where float16 rounds
BFLOAT16_UNIT = 2.0**-8
INT8_UNIT = 2.0**-6  # of a typical number, in a row that is scaled by its largest
FLOAT8_UNIT = 2.0**-4

FLOOR = 0.01  # a smaller error changes training less than the choice of batch does
FLOOR_16_BIT = 0.02  # five roundings in bfloat16
KERNEL_FLOOR_16_BIT = 0.04  # slopes of healthy bfloat16 kernels are up to 2% off
MARGIN = 4  # a fault's error over the noise; healthy kernels of pretrained models reach 3.2
COARSEST = 0.1  # a comparison that could not show this error gives no coverage
LONG_SUM_ERROR = 2.0**-15  # of its terms: a float32 sum of n terms rounds like sqrt(n) single roundings of them
PRECISION_LOSS_LIMIT = 0.5  # a sum kept in 16 bits is an alert beyond this
NOTEWORTHY_PRECISION_LOSS = 0.1
ONLY_ROUNDING = 10  # such an error means a gradient that is nearly zero in truth
UNDERFLOW = 1e-30  # float32 starts to lose digits here, so float64 proves nothing
MASKED = 1e8  # a larger value stands for an infinity, and would swallow any change

_PRECISIONS = {
    FLOAT64_UNIT: "float64",
    FLOAT32_UNIT: "float32",
    FLOAT16_UNIT: "float16",
    TF32_UNIT: "TF32",
    BFLOAT16_UNIT: "bfloat16",
    INT8_UNIT: "int8",
}


def precision_name(unit: float) -> str:
    return _PRECISIONS.get(unit, "float8")


def floor(unit: float) -> float:
    """The relative error that passes at once, for a precision with this rounding unit."""
    return FLOOR_16_BIT if unit > FLOAT32_UNIT else FLOOR


def kernel_floor(unit: float) -> float:
    """The same for slopes that are measured at that precision."""
    return KERNEL_FLOOR_16_BIT if unit > FLOAT32_UNIT else FLOOR


def forward_floor(unit: float) -> float:
    """Beyond this relative error, two runs of one piece of code computed different things."""
    return 0.1 if unit > FLOAT32_UNIT else 0.003


def jitter(unit: float) -> float:
    """The relative change of inputs that stands for rounding at this precision."""
    return min(max(unit, LONG_SUM_ERROR), BFLOAT16_UNIT)
