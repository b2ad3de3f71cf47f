"""Runs a bundle's script inside the job, to see whether made-up inputs show the fault.

A fresh process would import the user's modules again, and want a share of the device's memory. Here, the script's
functions that touch the whole process (seeds, backend flags, imports) are replaced by ones that do not.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradwatch._core.errors import foreign
from gradwatch._torch import devices
from gradwatch._torch.model import Model
from gradwatch._torch.recording import Node
from gradwatch._torch.replay.sandbox import Sandbox

Compute = Callable[[list[Tensor]], Any]
Data = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    """What the job lends to the script."""

    model: Model = field(default_factory=Model)
    node: Node | None = None
    """A hand-written kernel, whose draws no operator may show."""
    compute: Compute | None = None
    """In place of the script's own, for a kernel that it cannot import."""
    reference: Compute | None = None
    """The operator in float64 on the CPU, by plain kernels."""
    expected: Callable[[list[Tensor]], Mapping[str, Tensor]] | None = None
    """An aten kernel's exact outputs."""
    compiles: bool = False


@dataclass(frozen=True)
class Rehearsal:
    shows_fault: bool
    data: Data
    """With what was computed from the inputs."""


def rehearse(script: str, data: Data, stage: Stage) -> Rehearsal:
    """Raises NotCheckable if the operator refuses these inputs."""
    printed: list[str] = []
    data = dict(data)
    names: dict[str, Any] = {"__name__": "repro", "data": data, "print": printed.append}
    exec(compile(script, "repro.py", "exec"), names)
    sandbox = Sandbox(stage.model)
    run = names["run"]

    def run_isolated(values: list[Tensor], **options: Any) -> Any:
        with _isolated(sandbox, stage):
            return run(values, **options)

    def reference(values: list[Tensor]) -> Any:
        return run_isolated([names["widen"](each.cpu()) for each in values], function=stage.reference)[1]

    names.update(run=run_isolated, reference=reference, reseed=lambda: None, load=lambda name, _: sys.modules[name])
    if stage.compute:
        names["compute"] = stage.compute
    with sandbox.protecting(), foreign("running it on made-up inputs"), devices.NO_AUTOCAST.entered():
        if stage.expected:
            with _isolated(sandbox, stage):
                data["expected"] = dict(stage.expected(data["inputs"]))
        slopes = names["compare"]()
    if stage.compute:
        data["slopes"] = slopes
    return Rehearsal(any("WRONG" in line or "NOT FINITE" in line for line in printed), data)


@contextmanager
def _isolated(sandbox: Sandbox, stage: Stage) -> Iterator[None]:
    """Each run's draws are undone, so the next one draws the same."""
    if stage.compiles:  # a sandbox would run it eagerly; it has only torch's operators, and none that draws
        with torch.inference_mode(False), torch.enable_grad():
            yield
        return
    if stage.node:
        sandbox.fill = torch.nan  # as under the script's deterministic mode
        sandbox.random_states = stage.node.random_states
    with sandbox.running():
        if stage.node and stage.node.kernel and stage.node.kernel.draws:
            sandbox.before_draw(devices.CPU)
        yield
