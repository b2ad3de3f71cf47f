"""Attaches the sampler to one live forward pass, and keeps it out of the code that it would change."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch.pytorch import private
from gradwatch.pytorch.intercept import Interceptor, is_plain
from gradwatch.pytorch.operators.sampler import Sampler
from gradwatch.pytorch.recorder import Recorder
from gradwatch.pytorch.routes import TRAINING
from gradwatch.pytorch.sites import parameters_by_name
from gradwatch.pytorch.window import Step, outputs_in
from gradwatch.taps import overridden

# For inference these take a fused path, unless a torch function mode is on.
_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


@dataclass(frozen=True)
class Block:
    """A compiled module whose turn it is. It is replayed as a whole, on the device."""

    place: int
    module: nn.Module
    parameters: dict[str, Tensor]
    recorder: Recorder


class Probe:
    """Samples the last forward pass before a step's first backward. A block is recorded in every pass."""

    def __init__(
        self,
        model: nn.Module,
        sampler: Sampler,
        timing: Callable[[], AbstractContextManager[object]],
        distributed: bool,
    ) -> None:
        self.sampler = sampler
        self.block: Block | None = None
        self.is_open = self.cut_short = False
        """`cut_short`: compiled code that is not a module ended the sampling."""
        self._model, self._timing, self._distributed = model, timing, distributed
        self._interceptor = Interceptor(TRAINING, sampler)
        self._overrides, self._sampling = ExitStack(), ExitStack()
        self._first = True
        self._depth = 0

    def open(self) -> None:
        self.is_open = True
        # A pass that no backward has gone through, such as an evaluation, may be followed by the real one.
        self._first = self._first or (self.block is None and self.sampler.start_over())
        for module, attribute in _entrances(self._model):
            wrapper = partial(self._through, module, attribute, getattr(module, attribute))
            self._overrides.enter_context(overridden(module, attribute, wrapper))
        if self._first:
            self._overrides.enter_context(private.compiled_entries.heard_by(self._on_compiled_entry))
            self._sampling.enter_context(self._interceptor.forward())

    def finish(self) -> None:
        self.is_open = False
        self._sampling.close()
        self._overrides.close()
        self._first &= not self.sampler.survey.places

    def close(self) -> None:
        self.finish()
        self.sampler.close()
        if self.block:
            self.block.recorder.close()

    def _on_compiled_entry(self, proceed: Callable[..., Any], callback: Any) -> Any:
        """Under a torch function mode, compiled code would recompile."""
        if callback is not None and self._interceptor.is_on_stack:
            self._sampling.close()
            self.cut_short = True
        return proceed(callback)

    def _through(
        self, module: nn.Module, attribute: str, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._depth or torch.compiler.is_compiling():
            return original(*args, **kwargs)
        recorder, result = None, None
        with self.paused(), overridden(module, attribute, original):
            try:
                self._depth += 1
                if private.compiled_attribute(module) and (recorder := self._recorder_for(module)):
                    step = Step(lambda batch: original(*batch[0], **batch[1]), outputs=outputs_in)
                    recorder.open(step, (args, kwargs))
                result = original(*args, **kwargs)
            finally:
                self._depth -= 1
                if recorder:
                    recorder.finish(result)
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        resume = self._interceptor.is_on_stack
        self._sampling.close()
        try:
            yield
        finally:
            if resume:
                self._sampling.enter_context(self._interceptor.forward())

    def _recorder_for(self, module: nn.Module) -> Recorder | None:
        if not torch.is_grad_enabled():
            return None
        if self._first:
            own = set(map(id, module.parameters()))
            parameters = {name: p for name, p in parameters_by_name(self._model).items() if id(p) in own}
            self.sampler.survey.parameters.update(parameters)
            place = self.sampler.take_place()
            if place is not None and all(map(is_plain, parameters.values())):
                self.sampler.exhaust()
                recorder = Recorder(module, parameters, self._timing, self._distributed)
                self.block = Block(place, module, dict(parameters), recorder)
        return self.block.recorder if self.block and self.block.module is module else None


def _entrances(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    if attribute := private.compiled_attribute(module):
        yield module, attribute
    elif isinstance(module, _FAST_PATHS) and not module.training:
        yield module, "forward"
    else:
        for child in module.children():
            yield from _entrances(child)
