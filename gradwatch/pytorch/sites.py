"""Where in the user's code, and in which module, an operator was called."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType

import torch
from torch import nn

import gradwatch
from gradwatch.pytorch import private

_NOT_THE_USERS = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, gradwatch))
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def unwrapped(model: nn.Module) -> nn.Module:
    inner = getattr(model, "_forward_module", model)  # Fabric
    inner = getattr(inner, "_orig_mod", inner)
    return (
        unwrapped(inner.module) if isinstance(inner, nn.parallel.DistributedDataParallel | nn.DataParallel) else inner
    )


def parameters_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    return {plain_name(name): parameter for name, parameter in unwrapped(model).named_parameters()}


def module_names(model: nn.Module) -> dict[int, str]:
    return {id(module): plain_name(name) for name, module in unwrapped(model).named_modules()}


@dataclass(frozen=True)
class Site:
    location: str | None = None
    module: str | None = None
    region: "Site | None" = None
    """Where the compiled region around the call is entered."""


def current_site(modules: Mapping[int, str]) -> Site:
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and not _starts_replay(frame):
        frames.append(frame)
        frame = frame.f_back
    wrappers = [i for i, f in enumerate(frames) if private.is_compile_wrapper(f.f_code.co_filename, f.f_code.co_name)]
    region = None
    if wrappers:
        inside, outside = frames[: wrappers[-1]][::-1], frames[wrappers[-1] :]
        region = Site(_location(outside) or _location(inside), _module(inside, modules))
    return Site(_location(frames), _module(frames, modules), region)


def _starts_replay(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_compute" and frame.f_code.co_filename.startswith(_NOT_THE_USERS)


def _location(frames: list[FrameType]) -> str | None:
    for frame in frames:
        filename, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
        if not filename.startswith(_NOT_THE_USERS) and package not in ("gradwatch", "contextlib", "functools"):
            return f"{filename}:{frame.f_lineno}"
    return None


def _module(frames: list[FrameType], modules: Mapping[int, str]) -> str | None:
    owners = (id(frame.f_locals.get("self")) for frame in frames if frame.f_code.co_name in ("forward", "_call_impl"))
    return next((modules[owner] for owner in owners if owner in modules), None) or None
