"""All that differs between devices: float64, reduced precision, generators, memory and timing."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gradwatch._core import memory
from gradwatch._core.errors import attempt, foreign
from gradwatch._numerics.tolerances import TF32_UNIT
from gradwatch._torch import private

CPU = torch.device("cpu")
SLOW_FLOAT64 = 4  # times the CPU's time; below that, moving the tensors costs more than it saves
_UNITS = {"tf32": TF32_UNIT, "bf16": 2.0**-8}


def _free_in_caching_allocator(module: Any, device: torch.device) -> float:
    """What the driver has left and what torch has cached, up to the share of the device that the process may use."""
    if not hasattr(module, "mem_get_info"):
        return math.inf
    free, total = module.mem_get_info(device)
    allocated = module.memory_allocated(device)
    share = attempt(partial(_allowed_share, module, device)) or 1.0
    return float(min(free + module.memory_reserved(device), share * total) - allocated)


def _allowed_share(module: Any, device: torch.device) -> float:
    with foreign("reading the memory limit"):
        return float(module.get_per_process_memory_fraction(device))


def _free_in_unified_memory(module: Any, device: torch.device) -> float:
    return float(module.recommended_max_memory() - module.current_allocated_memory())


def _default_generator(module: Any, device: torch.device) -> Any:
    if generators := getattr(module, "default_generators", None):
        return generators[device.index]
    return SimpleNamespace(
        get_state=partial(module.get_rng_state, device), set_state=lambda state: module.set_rng_state(state, device)
    )


def _flag(backend: str) -> str:
    """`fp32_precision` can always be read. The older `allow_tf32` raises once both kinds have been set."""
    return str(attrgetter(backend)(torch.backends).fp32_precision)


def _cuda_precisions(device: torch.device, family: str) -> list[str]:
    """A convolution or a recurrent layer that cuDNN does not take runs on cuBLAS, so both flags count for those."""
    if not _has_tf32(device):
        return []
    return [_flag("cuda.matmul")] if family == "matmul" else [_flag("cuda.matmul"), _flag(f"cudnn.{family}")]


@cache
def _has_tf32(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 8


def _onednn_precisions(device: torch.device, family: str) -> list[str]:
    return [_flag("mkldnn.matmul"), _flag(f"mkldnn.{family}")]


def _xpu_precisions(device: torch.device, family: str) -> list[str]:
    return [*_onednn_precisions(device, family), "tf32" if torch.backends.mkldnn.allow_tf32 else "ieee"]


@dataclass(frozen=True)
class DeviceType:
    """The defaults fit an accelerator with CUDA's interface, so another vendor's needs no row."""

    free_bytes: Callable[[Any, torch.device], float] = _free_in_caching_allocator
    generator: Callable[[Any, torch.device], Any] = _default_generator
    precisions: Callable[[torch.device, str], list[str]] = lambda device, family: []
    """What the backend flags allow a float32 operator of one family to compute in."""
    may_have_float64: bool = True
    """If so, it is tried and timed."""
    has_side_streams: bool = True
    hides_rnn_dropout: bool = False
    """Recurrent layers keep a dropout state of their own, which setting the generator's state resets."""


DEVICE_TYPES = {
    "cpu": DeviceType(
        lambda *_: memory.free_host_bytes(),
        lambda *_: torch.default_generator,
        _onednn_precisions,
        has_side_streams=False,
    ),
    # ROCm presents itself as "cuda", with the same flags.
    "cuda": DeviceType(precisions=_cuda_precisions, hides_rnn_dropout=True),
    "xpu": DeviceType(precisions=_xpu_precisions),
    "mps": DeviceType(_free_in_unified_memory, may_have_float64=False, has_side_streams=False),
}
_ANY_OTHER = DeviceType()


def _row(device: torch.device) -> DeviceType:
    return DEVICE_TYPES.get(device.type, _ANY_OTHER)


def _module(device: torch.device) -> Any:
    return torch.get_device_module(device.type)


def indexed(device: torch.device) -> torch.device:
    """As a tensor would report it: a bare "cuda" means the current one."""
    if device.index is not None or device.type in ("cpu", "meta"):
        return device
    return torch.device(device.type, torch.accelerator.current_device_index())


def free_bytes(device: torch.device) -> float:
    return _row(device).free_bytes(_module(device), device)


def recently_free_bytes(device: torch.device) -> float:
    """For work on every kernel. Asking the system takes as long as a kernel does."""
    return _free_bytes_at(device, int(time.monotonic() * 100)) if device.type == "cpu" else free_bytes(device)


@lru_cache(1)
def _free_bytes_at(device: torch.device, tick: int) -> float:
    return free_bytes(device)


def generator(device: torch.device) -> Any:
    """The device's global generator: anything with `get_state` and `set_state`, and the same object each time."""
    return _generator(indexed(device))


@cache
def _generator(device: torch.device) -> Any:
    return _row(device).generator(_module(device), device)


def hides_rnn_dropout(device: torch.device) -> bool:
    return _row(device).hides_rnn_dropout


@cache
def for_float64(device: torch.device) -> torch.device:
    """Where float64 work for this device is done: on the CPU, if the device has none or is far slower at it."""
    if device.type == "cpu" or not _row(device).may_have_float64:
        return CPU
    seconds = attempt(lambda: _matmul_seconds(device))
    return CPU if seconds is None or seconds > SLOW_FLOAT64 * _matmul_seconds(CPU) else device


def _matmul_seconds(device: torch.device) -> float:
    times = []
    with foreign("float64"):
        matrix = torch.ones(384, 384, dtype=torch.float64, device=device)
        for _ in range(4):
            wait(device)
            start = time.perf_counter()
            matrix @ matrix
            wait(device)
            times.append(time.perf_counter() - start)
    return min(times)


def rounding_unit(dtype: torch.dtype, device: torch.device, family: str | None = None) -> float:
    """Half the gap between 1 and the next number, counting TF32 only for a family of operators that may use it."""
    allowed = _row(device).precisions(device, family) if family and dtype in (torch.float32, torch.complex64) else []
    return max([torch.finfo(dtype).eps / 2, *(_UNITS.get(each, 0.0) for each in allowed)])


def name_of(device: torch.device) -> str:
    describe = getattr(_module(device), "get_device_name", None)
    return f"{device} ({describe(device)})" if describe else str(device)


def wait(device: torch.device) -> None:
    """Time spent here is the training's, so call it before starting a clock."""
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


class Waits:
    """For work that is timed as gradwatch's, but must wait for the training's kernels before it can copy a result."""

    seconds = 0.0
    """The total so far, for a timer to subtract."""

    @classmethod
    def for_transfer(cls, transfer: "Transfer") -> Tensor:
        start = time.perf_counter()
        tensor = transfer.wait()
        cls.seconds += time.perf_counter() - start
        return tensor


def is_capturing() -> bool:
    """Whether this thread's work goes into a CUDA graph. Nothing runs then, and waiting would spoil the graph."""
    module = _capturing_module()
    return module is not None and module.is_initialized() and bool(module.is_current_stream_capturing())


@cache
def _capturing_module() -> Any:
    accelerator = torch.accelerator.current_accelerator()
    module = accelerator and _module(accelerator)
    return module if hasattr(module, "is_current_stream_capturing") else None


def accelerators(tensors: Iterable[Tensor]) -> set[torch.device]:
    with private.without_function_modes():
        return {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}


class Transfer:
    """A small tensor on its way to the host. Once it `has_arrived`, reading it waits for nothing."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=True)
        self._copied = None if tensor.is_cpu else torch.accelerator.current_stream(tensor.device).record_event()

    @property
    def has_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def wait(self) -> Tensor:
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()
        return self._tensor


class SideStream:
    """Runs work that only reads beside the device's own stream, and times with events what that costs it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = attempt(self._new_stream) if _row(device).has_side_streams else None
        self._delays: deque[tuple[torch.Event, torch.Event]] = deque()
        self._held: object = None

    def _new_stream(self) -> torch.Stream:
        with foreign("a side stream"):
            return torch.Stream(self._device)

    @contextmanager
    def reading(self, tensors: object, beside: bool = True) -> Iterator[None]:
        """`tensors` are kept alive until `join`. Unless `beside`, the work goes on the device's own stream."""
        self.join()
        if self._stream is None:
            yield
        elif beside:
            self._held = tensors
            self._stream.wait_stream(torch.accelerator.current_stream(self._device))
            with self._stream:
                yield
        else:
            with self._timed():
                yield

    def join(self) -> None:
        """Makes the device's stream, not the host, wait for the side stream."""
        if self._stream is not None and self._held is not None:
            with self._timed():
                torch.accelerator.current_stream(self._device).wait_stream(self._stream)
            self._held = None

    @contextmanager
    def _timed(self) -> Iterator[None]:
        main = torch.accelerator.current_stream(self._device)
        start, end = (torch.Event(self._device, enable_timing=True) for _ in range(2))
        start.record(main)
        yield
        end.record(main)
        self._delays.append((start, end))

    def delay(self) -> float:
        """The seconds that finished work has cost the device's own stream since the last call."""
        seconds = 0.0
        while self._delays and self._delays[0][1].query():
            start, end = self._delays.popleft()
            seconds += start.elapsed_time(end) / 1000
        return seconds


@dataclass(frozen=True)
class Autocast:
    """This thread's autocast settings, as (device type, dtype)."""

    enabled: tuple[tuple[str, torch.dtype], ...] = ()

    @classmethod
    def current(cls) -> "Autocast":
        types = [each for each in _autocast_types() if torch.is_autocast_enabled(each)]
        return cls(tuple((each, torch.get_autocast_dtype(each)) for each in types)) if types else NO_AUTOCAST

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Unlike `torch.autocast`, this neither fills nor clears the cache of cast weights."""
        before = Autocast.current()
        cached = torch.is_autocast_cache_enabled()
        dtypes = [(each, torch.get_autocast_dtype(each)) for each, _ in self.enabled]
        try:
            torch.set_autocast_cache_enabled(False)
            self._apply()
            yield
        finally:
            torch.set_autocast_cache_enabled(cached)
            for each, dtype in dtypes:
                torch.set_autocast_dtype(each, dtype)
            before._apply()

    def _apply(self) -> None:
        settings = dict(self.enabled)
        for each in _autocast_types():
            torch.set_autocast_enabled(each, each in settings)
        for each, dtype in self.enabled:
            torch.set_autocast_dtype(each, dtype)


NO_AUTOCAST = Autocast()


@cache
def _autocast_types() -> tuple[str, ...]:
    accelerator = torch.accelerator.current_accelerator()
    return ("cpu", accelerator.type) if accelerator and torch.amp.is_autocast_available(accelerator.type) else ("cpu",)
