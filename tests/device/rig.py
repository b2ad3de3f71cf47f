"""The device under test, small jobs for it, and faults to put into its kernels."""

import contextlib
import gc
import math
import os
import tempfile
import warnings
from dataclasses import dataclass, field

import pytest
import simulator

_POSE = os.environ["GRADWATCH_TEST_DEVICE"]
SIMULATOR = None if _POSE == "real" else simulator.install(_POSE)

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402

import gradwatch  # noqa: E402
from gradwatch._reporting.run_log import RunLog  # noqa: E402
from gradwatch._torch import devices  # noqa: E402

if not torch.accelerator.is_available():
    raise simulator.Unavailable("torch finds no accelerator. `make test-device` runs these tests on a simulated one.")

DEVICE = torch.device(torch.accelerator.current_accelerator().type, 0)
STATE = SIMULATOR and SIMULATOR.state
ONLY_THE_FIRST = 10**9  # for every_n_steps
gc.freeze()  # the tests that collect garbage then need not go through all of torch


def describe():
    return f"simulated, posing as {_POSE}" if SIMULATOR else devices.name_of(DEVICE)


def has_float64():
    return devices.for_float64(DEVICE) == DEVICE


@contextlib.contextmanager
def fresh_device():
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunLog, "_draw", lambda *_: None)  # pictures would take a third of these tests' time
        if SIMULATOR:
            patch.setattr(devices, "SLOW_FLOAT64", math.inf)  # else a busy machine would decide where float64 runs
            patch.setattr(STATE, "capacity", STATE.capacity)
            patch.setattr(STATE, "is_capturing", False)
        yield
    torch.accelerator.synchronize()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x.view(2, -1, 16))[0].view_as(x)


def convolution():
    layers = nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(nn.Unflatten(1, (1, 4, 4)), *layers, nn.Flatten())


def network(*middle, device=DEVICE):
    """`middle` takes and gives 16 features. Modules are numbered from 0, so `middle` starts at "2"."""
    layers = [each if isinstance(each, nn.Module) else Apply(each) for each in middle]
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), *layers, nn.Linear(16, 4))
    torch.manual_seed(0)
    for module in model.modules():
        getattr(module, "_reset_parameters", getattr(module, "reset_parameters", lambda: None))()
    return model.to(device)


def batch(device=DEVICE):
    return torch.randn(32, 8).to(device), torch.randint(4, (32,)).to(device)


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def in_precision(dtype, loss_fn=loss_fn):
    def lowered(model, batch):
        with torch.autocast(DEVICE.type, dtype):
            return loss_fn(model, batch)

    return loss_fn if dtype == torch.float32 else lowered


@dataclass
class Job:
    model: nn.Module = field(default_factory=network)
    loss_fn: object = loss_fn
    make_optimizer: object = torch.optim.AdamW
    before_update: object = lambda model: None
    watch: object = None

    def __post_init__(self):
        self.optimizer = self.make_optimizer(self.model.parameters())
        self.device = next(self.model.parameters()).device

    @contextlib.contextmanager
    def watched(self, **options):
        with gradwatch.watch(self.model, self.optimizer, log_dir=tempfile.mkdtemp(dir="."), **options) as self.watch:
            yield self.watch

    def step(self, given=None):
        given = batch(self.device) if given is None else given
        self.optimizer.zero_grad()
        (self.watch.forward(self.loss_fn, given) if self.watch else self.loss_fn(self.model, given)).backward()
        self.before_update(self.model)
        self.optimizer.step()

    def run(self, steps=4, **options):
        """Watched, if there are options."""
        with self.watched(**options) if options else contextlib.nullcontext():
            for _ in range(steps):
                self.step()
        return self

    def state(self):
        """All that watching must leave as it would be."""
        streams = {"host": torch.get_rng_state(), "device": devices.generator(self.device).get_state()}
        return {name: value.cpu() for name, value in self.model.state_dict().items()} | streams


def assert_unchanged(make_job, **options):
    """Returns the watch. A real device's kernels need not repeat bit for bit, so there the weights may differ a bit."""
    bare = make_job().run().state()
    job = make_job().run(**{"every_n_steps": 2, **options})
    watched = job.state()
    is_repeatable = SIMULATOR or all(map(torch.equal, bare.values(), make_job().run().state().values()))
    torch.testing.assert_close(watched, bare, rtol=0, atol=0 if is_repeatable else 1e-2)
    return job.watch


def assert_quiet(watch):
    assert not watch.alerts and not watch.notices, [*map(str, watch.alerts), *watch.notices]


@contextlib.contextmanager
def kernel(name, function):
    """Replaces one of the device's kernels. The CPU's stays."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl(name, function, torch._C._dispatch_key_for_device(DEVICE.type))
        yield


def wrong_tanh(factor=1.3, unless=()):
    """Its gradient is too large by this factor, in every dtype but those of `unless`."""
    return kernel("tanh_backward", lambda gradient, y: gradient * (1 - y * y) * (1 if y.dtype in unless else factor))


def causes(alerts):
    return {(alert.operation, alert.kind) for alert in alerts}
