"""The settings that a trace keeps. They come from these lists alone, so that no secret gets into it."""

import math
import os
import platform
import sys
from collections.abc import Mapping
from numbers import Integral, Real

from gradwatch._core.trace import Setting, Settings

LIBRARIES = (
    *("torch", "mxnet", "numpy", "torchvision", "torchaudio", "triton", "flash_attn", "xformers", "transformer_engine"),
    *("transformers", "tokenizers", "datasets", "accelerate", "peft", "trl", "diffusers", "timm", "keras"),
    *("lightning", "pytorch_lightning", "deepspeed", "torchao", "bitsandbytes", "gluoncv", "gluonnlp"),
)
VARIABLES = (
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUBLAS_WORKSPACE_CONFIG", "ATEN_CPU_CAPABILITY"),
    *("MXNET_MKLDNN_ENABLED", "MXNET_USE_FUSION", "MXNET_SAFE_ACCUMULATION", "MXNET_UPDATE_ON_KVSTORE"),
)
OF_MODULES = (
    *("training", "eps", "epsilon", "variance_epsilon", "momentum", "p", "rate", "dropout", "attention_dropout"),
    *("drop_prob", "approximate", "negative_slope", "act_type", "padding", "padding_mode", "padding_idx", "stride"),
    *("dilation", "groups", "ceil_mode", "align_corners", "batch_first", "norm_first", "num_heads", "is_causal"),
    *("scale", "scaling", "sliding_window", "rope_theta", "rope_type", "reduction", "label_smoothing", "ignore_index"),
    *("temperature", "gradient_checkpointing", "attn_implementation_internal", "hidden_act", "use_global_stats"),
)
OF_OPTIMIZERS = (
    *("lr", "weight_decay", "decoupled_weight_decay", "betas", "beta1", "beta2", "eps", "epsilon", "momentum"),
    *("dampening", "nesterov", "amsgrad", "maximize", "alpha", "centered", "rho", "lr_decay", "ns_steps", "fused"),
    *("foreach", "clip_gradient", "lazy_update", "multi_precision"),
)
LONGEST_TEXT = 40


def of_process() -> Settings:
    versions = {name: getattr(sys.modules[name], "__version__", None) for name in LIBRARIES if name in sys.modules}
    given = {**versions, "python": platform.python_version(), "machine": platform.machine()}
    variables = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    return {name: _plain(value) for name, value in {**given, **variables}.items()}


def among(attributes: Mapping[str, object], known: tuple[str, ...]) -> Settings:
    """A leading underscore does not count."""
    found = {name.lstrip("_"): value for name, value in attributes.items() if isinstance(name, str)}
    return {name: value for name in known if name in found and (value := _plain(found[name])) is not None}


def _plain(value: object) -> Setting:
    if isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, tuple | list) and len(value) < 8 and all(isinstance(each, Real) for each in value):
        return ", ".join(str(_plain(each)) for each in value)
    return str(value) if isinstance(value, str) and len(value) <= LONGEST_TEXT else None
