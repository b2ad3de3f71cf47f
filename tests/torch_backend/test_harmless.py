"""Ordinary training code that must not notice gradwatch."""

import functools
import gc
import io
import random
import signal
import threading
import weakref

import pytest
import torch
from loops import codes, repeated, train
from torch import nn
from torch_cases import Faulty, around, assert_same_state, found, in_stem, regression

import gradwatch
from gradwatch._torch import private


def test_a_cache_never_holds_float64():
    @functools.lru_cache
    def table(dtype):
        return torch.arange(16, dtype=dtype)

    watch = repeated(*around(lambda x: x + table(x.dtype)), 3, every_n_steps=1)
    assert table.cache_info().currsize == 1 and table.cache_info().hits == 2 and not watch.notices


def test_another_thread_keeps_its_random_streams_and_kernels():
    seen = []

    def draw():
        seen.append((random.random(), torch.rand(()).item(), torch.backends.mkldnn.enabled, gradwatch.is_replaying()))

    def in_a_thread(gradient):
        (thread := threading.Thread(target=draw)).start()
        thread.join()
        return gradient

    (idle := threading.Thread(target=(done := threading.Event()).wait)).start()
    repeated(*around(lambda x: Faulty.apply(x, in_a_thread)), 2, every_n_steps=1)
    done.set()
    idle.join()
    assert len(seen) > 2 and len(set(seen)) == len({each[0] for each in seen}) == len(
        {each[1] for each in seen}
    ) == len(seen)
    assert {each[2:] for each in seen} == {(True, False)}


def test_a_signal_handler_runs_and_its_exception_gets_through(request, monkeypatch):
    def handler(number, frame):
        raise TimeoutError

    monkeypatch.delenv("GRADWATCH_DEBUG")
    monkeypatch.setattr("gradwatch._torch.checks.aten.passed_on", lambda *_: signal.raise_signal(signal.SIGUSR1))
    request.addfinalizer(functools.partial(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, handler)))
    with pytest.raises(TimeoutError):
        train(every_n_steps=1)


@pytest.mark.filterwarnings("ignore")
def test_the_model_can_be_exported_inside_the_block():
    model, x = nn.Sequential(nn.Linear(8, 4), nn.Tanh()), torch.randn(2, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradwatch.watch(model, optimizer, every_n_steps=1) as watch:
        exported = [torch.jit.script(model), torch.jit.trace(model, x), torch.export.export(model, (x,)).module()]
        torch.save([model, optimizer], io.BytesIO())
        assert all(torch.equal(each(x), model(x)) for each in exported)
        model(x).sum().backward()
        optimizer.step()
    assert not watch.alerts and not watch.notices


def test_a_watch_that_is_never_closed_goes_with_its_model():
    model, original = nn.Linear(2, 2), torch.autograd._engine_run_backward
    gradwatch.watch(model, torch.optim.SGD(model.parameters()))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None and torch.autograd._engine_run_backward is original and not private.function_modes()


def test_gradwatchs_own_bug_is_said_as_its_own_and_raised_on_request(monkeypatch):
    monkeypatch.setattr("gradwatch._torch.checks.operator.StepReplay", None)
    with pytest.raises(TypeError):
        train(every_n_steps=1)
    monkeypatch.delenv("GRADWATCH_DEBUG")
    model, watch = train(faults={2: -1}, every_n_steps=2)
    assert codes(watch) == {"internal_error"} and found(watch.alerts) == in_stem(2, "sign_flip")
    assert_same_state(model, train(faults={2: -1})[0])


def test_a_bug_in_the_recorder_is_said_too(monkeypatch):
    monkeypatch.delenv("GRADWATCH_DEBUG")
    monkeypatch.setattr("gradwatch._torch.capture.nodes.Nodes.finish", None)
    model, watch = train(steps=2, every_n_steps=1)
    assert codes(watch) == {"internal_error"}
    assert_same_state(model, train(steps=2)[0])


@pytest.mark.parametrize("symbol", [private.ENGINE, private.FUNCTION_CONTEXT, private.EVAL_FRAME, private.TOTAL_NORM])
def test_a_missing_private_symbol_costs_one_feature(monkeypatch, symbol):
    locate = private.locate
    monkeypatch.setattr(private, "locate", lambda name: None if name == symbol else locate(name))
    _, watch = train(faults={2: -1, 5: float("nan")}, every_n_steps=2)
    (notice,) = watch.notices
    assert symbol in notice and in_stem(5, "nonfinite") <= found(watch.alerts)
    assert (in_stem(2, "sign_flip") <= found(watch.alerts)) == (symbol not in private.FEATURES[private.RECORDING])


def test_a_check_that_runs_out_of_memory_frees_what_it_took(monkeypatch):
    taken = []

    def exhaust(*_):
        taken.append(weakref.ref(tensor := torch.ones(3)))
        assert tensor is not None
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr("gradwatch._torch.checks.aten.passed_on", exhaust)
    model, _, batch = around(nn.Tanh())
    watch = repeated(
        model, lambda m, b: (taken and taken[-1]() is not None and 1 / 0) or regression(m, b), batch, 3, every_n_steps=1
    )
    assert len(taken) == 3 and "out of memory" in watch.notices[0]


@pytest.mark.parametrize(
    "layer",
    [lambda x: x * x.prod(-1, keepdim=True), lambda x: x.cumprod(-1), lambda x: x.masked_fill(x > 0, x.mean())],
    ids=["prod", "cumprod", "masked_fill"],
)
def test_formulas_that_notice_a_dispatch_mode_keep_their_bits(layer):
    trained = []
    for options in ({}, {"every_n_steps": 1}):
        torch.manual_seed(0)
        model, loss_fn, batch = around(layer)
        repeated(model, loss_fn, batch, 4, **options)
        trained.append(model)
    assert_same_state(*trained)
