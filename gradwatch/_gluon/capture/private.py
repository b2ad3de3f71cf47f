"""Every use of a private part of MXNet. These are the same from 1.6.0 to 1.9.1, the last release."""

import ctypes
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import mxnet as mx
import numpy as np
from mxnet.ndarray import register

from gradwatch._core.patch import Wrapper, patch

Array: TypeAlias = Any
Block: TypeAlias = Any
Parameter: TypeAlias = Any
Symbol: TypeAlias = Any
Trainer: TypeAlias = Any

# (owner, attribute) pairs through which MXNet makes these calls, for `patch`.
OPERATOR_CALL = register, "_imperative_invoke"
HYBRID_CALL = mx.gluon.HybridBlock, "_call_cached_op"
PARAMETER_READ = mx.gluon.Parameter, "_check_and_get"
EMPTY_ARRAY = mx.nd.utils, "_empty_ndarray"
# Trainer.step calls these two in turn. With update_on_kvstore, the first one already changes the weights.
REDUCE = "_allreduce_grads"
UPDATE = "_update"

_invoke = register._imperative_invoke
_INVOKE_FLAGS = (False,) if mx.__version__.startswith("1.6") else (False, False)


class _Method:
    """A patched method of one object. A pickle or a deep copy of that object gets the plain method."""

    def __init__(self, patched: Callable[..., Any], original: Any) -> None:
        self._patched = patched
        self._original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._patched(*args, **kwargs)

    def __reduce__(self) -> Any:
        return self._original.__reduce__()


def patch_method(owner: object, name: str, wrapper: Wrapper) -> Callable[[], None]:
    original = getattr(owner, name)
    return patch(owner, name, wrapper, lambda patched: _Method(patched, original))


@cache
def operator_name(handle: int) -> str:
    """The name that an operator was registered under, whichever alias was called."""
    name = ctypes.c_char_p()
    mx.base.check_call(mx.base._LIB.MXSymbolGetAtomicSymbolName(ctypes.c_void_p(handle), ctypes.byref(name)))
    return (name.value or b"").decode()


@cache
def _operator_handle(name: str) -> int | None:
    handle = ctypes.c_void_p()
    mx.base.check_call(mx.base._LIB.NNGetOpHandle(name.encode(), ctypes.byref(handle)))
    return handle.value


def invoke(name: str, inputs: Sequence[Array], attributes: Mapping[str, object], out: Array = None) -> list[Array]:
    """Runs an operator, `nd` or `np`, on `nd` arrays, past AMP's wrappers and gradwatch's own."""
    arguments = list(inputs), list(attributes), list(attributes.values()), out
    return as_list(_invoke(_operator_handle(name), *arguments, *_INVOKE_FLAGS))


def as_list(arrays: Any) -> list[Any]:
    return list(arrays) if isinstance(arrays, list | tuple) else [arrays]


def unallocated(like: Array) -> Array:
    """An `out=` array that takes whatever shape the operator gives it."""
    return (mx.np.ndarray if isinstance(like, mx.np.ndarray) else mx.nd.NDArray)(mx.nd.ndarray._new_empty_handle())


class HostView:
    """A dense CPU array as a flat NumPy one, without a copy."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self._address: int | None = None
        self._values: Any = None

    def read(self) -> Any:
        """Only for a finished array, and valid until MXNet's next operation on it."""
        address = ctypes.c_void_p()
        mx.base.check_call(mx.base._LIB.MXNDArrayGetData(self.array.handle, ctypes.byref(address)))
        if address.value != self._address or self._values is None:
            self._address = address.value
            dtype = np.dtype(self.array.dtype)
            size = math.prod(self.array.shape) * dtype.itemsize
            self._values = np.frombuffer((ctypes.c_char * size).from_address(address.value or 0), dtype)
        return self._values


def fill(array: Array, values: Any) -> None:
    """`array[:] = values`, which `nd` refuses for a scalar."""
    array._sync_copyfrom(values)


def hybrid_graph(block: Block, arguments: Sequence[Any]) -> tuple[Symbol, list[tuple[str, Any]], list[bool]]:
    """A hybridized block's graph, its flags, and which of its inputs are parameters. Builds it as a call would."""
    if block._cached_op is None:
        block._build_cache(*arguments)
    return block._cached_graph[1], list(block._flags), [not is_data for is_data, _ in block._cached_op_args]


def cached_symbol(block: Block) -> Symbol:
    """The graph of a hybridized block that has been called."""
    return block._cached_graph[1]


def has_operator_hook(block: Block) -> bool:
    return block._callback is not None


@contextmanager
def graph_calls_through(block: Block, replacement: Callable[..., Any]) -> Iterator[None]:
    """Sends the call of a block's compiled graph to `replacement`, with that graph as the first argument."""
    compiled = block._cached_op

    class Detour:
        _register_op_hook = compiled._register_op_hook

        def __call__(self, *inputs: Array) -> Any:
            return replacement(compiled, *inputs)

    block.__dict__["_cached_op"] = Detour()  # HybridBlock.__setattr__ is not free of side effects
    try:
        yield
    finally:
        block.__dict__["_cached_op"] = compiled


def compile_graph(symbol: Symbol, flags: Sequence[tuple[str, Any]], is_parameter: Sequence[bool]) -> Any:
    data = [index for index, flag in enumerate(is_parameter) if not flag]
    parameters = [index for index, flag in enumerate(is_parameter) if flag]
    return mx.nd.CachedOp(symbol, [("data_indices", data), ("param_indices", parameters), *flags])


def is_constructed(block: Block) -> bool:
    """Whether `Block.__init__` has run."""
    return "_children" in vars(block)


def blocks_in(block: Block) -> list[Block]:
    return [block, *(inner for child in block._children.values() for inner in blocks_in(child))]


def block_names(block: Block, name: str = "") -> dict[int, str]:
    """By `id`, names such as `experts.3`."""
    names = {id(block): name}
    for key, child in block._children.items():
        names = block_names(child, f"{name}.{key}" if name else key) | names
    return names


def dropout_rate(block: Block) -> float:
    """Of a Dropout or a recurrent layer."""
    rate = vars(block).get("_rate", vars(block).get("_dropout"))
    return rate if isinstance(rate, float) else 0.0


def depends_on_mode(block: Block) -> bool:
    is_batch_norm = isinstance(block, mx.gluon.nn.BatchNorm) and not block._kwargs["use_global_stats"]
    return is_batch_norm or dropout_rate(block) > 0


def parameters_of(net: Block) -> dict[str, Parameter]:
    """`collect_params()`, without its warnings and at a fraction of its cost."""
    return {name: parameter for block in blocks_in(net) for name, parameter in block.params.items()}


def structural_names(net: Block) -> dict[Parameter, str]:
    """Names such as `experts.3.weight`, as `save_parameters` writes them."""
    return {parameter: name for name, parameter in mx.gluon.Block._collect_params_with_prefix(net).items()}


def weight_arrays(parameter: Parameter) -> list[Array]:
    """One for each context, whatever the storage type, and none before initialization."""
    return parameter._data or []


def gradient_arrays(parameter: Parameter) -> list[Array]:
    return parameter._grad or []


def has_fresh_gradient(parameter: Parameter) -> bool:
    """Whether a backward pass has written it since the last update. Otherwise its buffer holds an old one."""
    return bool(parameter._grad) and any(array._fresh_grad for array in parameter._data)


def mark_applied(parameter: Parameter) -> None:
    """As an update does."""
    if parameter._grad:
        for array in parameter._data:
            array._fresh_grad = False


def is_statistic(parameter: Parameter) -> bool:
    return not parameter._differentiable


@contextmanager
def standing_in(parameter: Parameter, copy: Callable[[Array], Array]) -> Iterator[None]:
    """Meanwhile the parameter's arrays hold a copy of the weights and empty gradients, whoever refers to them."""
    weights = list(weight_arrays(parameter))
    gradients = list(gradient_arrays(parameter))
    stand_ins = [copy(array) for array in weights]
    with mx.np_shape(mx.is_np_shape() or any(isinstance(array, mx.np.ndarray) for array in weights)):
        buffers = [mx.nd.zeros(array.shape, array.context, array.dtype, array.stype) for array in gradients]
    if buffers:
        mx.autograd.mark_variables(stand_ins, buffers, parameter.grad_req)

    def swap() -> None:
        for live, other in zip([*weights, *gradients], [*stand_ins, *buffers], strict=True):
            live.handle, other.handle = other.handle, live.handle

    with restoring(parameter):
        if parameter._stype == "default":
            parameter._trainer = None  # set_data would reset the trainer's kvstore
        swap()
        try:
            yield
        finally:
            swap()


@contextmanager
def restoring(owner: Any) -> Iterator[None]:
    """Puts back every attribute of a block or a parameter: its compiled graph and deferred initialization too."""
    attributes = dict(owner.__dict__)
    try:
        yield
    finally:
        owner.__dict__.clear()
        owner.__dict__.update(attributes)


def trained_by(trainer: Trainer) -> list[Parameter]:
    return list(trainer._params)


def trainer_of(parameter: Parameter) -> Trainer | None:
    """The last one that was built with it."""
    return parameter._trainer


def optimizer_of(trainer: Trainer) -> Any:
    return trainer._optimizer


def optimizer_states(trainer: Trainer) -> dict[Parameter, Any]:
    """On the first context. None for a parameter that has none yet; and no parameter if servers hold them."""
    if trainer._kv_initialized and updates_on_servers(trainer):
        return {}
    on_store = trainer._kv_initialized and trainer._update_on_kvstore
    states = (trainer._kvstore._updater if on_store else trainer._updaters[0]).states
    return {parameter: states.get(index) for index, parameter in enumerate(trainer._params)}


def updates_on_servers(trainer: Trainer) -> bool:
    return bool(trainer._update_on_kvstore and trainer._distributed)


def updates_so_far(trainer: Trainer) -> int:
    return int(trainer._optimizer.num_update)


def loss_scale(trainer: Trainer) -> float | None:
    """The scale of AMP's loss scaler, which skips an update that overflows; None without one."""
    scaler = getattr(trainer, "_amp_loss_scaler", None)
    return None if scaler is None else float(scaler.loss_scale)


def is_unscaled(trainer: Trainer) -> bool:
    """Whether `amp.unscale` has taken the loss scale out of the gradients."""
    return loss_scale(trainer) is not None and trainer._scale == 1


def distributed_rank(trainer: Trainer) -> int | None:
    """None unless other processes take part in the update. A kvstore exists only from the first step on."""
    for kind in type(trainer).__mro__:
        if kind.__module__.partition(".")[0] in ("horovod", "byteps"):
            return int(getattr(inspect.getmodule(kind), "rank", lambda: 0)())
    store = trainer._kvstore
    if store is not None and any(word in store.type.lower() for word in ("dist", "horovod", "byteps")):
        return int(store.rank)
    return None
