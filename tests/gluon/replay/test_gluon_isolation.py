"""Replays beside signals, other threads and a tight memory limit."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from gluon_loops import found, sgd, train, untouched_loop, weights
from gluon_nets import around, classifier, faulty, function
from mxnet import nd
from mxnet.gluon import nn

import gradwatch


@pytest.mark.parametrize("error", [TimeoutError, KeyboardInterrupt])
def test_a_signal_handlers_exception_gets_through_a_check(error):
    def forward(x):
        if gradwatch.is_replaying() and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGUSR1))
        return x * 1

    def handler(number, frame):
        seen.append((gradwatch.is_replaying(), case[0][0].weight.data().dtype))
        raise error

    sent, seen, case = [], [], around(function(forward, lambda g, x: g))
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(error):
            train(case, every_n_steps=1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen == [(False, np.float32)]


def test_a_net_on_another_thread_trains_on_during_a_replay():
    """The other net takes its steps from inside this net's replayed kernel, so the overlap is certain."""

    def run(**options):
        mx.random.seed(5), np.random.seed(5)
        other, loss_fn, batch = classifier(nn.Dense(4, "tanh"))
        other(batch[0])
        trainer, flags = sgd(other), []

        def train_other():
            flags.append(gradwatch.is_replaying())
            untouched_loop(None, other, trainer, loss_fn, batch)

        def forward(x):
            if len(flags) < 3 and (gradwatch.is_replaying() or not options):
                (thread := threading.Thread(target=train_other)).start()
                thread.join()
            return x * 1

        with gradwatch.watch(other, trainer, every_n_steps=100, paths=["float64"]) as watch:
            untouched_loop(watch, other, trainer, loss_fn, batch)
            train(around(function(forward, lambda g, x: g)), **options)
        return weights(other), flags

    assert run(every_n_steps=1) == run()


def test_two_threads_each_watch_a_net():
    def trial(case, results):
        watch = train(case, steps=6, every_n_steps=1)
        results.append(found(watch))

    results, plain = [], nd.NDArray.backward
    threads = [threading.Thread(target=trial, args=(faulty(factor), results)) for factor in (1, -1)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sorted(map(len, results)) == [0, 12]
    assert nd.NDArray.backward is plain
    assert not gradwatch.is_replaying()


UNDER_A_LIMIT = """
import resource, sys
from gluon_loops import train
from gluon_nets import classifier
from mxnet import nd
from mxnet.gluon import nn

train(classifier(), every_n_steps=1)  # imports and threads map memory too
case = classifier(nn.Dense(4096), nn.Dense(4096))  # 64 MiB of weights
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + int(sys.argv[1]) * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
watch = train(case, every_n_steps=1)
nd.waitall()
print(*watch.notices)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("mebibytes", [400, 900])
def test_a_check_that_does_not_fit_leaves_room_for_the_training(mebibytes):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))}
    command = [sys.executable, "-W", "ignore", "-c", UNDER_A_LIMIT, str(mebibytes)]
    output = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    assert "Free some memory" in output.stdout
