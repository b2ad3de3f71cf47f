"""What gradwatch knows about particular MXNet operators, by their registered names."""

from collections.abc import Mapping


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMPARISONS = _names("equal not_equal greater greater_equal lesser lesser_equal less less_equal logical_and "
                      "logical_or logical_xor logical_not")  # fmt: skip

# Their gradient is zero by definition. Replays hold their outputs fixed, and with them every discrete choice.
_HELD = _names("""BlockGrad argmax argmin argmax_channel argsort one_hot round rint ceil floor trunc fix sign around
    zeros_like ones_like full_like shape_array size_array arange_like index_array nonzero isnan isinf isfinite
    MultiBoxPrior MultiBoxTarget MultiBoxDetection Proposal MultiProposal box_iou box_encode bipartite_matching""")

_NUMPY_DRAWS = _names("""bernoulli choice exponential gamma gumbel logistic multinomial normal normal_n pareto powerd
    rayleigh uniform uniform_n weibull""")

# They ignore the incoming gradient, and send back that of a loss which they never compute.
LOSS_LAYERS = _names("""SoftmaxOutput LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput SVMOutput
    MakeLoss make_loss""")

ALTER_GRADIENTS = _names("_contrib_gradientmultiplier _contrib_round_ste _contrib_sign_ste IdentityAttachKLSparseReg")

DEPEND_ON_MODE = _names("BatchNorm BatchNorm_v1 _contrib_SyncBatchNorm _contrib_BatchNormWithReLU Dropout")

HAVE_CUDNN_SWITCH = _names("Convolution Deconvolution Pooling BatchNorm BilinearSampler SpatialTransformer")

VENDOR_KERNELS = HAVE_CUDNN_SWITCH | _names("""FullyConnected Activation LeakyReLU LRN LayerNorm softmax log_softmax
    SoftmaxOutput SoftmaxActivation Concat elemwise_add add_n transpose slice RNN _contrib_BatchNormWithReLU""")

# The first input that never takes a gradient: running statistics, indices, labels and lengths.
_FIRST_PLAIN_INPUT = {
    **dict.fromkeys(("BatchNorm", "BatchNorm_v1", "_contrib_SyncBatchNorm", "_contrib_BatchNormWithReLU"), 3),
    **dict.fromkeys(_names("take batch_take pick gather_nd SequenceMask SequenceLast SequenceReverse"), 1),
    **dict.fromkeys(("CTCLoss", "softmax_cross_entropy"), 1),
}


def takes_gradient(operator: str, position: int) -> bool:
    if operator in ("Embedding", "_contrib_SparseEmbedding"):
        return position == 1
    return position < _FIRST_PLAIN_INPUT.get(operator, position + 1)


def is_held(operator: str, attributes: Mapping[str, str]) -> bool:
    name = operator.removesuffix("_scalar")
    for prefix in ("_contrib_", "_npi_", "_npx_", "broadcast_", "_"):
        name = name.removeprefix(prefix)
    if name == "topk":
        return attributes.get("ret_typ", "indices") in ("indices", "mask")
    if name == "Cast":
        return "float" not in attributes["dtype"]
    return name in _HELD or name in _COMPARISONS


def is_sample(operator: str, attributes: Mapping[str, str]) -> bool:
    """Whether it returns random numbers through which no gradient flows."""
    if operator.startswith("_random_pdf_") or is_set(attributes, "get_prob"):
        return False
    return operator.startswith(("_random_", "_sample_")) or operator == "_shuffle"


def draws(operator: str, attributes: Mapping[str, str], training: bool) -> bool:
    if operator == "Dropout":
        return float(attributes.get("p", 0.5)) > 0 and (training or attributes.get("mode") == "always")
    if operator == "RNN":
        return training and float(attributes.get("p", 0)) > 0 and int(attributes["num_layers"]) > 1
    if operator.startswith("_npi_"):
        return operator.removeprefix("_npi_") in _NUMPY_DRAWS
    return is_sample(operator, attributes) or operator == "_sample_multinomial"


def saturates(operator: str, attributes: Mapping[str, str]) -> bool:
    """Whether its backward pass works from its rounded output, and so loses a derivative near zero."""
    name = attributes.get("act_type", operator).removeprefix("_npi_").removeprefix("_npx_")
    return name in ("tanh", "sigmoid", "elu", "selu", "softmax", "softmin", "log_softmax", "softmax_cross_entropy")


def is_set(attributes: Mapping[str, str], name: str) -> bool:
    return attributes.get(name, "0").lower() in ("1", "true")
