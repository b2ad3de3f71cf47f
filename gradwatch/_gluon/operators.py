"""What gradwatch knows about particular MXNet operators: one table, keyed by their registered names."""

import enum
from collections.abc import Mapping


class Trait(enum.Enum):
    HELD = enum.auto()
    """Its gradient is zero by definition. Replays hold its output fixed, and with it every discrete choice."""
    SAMPLE = enum.auto()
    """It returns random numbers through which no gradient flows."""
    DRAWS = enum.auto()
    """It draws random numbers, and may pass a gradient to their parameters."""
    LOSS_LAYER = enum.auto()
    """It ignores the incoming gradient, and sends back that of a loss which it never computes."""
    ALTERS_GRADIENT = enum.auto()
    DEPENDS_ON_MODE = enum.auto()
    CUDNN_SWITCH = enum.auto()
    VENDOR_KERNEL = enum.auto()
    SUMS = enum.auto()
    """Its forward pass adds up the values of its first input, or their powers."""
    SUMS_EXPONENTIALS = enum.auto()
    SYMMETRIC = enum.auto()
    """It reads half of a symmetric matrix, and shares the gradient between both halves."""
    STATISTICS = enum.auto()
    """Its inputs from the fourth on are running statistics."""
    INDEXED = enum.auto()
    """Its inputs from the second on are indices, labels or lengths."""
    LOOKUP = enum.auto()
    """Only its second input, the table, takes a gradient."""
    MEAN = enum.auto()


_BATCH_NORMS = "BatchNorm BatchNorm_v1 _contrib_SyncBatchNorm _contrib_BatchNormWithReLU"
_CUDNN = "Convolution Deconvolution Pooling BatchNorm BilinearSampler SpatialTransformer"
_NAMES = {
    Trait.HELD: """BlockGrad argmax argmax_channel argmin argsort one_hot ceil fix floor rint round sign trunc
        ones_like zeros_like shape_array size_array logical_not _logical_and _logical_and_scalar _logical_or
        _logical_or_scalar _logical_xor _logical_xor_scalar _equal _equal_scalar _not_equal _not_equal_scalar _greater
        _greater_scalar _greater_equal _greater_equal_scalar _lesser _lesser_scalar _lesser_equal _lesser_equal_scalar
        broadcast_equal broadcast_not_equal broadcast_greater broadcast_greater_equal broadcast_lesser
        broadcast_lesser_equal broadcast_logical_and broadcast_logical_or broadcast_logical_xor
        _contrib_MultiBoxDetection _contrib_MultiBoxPrior _contrib_MultiBoxTarget _contrib_MultiProposal
        _contrib_Proposal _contrib_arange_like _contrib_bipartite_matching _contrib_box_encode _contrib_box_iou
        _contrib_index_array _npi_argmax _npi_argmin _npi_around _npi_ceil _npi_fix _npi_floor _npi_rint _npi_sign
        _npi_trunc _npi_full_like _npi_isfinite _npi_isinf _npi_isnan _npi_logical_not _npi_equal _npi_equal_scalar
        _npi_not_equal _npi_not_equal_scalar _npi_greater _npi_greater_scalar _npi_greater_equal
        _npi_greater_equal_scalar _npi_less _npi_less_scalar _npi_less_equal _npi_less_equal_scalar _npx_nonzero""",
    Trait.SAMPLE: """_random_exponential _random_exponential_like _random_gamma _random_gamma_like _random_normal
        _random_normal_like _random_poisson _random_poisson_like _random_uniform _random_uniform_like _random_randint
        _random_negative_binomial _random_negative_binomial_like _random_generalized_negative_binomial
        _random_generalized_negative_binomial_like _sample_exponential _sample_gamma _sample_multinomial _sample_normal
        _sample_negative_binomial _sample_generalized_negative_binomial _sample_poisson _sample_uniform
        _sample_unique_zipfian _shuffle""",
    Trait.DRAWS: """_npi_bernoulli _npi_choice _npi_exponential _npi_gamma _npi_gumbel _npi_logistic _npi_multinomial
        _npi_normal _npi_normal_n _npi_pareto _npi_powerd _npi_rayleigh _npi_uniform _npi_uniform_n _npi_weibull""",
    Trait.LOSS_LAYER: """SoftmaxOutput LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput SVMOutput
        MakeLoss make_loss""",
    Trait.ALTERS_GRADIENT: "_contrib_gradientmultiplier _contrib_round_ste _contrib_sign_ste IdentityAttachKLSparseReg",
    Trait.DEPENDS_ON_MODE: f"{_BATCH_NORMS} Dropout",
    Trait.CUDNN_SWITCH: _CUDNN,
    Trait.VENDOR_KERNEL: f"""{_CUDNN} FullyConnected Activation LeakyReLU LRN LayerNorm softmax log_softmax
        SoftmaxOutput SoftmaxActivation Concat elemwise_add add_n transpose slice RNN _contrib_BatchNormWithReLU""",
    Trait.SUMS: "sum mean norm nansum _np_sum _npi_mean _np_cumsum",
    Trait.SUMS_EXPONENTIALS: "softmax log_softmax",
    Trait.SYMMETRIC: "_linalg_potrf _linalg_syevd _npi_cholesky",
    Trait.STATISTICS: _BATCH_NORMS,
    Trait.INDEXED: """take batch_take pick gather_nd SequenceMask SequenceLast SequenceReverse CTCLoss
        softmax_cross_entropy""",
    Trait.LOOKUP: "Embedding _contrib_SparseEmbedding",
    Trait.MEAN: "mean _npi_mean",
}
TABLE = frozenset((operator, trait) for trait, names in _NAMES.items() for operator in names.split())


def has(operator: str, trait: Trait) -> bool:
    return (operator, trait) in TABLE


def takes_gradient(operator: str, position: int) -> bool:
    if has(operator, Trait.LOOKUP):
        return position == 1
    if has(operator, Trait.STATISTICS):
        return position < 3
    return position == 0 or not has(operator, Trait.INDEXED)


def is_held(operator: str, attributes: Mapping[str, str]) -> bool:
    if operator == "topk":
        return attributes.get("ret_typ", "indices") in ("indices", "mask")
    if operator == "Cast":
        return "float" not in attributes["dtype"]
    return has(operator, Trait.HELD)


def is_sample(operator: str, attributes: Mapping[str, str]) -> bool:
    return has(operator, Trait.SAMPLE) and not is_set(attributes, "get_prob")


def is_random(operator: str) -> bool:
    """Whether it draws random numbers other than a dropout mask."""
    return has(operator, Trait.SAMPLE) or has(operator, Trait.DRAWS)


def draws(operator: str, attributes: Mapping[str, str], training: bool) -> bool:
    if operator == "Dropout":
        return float(attributes.get("p", 0.5)) > 0 and (training or attributes.get("mode") == "always")
    if operator == "RNN":
        return training and float(attributes.get("p", 0)) > 0 and int(attributes["num_layers"]) > 1
    return is_random(operator)


def is_set(attributes: Mapping[str, str], name: str) -> bool:
    return attributes.get(name, "0").lower() in ("1", "true")
