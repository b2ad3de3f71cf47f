"""What differs on a GPU, with stand-ins for one."""

import types

import mxnet as mx
import numpy as np
import pytest
from gluon_loops import behind_the_fault, fault_at, found, train
from gluon_nets import chain, faulty
from mxnet import nd
from mxnet.gluon import nn, rnn

import gradwatch
from gradwatch._core import memory
from gradwatch._core.errors import NotCheckable
from gradwatch._gluon import devices
from gradwatch._gluon.replay import isolation, paths
from gradwatch._gluon.replay.replayed import replay_of
from gradwatch._gluon.replay.rerun import micro_batch_of, rerun
from gradwatch._numerics.gap import Gap


def test_a_replay_that_would_not_fit_is_skipped(monkeypatch):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 1000)
    report = gradwatch.check(*faulty(-1))
    assert not report.comparisons
    assert "Free some memory" in report.skipped[0].reason


def test_on_an_accelerator_the_sentinel_reads_a_step_late(monkeypatch):
    """The deferred reading is forced on the CPU here."""
    monkeypatch.setattr(devices, "on_accelerator", lambda parameters: True)
    case = faulty()
    watch = train(case, steps=3, before=fault_at(case[0], {2: np.nan}), every_n_steps=100)
    assert found(watch) == behind_the_fault(2, "nonfinite")
    assert "after the update" in watch.alerts[0].message


def test_the_cpu_path_moves_each_operator_and_brings_its_gradient_back():
    """cpu(1) stands in for a GPU."""
    context = mx.cpu(1)
    net = chain(nn.Dense(3, flatten=False), rnn.GRU(2), nn.Dense(1), ctx=context)
    x = nd.random.normal(shape=(4, 2, 3), ctx=context)

    def errors():
        (ended,) = rerun(net, [micro_batch_of(net, lambda net, x: net(x).square(), x)]).passes
        with replay_of(ended.recording) as replay:
            reference = paths.CPU.gradients(replay)
        return [Gap.between(ended.gradients[name], reference[name]).error for name in net.collect_params()]

    assert max(isolation.aside(errors)) < 1e-4


def test_memory_in_mxnets_gpu_pool_counts_as_free(monkeypatch):
    """A stand-in for a GPU with 1 GiB that the driver calls free, and 9 GiB in the pool."""
    free = [2**30]
    context = types.SimpleNamespace(device_type="gpu", device_id=0, empty_cache=lambda: free.append(10 * 2**30))
    monkeypatch.setattr(mx.context, "gpu_memory_info", lambda device: (free[-1], 16 * 2**30))
    devices.require_memory(2**20, context)
    assert len(free) == 1  # the pool is left alone while there is room
    devices.require_memory(4 * 2**30, context)
    with pytest.raises(NotCheckable, match=r"10\.0 GiB is free"):
        devices.require_memory(12 * 2**30, context)
