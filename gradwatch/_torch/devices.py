"""All that differs between devices: float64, reduced precision, generators, memory and timing."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gradwatch._core import memory
from gradwatch._core.errors import attempt, foreign
from gradwatch._numerics.tolerances import TF32_UNIT

CPU = torch.device("cpu")
CPU_REFERENCE_SLOWDOWN = 100  # a ResNet-50 step takes 300 times as long in float64 on 16 cores as on an H200


def _free_in_caching_allocator(module: Any, device: torch.device) -> float:
    if not hasattr(module, "mem_get_info"):
        return math.inf
    return float(module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device))


@dataclass(frozen=True)
class DeviceType:
    """The defaults fit an accelerator with CUDA's interface, so another vendor's needs no row."""

    free_bytes: Callable[[Any, torch.device], float] = _free_in_caching_allocator
    generator: Callable[[Any, torch.device], Any] = lambda module, device: module.default_generators[device.index]
    precision_flags: dict[str, str] = field(default_factory=dict)
    """By family of operators, the backend whose `fp32_precision` it obeys. Reading that suits both flag styles."""


_MKLDNN = {family: f"mkldnn.{family}" for family in ("matmul", "conv", "rnn")}
DEVICE_TYPES = {
    "cpu": DeviceType(lambda *_: memory.free_host_bytes(), lambda *_: torch.default_generator, _MKLDNN),
    # ROCm presents itself as "cuda", with the same flags.
    "cuda": DeviceType(precision_flags={"matmul": "cuda.matmul", "conv": "cudnn.conv", "rnn": "cudnn.rnn"}),
    "xpu": DeviceType(precision_flags=_MKLDNN),
    "mps": DeviceType(
        lambda module, _: float(module.recommended_max_memory() - module.current_allocated_memory()),
        lambda module, _: SimpleNamespace(get_state=module.get_rng_state, set_state=module.set_rng_state),
    ),
}


def _row(device: torch.device) -> DeviceType:
    return DEVICE_TYPES.get(device.type) or DeviceType()


def _module(device: torch.device) -> Any:
    return torch.get_device_module(device.type)


def free_bytes(device: torch.device) -> float:
    return _row(device).free_bytes(_module(device), device)


@cache
def generator(device: torch.device) -> Any:
    """The device's global generator: anything with `get_state` and `set_state`."""
    return _row(device).generator(_module(device), device)


@cache
def for_float64(device: torch.device) -> torch.device:
    """Where float64 work for this device is done: on the CPU, if the device has none or is slower at it."""
    if device.type == "cpu":
        return device
    seconds = attempt(lambda: _matmul_seconds(device))
    return CPU if seconds is None or seconds > 4 * _matmul_seconds(CPU) else device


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
    if dtype == torch.float32 and (backend := _row(device).precision_flags.get(family or "")):
        precision = attrgetter(backend)(torch.backends).fp32_precision
        if precision in ("tf32", "bf16"):
            return TF32_UNIT if precision == "tf32" else 2.0**-8
    return torch.finfo(dtype).eps / 2


def name_of(device: torch.device) -> str:
    describe = getattr(_module(device), "get_device_name", None)
    return f"{device} ({describe(device)})" if describe else str(device)


def wait(device: torch.device) -> None:
    """Time spent here is the training's, so call it before starting a clock."""
    if device.type != "cpu":
        module = _module(device)
        module.synchronize() if device.type == "mps" else module.synchronize(device)


def accelerators(tensors: Iterable[Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}


class Transfer:
    """A small tensor on its way to the host. Reading it a step later waits for nothing."""

    def __init__(self, tensor: Tensor) -> None:
        stream = None if tensor.is_cpu else getattr(_module(tensor.device), "current_stream", None)
        self._tensor = tensor.to("cpu", non_blocking=True) if stream else tensor
        self._copied = stream(tensor.device).record_event() if stream else None
        self.immediate = tensor.is_cpu

    def wait(self) -> Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        self._tensor = self._tensor.cpu()
        return self._tensor


class SideStream:
    """Runs work that only reads beside the device's own stream, and times with events how long that had to wait."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, _module(device)
        self._stream: Any = None if device.type == "cpu" else attempt(self._new_stream)
        self._waits: list[tuple[Any, Any]] = []
        self._held: object = None

    def _new_stream(self) -> Any:
        with foreign("a side stream"):
            return self._module.Stream(self._device)

    @contextmanager
    def reading(self, tensors: object) -> Iterator[None]:
        """`tensors` are kept alive until `join`, so that their memory is not reused meanwhile."""
        if self._stream is None:
            yield
            return
        self.join()
        self._held = tensors
        self._stream.wait_stream(self._module.current_stream(self._device))
        with self._module.stream(self._stream):
            yield

    def join(self) -> None:
        """Makes the device's stream, not the host, wait for the side stream."""
        if self._held is not None:
            main, events = self._module.current_stream(self._device), [self._module.Event(True) for _ in range(2)]
            events[0].record(main)
            main.wait_stream(self._stream)
            events[1].record(main)
            self._waits.append((events[0], events[1]))
            self._held = None

    def delay(self) -> float:
        """The seconds that finished joins have cost the device since the last call."""
        seconds = 0.0
        while self._waits and self._waits[0][1].query():
            start, end = self._waits.pop(0)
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
        before, cached = Autocast.current(), torch.is_autocast_cache_enabled()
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
