"""Every private torch API that gradwatch relies on. tests/torch_backend/test_private.py pins what each does."""

import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import cache
from operator import attrgetter
from types import FrameType
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from gradwatch._core.patch import patch

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_leaves", "tree_unflatten"]

# The attributes that are patched, as "owner:name".
ENGINE = "torch.autograd:_engine_run_backward"
"""Called as (roots, root gradients, retain_graph, create_graph, inputs, ..., accumulate_grad=)."""
FSDP_IDENTITY = "RegisterPostBackwardFunctionBackward"
"""The autograd node through which FSDP2 passes a block's inputs, each unchanged, to hear of its backward pass."""
FUNCTION_CONTEXT = "torch.autograd.function.BackwardCFunction:__init__"
"""Each `Function.apply` makes its context, and only then looks up `forward`. Users often bind `apply` at import, and
from torch 2.14 it is written in C++, so it cannot be patched itself."""
EVAL_FRAME = "torch._dynamo.eval_frame:_maybe_set_eval_frame"
"""Called as compiled code is entered and left."""
TOTAL_NORM = "torch.nn.utils.clip_grad:_get_total_norm"
TRANSFORMS = (
    "torch._functorch.apis:vmap_impl",
    "torch._functorch.eager_transforms:grad_and_value_impl",
    "torch._functorch.eager_transforms:_jvp_with_argnums",
)
DEVICE_EXIT = "torch.utils._device.DeviceContext:__exit__"
"""As a default device is unset. It puts the mode of an enclosing `with torch.device(...)` back, at the bottom."""
SCRIPT_CALLS = ("torch._C.ScriptFunction:__call__", "torch._C.ScriptMethod:__call__")

# The tables of the hooks that every module, or every optimizer, calls.
MODULE_HOOKS = tuple(
    f"torch.nn.modules.module:_global_{kind}_hooks" for kind in ("forward_pre", "forward", "backward_pre", "backward")
)
OPTIMIZER_HOOKS = tuple(f"torch.optim.optimizer:_global_optimizer_{kind}_hooks" for kind in ("pre", "post"))

DISTRIBUTED_TENSORS = ("DTensor", "AsyncCollectiveTensor")

COMPILED_GRAPH = "CompiledFunction"
"""The name of the `autograd.Function` through which each compiled graph runs."""

RECORDING = "recording a step"
FEATURES = {
    RECORDING: (
        ENGINE,
        FUNCTION_CONTEXT,
        "torch._C:_current_graph_task_id",
        "torch._C:_DisableTorchDispatch",
        "torch._C:_push_on_torch_function_stack",
        "torch._C:_pop_torch_function_stack",
        "torch._C:_len_torch_function_stack",
        "torch._C:_get_function_stack_at",
        "torch._C._autograd:_top_saved_tensors_default_hooks",
        "torch._C:_are_functorch_transforms_active",
        "torch._C:_push_on_torch_dispatch_stack",
        "torch._C:_pop_torch_dispatch_stack",
        "torch._C._autograd:_get_sequence_nr",
        "torch._C._functorch:is_legacy_batchedtensor",
        "torch._C._autograd:_push_saved_tensors_default_hooks",
        "torch._C._autograd:_pop_saved_tensors_default_hooks",
        "torch.autograd.forward_ad:_current_level",
        *MODULE_HOOKS,
        *OPTIMIZER_HOOKS,
    ),
    "comparing compiled code with eager mode": (EVAL_FRAME, "torch._dynamo.eval_frame:skip_code"),
    "reusing the norm that clipping computes": (TOTAL_NORM,),
    "checking torch.func transforms": TRANSFORMS,
    "checking TorchScript": (*SCRIPT_CALLS, "torch._C:_create_function_from_graph"),
}


def locate(symbol: str) -> tuple[Any, str] | None:
    """The owner and the attribute's name, or None if this torch lacks it."""
    path, name = symbol.split(":")
    owner = _owner(path)
    return (owner, name) if hasattr(owner, name) else None


@cache
def _owner(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def missing_features() -> dict[str, str]:
    """By feature, a symbol that it needs and this torch lacks."""
    return {feature: symbol for feature, symbols in FEATURES.items() for symbol in symbols if not locate(symbol)}


version_of = attrgetter("_version")


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, value: int) -> None:
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (value,))


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def identity_of(tensor: Tensor) -> object:
    """Stays the same while a gradient passes from one autograd node to the next, untouched."""
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return object()
    # The weak reference keeps a later tensor from getting the same address.
    place = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return StorageWeakRef(tensor.untyped_storage()), place, version(tensor)


def is_lazy_zero(tensor: Tensor) -> bool:
    """A gradient that is known to be zero, and has no memory."""
    return tensor._is_zerotensor()


def is_wrapper(tensor: Tensor) -> bool:
    """A subclass that redefines operators, such as DTensor or FakeTensor."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_batched(tensor: Tensor) -> bool:
    """It stands for many gradients at once, as in a vectorized `jacobian`."""
    return bool(torch._C._functorch.is_legacy_batchedtensor(tensor))


def local_shard(tensor: Tensor) -> Tensor:
    return cast(Tensor, getattr(tensor, "_local_tensor", tensor))


def unwrapped(tensor: Any, waits: bool = True) -> Tensor:
    """What a distributed tensor wraps. The wait goes around the wrapper, so training still makes its own."""
    tensor = local_shard(tensor)
    if type(tensor).__name__ != "AsyncCollectiveTensor":
        return cast(Tensor, tensor)
    return wait_for(tensor.elem) if waits else cast(Tensor, tensor.elem)


def wait_for(result: Tensor) -> Tensor:
    """That of a functional collective."""
    torch.ops._c10d_functional.wait_tensor(result.detach())
    return result


def shard_offsets(tensor: Any) -> tuple[int, ...]:
    """Where a DTensor's local shard starts in the whole tensor."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]


def sparse_values(tensor: Tensor) -> Tensor:
    """Without coalescing, which sorts."""
    return tensor._values() if tensor.layout == torch.sparse_coo else tensor.values()


def norms(tensors: Sequence[Tensor], dtype: torch.dtype | None) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), 2, dtype=dtype)


def concatenated(tensors: list[Tensor]) -> Tensor:
    """Flat, in their common dtype. Of a single tensor it may be a view."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def without_autograd() -> AbstractContextManager[None]:
    """Unlike `no_grad` it also leaves out the tracking of views, which takes longer than a tiny view itself."""
    return cast(AbstractContextManager[None], torch._C._AutoDispatchBelowADInplaceOrView())


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def autograd_node_count() -> int:
    """How many autograd nodes this thread has made, gradwatch's own among them."""
    return torch._C._autograd._get_sequence_nr()


def nodes_made_before(node: Node) -> int:
    """`autograd_node_count` of the thread that made it, at that time."""
    return node._sequence_nr()


is_jit_tracing = torch._C._is_tracing


def is_tracing() -> bool:
    """Inside `torch.export`, `torch.jit.trace`, a transform or forward mode, where a tensor is not just its value."""
    is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    return is_transformed or torch.compiler.is_compiling() or is_jit_tracing()


def is_faking() -> bool:
    """Operators are run on tensors without values."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def saved_tensor_hook() -> str | None:
    """The name of the hook that packs saved tensors. Non-reentrant checkpointing has one."""
    hooks = cast(Any, torch._C._autograd)._top_saved_tensors_default_hooks(False)
    return None if hooks is None else str(getattr(hooks[0], "__qualname__", hooks[0]))


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    autograd: Any = torch._C._autograd
    stack = []
    while hooks := autograd._top_saved_tensors_default_hooks(False):
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(stack):
            autograd._push_saved_tensors_default_hooks(*hooks)


def notes_on(node: Node) -> dict[Any, Any]:
    """Autograd's place for annotations. Its type stub calls the attribute a method."""
    return cast(dict[Any, Any], node.metadata)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def hooks_beside(handle: Any) -> Mapping[int, object]:
    """All hooks in the table that `handle` belongs to."""
    return cast(Mapping[int, object], handle.hooks_dict_ref())


def post_accumulate_hooks(tensor: Tensor) -> dict[int, object]:
    return cast(dict[int, object], tensor._post_accumulate_grad_hooks or {})


def without_function_modes() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


def without_dispatch_modes() -> AbstractContextManager[None]:
    """Selective checkpointing counts operators in a dispatch mode, and must not count gradwatch's."""
    if not torch._C._len_torch_dispatch_stack():
        return nullcontext()
    return cast(AbstractContextManager[None], torch._C._DisableTorchDispatch())


def dispatch_modes() -> list[Any]:
    """This thread's stack, from the bottom."""
    return [torch._C._get_dispatch_stack_at(index) for index in range(torch._C._len_torch_dispatch_stack())]


def set_dispatch_modes(modes: Sequence[Any]) -> None:
    """Unlike entering a mode, this sets no flag that another thread's compiler reads."""
    for mode in reversed(dispatch_modes()):
        torch._C._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None))
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)


def function_modes_are_on() -> bool:
    return torch._C._is_torch_function_mode_enabled()


def function_modes() -> list[Any]:
    """This thread's stack, from the bottom."""
    return [torch._C._get_function_stack_at(index) for index in range(torch._C._len_torch_function_stack())]


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def is_device_mode(mode: object) -> bool:
    return isinstance(mode, DeviceContext)


def is_default_device_mode(mode: object) -> bool:
    """That of `set_default_device` insists on the bottom of the stack. `with torch.device(...)` pops the top."""
    return is_device_mode(mode) and hasattr(mode, "old_device")


def default_device_mode() -> Any:
    """That of `set_default_device`, if any. It is off the stack while it handles a call, such as `backward`."""
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def is_device_handler(frame: FrameType) -> bool:
    return frame.f_code is DeviceContext.__torch_function__.__code__


def declare_to_torchscript(function: Callable[..., Any], operator: str | None) -> None:
    """TorchScript knows builtins by identity, so it must be told of a patched one. None forgets it."""
    table = torch.jit._builtins._get_builtin_table()
    if operator is None:
        table.pop(id(function), None)
    else:
        table[id(function)] = operator


def function_of_script(script: Any) -> tuple[Callable[..., Any], list[Tensor], set[str]]:
    """A pure function of a scripted call's arguments and its module's tensors; those tensors; its operators."""
    graph = script.inlined_graph.copy()
    tensors = []
    if isinstance(script, torch._C.ScriptMethod):
        values: dict[int, Any] = {next(graph.inputs()).unique(): script.owner}
        for node in graph.findAllNodes("prim::GetAttr"):
            value = values[node.input().unique()].getattr(node.s("name"))
            values[node.output().unique()] = value
            if isinstance(value, Tensor):
                tensors.append(value)
                node.output().replaceAllUsesWith(graph.addInput().setType(node.output().type()))
            elif not isinstance(value, torch._C.ScriptModule):
                constant = graph.insertConstant(value)
                constant.node().moveBefore(node)
                node.output().replaceAllUsesWith(constant)
        torch._C._jit_pass_dce(graph)
        graph.eraseInput(0)
    calls = [word.removeprefix("aten::") for word in str(graph).split() if word.startswith("aten::")]
    operators = {call.partition("(")[0] for call in calls}
    return torch._C._create_function_from_graph("script", graph), list(tensors), operators


def script_arguments(script: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """All of a scripted call's arguments by position, with the defaults."""
    given = len(args) + isinstance(script, torch._C.ScriptMethod)
    return [*args, *(kwargs.get(each.name, each.default_value) for each in script.schema.arguments[given:])]


@contextmanager
def torchscript_unoptimised() -> Iterator[None]:
    with torch.jit._fuser.optimized_execution(False):
        yield


def is_library_operator(function: object) -> bool:
    return isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def qualified_name(operator: Any) -> str:
    """Such as "aten::add"."""
    return str(getattr(operator, "overloadpacket", operator)._qualified_op_name)


@cache
def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that a library operator writes to."""
    overload = operator if isinstance(operator, torch._ops.OpOverload) else getattr(operator, operator.overloads()[0])
    arguments = enumerate(overload._schema.arguments)
    return [(index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write]


def named_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those that an aten operator was given."""
    return {**dict(zip(_argument_names(operator), args, strict=False)), **kwargs}


@cache
def _argument_names(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments]


def function_of(context: Any) -> type:
    return cast(type, context._forward_cls)


def compiled_graph_id(function_class: type) -> int | None:
    """Tells apart the Functions of compiled graphs, which all have one name. None for any other Function."""
    return getattr(function_class, "_aot_id", None) if function_class.__name__ == COMPILED_GRAPH else None


def after_backward_of(context: Any, hook: Callable[..., None]) -> Callable[[], None]:
    """Like `register_hook` on a Function's node, under which the engine would keep the incoming gradients alive.

    The hook gets none of those. Returns the function that removes it.
    """
    slots = [slot for slot, (following, _) in enumerate(context.next_functions) if following is not None]
    positions = [position for position, needed in enumerate(context.needs_input_grad) if needed]
    count = len(context.next_functions)

    def backward(proceed: Callable[..., Any], /, *given: Any) -> Any:
        result = proceed(*given)
        returned = result if isinstance(result, tuple | list) else [result]
        by_slot = {slot: returned[position] for slot, position in zip(slots, positions, strict=True)}
        hook([by_slot.get(slot) for slot in range(count)], ())
        return result

    is_boxed = getattr(function_of(context), "boxed_grads_call", False)
    return patch(context, "apply_boxed" if is_boxed else "apply", backward)


def running_graph() -> tuple[set[str], list[set[str]]] | None:
    """Inside a compiled graph's Function: the names of what is called in the graph that Dynamo captured.

    Those in the forward pass of each hand-written Function come apart, and those in its backward pass not at all.
    """
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == "_fn" and hasattr(frame.f_locals.get("fn"), "named_parameters")):
        frame = frame.f_back
    module = frame and getattr(frame.f_locals["fn"].named_parameters, "__self__", None)
    if not isinstance(module, torch.fx.GraphModule):
        return None
    outside = set[str]()
    forwards: list[set[str]] = []
    for name, each in module.named_modules():
        is_traced_forward = isinstance(each, torch.fx.GraphModule) and "bwd_body" not in name
        nodes = cast(Any, each).graph.nodes if is_traced_forward else ()
        calls = {getattr(node.target, "__name__", str(node.target)) for node in nodes if node.op.startswith("call_")}
        if "fwd_body" in name:
            forwards.append(calls)
        else:
            outside |= calls
    return outside, forwards


def library_backward(operator: Any) -> tuple[str, Callable[..., Any] | None]:
    """The module that defines a `torch.library.custom_op`, and its backward function, where known."""
    definition = torch._library.custom_ops.OPDEFS.get(qualified_name(operator))
    return (definition._init_fn.__module__, definition._backward_fn) if definition else ("", None)


def is_compile_frame(frame: FrameType) -> bool:
    """The frame of a call of `torch.compile`'s wrapper. Its locals are `fn`, `args`, `kwargs`, and then `result`."""
    return frame.f_code.co_name == "compile_wrapper" and frame.f_code.co_filename.endswith("eval_frame.py")


def has_entered(frame: FrameType) -> bool:
    """The wrapper leaves early, without entering, where it is being traced itself."""
    return "cleanups" in frame.f_locals


def keep_out_of_dynamo(function: Any) -> Any:
    """Dynamo then never compiles the function as a frame of its own, though it may still trace through it."""
    place = locate("torch._dynamo.eval_frame:skip_code")
    for each in (function, getattr(function, "__wrapped__", None)):
        if place and "gradwatch" in getattr(getattr(each, "__code__", None), "co_filename", ""):
            getattr(*place)(each.__code__)  # type: ignore[union-attr]
    return function


def keep_callees_out_of_dynamo(function: Any) -> None:
    """`keep_out_of_dynamo`, for the function and all that it calls."""
    if place := locate("torch._dynamo.eval_frame:set_code_exec_strategy"):
        module, name = place
        skip = module.FrameAction.SKIP
        getattr(module, name)(function.__code__, module.FrameExecStrategy(skip, skip))


def is_transformed(tensor: Tensor) -> bool:
    """A wrapper that a `torch.func` transform has made."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def uses_cuda_graphs() -> bool:
    """Running such a graph again overwrites the memory in which the live step's results lie."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not torch.cuda.is_initialized():
        return False
    return trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False) is not None


def compiler_memory_budget() -> float:
    config = sys.modules.get("torch._functorch.config")
    return float(config.activation_memory_budget) if config else 1.0


def is_nn_builtin(name: str, function: object) -> bool:
    return getattr(torch._C._nn, name, None) is function


def step_hook_tables(optimizer: torch.optim.Optimizer) -> tuple[Any, Any]:
    """The ordered dictionaries of the hooks that run before and after the optimizer's step."""
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks


def default_store(folder: str) -> Any:
    """A part of the process group's store that is gradwatch's own, and new to this attempt at the job."""
    c10d: Any = torch.distributed.distributed_c10d
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun keeps its store over a restart
    return c10d.PrefixStore(f"gradwatch/{restarts}/{folder}", c10d._get_default_store())


def group_of(argument: Any) -> Any:
    """The process group that an argument of a collective stands for."""
    c10d: Any = torch.distributed.distributed_c10d
    if isinstance(argument, str):
        return c10d._resolve_process_group(argument)
    return argument if isinstance(argument, c10d.ProcessGroup) else c10d.ProcessGroup.unbox(argument)


def gloo_group(store: Any, name: str, rank: int, size: int, timeout: timedelta) -> Any:
    """Unlike `new_group`, it needs only its members, and leaves the names of the job's later groups as they were."""
    c10d: Any = torch.distributed.distributed_c10d
    gloo = c10d.ProcessGroup.BackendType.GLOO
    store = c10d.PrefixStore(name, store)
    group = c10d.ProcessGroup(store, rank, size)
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, c10d.ProcessGroupGloo(store, rank, size, timeout))
    group._set_group_name(name)
    return group


@contextmanager
def registered(group: Any) -> Iterator[str]:
    """Gives the name by which functional collectives find it."""
    c10d: Any = torch.distributed.distributed_c10d
    c10d._register_process_group(group.group_name, group)
    try:
        yield group.group_name
    finally:
        c10d._unregister_process_group(group.group_name)


@contextmanager
def forward_mode() -> Iterator[None]:
    """Also inside a dispatch mode and a Function's forward pass, both of which turn it off."""
    keys = torch._C.DispatchKey
    with ExitStack() as stack:
        for name in ("AutogradFunctionality", "ADInplaceOrView", "ZeroTensor", "Conjugate", "Negative"):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(keys, name), False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autograd.forward_ad._set_fwd_grad_enabled(True))
        stack.enter_context(torch.autograd.forward_ad.dual_level())
        yield


def has_communication_hook(ddp: torch.nn.parallel.DistributedDataParallel) -> bool:
    return bool(ddp._comm_hooks)


def averages_every_step(ddp: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Not so under local SGD, where ranks are meant to differ."""
    hooks = [getattr(hook, "__name__", "") for hook, _ in ddp._comm_hooks]
    return not any("localSGD" in name or "hierarchical" in name for name in hooks)
