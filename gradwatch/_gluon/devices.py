"""All that differs between a CPU and a GPU context."""

from collections.abc import Iterable
from typing import Any

import mxnet as mx

from gradwatch._core import memory
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.private import Parameter


def is_accelerator(context: Any) -> bool:
    return bool(context.device_type == "gpu")


def on_accelerator(parameters: Iterable[Parameter]) -> bool:
    first = next((array for each in parameters for array in private.weight_arrays(each)), None)
    return first is not None and is_accelerator(first.context)


def require_memory(needed: float, context: Any) -> None:
    """Raises NotCheckable unless that many bytes can be had."""
    if not is_accelerator(context):
        memory.require(needed, memory.free_host_bytes())
        return
    free = mx.context.gpu_memory_info(context.device_id)[0]
    if needed > free / 2:
        # The driver counts what MXNet's pool holds as used, and MXNet tells that amount only by handing it back.
        context.empty_cache()
        free = mx.context.gpu_memory_info(context.device_id)[0]
    memory.require(needed, free)
