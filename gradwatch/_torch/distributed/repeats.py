"""Repeats a collective on tangents, in a gloo group of gradwatch's own.

The job's groups see no extra call. If a rank does not come, or comes for another collective, the others give up.
"""

import zlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwatch._core.errors import NotCheckable, foreign
from gradwatch._torch import private
from gradwatch._torch.tensors import map_tensors, tensors_in

PATIENCE_SECONDS = 30.0  # the live collective has just ended, so the other ranks are near
_OUT_OF_STEP = "the ranks did not all come to repeat its collective."


def is_collective(kernel: Any) -> bool:
    return "c10d" in kernel.namespace or kernel.namespace == "_dtensor"


def group_argument(arguments: Mapping[str, Any]) -> str | None:
    """None for a wait, which only belongs to a collective."""
    return next((name for name in ("process_group", "group_name") if name in arguments), None)


def is_linear(arguments: Mapping[str, Any]) -> bool:
    """Not a maximum, as a sharded softmax takes for its shift."""
    reduction = arguments.get("reduce_op", "sum")
    if isinstance(reduction, str):
        return reduction in ("sum", "avg")
    return reduction.op() in (dist.ReduceOp.SUM.value, dist.ReduceOp.AVG.value)


class Repeats:
    def __init__(self, store: Any) -> None:
        self._store = store
        self._groups: dict[tuple[int, ...], Any] = {}
        self._step = 0
        self.has_failed = False
        """In this check."""

    def begin(self, step: int) -> None:
        self._step = step
        self.has_failed = False

    def close(self) -> None:
        """A rank that waits in one of the groups notices at once."""
        self._groups.clear()

    def run(
        self, kernel: Any, arguments: Mapping[str, Any], tangent_of: Callable[[Tensor], Tensor], call: object
    ) -> list[Tensor]:
        """The tangents of its results, or of its arguments if it writes to those. `call` is alike on all ranks."""
        if "send" in kernel.name() or "recv" in kernel.name() or "p2p" in kernel.name():
            raise NotCheckable("it sends to single ranks, which gradwatch does not repeat.")
        if self.has_failed:
            raise NotCheckable(_OUT_OF_STEP)
        self.has_failed = True
        try:
            with foreign("repeating its collective"):
                tangents = self._run(kernel, dict(arguments), tangent_of, call)
            self.has_failed = False
        finally:
            if self.has_failed:
                self.close()
        return tangents

    def _run(
        self, kernel: Any, arguments: dict[str, Any], tangent_of: Callable[[Tensor], Tensor], call: object
    ) -> list[Tensor]:
        name = group_argument(arguments)
        assert name is not None
        group = self._group_like(private.group_of(arguments[name]))
        # gloo aborts the process if ranks disagree about a collective's sizes.
        header = zlib.crc32(repr((self._step, call, kernel.name())).encode())
        headers = torch.tensor([header, -header], device="cpu")
        group.allreduce([headers], dist.ReduceOp.MAX).wait()
        if headers.tolist() != [header, -header]:
            raise NotCheckable(_OUT_OF_STEP)
        arguments = map_tensors(lambda each: _for_gloo(tangent_of(each)), arguments)
        is_functional = kernel.namespace != "c10d"
        with private.registered(group) if is_functional else nullcontext(group.boxed()) as handle:
            result = kernel(**{**arguments, name: handle})
            if is_functional:
                return [private.wait_for(each) for each in tensors_in(result)]
            work = result[-1] if isinstance(result, tuple) else result
            work.wait()
        return tensors_in(arguments)

    def _group_like(self, live: Any) -> Any:
        members = tuple(dist.get_process_group_ranks(live))
        if members not in self._groups:
            name = f"gradwatch-{self._step}-{zlib.crc32(repr(members).encode())}"
            patience = timedelta(seconds=PATIENCE_SECONDS)
            self._groups[members] = private.gloo_group(self._store, name, live.rank(), len(members), patience)
        return self._groups[members]


def _for_gloo(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() and tensor.element_size() < 4 else tensor.dtype
    return tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
