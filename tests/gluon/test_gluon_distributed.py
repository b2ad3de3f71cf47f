"""Several processes: a real parameter server on this machine, and a stand-in for Horovod."""

import json
import os
import socket
import subprocess
import sys
import types
from pathlib import Path

import mxnet as mx
import pytest
from gluon_nets import faulty
from mxnet import autograd, gluon

import gradwatch

WORKER = """
import json, mxnet as mx, numpy as np, gradwatch
from gluon_nets import faulty

net, loss_fn, batch = faulty()
store = mx.kv.create("dist_sync")
trainer = mx.gluon.Trainer(net.collect_params(), "sgd", kvstore=store)
with gradwatch.watch(net, trainer, on_alert="skip", every_n_steps=2, log_dir="log") as watch:
    for factor in (-1, np.nan, 1) if store.rank else (1, 1, 1):
        net[1].factor = factor
        with mx.autograd.record():
            loss = watch.forward(loss_fn, batch)
        loss.backward()
        trainer.step(12)
alerts = sorted({(alert.rank, alert.step, alert.kind) for alert in watch.alerts})
finite = all(np.isfinite(each.data().asnumpy()).all() for each in net.collect_params().values())
json.dump([alerts, watch.notices, bool(finite)], open(f"rank{store.rank}.json", "w"))
"""


@pytest.mark.skipif(not mx.runtime.Features().is_enabled("DIST_KVSTORE"), reason="built without a parameter server")
def test_one_rank_skips_and_the_other_is_not_held_up():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cluster = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_NODE_HOST": "127.0.0.1", "DMLC_PS_ROOT_PORT": str(port)}
    cluster |= {"DMLC_NUM_SERVER": "1", "DMLC_NUM_WORKER": "2", "PYTHONPATH": str(Path(__file__).parent)}
    roles = [("scheduler", "import mxnet"), ("server", "import mxnet"), ("worker", WORKER), ("worker", WORKER)]
    processes = [
        subprocess.Popen([sys.executable, "-c", code], env={**os.environ, **cluster, "DMLC_ROLE": role})
        for role, code in roles
    ]
    try:
        assert [worker.wait(timeout=60) for worker in processes[2:]] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2))
    assert (first[0], second[0]) == ([], [[1, 0, "sign_flip"], [1, 1, "nonfinite"]])
    for _, notices, finite in first, second:
        assert finite
        assert len(notices) == 2
        assert "training is distributed" in notices[0]
        assert "update_on_kvstore=False" in notices[1]


def test_stand_in_for_horovods_trainer(monkeypatch):
    """Horovod's DistributedTrainer is a Trainer that overrides the reduction."""
    module = types.ModuleType("horovod.mxnet")
    module.rank, reductions = lambda: 3, []
    monkeypatch.setitem(sys.modules, module.__name__, module)
    members = {"__module__": module.__name__, "_allreduce_grads": lambda self: reductions.append(self)}
    net, loss_fn, batch = faulty(float("nan"))
    trainer = type("DistributedTrainer", (gluon.Trainer,), members)(net.collect_params(), "sgd", kvstore=None)
    with pytest.warns(gradwatch.GradientWarning), gradwatch.watch(net, trainer, on_alert="skip") as watch:
        with autograd.record():
            loss = loss_fn(net, batch)
        loss.backward()
        trainer.step(12)
    assert {alert.rank for alert in watch.alerts} == {3}
    assert reductions == [trainer]
    assert "training is distributed" in watch.notices[0]
