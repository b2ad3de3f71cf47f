"""`gradwatch run` on Gluon scripts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

START = """
import sys
import mxnet as mx
from mxnet import autograd, gluon
mx.random.seed(0)

class Sin(autograd.Function):
    def forward(self, x):
        self.save_for_backward(x)
        return x.sin()
    def backward(self, gradient):
        return gradient * self.saved_tensors[0].cos() * self.factor

def train(steps, factor=1):
    Sin.factor = factor
    stem, head = gluon.nn.Dense(8), gluon.nn.Dense(1)
    parameters = stem.collect_params()
    parameters.update(head.collect_params())
    parameters.initialize(mx.init.Xavier())
    trainer = gluon.Trainer(parameters, "adam")
    for _ in range(steps):
        with autograd.record():
            loss = head(Sin()(stem(mx.nd.random.normal(shape=(16, 4))))).square()
        loss.backward()
        trainer.step(16)
    print(stem.name, gluon.nn.Sequential().name, stem.weight.data().sum().asscalar())
"""
GRADWATCH = ["-m", "gradwatch", "run", "--log-dir", "logs"]


def run(body, *arguments):
    Path("train.py").write_text(START + body)
    return subprocess.run([sys.executable, *arguments, "train.py"], capture_output=True, text=True, timeout=280)


def test_each_net_of_a_sweep_has_its_own_result():
    body = "for factor in (1, -1): train(3, factor)"
    done = run(body, *GRADWATCH)
    assert (done.returncode, done.stdout) == (0, run(body).stdout), done.stderr
    first, second = (json.loads(Path(each, "gradwatch/run.json").read_text()) for each in ("logs", "logs/run-2"))
    assert (first["coverage"], first["alert_count"]) == (1, 0) and second["alert_count"]


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (-1, 1)])
def test_a_few_steps_give_the_reports_status(factor, status):
    done = run(f"train(10**9, {factor})", *GRADWATCH, "--steps", "3")
    assert done.returncode == status and "3 of 3 steps checked" in done.stderr, done.stderr
