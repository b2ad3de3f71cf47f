"""The simulated device is as strict as the other tests assume."""

import threading

import pytest
import torch
from rig import DEVICE, SIMULATOR, STATE
from simulator import FLOAT64_RAISES, Unavailable, build

pytestmark = pytest.mark.simulated


def test_mixing_devices_raises():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


def test_backward_runs_on_a_thread_of_the_device():
    threads, x = [], torch.ones((), device=DEVICE, requires_grad=True)
    x.register_hook(lambda gradient: threads.append(threading.get_ident()))
    x.exp().backward()
    assert threads and threading.get_ident() not in threads


def test_the_device_has_its_own_generator():
    on_device = torch.rand(4, device=DEVICE).cpu()
    on_host = torch.rand(4)
    torch.manual_seed(0)
    assert torch.equal(torch.rand(4), on_host) and not torch.equal(on_device, on_host)
    assert torch.equal(torch.rand(4, device=DEVICE).cpu(), on_device)


def test_a_copy_to_the_host_arrives_only_after_the_work_before_it():
    SIMULATOR.enqueue(2)
    copy = torch.ones(1, device=DEVICE).to("cpu", non_blocking=True)
    event = torch.accelerator.current_stream().record_event()
    SIMULATOR.pass_time(1)
    assert copy.isnan() and not event.query()
    SIMULATOR.pass_time(1)
    assert copy == 1 and event.query()


@pytest.mark.parametrize("read", [float, torch.Tensor.cpu, torch.Tensor.tolist, torch.Tensor.nonzero])
def test_reading_a_value_waits(read):
    start, waits = STATE.now, STATE.waits
    SIMULATOR.enqueue(2)
    read(torch.ones(1, device=DEVICE))
    assert STATE.now == start + 2 and STATE.waits > waits


def test_memory_runs_out():
    STATE.capacity = STATE.allocated + 100
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**20, device=DEVICE)


@pytest.mark.on("mps")
def test_mps_neither_has_float64_nor_converts_to_it():
    ones = torch.ones(2, device=DEVICE)
    with pytest.raises(TypeError, match="float64"):
        ones.double()
    if STATE.float64 == FLOAT64_RAISES:
        with pytest.raises(TypeError, match="float64"):
            ones.to("cpu", torch.float64)
    else:
        assert not ones.to("cpu", torch.float64).any()


def test_a_missing_compiler_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "CACHE", tmp_path)
    monkeypatch.setenv("CXX", str(tmp_path / "g++"))
    with pytest.raises(Unavailable, match="Install g"):
        build.library()
