"""Any number of optimizers: wrapped, idle, replaced, rare or stepping twice."""

import logs
import torch
from loops import codes
from torch import nn, optim
from torch_cases import Net, found, in_stem, net_batches, net_loss, overwriting

import gradwatch
from gradwatch._core.schedule import Schedule
from gradwatch._torch.recipe.resume import Resume


def step(model, optimizer, batch):
    model.zero_grad()
    net_loss(model, batch).backward()
    optimizer.step()


def test_an_idle_optimizer_stops_nothing():
    model = Net()
    optimizers = [optim.SGD(model.parameters(), 0.01), optim.SGD([torch.zeros(1, requires_grad=True)])]
    with gradwatch.watch(model, optimizers, every_n_steps=4) as watch:
        for batch in net_batches(6, {3: -1, 4: -1}):
            step(model, optimizers[0], batch)
    assert found(watch.alerts) == in_stem(4, "sign_flip") and not watch.notices


def test_one_that_replaces_the_first_gets_every_check(tmp_path):
    model = Net()
    optimizer = optim.SGD(model.parameters(), 0.01)
    with gradwatch.watch(model, optimizer, every_n_steps=4, log_dir=tmp_path) as watch:
        for index, batch in enumerate(net_batches(10, dict.fromkeys(range(7, 10), -1))):
            optimizer = optim.Adam(model.parameters()) if index == 2 else optimizer
            step(model, optimizer, batch)
    assert {alert.kind for alert in watch.alerts} == {"sign_flip"} and not watch.notices
    assert max(logs.scalars(tmp_path)["gradwatch/relative_error/update"]) >= 7


class SharpnessAware(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base_optimizer = optim.SGD(self.param_groups, 0.01)

    def step(self, closure):
        offsets = [(each, 0.01 * each.grad.sign()) for each in self.param_groups[0]["params"]]
        for each, offset in offsets:
            each.data += offset
        closure()
        for each, offset in offsets:
            each.data -= offset
        self.base_optimizer.step()


def test_sharpness_aware_minimisation(tmp_path):
    model = Net()
    optimizer = SharpnessAware(model.parameters())
    with gradwatch.watch(model, optimizer, every_n_steps=2, log_dir=tmp_path) as watch:
        for batch in net_batches(4, {2: -1}):

            def closure(batch=batch):
                model.zero_grad()
                net_loss(model, batch).backward()

            closure()
            optimizer.step(closure)
    assert found(watch.alerts) == in_stem(2, "sign_flip") and not watch.notices
    assert list(logs.scalars(tmp_path)["gradwatch/relative_error/update"]) == [0, 2]


def test_a_generator_that_steps_rarely_is_checked_too():
    generator, critic = Net(), nn.Linear(3, 1)
    optimizers = [optim.Adam(each.parameters()) for each in (generator, critic)]
    with gradwatch.watch(nn.ModuleList([generator, critic]), optimizers, every_n_steps=10) as watch:
        for index, (x, _, _) in enumerate(net_batches(30)):
            optimizers[1].zero_grad()
            critic(generator(x).detach()).square().mean().backward()
            optimizers[1].step()
            if index % 5 == 3:
                optimizers[0].zero_grad()
                critic(generator(x, -1.0 if index > 10 else 1.0)).square().mean().backward()
                optimizers[0].step()
    assert {alert.parameter for alert in watch.alerts} == {"0.stem.weight", "0.stem.bias"} and not watch.notices


def test_a_parameter_outside_the_model_is_checked():
    model, temperature = nn.Linear(6, 3), torch.ones(3, requires_grad=True)
    optimizer = optim.SGD([*model.parameters(), temperature], 0.01)
    with gradwatch.watch(model, optimizer) as watch:
        (model(torch.ones(6)) * overwriting(temperature)).sum().backward()
        optimizer.step()
    assert [alert.parameter for alert in watch.alerts] == ["parameter 0 outside the model [3]"]


def test_an_optimizer_that_has_stopped_stepping_is_said():
    model = Net()
    optimizer = optim.SGD(model.parameters(), 0.01)
    with gradwatch.watch(model, optimizer) as watch:
        step(model, optimizer, net_batches(1)[0])
        for batch in net_batches(5):
            net_loss(model, batch).backward()
    assert codes(watch) == {"unchecked"} and "5 backward passes" in watch.notices[0]


def test_a_head_that_another_optimizer_trains_has_its_gradient():
    heads = nn.ModuleDict({"real": nn.Linear(4, 1), "code": nn.Sequential(nn.Linear(4, 2))})
    optimizers = [optim.Adam(heads.parameters()), optim.SGD(heads.parameters(), 0.1)]
    with gradwatch.watch(heads, optimizers, every_n_steps=100) as watch:
        for _ in range(8):
            for head, optimizer in zip(heads.values(), optimizers, strict=True):
                optimizer.zero_grad()
                head(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()
    assert not watch.notices


def test_a_loop_that_takes_the_watchs_state_at_every_step_is_still_checked(monkeypatch):
    now = [0.0]

    def slow_fingerprints(follower):
        now[0] += 50
        return {}

    monkeypatch.setattr(Schedule.__init__, "__defaults__", (lambda: now[0],))
    monkeypatch.setattr(Resume, "state_dict", slow_fingerprints)
    model = Net()
    optimizer = optim.SGD(model.parameters(), 0.01)
    with gradwatch.watch(model, optimizer) as watch:
        for batch in net_batches(12, dict.fromkeys(range(6, 12), -1)):
            step(model, optimizer, batch)
            now[0] += 1000
            watch.state_dict()
    assert watch.alerts
