"""The settings of a PyTorch job that a trace keeps."""

from typing import Any

import torch
from torch import Tensor, nn

from gradwatch._core import settings
from gradwatch._core.trace import Settings
from gradwatch._torch import devices
from gradwatch._torch.model import Model


def of_job(model: Model, ranks: int) -> Settings:
    parameters = list(model.parameters().values())
    device = parameters[0].device if parameters else devices.CPU
    backends: Any = torch.backends
    flags = {
        "float32 matmul": backends.cuda.matmul.fp32_precision,
        "float32 convolution": backends.cudnn.conv.fp32_precision,
        "cudnn": backends.cudnn.version() if backends.cudnn.enabled else None,
        "cudnn.benchmark": backends.cudnn.benchmark,
        "cudnn.deterministic": backends.cudnn.deterministic,
        "flash attention": backends.cuda.flash_sdp_enabled(),
        "cudnn attention": backends.cuda.cudnn_sdp_enabled(),
    }
    return {
        **settings.of_process(),
        "seed": torch.initial_seed(),
        "device": device.type,
        "weights": ", ".join(sorted({str(each.dtype).removeprefix("torch.") for each in parameters})),
        "ranks": ranks,
        "threads": torch.get_num_threads(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "mkldnn": backends.mkldnn.enabled,
        **(flags if device.type == "cuda" else {}),
    }


def of_module(module: nn.Module) -> Settings:
    """With the model's `config`, where transformers keeps them."""
    own = vars(module)
    configured = getattr(own.get("config"), "__dict__", {})
    kind = type(module).__name__.removeprefix("FSDP")
    return {"class": kind, **settings.among({**configured, **own}, settings.OF_MODULES)}


def of_parameters(optimizer: Any) -> dict[int, Settings]:
    """By `id`. A rate that lives on a device is left out, since reading it would wait."""
    found = {}
    for group in getattr(optimizer, "param_groups", ()):
        numbers = {key: each.item() for key, each in group.items() if _is_number_on_host(each)}
        known = {"optimizer": type(optimizer).__name__, **settings.among({**group, **numbers}, settings.OF_OPTIMIZERS)}
        found.update(dict.fromkeys(map(id, group["params"]), known))
    return found


def _is_number_on_host(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.numel() == 1


def float32_unit(model: Model) -> float:
    """Of the kinds of kernels that this model has, since cuDNN's may use TF32 where no other does."""
    parameters = model.parameters().values()
    families = ["matmul"]
    if any(not nn.parameter.is_lazy(each) and each.dim() > 2 for each in parameters):
        families.append("conv")
    if any(isinstance(each, nn.RNNBase) for each in model.modules()):
        families.append("rnn")
    places = {each.device for each in parameters if not each.is_meta}
    return max((devices.rounding_unit(torch.float32, each, kind) for each in places for kind in families), default=0.0)
