"""`gradwatch.watch` in loops as people write them."""

import gc
import math
import os
import signal
import threading
import time
import warnings
import weakref

import logs
import pytest
import torch
from loops import LOOPS, accumulating_and_clipping, codes, fused, lbfgs, plain, scaled, train, with_a_closure
from torch import nn
from torch_cases import Faulty, Net, assert_same_state, autocast, found, in_stem, net_batches, net_loss, plant

import gradwatch
from gradwatch._core.patch import patched
from gradwatch._torch import private


@pytest.mark.parametrize(("loop", "optimizer"), LOOPS)
def test_healthy_training_is_checked_and_unchanged(tmp_path, loop, optimizer):
    bare, _ = train(loop, optimizer=optimizer)
    stream = torch.get_rng_state()
    watched, watch = train(loop, optimizer=optimizer, every_n_steps=2, log_dir=tmp_path)
    assert_same_state(bare, watched)
    assert torch.equal(stream, torch.get_rng_state())
    assert not watch.alerts and codes(watch) == ({"unchecked"} if optimizer is lbfgs else set())
    curves = logs.scalars(tmp_path)
    assert curves["gradwatch/coverage"] == {0: 1, 2: 1, 4: 1}
    assert set(curves["gradwatch/grad_norm"]) == set(range(6))
    assert 0 < max(curves["gradwatch/excess/float64"].values()) < 1


@pytest.mark.parametrize(("loop", "optimizer"), LOOPS)
def test_a_fault_is_found_at_the_next_check(loop, optimizer):
    _, watch = train(loop, {1: -1, 2: -1}, optimizer=optimizer, every_n_steps=2)
    assert found(watch.alerts) == in_stem(2, "sign_flip")


@pytest.mark.parametrize("optimizer", [None, fused])
def test_overflows_are_counted_as_steps_and_put_the_check_off(tmp_path, capsys, optimizer):
    def loop(*arguments):
        scaled(*arguments, start=2.0**21)

    _, watch = train(loop, steps=10, optimizer=optimizer, every_n_steps=100, log_dir=tmp_path, on_alert="raise")
    curves = logs.scalars(tmp_path)
    overflows = [step for step, count in curves["gradwatch/nonfinite"].items() if count]
    assert overflows[0] == 0 and not watch.alerts
    assert list(curves["gradwatch/coverage"]) == [min(set(range(10)) - set(overflows))]
    assert max(curves["gradwatch/grad_norm"].values()) < 10
    assert f"{len(overflows)} loss-scale overflows" in capsys.readouterr().err


def test_a_collapsing_loss_scale_is_an_alert():
    _, watch = train(lambda *a: scaled(*a, start=8.0), dict.fromkeys(range(6), math.nan), every_n_steps=100)
    assert min(alert.step for alert in watch.alerts) == 3
    assert "loss scale" in watch.alerts[0].message


@pytest.mark.parametrize("loop", [plain, with_a_closure, accumulating_and_clipping])
@pytest.mark.parametrize("interval", [1, 100])
def test_skip_drops_the_whole_update(loop, interval):
    def without_the_fourth_update(watch, model, optimizer, batches):
        loop(watch, model, optimizer, batches[:3])
        loop(watch, model, torch.optim.SGD(model.parameters(), 0), batches[3:4])
        loop(watch, model, optimizer, batches[4:])

    expected, _ = train(without_the_fourth_update)
    model, watch = train(loop, {3: math.nan}, every_n_steps=interval, on_alert="skip")
    assert_same_state(model, expected)
    assert found(watch.alerts) == in_stem(3, "nonfinite")


def test_skip_restores_buffers_that_a_nan_batch_reached():
    def loop(watch, model, optimizer, batches):
        batches[2][0][0, 0] = math.nan
        plain(watch, model, optimizer, batches)

    model, watch = train(loop, every_n_steps=100, on_alert={"nonfinite": "skip"})
    assert all(value.isfinite().all() for value in model.state_dict().values())
    assert {alert.step for alert in watch.alerts} == {2}
    assert "came with the batch" in watch.alerts[0].message


def test_raise_and_stop_come_before_the_update():
    expected = Net()
    train(steps=2, model=expected)
    raised = Net()
    with pytest.raises(gradwatch.GradientError, match=r"stem\.weight has the wrong sign") as error:
        train(faults={2: -1}, model=raised, every_n_steps=1, on_alert="raise")
    stopped, watch = train(faults={2: -1}, every_n_steps=1, on_alert="stop")
    assert found(error.value.alerts) == found(watch.alerts) == in_stem(2, "sign_flip")
    for model in (raised, stopped):
        assert all(map(torch.equal, model.parameters(), expected.parameters()))


def test_one_cause_gives_one_warning_and_full_records(tmp_path):
    with pytest.warns(gradwatch.GradientWarning) as caught:
        _, watch = train(faults=dict.fromkeys(range(6), 3), every_n_steps=2, log_dir=tmp_path)
    assert len(caught) == 1 and "1 more parameter" in str(caught[0].message)
    assert found(watch.alerts) == in_stem(0, "scale") | in_stem(2, "scale") | in_stem(4, "scale")
    assert [line["message"] for line in logs.alert_lines(tmp_path)] == [alert.message for alert in watch.alerts]
    assert set(logs.texts(tmp_path)) == {0, 2, 4}
    assert min(logs.scalars(tmp_path)["gradwatch/excess/float64"].values()) > 1


def test_another_threads_norm_is_not_taken_for_clippings():
    def beside_a_thread(total_norm, gradients, *args):
        total = total_norm(gradients, *args)
        thread = threading.Thread(target=torch.linalg.vector_norm, args=[torch.full((len(gradients),), math.nan)])
        thread.start()
        thread.join()
        return total

    with patched(*private.locate(private.TOTAL_NORM), beside_a_thread):
        _, watch = train(accumulating_and_clipping, every_n_steps=10)
    assert not watch.alerts and not watch.notices


def test_a_nan_that_spoils_the_weights_warns_once():
    with pytest.warns(gradwatch.GradientWarning) as caught:
        train(faults={1: math.nan}, every_n_steps=2)
    assert len(caught) == 1


def test_warnings_as_errors_do_not_end_the_run():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        _, watch = train(faults={0: -1}, every_n_steps=3)
    assert found(watch.alerts) == in_stem(0, "sign_flip")


def test_a_fault_that_does_not_repeat():
    model, factors = Net(), iter([1.2])
    plant(model.stem, lambda gradient: gradient * (1 if gradwatch.is_replaying() else next(factors, 1)))
    _, watch = train(model=model, every_n_steps=1)
    assert found(watch.alerts) == in_stem(0, "scale")
    assert {alert.persistent for alert in watch.alerts} == {False}


def regularised(watch, model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        (watch.forward(net_loss, batch) + model.body[3].weight.square().sum()).backward()
        optimizer.step()


def with_a_second_backward(watch, model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        watch.forward(net_loss, batch).backward()
        model.body[3].weight.square().sum().backward()
        optimizer.step()


def with_a_loss_on_the_returned_logits(watch, model, optimizer, batches):
    def loss_fn(model, batch):
        logits = model(batch[0], float(batch[2]))
        return nn.functional.cross_entropy(logits, batch[1]), logits

    for batch in batches:
        optimizer.zero_grad()
        loss, logits = watch.forward(loss_fn, batch)
        (loss + logits.square().mean()).backward()
        optimizer.step()


def never_zeroing(watch, model, optimizer, batches):
    for batch in batches:
        watch.forward(net_loss, batch).backward()
        optimizer.step()


@pytest.mark.parametrize("loop", [regularised, with_a_second_backward, with_a_loss_on_the_returned_logits])
def test_gradient_from_outside_watch_forward_is_checked_too(loop):
    _, watch = train(loop, {4: -1}, every_n_steps=2)
    assert found(watch.alerts) == in_stem(4, "sign_flip")
    assert not watch.notices


def test_a_missing_zero_grad_is_a_notice():
    _, watch = train(never_zeroing, every_n_steps=2)
    assert not watch.alerts and codes(watch) == {"stale_gradient"} and "zero_grad" in watch.notices[0]


def test_two_optimizers_in_turn():
    model = Net()
    optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in (model.body, model.stem)]
    with gradwatch.watch(model, optimizers, every_n_steps=2) as watch:
        for batch in net_batches(4, {2: 0}):
            for optimizer in optimizers:
                plain(watch, model, optimizer, [batch])
    assert found(watch.alerts) == in_stem(2, "zero") and not watch.notices


def test_tensors_that_the_loop_keeps_are_not_added_to():
    def run(**options):
        losses, total = [], torch.zeros(())

        def loss_fn(model, batch):
            loss = net_loss(model, batch)
            losses.append(loss.detach())
            total.add_(loss.detach())
            return loss

        def loop(watch, model, optimizer, batches):
            for batch in batches:
                optimizer.zero_grad()
                watch.forward(loss_fn, batch).backward()
                optimizer.step()

        train(loop, **options)
        return torch.stack([*losses, total])

    assert torch.equal(run(), run(every_n_steps=1))


def with_loss(loss_fn):
    def loop(watch, model, optimizer, batches):
        for batch in batches:
            optimizer.zero_grad()
            watch.forward(loss_fn, batch).backward()
            optimizer.step()

    return loop


def test_a_step_that_depends_on_the_clock_is_no_alert():
    _, watch = train(with_loss(lambda m, b: net_loss(m, b) * (1 + time.perf_counter_ns() % 997)), every_n_steps=1)
    assert not watch.alerts and not watch.notices


def test_a_replay_takes_nothing_from_an_iterator():
    extra = (torch.full((24, 6), float(number)) for number in range(7))
    _, watch = train(with_loss(lambda m, b: net_loss(m, (b[0] + next(extra), *b[1:]))), every_n_steps=1)
    assert next(extra)[0, 0] == 6
    assert not watch.alerts and not watch.notices


def test_too_little_memory_is_known_before_it_is_taken(monkeypatch):
    monkeypatch.setattr("gradwatch._core.memory.free_host_bytes", lambda: 1000)
    _, watch = train(every_n_steps=1, scope="step")
    assert "does not fit" in watch.notices[0]


def test_lazy_modules_are_checked_from_the_first_step(tmp_path):
    model = Net()
    model.stem = nn.LazyLinear(12)
    _, watch = train(model=model, every_n_steps=100, log_dir=tmp_path)
    assert logs.scalars(tmp_path)["gradwatch/coverage"] == {0: 1} and not watch.notices


def process_state():
    flags = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, torch.backends.cuda.flash_sdp_enabled()
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.overrides.has_torch_function((1,))
    patches = torch.autograd._engine_run_backward, torch.GradScaler.step, signal.getsignal(signal.SIGINT)
    return flags, modes, patches, torch._C._len_torch_dispatch_stack(), gradwatch.is_replaying()


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("interrupt", [raise_interrupt, lambda: os.kill(os.getpid(), signal.SIGINT)])
def test_ctrl_c_during_a_check_leaves_everything_as_it_was(interrupt, request):
    def loss_fn(model, batch):
        loss = autocast(net_loss)(model, batch)
        return Faulty.apply(loss, lambda gradient: (gradwatch.is_replaying() and interrupt()) or gradient)

    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    expected, before = Net(), process_state()
    loss_fn(expected, net_batches(1)[0]).backward()
    stream, model = torch.get_rng_state(), Net()
    parameters = list(model.parameters())
    with pytest.raises(KeyboardInterrupt):
        train(with_loss(loss_fn), model=model, every_n_steps=1)
    assert process_state() == before and torch.equal(stream, torch.get_rng_state())
    assert_same_state(model, expected)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert torch.equal(model.stem.weight.grad, expected.stem.weight.grad)


def test_a_finished_check_keeps_no_batch_alive():
    model, batch = Net(), net_batches(1)[0]
    optimizer, reference = torch.optim.SGD(model.parameters(), 0.1), weakref.ref(batch[0])
    gc.disable()
    try:
        with gradwatch.watch(model, optimizer, every_n_steps=1) as watch:
            plain(watch, model, optimizer, [batch])
            del batch
            assert reference() is None
    finally:
        gc.enable()


def test_params_limits_the_comparison():
    _, watch = train(faults={0: -1}, every_n_steps=10, params=["*.bias"])
    assert found(watch.alerts) == {(0, "sign_flip", "stem.bias")}
    with pytest.raises(ValueError, match=r"'decoder\*' matches no parameter.*stem\.weight"):
        train(params=["stem*", "decoder*"])


def test_defaults_check_the_first_step_and_say_what_would_have_shown(tmp_path, capsys):
    train(on_alert="warn")
    line, sharpness, *_ = capsys.readouterr().err.splitlines()
    assert "of 6 steps checked, coverage 100%, 0 alerts, overhead" in line
    assert sharpness == "  smallest error that would have shown: 1% in float32"
    assert 0 in logs.scalars(tmp_path / "runs")["gradwatch/relative_error/float64"]
