"""Awkward but correct models: each must be quiet, and must still show a planted fault."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from awkward_models import CASES, GLOBAL_GENERATOR, OwnGenerators, Stateful
from torch import nn
from torch_cases import around, assert_healthy, autocast, plant

import gradwatch
from gradwatch._torch.checks import operator

precisions = pytest.mark.parametrize("precision", [lambda f: f, autocast], ids=["float32", "bfloat16"])


@precisions
@pytest.mark.parametrize("name", CASES)
def test_a_correct_model_is_quiet(name, precision):
    model, loss_fn, batch = CASES[name]()
    report = assert_healthy(model, precision(loss_fn), batch)
    assert not [notice for notice in report.notices if "precision loss" not in notice]


@precisions
@pytest.mark.parametrize("name", [name for name in CASES if "closure" not in name and "penalty" not in name])
def test_a_nine_percent_fault_shows_through_it(name, precision):
    model, loss_fn, batch = CASES[name]()
    plant(model[0], lambda gradient: gradient * 1.09)
    alerts = gradwatch.check(model, precision(loss_fn), batch, paths=["float64"]).alerts
    assert "0.weight" in {alert.parameter for alert in alerts} <= {"0.weight", "0.bias"}


def test_python_state_and_random_streams_are_left_alone():
    stateful, generators = Stateful(), OwnGenerators()
    model, loss_fn, batch = around(stateful, generators, lambda x: x * (1 + np.random.rand() + random.random()))

    def states():
        own = generators.torch.get_state().tolist(), generators.numpy.get_state()[2], generators.python.getstate()
        return own, GLOBAL_GENERATOR.bit_generator.state, np.random.get_state()[2], random.getstate()

    before = states()
    assert gradwatch.check(model, loss_fn, batch).comparisons
    assert states() == before
    assert (stateful.calls, list(stateful.history), stateful.helper.gain) == (0, [], 1)
    assert not stateful.helper.counts.any() and not stateful.carry.any()


def test_a_module_outside_the_model_is_left_alone():
    teacher = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
    model, _, batch = around(nn.Tanh())
    report = gradwatch.check(model, lambda m, b: F.mse_loss(m(b[0]), teacher(b[0])), batch)
    assert report.comparisons and not report.alerts
    assert teacher[1].num_batches_tracked == 0 and teacher[0].weight.grad is None


@pytest.mark.parametrize("scope", ["step", "operators"])
@pytest.mark.parametrize("layer", [nn.GRU, nn.GRUCell])
def test_an_operator_that_autocast_narrows_inside_is_judged_in_16_bits(layer, scope, monkeypatch):
    units, judge = [], operator.OperatorCheck.run

    def note(check, recording, request):
        units.extend(node.unit for node in recording.nodes if node.operator.name.startswith("gru"))
        return judge(check, recording, request)

    monkeypatch.setattr(operator.OperatorCheck, "run", note)
    report = gradwatch.check(layer(8, 4), autocast(lambda m, x: m(x)[0].square().sum()), torch.randn(5, 8), scope=scope)
    assert set(units) == {2.0**-8} and not report.alerts


def test_existing_gradients_are_kept():
    model, loss_fn, batch = around(nn.Tanh())
    model[0].weight.grad = held = torch.ones(16, 8)
    assert not gradwatch.check(model, loss_fn, batch).alerts
    assert model[0].weight.grad is held and held.eq(1).all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_check_works_where_gradients_are_off(mode):
    model, loss_fn, batch = around(nn.Tanh())
    with mode():
        report = gradwatch.check(model, loss_fn, batch)
    assert report.comparisons and not report.skipped


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_weights_of_another_precision(dtype):
    model, loss_fn, batch = around(nn.LayerNorm(16), nn.GELU(), nn.Dropout(0.1))
    assert_healthy(model.to(dtype), loss_fn, tuple(each.to(dtype) for each in batch))


def test_a_classifier_whose_softmax_saturates_in_float32():
    """Its gradient is steadily wrong in float32, since 1 - p rounds to zero. That is no fault of any kernel."""
    model = nn.Linear(4, 4)
    model.weight.data, model.bias.data = 19 * torch.eye(4), torch.zeros(4)
    report = gradwatch.check(model, lambda m, b: F.cross_entropy(m(b), torch.arange(4)), torch.eye(4))
    assert max(each.relative_error for each in report.comparisons) > 0.5
    assert not report.alerts


def test_a_layer_of_saturated_tanh():
    report = gradwatch.check(*around(lambda x: (x + 10).tanh()))
    assert max(each.relative_error for each in report.comparisons) > 0.5
    assert not report.alerts
