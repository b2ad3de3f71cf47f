"""Shows the judge the aten kernels of one recorded operator, in its forward pass or in its backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwatch._torch import private
from gradwatch._torch.aten import residuals
from gradwatch._torch.aten.call import Arguments, AtenCall, outputs_of
from gradwatch._torch.aten.judge import Judge, Judged
from gradwatch._torch.aten.rules import rule_for
from gradwatch._torch.capture.draws import drawn_by, draws
from gradwatch._torch.recording import Live, Node
from gradwatch._torch.tensors import address, copy_of, is_inexact, map_tensors

Guard = Callable[..., Any]
"""Calls a function with arguments, and keeps its failure out of the training."""
Output = tuple[Judged, int]
LARGEST_SPARSE = 2**24  # numbers of a sparse result, which is compared in its dense form


class KernelObserver(private.TorchDispatchMode):
    """It is on the stack only while its operator runs, so nothing else in the step meets a dispatch mode."""

    supports_higher_order_operators = True

    def __init__(self, guard: Guard, judge: Judge | None, node: Node, live: Live | None = None) -> None:
        """With `live`, it observes the backward pass. Without a judge, it only notes the draws."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._guard = guard
        self._judge = judge
        self._node = node
        self._live = live
        self._packing = private.saved_tensor_hook()
        self._makers: dict[int, Output] = {}
        """By address, the kernel that last wrote there."""
        self._feeders: dict[Judged, list[Output]] = {}

    def start(self) -> None:
        """On the thread that runs the backward pass."""
        self._packing = private.saved_tensor_hook()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__name__ in private.DISTRIBUTED_TENSORS for kind in types):
            return NotImplemented  # it comes back as kernels on local tensors
        with private.without_function_modes():
            # A checkpoint recomputes its block in the middle of some operator's backward pass.
            if types or private.is_faking() or private.saved_tensor_hook() != self._packing:
                return func(*args, **kwargs)
            is_judged = self._judge is not None and not rule_for(func).ignored
            arguments = self._guard(_before_call, func, args, kwargs) if is_judged else None
            result = self._run(func, args, kwargs)
            if self._live is None and draws(func, args, kwargs):
                self._guard(self._note_draws, func, args, result)
            if arguments is not None:
                self._guard(self._submit, AtenCall(func, arguments, outputs_of(result)))
            elif is_judged:
                self._refuse(func.overloadpacket.__name__, "its inputs could not be copied in the free memory.")
            return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return func(*args, **kwargs)
        except torch.OutOfMemoryError:
            if self._judge is None or private.written_arguments(func):
                raise
            self._judge.abandon()
        return func(*args, **kwargs)

    def _note_draws(self, func: Any, args: Any, result: Any) -> None:
        node = self._node
        drawn = drawn_by(func, args, result)
        if drawn is None:
            node.hides_draws = True
            node.opaque = True
        elif node.draws is not None:
            node.draws.append(drawn.to(drawn.dtype, copy=True))

    def _refuse(self, name: str, reason: str) -> None:
        self._judged().append(Judged(name, self._live is not None, refusal=reason))

    def _judged(self) -> list[Judged]:
        return self._node.judged if self._live is None else self._live.judged

    def _submit(self, call: AtenCall) -> None:
        assert self._judge is not None
        if rule_for(call.kernel).opaque or (self._node.hides_draws and draws(call.kernel, (), call.arguments)):
            self._node.opaque = True
            return
        indices = residuals.results(call)
        places = {each.device for each in call.tensors if is_inexact(each) and (each.dim() or not each.is_cpu)}
        # A copy between devices computes nothing, and may still be on its way.
        if not indices or not any(map(is_inexact, call.inputs)) or len(places) > 1 or _leaves_device(call):
            return
        sparse = [each for each in call.outputs if each is not None and each.layout != torch.strided]
        if any(each.numel() > LARGEST_SPARSE for each in sparse):
            self._refuse(call.name, "its sparse result is too large to compare.")
            return
        judged = Judged(call.name, self._live is not None)
        self._judged().extend([judged, *self._judge.submit(call, self._node.signature, judged)])
        self._node.opaque |= judged.refusal is not None and self._live is None
        if self._live is not None:
            self._feeders[judged] = [self._makers[key] for key in map(address, call.inputs) if key in self._makers]
            self._makers.update({address(call.outputs[index]): (judged, index) for index in indices})  # type: ignore[arg-type]

    def note_sent(self, position: int, gradient: Tensor) -> None:
        """The gradient of one of the operator's inputs is leaving, so the kernels that made it bear on that input."""
        maker = self._makers.get(address(gradient))
        stack = [maker] if maker else []
        while stack:
            judged, index = stack.pop()
            reaches = judged.reaches.setdefault(index, set())
            if position not in reaches:
                reaches.add(position)
                stack += self._feeders[judged]


def _before_call(kernel: Any, args: Any, kwargs: dict[str, Any]) -> Arguments:
    arguments = private.named_arguments(kernel, args, kwargs)
    for _, name in private.written_arguments(kernel):
        if name in arguments:
            arguments[name] = map_tensors(copy_of, arguments[name])
    return arguments


def _leaves_device(call: AtenCall) -> bool:
    ends_on_host = all(each.is_cpu for each in call.outputs if each is not None)
    return ends_on_host and not all(each.is_cpu for each in call.inputs)


def observe_with(observer: KernelObserver | None, below: Any = None) -> list[Any]:
    """Puts it on top of this thread's dispatch modes, in place of any other observer. Returns the stack as it was."""
    stack = private.dispatch_modes()
    if stack or observer or below:
        others = [mode for mode in stack if not isinstance(mode, KernelObserver)]
        private.set_dispatch_modes([*others, *filter(None, (below, observer))])
    return stack
