"""`no_gradient` for the terms of a loss, and `nonfinite_loss`."""

import pytest
import torch
import torch.nn.functional as F
from recipes import Applied, examined, suspicions, train
from torch import nn


def run(loss_fn, *middle, **options):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), *middle, nn.Linear(8, 4))
    return suspicions(train(model, loss_fn, torch.randn(2, 16, 6), **options))


def task(model, x):
    return F.cross_entropy(model(x), x[:, :4].argmax(1))


def slope(model, x, create_graph=False):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(task(model, x), x, create_graph=create_graph)[0]


def without_gradients(model, x):
    output = model(x)
    with torch.no_grad():
        return output.square().mean()


def summed_in_place(model, x):
    total = torch.zeros(())
    total += model(x).detach().square().mean()
    total += task(model, x)
    return total


CONSTANTS = {
    "create_graph": lambda m, x: task(m, x) + slope(m, x).square().sum(),
    "autograd.grad": lambda m, x: (m(x).square().sum(1) + 3 * slope(m, x).norm(dim=1)).mean(),
    "detach": lambda m, x: (task(m, x) - 0.1 * m(x).detach().std()) / 2,
    "data": lambda m, x: task(m, x) + sum(each.data.square().sum() for each in m.parameters()),
    "no_grad": lambda m, x: task(m, x) + without_gradients(m, x),
    "argmax": lambda m, x: task(m, x) + (m(x).argmax(1) + 1).float().mean(),
    "item": lambda m, x: task(m, x) + m(x).std().item(),
    "tensor": lambda m, x: task(m, x) + 2 * torch.tensor(m(x).std().item(), requires_grad=True),
    "in detach": lambda m, x: torch.stack([task(m, x), m(x).std().detach()]).sum(),
    "gradient in detach": summed_in_place,
}


@pytest.mark.parametrize("how", CONSTANTS)
def test_a_term_that_is_a_constant(how):
    message = run(CONSTANTS[how])["no_gradient"]
    assert "a term of the loss (" in message and message.count("test_terms.py:") == 2
    assert ("item" if how == "tensor" else how) in message


def value_of_another(model, x):
    surrogate = task(model, x)
    return surrogate + (model(x).std() - surrogate).detach()


def distilled(model, x):
    teacher = model(x + 1).detach().log_softmax(1)
    return -(teacher.exp() * model(x).log_softmax(1)).sum() + (teacher.exp() * teacher).sum()


def stable(model, x):
    scores = model(x)
    scores = scores - scores.max().detach()
    return (scores.exp().sum(1).log() - scores[:, 0]).mean()


MEANT = {
    "a penalty with its graph": lambda m, x: task(m, x) + slope(m, x, create_graph=True).square().sum(),
    "an adversarial input": lambda m, x: task(m, x + 0.1 * slope(m, x).sign()),
    "a target": lambda m, x: F.mse_loss(m(x), m(x + 1).detach()),
    "a weight": lambda m, x: (loss := task(m, x)) / loss.detach(),
    "a baseline": lambda m, x: (loss := task(m, x)) - 0.9 * loss.detach(),
    "a term that is switched off": lambda m, x: task(m, x) + 0 * m(x).detach().std(),
    "a constant of the data": lambda m, x: task(m, x) + x.std(),
    "another value": value_of_another,
    "a teacher's entropy": distilled,
    "a stable softmax": stable,
}


@pytest.mark.parametrize("loss_fn", MEANT.values(), ids=MEANT)
def test_constants_that_are_meant(loss_fn):
    assert not run(loss_fn)
    assert examined()["terms"] == ""


def gated(gate):
    return Applied(lambda inner, x: x * gate(inner(x)), nn.Linear(8, 3))


def own_share(scores, count):
    chosen = scores.softmax(1).topk(count)[0]
    return (chosen / (chosen.sum(1, keepdim=True) + 1e-20))[:, :1]


FLAT = {
    "softmax": lambda scores: scores.topk(1)[0].softmax(-1),
    "div": lambda scores: own_share(scores, 1),
    "round": lambda scores: (4 * scores[:, :1]).round(),
}
SLOPED = {
    "softmax first": lambda scores: scores.softmax(-1).topk(1)[0],
    "two experts": lambda scores: own_share(scores, 2),
    "straight through": lambda scores: (scores + (scores.round() - scores).detach())[:, :1],
    "signed root": lambda scores: (scores.sign() * (scores.abs() + 1).sqrt())[:, :1],
}


def balanced(model, x):
    return task(model, x) + 0.01 * model[2].inner(model[:2](x)).square().mean()


@pytest.mark.parametrize("name", FLAT)
def test_an_operator_that_always_passes_on_zero(name):
    message = run(balanced, gated(FLAT[name]), scope="operators")["no_gradient"]
    assert f"{name} (" in message and "in 2)" in message and "2.inner.weight" in message and "0.weight" not in message


@pytest.mark.parametrize("gate", SLOPED.values(), ids=SLOPED)
def test_gates_that_train(gate):
    assert not run(balanced, gated(gate))


def test_a_dimension_of_one_in_the_first_batch_only():
    def loss_fn(model, x):
        return (model(x).softmax(0) * x[:, :4]).sum()

    assert not suspicions(train(nn.Linear(6, 4), loss_fn, [torch.randn(size, 6) for size in (1, 5, 1)]))


def test_a_critics_last_bias_has_a_true_gradient_of_zero():
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
    assert not suspicions(train(model, lambda m, x: m(x).mean() - m(x + 1).mean(), torch.randn(25, 16, 6)))


def test_a_loss_that_is_not_finite_between_checks():
    def loss_fn(model, x):
        return task(model, x) + F.cross_entropy(model(x), torch.full((16,), -100 if x[0, 0] == 7 else 0))

    batches = torch.randn(6, 16, 6)
    batches[4, 0, 0] = 7
    found = suspicions(train(nn.Linear(6, 4), loss_fn, batches, every_n_steps=100))
    assert found["nonfinite_loss"].startswith("step 4: the loss is nan, though its gradients are finite")


def test_a_loss_that_spoils_the_gradients_is_only_an_alert():
    watch = train(nn.Linear(6, 4), lambda model, x: task(model, x) * torch.inf, torch.randn(2, 16, 6))
    assert watch.alerts and not [each for each in watch.notices if each.code == "nonfinite_loss"]


@pytest.mark.parametrize("is_thrown_away", [False, True])
def test_a_loss_that_is_not_finite_in_an_earlier_pass(is_thrown_away):
    def loss_fn(model, x):
        if is_thrown_away:
            (task(model, x) * torch.inf).backward()
            model.zero_grad(set_to_none=False)
        else:
            (task(model, x) / 2 + torch.inf).backward()
        return task(model, x) / 2

    assert set(run(loss_fn)) == (set() if is_thrown_away else {"nonfinite_loss"})
