"""Steps a copy of an optimizer, on copies of a few parameters. No optimizer is known by name."""

import copy
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch._core.errors import NotCheckable, foreign
from gradwatch._torch import private
from gradwatch._torch.model import Model
from gradwatch._torch.replay.calls import Roll
from gradwatch._torch.replay.paths import Path
from gradwatch._torch.replay.sandbox import Sandbox
from gradwatch._torch.tensors import is_inexact, is_ordinary, map_leaves, map_tensors, tensors_in

LARGEST_ATTRIBUTE = 2**22  # numbers
_PLAIN_KERNELS = {"fused": False, "foreach": False, "capturable": False}
_UNROLLED = Roll()
_NOT_COPIED = ("state", "param_groups", "step", "grad_scale", "found_inf")


@dataclass(frozen=True)
class Sample:
    """One parameter, or some of its rows, with its gradient and optimizer state."""

    parameter: Tensor
    rows: slice | None
    weight: Tensor
    gradient: Tensor
    state: Mapping[str, Any]

    @classmethod
    def of(cls, optimizer: Optimizer, parameter: Tensor, rows: slice | None, on_host: bool) -> "Sample":
        """One `on_host` may be read only after a wait for the parameter's device."""
        shape = private.local_shard(parameter).shape

        def take(tensor: Tensor) -> Tensor:
            tensor = private.local_shard(tensor).detach()
            if not is_ordinary(tensor):
                raise NotCheckable("its state is held in a tensor subclass, as 8-bit optimizers do.")
            part = tensor[rows] if rows and tensor.shape == shape else tensor
            return part.to("cpu" if on_host else None, copy=True, non_blocking=part.layout == torch.strided)

        state = _copy_of_state(optimizer.state.get(parameter, {}), take, optimizer)
        gradient = parameter if parameter.grad is None else parameter.grad
        return cls(parameter, rows, take(parameter), take(gradient), state)

    @property
    def unit(self) -> float:
        return torch.finfo(self.weight.dtype).eps / 2

    def first_half(self) -> "Sample":
        half = max(len(self.weight) // 2, 1)
        cut = map_tensors(lambda each: each[:half] if each.shape == self.weight.shape else each, dict(self.state))
        return replace(self, weight=self.weight[:half], gradient=self.gradient[:half], state=cut)


def holds_objects(state: Mapping[str, Any]) -> bool:
    """Such as a deque of gradients, or a projector."""
    leaves: list[Any] = []
    map_leaves(leaves.append, dict(state))
    return not all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves)


def _copy_of_state(
    state: Mapping[str, Any],
    convert: Callable[[Tensor], Tensor],
    optimizer: Optimizer,
    replacements: Mapping[int, Any] | None = None,
) -> Any:
    """Every tensor is converted, at any depth. An object's references to the optimizer and its parameters stay."""
    if not holds_objects(state):
        return map_tensors(convert, dict(state))
    shared = {id(each): each for each in (optimizer, *(p for group in optimizer.param_groups for p in group["params"]))}
    with foreign("copying the optimizer's state"):
        found = dict(shared)
        copy.deepcopy(dict(state), found)  # its memo lists the tensors, by the id of the original
        tensors = {key: convert(each) for key, each in found.items() if isinstance(each, Tensor) and key not in shared}
        return copy.deepcopy(dict(state), {**shared, **tensors, **(replacements or {})})


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1)


def _reaches_live_objects(value: Any, optimizer: Optimizer) -> bool:
    """A copy cannot cut a closure or another object's method loose from what it changes."""
    owner = getattr(value, "__self__", None)
    is_foreign = not (owner is None or owner is optimizer or inspect.ismodule(owner))
    return inspect.isroutine(value) and (is_foreign or bool(getattr(value, "__closure__", None)))


class OptimizerCopy:
    """Made just before the live step. It shares nothing with the optimizer that it could change."""

    def __init__(self, model: Model, optimizer: Optimizer) -> None:
        self._kind = type(optimizer)
        self._held = [[id(each) for each in group["params"]] for group in optimizer.param_groups]
        self._shared: list[Any] = [*model.modules(), *(p for group in optimizer.param_groups for p in group["params"])]
        attributes: dict[str, Any] = {
            name: OrderedDict() if name.endswith("_hooks") else value
            for name, value in vars(optimizer).items()
            if name not in _NOT_COPIED and not _reaches_live_objects(value, optimizer)
        }
        settings = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
        others = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
        own = {id(each) for each in self._shared}
        if any(id(each) not in own and each.numel() > LARGEST_ATTRIBUTE for each in tensors_in([attributes, settings])):
            raise NotCheckable("it keeps large tensors outside its state, so it cannot be copied in part.")
        self._original = optimizer
        self._parts = self._copied((attributes, settings, others), {id(optimizer): optimizer})
        scale = getattr(optimizer, "grad_scale", None)
        self._scale = 1.0 if scale is None else float(scale)
        self.drew = False
        self.last_settings: list[list[str]] = []
        """The numbers in each group after the last step, as text so that NaNs are equal."""

    def _copied(self, value: Any, replacements: dict[int, Any]) -> Any:
        with foreign("copying the optimizer"):
            return copy.deepcopy(value, {**{id(each): each for each in self._shared}, **replacements})

    def _twin(
        self, samples: Mapping[str, Sample], weights: Mapping[str, Tensor], convert: Callable[[Tensor], Tensor]
    ) -> tuple[Any, list[dict[str, Any]]]:
        """An optimizer for `weights`, with the samples' state and plain kernels, and its groups."""
        by_id = {id(samples[name].parameter): weight for name, weight in weights.items()}
        twin: Any = object.__new__(self._kind)
        replacements = {id(self._original): twin, **by_id}
        if all(weight.is_cpu for weight in weights.values()):  # such as a learning rate that lies on the device
            own = [each for each in tensors_in(self._parts) if not isinstance(each, nn.Parameter)]
            replacements |= {id(each): each.cpu() for each in own if not each.is_cpu}
        attributes, settings, others = self._copied(self._parts, replacements)
        groups = []
        for group, held in zip(settings, self._held, strict=True):
            plain = {key: value for key, value in _PLAIN_KERNELS.items() if key in group}
            groups.append({**group, **plain, "params": [by_id[key] for key in held if key in by_id]})
        vars(twin).update(attributes, param_groups=groups, state=defaultdict(dict, others))
        for name, sample in samples.items():
            if not private.is_wrapper(sample.parameter):
                vars(weights[name]).update(vars(sample.parameter))
            if sample.state:
                twin.state[weights[name]] = _copy_of_state(sample.state, convert, self._original, replacements)
        return twin, groups

    def step(
        self, samples: Mapping[str, Sample], path: Path, roll: Roll = _UNROLLED, times: int = 1
    ) -> dict[str, Sample]:
        """The samples, with their new weight and state."""

        def convert(tensor: Tensor) -> Tensor:
            converted = path.convert(tensor, tensor.device) if is_inexact(tensor) else tensor.clone()
            return converted.contiguous() if converted.layout == torch.strided else converted

        weights = {name: nn.Parameter(convert(sample.weight)) for name, sample in samples.items()}
        twin, groups = self._twin(samples, weights, convert)
        sandbox = Sandbox(Model())
        sandbox.may_step = twin
        sandbox.refuses_pointers = path.dtype is not None
        sandbox.keep_writes_to(tensors_in([weights, list(twin.state.values()), groups]))
        if roll.number:
            sandbox.random_states = {torch.device("cpu"): torch.Generator().manual_seed(roll.number).get_state()}
        gradients = {name: roll.moved(convert(each.gradient) / self._scale) for name, each in samples.items()}
        with sandbox.entered(), foreign("stepping a copy of the optimizer"):
            for _ in range(times):
                for name, gradient in gradients.items():
                    weights[name].grad = gradient.clone()
                twin.step()
        self.drew |= sandbox.drew
        self.last_settings = [[str(value) for value in group.values() if _is_number(value)] for group in groups]
        return {
            name: replace(samples[name], weight=weight.detach(), state=twin.state.get(weight, {}))
            for name, weight in weights.items()
        }
