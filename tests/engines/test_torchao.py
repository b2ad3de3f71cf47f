"""torchao's float8, int8 and quantisation-aware training, as they are emulated on a CPU."""

import dataclasses
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_linear import matmul_with_hp_or_float8_args
from torchao.prototype.quantized_training import int8_mixed_precision, int8_mixed_precision_training
from torchao.quantization import quantize_
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

import gradwatch


def float8(recipe):
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    return lambda model: convert_to_float8_training(model, config=config)


INT8_LINEAR = int8_mixed_precision._Int8MixedPrecisionTrainingLinearFunction
# torchao 0.18 registers this for dispatch, where it is never called.
int8_mixed_precision.Int8MixedPrecisionTrainingLinearWeight.implements_torch_function(nn.functional.linear)(
    lambda function, types, args, kwargs: INT8_LINEAR.apply(*args, **kwargs)
)
RECIPES = {
    "tensorwise": (float8("tensorwise"), matmul_with_hp_or_float8_args),
    "rowwise": (float8("rowwise"), matmul_with_hp_or_float8_args),
    "int8": (lambda model: quantize_(model, int8_mixed_precision_training(module_swap=True)), INT8_LINEAR),
    "int8 subclass": (lambda model: quantize_(model, int8_mixed_precision_training()), INT8_LINEAR),
}


def train(convert, dtype, log_dir=None, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 64, False), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 16, False)).to(dtype)
    convert(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"log_dir": log_dir, "every_n_steps": 1, "repro_bundles": False}
    with gradwatch.watch(model, optimizer, **options) if log_dir else nullcontext() as watch:
        for _ in range(2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(torch.randn(32, 32).to(dtype)).float(), torch.arange(32) % 16).backward()
            optimizer.step()
    return watch, model(torch.ones(32, 32, dtype=dtype))


def uncovered(watch):
    return [notice for notice in watch.notices if notice.code == "unchecked"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recipe", RECIPES)
def test_rounding_to_eight_bits_is_no_fault(tmp_path, recipe, dtype):
    watch, output = train(RECIPES[recipe][0], dtype, tmp_path)
    assert torch.equal(output, train(RECIPES[recipe][0], dtype)[1])
    assert not watch.alerts and not uncovered(watch)
    assert {notice.code for notice in watch.notices} <= {"precision_loss"}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_wrong_scale_in_the_weights_gradient_is_an_alert(tmp_path, recipe):
    convert, function = RECIPES[recipe]
    right = function.backward

    def backward(ctx, gradient):
        of_input, of_weight, *others = right(ctx, gradient)
        return of_input, 1.25 * of_weight, *others

    with mock.patch.object(function, "backward", staticmethod(backward)):
        watch, _ = train(convert, torch.float32, tmp_path)
    assert {alert.parameter for alert in watch.alerts} == {"0.weight", "3.weight"}


def test_fake_quantisation_is_a_deliberate_gradient(tmp_path):
    config = QATConfig(weight_config=IntxFakeQuantizeConfig(torch.int4, group_size=16), step="prepare")
    watch, _ = train(lambda model: quantize_(model, config), torch.float32, tmp_path)
    assert not watch.alerts and {notice.code for notice in watch.notices} == {"altered_gradient"}
