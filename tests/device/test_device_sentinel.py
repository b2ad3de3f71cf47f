"""The steps between checks: the host never waits, and what it learns late is still put to the right step."""

import math
import time
from functools import partial

import pytest
import rig
import torch
from rig import DEVICE, ONLY_THE_FIRST, SIMULATOR, STATE, Job, batch, network
from torch import nn

from gradwatch._core.schedule import Schedule
from gradwatch._torch import private

HOUR = 3600.0  # of virtual time, beside which the tests' own is nothing


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def busy(model):
    if SIMULATOR:
        SIMULATOR.enqueue(HOUR)


def own_hours(watch):
    return round(watch.state_dict()["seconds"]["own"] / HOUR)


@pytest.fixture
def virtual_clock(monkeypatch):
    def clock(real=time.perf_counter):
        return real() + STATE.now

    monkeypatch.setattr(time, "perf_counter", clock)
    monkeypatch.setattr(Schedule.__init__, "__defaults__", (clock,))


@pytest.fixture
def norm_streams(monkeypatch):
    """The stream of each of the sentinel's own norms."""
    streams, norms = [], private.norms

    def noted(*args):
        streams.append(torch.accelerator.current_stream())
        return norms(*args)

    monkeypatch.setattr(private, "norms", noted)
    return streams


@pytest.mark.simulated
@pytest.mark.parametrize("clips", [False, True])
def test_an_unchecked_step_never_waits_for_the_device(clips):
    job = Job(before_update=lambda model: (busy(model), clips and clip(model)))
    with job.watched(every_n_steps=ONLY_THE_FIRST, paths=["float64"]) as watch:
        job.step()
        waits = STATE.waits
        for _ in range(20):
            job.step()
        assert STATE.waits == waits
    rig.assert_quiet(watch)
    assert watch.state_dict()["steps"] == 21


@pytest.mark.real
@pytest.mark.on("cuda")
def test_an_unchecked_step_makes_no_call_that_synchronizes():
    job, given = Job(), batch()
    with job.watched(every_n_steps=ONLY_THE_FIRST, paths=["float64"]) as watch:
        job.step(given)
        try:
            torch.cuda.set_sync_debug_mode("error")
            for _ in range(20):
                job.step(given)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    rig.assert_quiet(watch)


@pytest.mark.simulated
@pytest.mark.parametrize("options", [{}, {"on_alert": "skip"}, {"scope": "operators"}], ids=str)
def test_a_wait_for_the_trainings_own_work_is_not_overhead(options, virtual_clock):
    def slow(x):
        busy(None)
        x.register_hook(busy)
        return x

    watch = Job(network(slow), before_update=busy).run(8, every_n_steps=3, **options).watch
    assert own_hours(watch) == 0


def test_clippings_norms_are_reused(norm_streams):
    Job(before_update=clip).run(every_n_steps=ONLY_THE_FIRST)
    assert not norm_streams


@pytest.mark.on("cuda", "xpu", "sim")
def test_the_norms_are_computed_beside_the_update(norm_streams):
    Job().run(every_n_steps=ONLY_THE_FIRST)
    assert len(norm_streams) == 4 and torch.accelerator.current_stream() not in norm_streams


@pytest.mark.on("cuda", "xpu", "sim")
def test_nothing_reads_beside_an_optimizer_that_overwrites_gradients(norm_streams):
    nesterov = partial(torch.optim.SGD, momentum=0.9, nesterov=True, foreach=True)
    Job(make_optimizer=nesterov).run(every_n_steps=ONLY_THE_FIRST)
    assert norm_streams[1:] == 3 * [torch.accelerator.current_stream()]


@pytest.mark.simulated
@pytest.mark.on("cuda", "sim")
@pytest.mark.parametrize(("update_hours", "delay_hours"), [(5, 0), (1, 2)])
def test_the_norms_cost_what_the_update_does_not_hide(update_hours, delay_hours, virtual_clock, monkeypatch):
    class Slow(torch.optim.SGD):
        def step(self):
            SIMULATOR.enqueue(update_hours * HOUR)

    job, norms = Job(make_optimizer=Slow), private.norms
    with job.watched(every_n_steps=ONLY_THE_FIRST, paths=["float64"]) as watch:
        job.step()
        with monkeypatch.context() as patch:
            patch.setattr(private, "norms", lambda *args: SIMULATOR.enqueue(3 * HOUR) or norms(*args))
            job.step()
        SIMULATOR.pass_time(100 * HOUR)
        job.step()
    assert own_hours(watch) == delay_hours


def loss_with_root(model, batch):
    return rig.loss_fn(model, batch) + (model[0](batch[0]).abs() * batch[2]).sqrt().mean()


def run_with_nan(at, steps=6, **options):
    """At that step a square root gets zeros, so the loss is finite and the first layer's gradient is not."""
    job = Job(loss_fn=loss_with_root, before_update=busy)
    with job.watched(every_n_steps=ONLY_THE_FIRST, **options):
        for step in range(steps):
            job.step((*batch(), float(step != at)))
            if SIMULATOR:
                SIMULATOR.pass_time(HOUR)
    return job


@pytest.mark.parametrize("at", [3, 5], ids=["midway", "last step"])
def test_a_nan_that_is_found_late_is_put_to_its_step_and_line(at):
    alerts = run_with_nan(at).watch.alerts
    first = [alert for alert in alerts if alert.step == alerts[0].step]
    assert {(each.step, each.kind, each.operation) for each in first} == {(at, "nonfinite", "sqrt")}
    assert {each.parameter for each in first} == {"0.weight", "0.bias"}
    assert __file__ in first[0].location and "a step late" in first[0].message


def test_skipping_waits_so_that_no_nan_reaches_the_weights():
    job = run_with_nan(3, on_alert="skip")
    assert {(alert.step, alert.operation) for alert in job.watch.alerts} == {(3, "sqrt")}
    assert all(parameter.isfinite().all() for parameter in job.model.parameters())


def test_float16_gradients_whose_norm_exceeds_float16_are_finite():
    model = nn.Linear(64, 64, bias=False).to(DEVICE, torch.float16)
    job = Job(model, lambda model, x: model(x).float().sum(), partial(torch.optim.SGD, lr=0.0))
    with job.watched(every_n_steps=ONLY_THE_FIRST) as watch:
        for _ in range(3):
            job.step(torch.full((1, 64), 5000.0, dtype=torch.float16, device=DEVICE))
    assert math.hypot(*model.weight.grad.flatten().tolist()) > torch.finfo(torch.float16).max
    assert not watch.alerts
