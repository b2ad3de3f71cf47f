"""`gradwatch.watch` and `GradWatchHandler` inside real training."""

import contextlib
import copy
import ctypes
import pickle
from pathlib import Path

import logs
import mxnet as mx
import numpy as np
import pytest
from gluon_nets import CLASSES, HEALTHY, Fault, Scaled, chain, classifier, cross_entropy, faulty, samples
from gradwatch.integrations.gluon import GradWatchHandler
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from mxnet.gluon.contrib.estimator import BatchBegin, Estimator

import gradwatch
from gradwatch._gluon import internals, localising, loop

CONTEXTS = [mx.cpu(0), mx.cpu(1)]


def sgd(net, **options):
    return gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01, "momentum": 0.9}, **options)


def weights(net):
    return [array.asnumpy().tobytes() for each in net.collect_params().values() for array in each.list_data()]


def gradients(net):
    return [array for each in net.collect_params().values() if each.grad_req != "null" for array in each.list_grad()]


def scalars(directory, tag):
    return logs.scalars(Path(directory))[f"gradwatch/{tag}"]


def found(watch):
    return {(alert.step, alert.parameter, alert.kind) for alert in watch.alerts}


def behind_the_fault(step, kind):
    return {(step, "low_weight", kind), (step, "low_bias", kind)}


def through_forward(watch, net, trainer, loss_fn, batch):
    with autograd.record():
        result = watch.forward(loss_fn, batch) if watch else loss_fn(net, batch)
    (result[0] if isinstance(result, tuple) else result).backward()
    trainer.step(12, ignore_stale_grad=True)


def untouched_loop(watch, net, trainer, loss_fn, batch):
    through_forward(None, net, trainer, loss_fn, batch)


def scaled_and_clipped(watch, net, trainer, loss_fn, batch):
    with autograd.record():
        loss = watch.forward(loss_fn, batch) * 128
    loss.backward(nd.arange(12))
    trainer.allreduce_grads()
    gluon.utils.clip_global_norm(gradients(net), 0.01)
    trainer.update(12)


def accumulated(watch, net, trainer, loss_fn, batch):
    net.collect_params().setattr("grad_req", "add")
    for part in slice(0, 5), slice(5, 12):
        with autograd.record():
            loss = watch.forward(loss_fn, (batch[0][part], batch[1][part]))
        watch.backward(loss)
    trainer.step(12)
    net.collect_params().zero_grad()


def on_two_contexts(watch, net, trainer, loss_fn, batch):
    parts = zip(*(gluon.utils.split_and_load(each, CONTEXTS) for each in batch), strict=True)
    with autograd.record():
        losses = [watch.forward(loss_fn, part) for part in parts]
    autograd.backward(losses)
    trainer.step(12)


def train(case, step=through_forward, steps=4, before=lambda index: None, **options):
    net, loss_fn, batch = case
    trainer = sgd(net, update_on_kvstore=False if step is scaled_and_clipped else None)
    with gradwatch.watch(net, trainer, log_dir="log", **options) if options else contextlib.nullcontext() as watch:
        for index in range(steps):
            before(index)
            step(watch, net, trainer, loss_fn, batch)
    return watch


def fault_at(net, factors):
    return lambda index: setattr(net[1], "factor", factors.get(index, 1))


@pytest.mark.parametrize("name", HEALTHY)
def test_training_is_bit_identical_and_quiet(name):
    def run(**options):
        mx.random.seed(5), np.random.seed(5), ctypes.CDLL(None).srand(5)
        case = HEALTHY[name]()
        watch = train(case, steps=2, **options)
        return weights(case[0]), watch

    watched, watch = run(every_n_steps=1)
    assert not watch.alerts
    assert not [notice for notice in watch.notices if "failed" in notice]
    assert watched == run()[0]
    assert set(scalars("log", "coverage")) == {0, 1}


@pytest.mark.parametrize("step", [through_forward, untouched_loop, scaled_and_clipped, accumulated, on_two_contexts])
def test_each_loop_shape_alerts_at_the_faulty_step_only(step):
    case = faulty(ctx=CONTEXTS if step is on_two_contexts else None)
    watch = train(case, step, before=fault_at(case[0], {2: -1}), every_n_steps=1)
    assert found(watch) == behind_the_fault(2, "sign_flip")
    assert not watch.notices
    errors = scalars("log", "relative_error/float64")
    assert errors[2] == pytest.approx(2, rel=1e-3)
    assert max(errors[0], errors[1], errors[3]) < 1e-3
    assert {line["operation"] for line in logs.alert_lines(Path("log"))} == {"Scaled"}


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_one_off_fault_under_dropout_is_caught_in_the_live_gradient(hybridized):
    class Once(Scaled):
        def backward(self, gradient):
            return gradient * (1 if gradwatch.is_replaying() else -1)

    top = chain(nn.Dropout(0.5), nn.Dense(CLASSES), active=hybridized)
    net = nn.Sequential()
    net.add(chain(nn.Dense(8, prefix="low_")), nn.Lambda(lambda x: Once(1)(x)), top)
    watch = train((net, cross_entropy, samples(12, 6)), steps=1, every_n_steps=1)
    assert found(watch) == behind_the_fault(0, "sign_flip")
    assert {alert.persistent for alert in watch.alerts} == {False}


def test_dropout_that_cannot_be_seen_is_said_once():
    watch = train(HEALTHY["convolutional_static"](), every_n_steps=1)
    assert ["does not show the random numbers of Dropout" in notice for notice in watch.notices] == [True]


def test_the_sentinel_plots_the_norm_of_every_step():
    net, *_ = case = faulty()
    train(case, every_n_steps=100)
    norms = scalars("log", "grad_norm")
    assert set(norms) == {0, 1, 2, 3}
    assert norms[3] == pytest.approx(np.sqrt(sum((each.asnumpy() ** 2).sum() for each in gradients(net))), rel=1e-5)


def test_a_huge_finite_gradient_is_no_nan():
    case = faulty()
    assert not train(case, steps=2, before=fault_at(case[0], {1: 1e25}), every_n_steps=100).alerts


@pytest.mark.parametrize("step", [through_forward, on_two_contexts])
def test_skip_drops_a_nan_update_and_restores_running_statistics(step):
    net = chain(nn.Dense(4), nn.BatchNorm(), nn.Dense(CLASSES), ctx=CONTEXTS if step is on_two_contexts else None)
    x, y = samples(12, 6)
    seen = []

    def spoil(index):
        x[:, 0] = np.nan if index == 2 else 1
        seen.append(weights(net) if index else None)

    watch = train((net, cross_entropy, (x, y)), step, before=spoil, every_n_steps=100, on_alert="skip")
    assert {(alert.step, alert.kind) for alert in watch.alerts} == {(2, "nonfinite")}
    assert "came with the batch" in watch.alerts[0].message
    assert seen[1] != seen[2] == seen[3] != weights(net)


def test_on_an_accelerator_the_sentinel_reads_a_step_late(monkeypatch):
    """The deferred reading is forced on the CPU here."""
    monkeypatch.setattr(loop, "on_accelerator", lambda parameters: True)
    case = faulty()
    watch = train(case, steps=3, before=fault_at(case[0], {2: np.nan}), every_n_steps=100)
    assert found(watch) == behind_the_fault(2, "nonfinite")
    assert "after the update" in watch.alerts[0].message


@pytest.mark.parametrize("action", ["raise", "stop"])
def test_raise_and_stop_act_before_the_update(action):
    net, *_ = case = faulty()
    seen = []

    def before(index):
        net[1].factor = -1 if index == 2 else 1
        seen.append(weights(net) if index else None)

    with pytest.raises(gradwatch.GradientError) if action == "raise" else contextlib.nullcontext():
        train(case, before=before, every_n_steps=1, on_alert=action)
    assert len(seen) == 3
    assert seen[2] == weights(net)


def test_an_overflow_that_amp_skips_is_no_alert():
    from mxnet.contrib.amp.loss_scaler import LossScaler

    net, loss_fn, batch = faulty(np.inf)
    trainer = sgd(net)
    trainer._amp_loss_scaler = LossScaler()  # amp.init would patch MXNet for the whole process
    with gradwatch.watch(net, trainer, log_dir="log") as watch:
        through_forward(watch, net, trainer, loss_fn, batch)
    assert not watch.alerts
    assert scalars("log", "nonfinite") == {0: 2}


def test_two_watches_share_a_gan_loop():
    generator = chain(nn.Dense(6, prefix="low_"), Fault(-1), nn.Dropout(0.2))
    critic, x = chain(nn.Dense(4, "tanh"), nn.Dropout(0.2), nn.Dense(1), active=True), samples(12, 6)[0]
    trainers = sgd(generator), sgd(critic)
    with (
        gradwatch.watch(generator, trainers[0], every_n_steps=1) as first,
        gradwatch.watch(critic, trainers[1], every_n_steps=1) as second,
    ):
        for _ in range(2):
            with autograd.record():
                fake = generator(x.copy())
                loss = critic(fake.detach()) - critic(x)
            loss.backward()
            trainers[1].step(12)
            with autograd.record():
                loss = -critic(fake)
            loss.backward()
            trainers[0].step(12)
    assert found(first) == behind_the_fault(0, "sign_flip") | behind_the_fault(1, "sign_flip")
    assert not (second.alerts or second.notices or first.notices)


def test_a_language_model_with_carried_state_tied_weights_and_clipping():
    embedding = nn.Embedding(20, 6)
    decoder = nn.Dense(20, flatten=False, in_units=6, params=embedding.params)
    net = chain(embedding, gluon.rnn.LSTM(6, 2, input_size=6), nn.Dropout(0.2), decoder)
    state, trainer = net[1].begin_state(3), sgd(net)
    with gradwatch.watch(net, trainer, every_n_steps=1, paths="all", log_dir="log") as watch:
        for _ in range(3):
            words = nd.random.randint(0, 20, (5, 3)).astype("float32")
            with autograd.record():
                hidden, state = net[1](embedding(words[:-1]), [each.detach() for each in state])
                loss = cross_entropy(decoder, (net[2](hidden), words[1:]))
            loss.backward()
            gluon.utils.clip_global_norm(gradients(net), 0.1)
            trainer.step(3)
    assert not (watch.alerts or watch.notices)
    assert scalars("log", "coverage") == {0: 1, 1: 1, 2: 1}


def test_reference_in_a_loop():
    watch = train(faulty(), steps=1, reference=lambda net, batch: -cross_entropy(net, batch))
    assert {(alert.kind, alert.path) for alert in watch.alerts} == {("sign_flip", "reference")}
    assert "watch.forward" in train(faulty(), untouched_loop, steps=1, reference=cross_entropy).notices[0]


def test_a_failing_replay_never_reaches_training():
    class Fragile(Scaled):
        def forward(self, x):
            if gradwatch.is_replaying():
                return nd.random.normal(0, -1, x.shape) + x  # a kernel error, which MXNet raises late
            return x * 1

    watch = train(classifier(nn.Dense(4), nn.Lambda(lambda x: Fragile(1)(x))), every_n_steps=1)
    assert not watch.alerts
    assert ["the replay failed" in notice for notice in watch.notices] == [True]


@pytest.mark.parametrize("interval", [1, 100])
def test_trainings_own_late_error_is_not_swallowed(interval):
    scales = []
    case = classifier(nn.Dense(4), nn.Lambda(lambda x: x + nd.random.normal(0, scales[-1], x.shape)))
    with pytest.raises(mx.MXNetError, match="scale"):
        train(case, steps=2, before=lambda index: scales.append(-1 if index else 1), every_n_steps=interval)
    with contextlib.suppress(mx.MXNetError):
        nd.waitall()


def test_a_failing_localisation_still_alerts(monkeypatch):
    monkeypatch.setattr(localising, "explain_gaps", lambda *args: 1 / 0)
    assert found(train(faulty(-1), steps=1, every_n_steps=1)) == behind_the_fault(0, "sign_flip")


def test_mxnet_is_unpatched_between_checks_and_afterwards():
    def entry_points():
        points = internals.OPERATOR_CALL, internals.HYBRID_CALL, internals.PARAMETER_READ, (nd.NDArray, "backward")
        return [getattr(*point) for point in points]

    net, loss_fn, batch = faulty()
    trainer, plain = sgd(net), entry_points()
    with gradwatch.watch(net, trainer, every_n_steps=2) as watch:
        through_forward(watch, net, trainer, loss_fn, batch)
        assert entry_points() == plain
        through_forward(watch, net, trainer, loss_fn, batch)
        assert entry_points() != plain
    assert entry_points() == plain
    assert not {internals.REDUCE, internals.UPDATE} & set(vars(trainer))


def test_a_copy_of_a_watched_net_has_a_plain_trainer_of_its_own():
    net = chain(nn.Dense(2, in_units=3))
    with gradwatch.watch(net, trainer := sgd(net)):
        for duplicate in copy.deepcopy(trainer), pickle.loads(pickle.dumps(trainer)):
            assert getattr(duplicate, internals.UPDATE).__self__ is duplicate


def test_a_rerun_leaves_weight_arrays_that_the_loss_kept_alone():
    def run(**options):
        mx.random.seed(5)
        net = chain(nn.Dense(CLASSES, in_units=6))
        kept = net[0].weight.data()

        def loss_fn(net, batch):
            return cross_entropy(net, batch) + kept.square().sum()

        def second(net, batch):
            return cross_entropy(net, batch) + net[0].weight.data().square().sum()

        watch = train((net, loss_fn, samples(12, 6)), **({**options, "reference": second} if options else {}))
        return weights(net), watch and (watch.alerts, watch.notices)

    assert run(every_n_steps=1) == (run()[0], ([], []))


def test_a_loop_that_reduces_and_then_drops_its_update_is_still_watched():
    def step(watch, net, trainer, loss_fn, batch):
        with autograd.record():
            loss = watch.forward(loss_fn, batch)
        loss.backward()
        trainer.allreduce_grads()

    case = faulty()
    assert found(train(case, step, before=fault_at(case[0], {2: 3}), every_n_steps=1)) == behind_the_fault(2, "scale")


def test_steps_go_on_from_a_resumed_trainer():
    net, loss_fn, batch = faulty(-1)
    first, resumed = sgd(net), sgd(net)
    for _ in range(3):
        untouched_loop(None, net, first, loss_fn, batch)
    first.save_states("states")
    resumed.load_states("states")
    with gradwatch.watch(net, resumed, every_n_steps=100) as watch:
        through_forward(watch, net, resumed, loss_fn, batch)
    assert found(watch) == behind_the_fault(3, "sign_flip")


def test_a_saved_state_sets_the_step_of_the_first_check():
    net, loss_fn, batch = case = faulty(-1)
    state = train(case, steps=2, every_n_steps=100).state_dict()
    with gradwatch.watch(net, trainer := sgd(net), every_n_steps=100) as watch:
        watch.load_state_dict(state)
        untouched_loop(watch, net, trainer, loss_fn, batch)
    assert found(watch) == behind_the_fault(0, "sign_flip") | behind_the_fault(2, "sign_flip")


def test_bad_arguments_are_refused_before_training():
    net, *_ = faulty()
    with pytest.raises(TypeError, match=r"gluon\.Trainer"):
        gradwatch.watch(net, "sgd")
    with pytest.raises(ValueError, match="own trainer"):
        gradwatch.watch(net, sgd(faulty()[0]))
    with pytest.raises(ValueError, match="matches no parameter"):
        fit(net, [GradWatchHandler(params="nothing")])


class Plant(BatchBegin):
    def __init__(self, net, factors):
        self.batches, self._set = 0, fault_at(net, factors)

    def batch_begin(self, estimator, *args, **kwargs):
        self._set(self.batches)
        self.batches += 1


def fit(net, handlers, context=None):
    data = gluon.data.DataLoader(gluon.data.ArrayDataset(*samples(12, 6)), 4, shuffle=True)
    estimator = Estimator(net, gluon.loss.SoftmaxCrossEntropyLoss(), trainer=sgd(net), context=context or mx.cpu())
    estimator.fit(data, val_data=data, epochs=2, event_handlers=handlers)


@pytest.mark.parametrize("context", [None, CONTEXTS])
def test_the_estimator_trains_the_same_and_is_plotted(context):
    def run(handlers):
        mx.random.seed(5), np.random.seed(5)
        net = chain(nn.Dense(8, "tanh"), nn.Dropout(0.4), nn.Dense(CLASSES), ctx=context, active=True)
        fit(net, handlers, context)
        return weights(net)

    handler = GradWatchHandler(every_n_steps=2, log_dir="log", reference=None if context else cross_entropy)
    assert run([handler]) == run([])
    assert not (handler.alerts or handler.notices)
    assert set(scalars("log", "relative_error/float64")) == {0, 2, 4}


def test_the_estimator_stops_on_an_alert():
    net, *_ = faulty()
    handler, plant = GradWatchHandler(every_n_steps=1, on_alert="stop"), Plant(net, {1: -1})
    fit(net, [plant, handler])
    assert found(handler) == behind_the_fault(1, "sign_flip")
    assert plant.batches == 2


def test_the_estimator_explains_a_nan_between_checks():
    net, *_ = faulty()
    handler = GradWatchHandler(every_n_steps=100, on_alert="skip")
    fit(net, [Plant(net, {4: np.nan}), handler])
    assert found(handler) == behind_the_fault(4, "nonfinite")
    assert "arose in the backward pass" in handler.alerts[0].message
