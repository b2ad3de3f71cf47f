"""The one table of what is known about torch's operators."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, Literal

import torch
from torch import Tensor

from gradwatch._torch import private
from gradwatch._torch.tensors import tensors_in

Shrinks = Literal["all", "features", "lookup", "not channels", "not heads", "not space"]
Argument = tuple[int, str]
"""A position, and the keyword for it."""


@dataclass(frozen=True)
class Operator:
    name: str
    writes: tuple[Argument, ...] = ()
    hand_written: bool = False
    passive: bool = False
    """It computes nothing."""
    exposes_memory: bool = False
    """It hands a tensor's values or address to code that gradwatch cannot see."""
    communicates: bool = False
    allocates: bool = False
    """It returns uninitialised memory."""
    unfolds: bool = False
    """It is Python code made of other operators, which are recorded in its place."""
    random: bool = False
    dropout: Argument | None = None
    elementwise: bool = False
    shrinks: Shrinks | None = None
    """Along which dimensions its formula stays the same on a corner of its inputs. A lookup's indices wrap around."""
    saturates: bool = False
    """Its backward pass works from a rounded output, and so loses a derivative near zero."""
    unobserved_from: float = math.inf
    """Given this many tensors, it would round in another way under a dispatch mode, so it is judged as a whole."""
    moves: bool = False
    """It only selects, copies or reshapes."""
    cast: bool = False
    dim: Argument | None = None
    """For one that returns values and their indices, whose ties each dtype and device breaks in its own way."""
    ambiguous: bool = False
    """More than one output is right, as with an eigenvector's sign, or it depends on the memory around the input."""
    documented: bool = False
    """Its documentation says that the gradient is other than the derivative."""
    documented_options: tuple[str, ...] = ()
    constraint: Callable[[Tensor], Tensor] | None = None
    """Projects onto the inputs that it is meant for. Its gradient is right only along changes among those."""
    smooth: bool = False
    """It has no kink, so it must be right even at a special point such as a singular matrix."""
    family: str | None = None
    """Which of the backends' TF32 flags it obeys."""
    vendor: bool = False
    """It may run on cuDNN or oneDNN."""
    loss: bool = False
    """It can reduce items to their mean."""

    @property
    def lends_memory(self) -> bool:
        """It hands out a tensor's address, and not only a copy of its values."""
        return self.exposes_memory and self.name not in ("item", "tolist")


def _rows(names: str, **traits: Any) -> dict[str, dict[str, Any]]:
    return dict.fromkeys(names.split(), traits)


_ROWS = [
    _rows(
        "get set delete len repr format hash deepcopy reduce_ex size dim ndimension numel nelement stride "
        "storage_offset is_contiguous is_floating_point is_complex element_size requires_grad retain_grad device "
        "_set_grad_enabled get_device register_hook register_post_accumulate_grad_hook backward grad record_stream",
        passive=True,
    ),
    _rows("data_ptr numpy array dlpack untyped_storage storage item tolist", exposes_memory=True),
    _rows("empty empty_like new_empty empty_strided new_empty_strided", allocates=True),
    _rows("multi_head_attention_forward", unfolds=True),
    _rows(
        "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout feature_dropout native_dropout",
        random=True,
        dropout=(1, "p"),
    ),
    _rows("scaled_dot_product_attention", dropout=(4, "dropout_p"), shrinks="not heads", family="matmul"),
    _rows("lstm gru rnn_tanh rnn_relu", random=True, family="rnn", vendor=True),
    _rows("gumbel_softmax fractional_max_pool2d fractional_max_pool3d", random=True),
    _rows("fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices", random=True),
    _rows(
        "relu gelu silu mish elu leaky_relu softplus hardtanh hardswish rsub truediv dropout masked_fill",
        elementwise=True,
    ),
    _rows(
        "tanh sigmoid gelu silu mish elu selu celu softplus logsigmoid log_sigmoid erf erfc tanhshrink", saturates=True
    ),
    _rows(
        "layer_norm rms_norm batch_norm instance_norm softmax log_softmax logsumexp linear addmm matmul mm bmm baddbmm "
        "einsum conv1d conv2d conv3d sum mean var std norm linalg_vector_norm normalize cumsum mse_loss l1_loss "
        "binary_cross_entropy_with_logits",
        shrinks="all",
    ),
    _rows(
        "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d "
        "adaptive_avg_pool3d interpolate",
        shrinks="not space",
    ),
    _rows("group_norm pixel_shuffle conv_transpose1d conv_transpose2d conv_transpose3d", shrinks="not channels"),
    _rows(
        "embedding cross_entropy nll_loss gather take_along_dim index_select index_add scatter_add", shrinks="lookup"
    ),
    _rows("getitem setitem index_put index_copy embedding_bag scatter scatter_reduce", shrinks="features"),
    _rows("prod cumprod", unobserved_from=1),
    _rows("masked_fill", unobserved_from=3),
    _rows(
        "view view_as reshape reshape_as flatten unflatten transpose permute t T mT squeeze unsqueeze expand expand_as "
        "contiguous clone split split_with_sizes chunk unbind narrow select getitem cat concat stack movedim swapaxes "
        "repeat roll flip copy setitem",
        moves=True,
    ),
    _rows("to type type_as float half bfloat16 double chalf cfloat cdouble cpu cuda xpu", cast=True, moves=True),
    _rows("topk kthvalue", dim=(2, "dim")),
    _rows("sort max min median nanmedian mode cummax cummin", dim=(1, "dim")),
    _rows(
        "svd linalg_svd linalg_eig linalg_eigh linalg_eigvals linalg_qr qr linalg_lu linalg_lu_factor lu svd_lowrank "
        "pca_lowrank lobpcg as_strided as_strided_copy",
        ambiguous=True,
    ),
    _rows(
        "gumbel_softmax fake_quantize_per_tensor_affine fake_quantize_per_channel_affine "
        "fused_moving_avg_obs_fake_quant "
        "_fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine _standard_gamma "
        "_sample_dirichlet normal gaussian_nll_loss binary_cross_entropy cosine_similarity to_dense nextafter cholesky "
        "linalg_cholesky linalg_cholesky_ex linalg_eigh linalg_eigvalsh cholesky_inverse cholesky_solve",
        documented=True,
    ),
    _rows("embedding embedding_bag", documented_options=("scale_grad_by_freq", "max_norm")),
    _rows(
        "cholesky linalg_cholesky linalg_cholesky_ex linalg_eigh linalg_eigvalsh", constraint=lambda x: (x + x.mH) / 2
    ),
    _rows("linalg_pinv", documented_options=("hermitian",)),
    _rows("ctc_loss", constraint=lambda x: x.log_softmax(-1)),
    _rows("det linalg_det prod cumprod", smooth=True),
    _rows("linear addmm matmul mm bmm baddbmm einsum tensordot bilinear _grouped_mm", family="matmul"),
    _rows(
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution",
        family="conv",
        vendor=True,
    ),
    _rows("ctc_loss", vendor=True),
    _rows(
        "mean cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy kl_div "
        "binary_cross_entropy_with_logits",
        loss=True,
    ),
]
_VALUE_ATTRIBUTES = ("data", "T", "mT", "H", "mH", "real", "imag")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "div", "pow", "mod", "floordiv", "matmul", "and", "or", "xor")


@cache
def named(name: str) -> Operator:
    traits = {key: value for rows in _ROWS for key, value in rows.get(name, {}).items()}
    packet: Any = getattr(torch.ops.aten, name, None) or getattr(torch.ops.aten, f"{name}_", None)
    tags = [getattr(packet, each).tags for each in packet.overloads()] if private.is_library_operator(packet) else []
    if any(torch.Tag.pointwise in each for each in tags) and "dim" not in traits and name != "prelu":
        traits["elementwise"] = True
    if traits.get("elementwise"):
        traits["shrinks"] = "all"
    if any(torch.Tag.nondeterministic_seeded in each for each in tags):
        traits["random"] = True
    return Operator(name, **traits)


@lru_cache(4096)
def operator_of(function: Any) -> Operator:
    """For a function that a torch function mode is shown."""
    if private.is_library_operator(function):
        qualified = private.qualified_name(function)
        space, _, name = qualified.partition("::")
        writes = tuple(private.written_arguments(function))
        if space in ("aten", "prims"):
            return replace(named(name.removesuffix("_")), writes=writes)
        return Operator(qualified, writes, hand_written="c10d" not in space, communicates="c10d" in space)
    name = getattr(function, "__name__", "")
    home = getattr(function, "__module__", None) or "torch"
    if home.startswith("torch.distributed"):
        return Operator(name, communicates=True)
    if home.partition(".")[0] != "torch":  # a library's own function, which asks for overrides as torch's do
        return Operator(name, unfolds=True)
    if name in ("__get__", "__set__") and function.__self__.__name__ in _VALUE_ATTRIBUTES:
        return named(function.__self__.__name__) if name == "__get__" else Operator("set_data", ((0, "self"),))
    plain, is_in_place = _plain_name(name)
    operator = named(plain)
    return replace(operator, writes=((0, "tensor"),)) if is_in_place and not operator.passive else operator


def _plain_name(name: str) -> tuple[str, bool]:
    """Such as "add" for `add_`, `__radd__` and `__iadd__`, and whether it writes to its first argument."""
    if not name.startswith("__"):
        return name.removesuffix("_"), name.endswith("_") or name == "setitem"
    plain = name.strip("_")
    if plain[:1] in ("i", "r") and plain[1:] in _ARITHMETIC:
        return plain[1:], plain[0] == "i"
    return plain, plain == "setitem"


def argument(place: Argument, args: Sequence[Any], kwargs: Mapping[str, Any], default: Any = None) -> Any:
    return args[place[0]] if len(args) > place[0] else kwargs.get(place[1], default)


def written_by(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    written = [argument(place, args, kwargs) for place in operator.writes]
    if "out" in kwargs:
        written.append(kwargs["out"])
    if kwargs.get("inplace") is True:
        written.append(args[0])
    return tensors_in(written) if written else []


def dropout_of(operator: Operator, args: Sequence[Any]) -> Argument | None:
    """Where the dropout rate is. A recurrent layer's position depends on whether its input is packed."""
    if operator.family == "rnn":
        return next(((index, "dropout") for index, each in enumerate(args) if type(each) is float), None)
    return operator.dropout


def may_draw(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if not operator.random:
        return False
    place = dropout_of(operator, args)
    drops_by_default = operator.family is None  # attention does not
    return place is None or bool(argument(place, args, kwargs, drops_by_default))


def without_dropout(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    place = dropout_of(operator, args)
    if place is None:
        return tuple(args), dict(kwargs)
    if len(args) > place[0]:
        return (*args[: place[0]], 0.0, *args[place[0] + 1 :]), dict(kwargs)
    return tuple(args), {**kwargs, place[1]: 0.0}


def is_documented(operator: Operator, kwargs: Mapping[str, Any]) -> bool:
    options = map(kwargs.get, operator.documented_options)
    return operator.documented or any(value is not None and value is not False for value in options)
