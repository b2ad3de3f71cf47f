"""The process-wide and thread-wide state that a step runs under: random streams, autocast, kernel choices."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def torch_generators() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def global_generators() -> list[Any]:
    return [*torch_generators(), np.random, random, *([torch.mps] if torch.backends.mps.is_available() else [])]


class RandomStates:
    def __init__(self, generators: Iterable[Any]) -> None:
        self._states = [(each, _get_state(each)) for each in generators if not isinstance(each, random.SystemRandom)]

    def restore(self) -> None:
        for generator, state in self._states:
            _set_state(generator, state)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Goes back to these states for a while."""
        now = RandomStates([*global_generators(), *(generator for generator, _ in self._states)])
        try:
            self.restore()
            yield
        finally:
            now.restore()


def torch_stream_position() -> bytes:
    """Equal after two passes from one seed only if they drew alike."""
    return b"".join(generator.get_state().numpy().tobytes() for generator in torch_generators())


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is torch.mps:
        return generator.get_rng_state()
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is torch.mps:
        generator.set_rng_state(state)
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


_accelerator = torch.accelerator.current_accelerator()
DEVICE_TYPES = ("cpu", *([_accelerator.type] if _accelerator else []))
_ATTENTION_KERNELS: dict[SDPBackend, Callable[[], bool]] = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}


@dataclass(frozen=True)
class Modes:
    """What the `with` blocks around a step had switched on."""

    autocast: tuple[tuple[str, torch.dtype], ...]
    autocast_cache: bool
    default_dtype: torch.dtype
    attention: tuple[SDPBackend, ...]

    @classmethod
    def current(cls) -> "Modes":
        autocast = tuple((d, torch.get_autocast_dtype(d)) for d in DEVICE_TYPES if torch.is_autocast_enabled(d))
        attention = tuple(kernel for kernel, enabled in _ATTENTION_KERNELS.items() if enabled())
        return cls(autocast, torch.is_autocast_cache_enabled(), torch.get_default_dtype(), attention)

    @contextmanager
    def entered(self) -> Iterator[None]:
        now = Modes.current()
        with ExitStack() as stack:
            stack.enter_context(autocast_off())
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=self.autocast_cache))
            if self.default_dtype != now.default_dtype:
                stack.callback(torch.set_default_dtype, now.default_dtype)
                torch.set_default_dtype(self.default_dtype)
            if self.attention != now.attention:
                stack.enter_context(sdpa_kernel(list(self.attention)))
            yield


@contextmanager
def autocast_off() -> Iterator[None]:
    """Unlike `torch.autocast(enabled=False)`, this never touches the cache of cast weights."""
    enabled = [device for device in DEVICE_TYPES if torch.is_autocast_enabled(device)]
    try:
        for device in enabled:
            torch.set_autocast_enabled(device, False)
        yield
    finally:
        for device in enabled:
            torch.set_autocast_enabled(device, True)
