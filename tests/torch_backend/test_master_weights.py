"""On one process: optimizers that hold copies of the weights, or step inside the backward pass."""

import pytest
import torch
from recipes import examined
from torch import nn

import gradwatch


def network(dtype):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12), nn.Tanh(), nn.Linear(12, 3)).to(dtype)


def backward(model):
    model(torch.randn(8, 6).to(model[0].weight.dtype)).float().square().mean().backward()


def with_masters(copied=lambda name: True, gradient=lambda name, value: value):
    model = network(torch.bfloat16)
    masters = {name: each.detach().float().requires_grad_() for name, each in model.named_parameters()}
    optimizer = torch.optim.SGD(masters.values(), 0.2)
    with gradwatch.watch(model, optimizer, every_n_steps=1) as watch:
        for _ in range(3):
            backward(model)
            for name, each in model.named_parameters():
                masters[name].grad = gradient(name, each.grad.float())
            optimizer.step()
            model.zero_grad()
            for name, each in model.named_parameters():
                if copied(name):
                    each.data.copy_(masters[name])
    return watch


def test_masters_are_checked_under_the_names_of_their_weights():
    watch = with_masters()
    assert not watch.alerts and not watch.notices
    assert set(watch.state_dict()["covered"]) == set(dict(network(torch.float32).named_parameters()))


def test_a_weight_that_does_not_follow_its_master():
    watch = with_masters(copied=lambda name: name != "3.weight")
    assert {(alert.parameter, alert.path) for alert in watch.alerts} == {("3.weight", "weights")}


def test_a_masters_gradient_that_is_changed_on_its_way_is_not_ruled_out():
    watch = with_masters(gradient=lambda name, value: value.flip(0) if name == "0.weight" else value)
    assert [notice.parameters for notice in watch.notices] == [("0.weight",)]


@pytest.mark.parametrize("factor", [1, 0.25, 3])
def test_a_common_factor_that_comes_in_out_of_sight_is_said(factor):
    def move_to_master(weight):
        masters[weight].grad = weight.grad.float() * factor
        weight.grad = None

    model = network(torch.bfloat16)
    masters = {each: each.detach().float().requires_grad_() for each in model.parameters()}
    for each in masters:
        each.register_post_accumulate_grad_hook(move_to_master)
    optimizer = torch.optim.SGD(masters.values(), 0.1)
    with gradwatch.watch(model, optimizer, every_n_steps=1) as watch:
        for _ in range(3):
            backward(model)
            optimizer.step()
            for weight, master in masters.items():
                weight.data.copy_(master)
    assert not watch.alerts and not watch.notices
    expected = "" if factor == 1 else f"the optimizer gets {factor} times the gradient of the job's mean loss"
    assert examined().get("common_factor", "").partition(",")[0] == expected


def test_an_engine_that_is_not_known_is_reported_as_that():
    model = network(torch.bfloat16)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach().float().requires_grad_()
    optimizer = torch.optim.SGD([flat], 0.2)
    with gradwatch.watch(model, optimizer, every_n_steps=1) as watch:
        for _ in range(4):
            backward(model)
            flat.grad = torch.cat([each.grad.flatten() for each in model.parameters()]).float()
            optimizer.step()
            model.zero_grad()
    assert any("an engine that gradwatch does not know" in notice for notice in watch.notices)


@pytest.mark.parametrize("on_alert", ["warn", "skip"])
def test_steps_inside_backward_make_one_update(on_alert):
    def step(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    model = network(torch.float32)
    optimizers = {each: torch.optim.AdamW([each]) for each in model.parameters()}
    for each in optimizers:
        each.register_post_accumulate_grad_hook(step)
    with gradwatch.watch(model, list(optimizers.values()), every_n_steps=1, on_alert=on_alert) as watch:
        for _ in range(3):
            backward(model)
        state = watch.state_dict()
        assert (state["steps"], state["checked_steps"], len(state["covered"]), watch.notices) == (3, 3, 6, [])
        (model(torch.randn(8, 6)).sum() * torch.nan).backward()
    assert {alert.kind for alert in watch.alerts} == {"nonfinite"}
    assert any("before they could be dropped" in notice for notice in watch.notices) == (on_alert == "skip")
