"""The Python side of the simulated device: the module that torch keeps for it, and the kernels that the CPU lacks."""

import contextlib
import functools
import importlib
import sys
import types

import torch

_kernels = torch.library.Library("aten", "IMPL")
_fallbacks = torch.library.Library("_", "IMPL")


def install(simulator):
    sys.modules["triton"] = None  # it would look for a real device
    importlib.import_module("torch._dynamo")  # so would this, once one is available
    name = simulator.pose.device_type
    generators = tuple(torch.ops.simulated.generator(index) for index in range(simulator.pose.count))
    module = {"cuda": _as_cuda, "mps": _as_mps}.get(name, _as_other_vendor)(simulator, generators)
    module.is_available = lambda: True
    module.device_count = lambda: simulator.pose.count
    module.synchronize = lambda *device: torch.accelerator.synchronize(*device)
    key = torch._C._dispatch_key_for_device(name)
    _kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, f"Autograd{key}")
    _kernels.impl("_thnn_fused_gru_cell", _gru_cell, f"Autograd{key}")
    torch.serialization.register_package(1, lambda storage: None, _loaded_storage)
    torch.Tensor.__deepcopy__ = functools.partialmethod(_deepcopy, torch.Tensor.__deepcopy__)


def _add_memory_queries(module, state):
    module.mem_get_info = lambda device=None: (state.capacity - state.allocated, state.capacity)
    module.memory_allocated = module.memory_reserved = lambda device=None: state.allocated
    module.empty_cache = lambda: None


def _as_cuda(simulator, generators):
    cuda = torch.cuda
    cuda._initialized, cuda.default_generators = True, generators
    cuda.random.device_count = lambda: simulator.pose.count
    torch._C._cuda_getDevice = simulator.current_device
    torch._C._cuda_setDevice = simulator.exchange_device
    for name in ("_exchange_device", "_maybe_exchange_device"):  # Dynamo needs two distinct functions
        setattr(cuda, name, lambda index: simulator.exchange_device(index))
    cuda.get_device_name = lambda device=None: "simulated"
    cuda.get_device_capability = lambda device=None: (8, 0)
    cuda.is_bf16_supported = lambda including_emulation=True: True
    cuda.get_per_process_memory_fraction = lambda device=None: 1.0
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: bool(simulator.state.is_capturing)
    _add_memory_queries(cuda, simulator.state)
    _add_widening_softmax("_softmax")
    _add_widening_softmax("_log_softmax")
    return cuda


def _as_mps(simulator, generators):
    torch._C._mps_get_default_generator = lambda: generators[0]
    torch.mps.manual_seed = generators[0].manual_seed
    torch.mps.recommended_max_memory = lambda: simulator.state.capacity
    torch.mps.current_allocated_memory = lambda: simulator.state.allocated
    torch.backends.mps.is_macos_or_newer = lambda major, minor: True
    _kernels.impl("scaled_dot_product_attention", _plain_attention, "AutogradMPS")
    return torch.mps


def _as_other_vendor(simulator, generators):
    """It offers what torch requires of any backend, so its generators are not public."""

    def generator(device):
        index = getattr(device, "index", device)
        return generators[index if isinstance(index, int) else simulator.current_device()]

    @contextlib.contextmanager
    def device(index):
        before = simulator.exchange_device(index)
        try:
            yield
        finally:
            simulator.exchange_device(before)

    module = types.ModuleType(simulator.pose.device_type)
    module.device, module.current_device = device, simulator.current_device
    module._initialized, module.is_initialized = True, lambda: True
    module._is_in_bad_fork = lambda: False
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.get_rng_state = lambda device=None: generator(device).get_state()
    module.set_rng_state = lambda state, device=None: generator(device).set_state(state)
    module.manual_seed_all = lambda seed: [each.manual_seed(seed) for each in generators]
    _add_memory_queries(module, simulator.state)
    torch.utils.rename_privateuse1_backend(module.__name__)
    torch._register_device_module(module.__name__, module)
    _add_autocast(module.__name__)
    return module


def _add_autocast(device_type):
    key = torch._C.DispatchKey.AutocastPrivateUse1

    def run(operator, dtype, *args, **kwargs):
        dtype = dtype or torch.get_autocast_dtype(device_type)
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            cast = (each.to(dtype) if torch.is_tensor(each) and each.is_floating_point() else each for each in args)
            return operator(*cast, **kwargs)

    _fallbacks.fallback(torch.library.fallthrough_kernel, key.name)
    lowered = dict.fromkeys(["linear", "matmul", "conv2d", "scaled_dot_product_attention"])
    for name, dtype in (lowered | dict.fromkeys(["layer_norm", "cross_entropy_loss"], torch.float32)).items():
        _kernels.impl(name, functools.partial(run, getattr(torch.ops.aten, name).default, dtype), key.name)


def _deepcopy(tensor, original, memo):
    """A CPU-only build cannot copy a storage on the device."""
    if tensor.is_cpu or tensor.is_meta or type(tensor) is not torch.Tensor:
        return original(tensor, memo)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _loaded_storage(storage, location):
    """Nor can it make one, except through a tensor."""
    return None if location == "cpu" else torch.empty(0, dtype=torch.uint8).set_(storage).to(location).untyped_storage()


def _plain_attention(query, key, value, mask=None, dropout_p=0.0, is_causal=False, **options):
    return torch._scaled_dot_product_attention_math(query, key, value, mask, dropout_p, is_causal, **options)[0]


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    """It sits above autograd, which therefore derives its backward pass."""
    gates = from_input + from_hidden if input_bias is None else from_input + from_hidden + input_bias + hidden_bias
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    reset, keep, _ = (from_input + from_hidden).sigmoid().chunk(3, 1)
    candidate = (from_input.chunk(3, 1)[2] + reset * from_hidden.chunk(3, 1)[2]).tanh()
    return candidate + keep * (hidden - candidate), reset


def _add_widening_softmax(name):
    """On CUDA, autocast asks for a float32 softmax of float16 values in one call. The CPU's kernel refuses that."""
    host = torch.ops.simulated.host_alias

    def forward(scores, dim, half_to_float):
        values = host(scores).float() if half_to_float else host(scores)
        return getattr(torch, name)(values, dim, False).to(scores.device)

    def backward(gradient, output, dim, input_dtype):
        result = getattr(torch, f"{name}_backward_data")(host(gradient), host(output), dim, gradient.dtype)
        return result.to(gradient.device, input_dtype)

    _kernels.impl(name, forward, "CUDA")
    _kernels.impl(f"{name}_backward_data", backward, "CUDA")
