"""The one table of what is known about aten kernels. One without a row is compared, whole, with its float64 twin."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from gradwatch._torch.aten import formulas, tiles
from gradwatch._torch.aten.call import AtenCall


@dataclass(frozen=True)
class Rule:
    ignored: bool = False
    """It computes nothing, or only draws random numbers."""
    opaque: bool = False
    """It keeps state that only its own backward kernel can read, so its operator is judged as a whole."""
    reference: Callable[[AtenCall], formulas.Outputs] = formulas.twin
    factors: Callable[[AtenCall], Any] | None = None
    """For a decomposition, in place of a reference: the product of its outputs, and what that should be."""
    reads_outputs: bool = False
    outputs: int | None = None
    """How many of the first outputs are results. The rest are scratch space, which may be left unwritten."""
    narrow: str | None = None
    """An argument that is only looked up in, or not read at all, and so need not be widened."""
    coordinates: str | None = None
    """An argument that is shifted and scaled to pixels, and so rounds absolutely. Results jump between pixels."""
    widest: torch.dtype = torch.float64
    axes: tiles.Axes | None = None
    family: str | None = None
    """Which of the backends' TF32 flags it obeys."""

    @property
    def has_twin(self) -> bool:
        """Whether the reference is the device's own kernel."""
        return self.reference is formulas.twin and not self.factors


def _rows(names: str, **traits: Any) -> dict[str, dict[str, Any]]:
    return dict.fromkeys(names.split(), traits)


def _both_passes(names: str) -> str:
    return " ".join(f"{name} {name}_backward" for name in names.split())


_ATTENTION = (
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_fused_attention_overrideable"
)
_NEAREST = _both_passes(" ".join(f"upsample_nearest{n}d _upsample_nearest_exact{n}d" for n in (1, 2, 3)))
_ROWS = [
    _rows(
        "_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk lift_fresh_copy empty_like new_empty "
        "new_empty_strided zeros_like ones_like full_like new_zeros new_ones new_full zero fill resize resize_as set "
        "record_stream _local_scalar_dense _linalg_check_errors _sparse_coo_tensor_with_dims_and_tensors",
        ignored=True,
    ),
    _rows(_both_passes("mkldnn_rnn_layer _cudnn_rnn miopen_rnn _cudnn_ctc_loss") + " _lstm_mps", opaque=True),
    _rows("_grouped_mm _scaled_mm lstm_mps_backward", opaque=True),
    _rows("mm addmm bmm baddbmm", axes=tiles.product, family="matmul"),
    _rows("mv addmv dot addbmm _trilinear", family="matmul"),
    _rows(_both_passes("convolution"), axes=tiles.samples, family="conv"),
    _rows(_ATTENTION, reference=formulas.attention, outputs=1, axes=tiles.samples, family="matmul"),
    _rows(
        " ".join(f"{name}_backward" for name in _ATTENTION.split()),
        reference=formulas.attention_backward,
        axes=tiles.samples,
        family="matmul",
    ),
    _rows("_to_copy", reference=formulas.converted, axes=tiles.elementwise),
    _rows("native_dropout", reference=formulas.dropout, reads_outputs=True, axes=tiles.elementwise),
    _rows(
        "copy clone masked_fill native_dropout_backward leaky_relu_backward elu_backward softplus_backward "
        "hardtanh_backward hardswish_backward hardsigmoid_backward mish_backward hardswish",
        axes=tiles.elementwise,
    ),
    _rows(
        "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data sum mean amax amin "
        "logsumexp cumsum cat slice_backward select_backward index_select",
        axes=tiles.beside_dim,
    ),
    _rows(_both_passes("native_layer_norm _fused_rms_norm") + " constant_pad_nd", axes=tiles.last_dims_together),
    _rows(_both_passes("native_batch_norm"), axes=tiles.channels),
    _rows("cudnn_batch_norm miopen_batch_norm", reference=formulas.vendor_batch_norm, outputs=1, axes=tiles.channels),
    _rows(
        "cudnn_batch_norm_backward miopen_batch_norm_backward",
        reference=formulas.vendor_batch_norm_backward,
        axes=tiles.channels,
    ),
    _rows(
        _both_passes(
            "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d "
            "upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d grid_sampler_2d"
        )
        + f" {_NEAREST}",
        axes=tiles.samples,
    ),
    _rows(_both_passes("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler"), coordinates="grid"),
    # In float64 they compute their indices in float64 too, and pick other pixels.
    _rows(_NEAREST, widest=torch.float32),
    _rows("embedding", reference=formulas.embedding, narrow="weight"),
    _rows("embedding_dense_backward", axes=tiles.features),
    _rows("nll_loss_forward nll_loss2d_forward", reference=formulas.nll_loss, narrow="self", outputs=1),
    _rows("nll_loss_backward nll_loss2d_backward", axes=tiles.scored_rows),
    _rows(
        "log_sigmoid_forward _ctc_loss _linalg_det _linalg_solve_ex linalg_lstsq multilabel_margin_loss_forward",
        outputs=1,
    ),
    _rows("_linalg_slogdet", outputs=2),
    _rows("_linalg_svd", factors=formulas.svd_factors),
    _rows("_linalg_eigh", factors=formulas.eigh_factors),
    _rows("linalg_eig", factors=formulas.eig_factors),
    _rows("linalg_qr", factors=formulas.qr_factors),
    _rows("linalg_lu linalg_lu_factor_ex", factors=formulas.lu_factors),
]


@cache
def rule_for(kernel: Any) -> Rule:
    if getattr(kernel, "namespace", None) != "aten":
        return Rule(ignored=True)
    name = kernel.overloadpacket.__name__.removesuffix("_")
    tags = kernel.tags
    traits = {key: value for rows in _ROWS for key, value in rows.get(name, {}).items()}
    only_draws = torch.Tag.nondeterministic_seeded in tags and not (traits or "attention" in name)
    if kernel.is_view or torch.Tag.inplace_view in tags or only_draws:
        return Rule(ignored=True)
    if torch.Tag.pointwise in tags:
        traits.setdefault("axes", tiles.elementwise)
    return Rule(**traits)
