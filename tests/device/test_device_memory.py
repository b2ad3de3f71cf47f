"""A job that fits on the device without gradwatch fits with it."""

import gc
from functools import partial

import pytest
import torch
from rig import DEVICE, ONLY_THE_FIRST, STATE, Job, causes, wrong_tanh
from torch import nn

from gradwatch._torch import devices

pytestmark = pytest.mark.simulated

SMALL_SAMPLES = 2**15  # bytes, for the few values of each gradient that a checked step follows


def stack(width, rows, depth, make_optimizer, vocabulary=None):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())]
    if vocabulary:
        layers, inputs = [nn.Embedding(vocabulary, width), *layers], torch.randint(vocabulary, (rows,))
    else:
        inputs = torch.randn(rows, width)
    job = Job(nn.Sequential(*layers).to(DEVICE), lambda model, x: model(x).square().mean(), make_optimizer)
    return job, inputs.to(DEVICE)


JOBS = {
    "activations": lambda: stack(16, 2048, 8, torch.optim.SGD),
    "gradients": lambda: stack(256, 4, 6, torch.optim.SGD),
    "optimizer state": lambda: stack(256, 4, 6, torch.optim.AdamW),
    "one late gradient": lambda: stack(32, 64, 4, torch.optim.SGD, vocabulary=2**14),
    "tiny": lambda: stack(8, 8, 2, torch.optim.AdamW),
}


def allocated():
    gc.collect()
    return STATE.allocated


def peak_of(make):
    STATE.peak = start = allocated()
    job, inputs = make()
    for _ in range(2):
        job.step(inputs)
    return STATE.peak - start


def run_within(room, make, **options):
    STATE.capacity = allocated() + int(room)
    job, inputs = make()
    with job.watched(every_n_steps=1, **options) as watch:
        for _ in range(2):
            job.step(inputs)
    return watch


@pytest.mark.parametrize("spare", [0.02, 0.5])
@pytest.mark.parametrize("name", JOBS)
def test_a_job_that_barely_fits_still_fits(name, spare):
    watch = run_within((1 + spare) * peak_of(JOBS[name]) + SMALL_SAMPLES, JOBS[name])
    assert not watch.alerts
    assert watch.state_dict()["checked_steps"] or watch.notices
    assert {notice.code for notice in watch.notices} <= {"unchecked"}


def test_a_fault_is_still_found_in_a_job_that_barely_fits():
    large = partial(stack, 32, 4096, 8, torch.optim.SGD)  # what it frees in backward holds a sample in float64
    with wrong_tanh():
        watch = run_within(1.1 * peak_of(large), large)
    assert causes(watch.alerts) == {("tanh", "scale")}


def test_a_whole_step_that_does_not_fit_is_reported():
    watch = run_within(1.1 * peak_of(JOBS["activations"]), JOBS["activations"], scope="step")
    assert [notice for notice in watch.notices if "does not fit" in notice]


def test_nothing_stays_on_the_device_after_a_check():
    job, inputs = JOBS["activations"]()
    job.step(inputs)
    before = allocated()
    gc.disable()  # a collection may be long in coming
    try:
        with job.watched(every_n_steps=ONLY_THE_FIRST):
            for _ in range(2):
                job.step(inputs)
            assert STATE.allocated - before < SMALL_SAMPLES
    finally:
        gc.enable()


def test_free_memory_is_read_from_the_device():
    STATE.capacity = allocated() + 1000
    assert devices.free_bytes(DEVICE) == 1000


@pytest.mark.on("cuda")
def test_cached_memory_is_free_up_to_the_share_of_the_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (20, 100))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 45)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 30)
    assert devices.free_bytes(DEVICE) == 35
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 0.5)
    assert devices.free_bytes(DEVICE) == 20
