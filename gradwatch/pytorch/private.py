"""Every private torch API that gradwatch relies on. tests/pytorch/test_private.py pins what each is assumed to do."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from gradwatch.taps import Tap

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]

engine = Tap(torch.autograd, "_engine_run_backward")
"""Sees each backward pass as (roots, root gradients, retain, create_graph, inputs, ..., accumulate_grad=)."""

total_norms = Tap(torch.nn.utils.clip_grad, "_get_total_norm")
"""Sees the norm that `clip_grad_norm_` computes, as (gradients, order, ...)."""

compiled_entries = Tap(import_module("torch._dynamo.eval_frame"), "_callback_from_stance")
"""Called as compiled code is entered, before its guards run; with None where compiling is disabled."""

OpOverload = torch._ops.OpOverload
version_of = attrgetter("_version")


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def engine_listener(listener: Callable[..., Any]) -> Callable[..., Any]:
    """Fits a listener for `engine`: deaf to other threads' backward passes, and never traced by the compiler."""
    thread = threading.get_ident()

    def listen(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        ours = threading.get_ident() == thread or in_backward()  # a nested pass may be on the device's thread
        return listener(proceed, *args, **kwargs) if ours else proceed(*args, **kwargs)

    return cast(Callable[..., Any], torch.compiler.disable(listen))


def in_function_forward() -> bool:
    """Inside `autograd.Function.forward`, which unlike `no_grad` also turns forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_transform() -> bool:
    """Inside `vmap` or another `torch.func` transform, where tensors are wrappers without values of their own."""
    return torch._C._are_functorch_transforms_active()


def without_dispatch_modes() -> AbstractContextManager[None]:
    return cast(AbstractContextManager[None], torch._C._DisableTorchDispatch())


def without_function_modes() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def next_sequence_number() -> int:
    """Autograd numbers its nodes in the order in which a thread creates them."""
    return int(cast(Any, torch._C._autograd)._get_sequence_nr())


def sequence_number(node: Node) -> int:
    return int(node._sequence_nr())


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def has_post_accumulate_hooks(tensor: Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def sparse_values(tensor: Tensor) -> Tensor:
    """Without coalescing, which sorts."""
    return tensor._values() if tensor.layout == torch.sparse_coo else tensor.values()


def norms(tensors: Sequence[Tensor], dtype: torch.dtype | None) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), 2, dtype=dtype)


def argument(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> Any:
    """An aten operator's argument by name; None if it has none or it was left out."""
    names = [each.name for each in op._schema.arguments]
    return {**dict(zip(names, args, strict=False)), **kwargs}.get(name)


def is_compiled_node(node: Node) -> bool:
    return node.name() == "CompiledFunctionBackward"


def is_checkpoint_node(node: Node) -> bool:
    """Reentrant checkpointing, which hides a block's parameters from the graph."""
    return node.name() == "CheckpointFunctionBackward"


def is_compile_wrapper(filename: str, function: str) -> bool:
    return function == "compile_wrapper" and filename.endswith("eval_frame.py")


def uses_cuda_graphs() -> bool:
    """Replaying such a graph overwrites the memory in which the live step's results lie."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not torch.cuda.is_initialized():
        return False
    return trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False) is not None


@contextmanager
def vendor_kernels_off() -> Iterator[None]:
    """The public `flags()` managers also reset, or refuse to read, unrelated settings."""
    switches = [f"{library}_enabled" for library in ("cudnn", "mkldnn", "nnpack")]
    before = {switch: getattr(torch._C, f"_get_{switch}")() for switch in switches}
    try:
        for switch in switches:
            getattr(torch._C, f"_set_{switch}")(False)
        yield
    finally:
        for switch, value in before.items():
            getattr(torch._C, f"_set_{switch}")(value)


def is_dispatching_to(mode: TorchDispatchMode) -> bool:
    return any(torch._C._get_dispatch_stack_at(i) is mode for i in range(torch._C._len_torch_dispatch_stack()))


def remove_function_mode(mode: object) -> None:
    """Wherever it is on the stack: the step may have pushed modes of its own since."""
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            torch.overrides._push_mode(other)


def is_function_mode_on(mode: object) -> bool:
    """On this thread."""
    return any(other is mode for other in torch.overrides._get_current_function_mode_stack())


def push_function_mode(mode: object) -> None:
    torch.overrides._push_mode(mode)


@contextmanager
def functions_tapped(listener: Callable[..., Any]) -> Iterator[None]:
    """Calls `listener(cls, proceed, args, kwargs)` for each `autograd.Function`, which no torch mode sees.

    It sits below `Function.apply`, which users often bind to a name at import.
    """
    base: Any = torch.autograd.function._SingleLevelFunction
    if "apply" in vars(base):
        yield
        return
    try:
        base.apply = classmethod(lambda cls, *args, **kwargs: listener(cls, super(base, cls).apply, args, kwargs))
        yield
    finally:
        del base.apply


def compiler_memory_budget() -> float:
    config = sys.modules.get("torch._functorch.config")
    return float(config.activation_memory_budget) if config else 1.0


def saves_through_hooks() -> bool:
    """Inside `saved_tensors_hooks`, which is how non-reentrant checkpointing drops activations."""
    return cast(Any, torch._C._autograd)._top_saved_tensors_default_hooks(False) is not None


def is_nn_builtin(name: str, function: object) -> bool:
    return getattr(torch._C._nn, name, None) is function


def torchscript_unoptimised() -> AbstractContextManager[object]:
    return torch.jit._fuser.optimized_execution(False)


def hook_table(tensor: Tensor) -> Mapping[int, object]:
    """The tensor's gradient hooks, now and to come, without a reference to the tensor."""
    tensor.register_hook(lambda gradient: None).remove()  # creates the table
    return cast(Mapping[int, object], tensor._backward_hooks)


def compiled_attribute(module: torch.nn.Module) -> str | None:
    """The attribute through which a call of this module enters compiled code."""
    if vars(module).get("_compiled_call_impl") is not None:
        return "_compiled_call_impl"
    forward = None if isinstance(module, torch.jit.ScriptModule) else vars(module).get("forward", type(module).forward)
    return "forward" if is_compiled_function(forward) else None


def is_compiled_function(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


def default_store(prefix: str) -> Any:
    c10d: Any = torch.distributed.distributed_c10d
    return c10d.PrefixStore(prefix, c10d._get_default_store())


def reduces_over_all_ranks(ddp: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Not so for a subgroup, or for local SGD, where ranks are meant to differ."""
    hooks = [getattr(hook, "__name__", "") for hook, _ in ddp._comm_hooks]
    whole = ddp.process_group.size() == torch.distributed.get_world_size()
    return bool(whole) and not any("localSGD" in name or "hierarchical" in name for name in hooks)
