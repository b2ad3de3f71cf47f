"""What a script may do while a step is recorded: it costs neither the training nor the check."""

import numpy as np
import pytest
import torch
from loops import assert_healthy, codes
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian

import gradwatch

pytestmark = pytest.mark.filterwarnings("ignore::gradwatch.GradientWarning", "ignore::DeprecationWarning")
SCOPES = pytest.mark.parametrize("scope", ["step", "operators"])


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor=1.0):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.factor * gradient * ctx.saved_tensors[0].cos(), None


def mlp(inputs=4):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, 3))


def train(model, loss, steps=2, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradwatch.watch(model, optimizer, **options) as watch:
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    return watch


def weighted(x: Tensor, kernel: Tensor, original: float = 2.0, proceed: float = 0.5) -> Tensor:
    return (x * kernel * original + proceed).sin()


class Weighted(nn.Module):
    def forward(self, x: Tensor, kernel: Tensor, original: float = 2.0, proceed: float = 0.5) -> Tensor:
        return weighted(x, kernel, original, proceed)


@pytest.mark.parametrize("source", [weighted, Weighted()], ids=["function", "module"])
def test_scripted_code_is_checked_whatever_its_keywords(source):
    model, scripted = mlp(), torch.jit.script(source)
    assert_healthy(train(model, lambda: scripted(model(torch.randn(5, 4)), original=3.0, kernel=torch.rand(3)).sum()))


def test_a_transform_takes_any_keyword():
    model, mapped = mlp(), torch.vmap(weighted)
    keywords = {"kernel": torch.rand(3), "original": 3.0, "proceed": 1.0}
    assert_healthy(train(model, lambda: mapped(model(torch.randn(5, 4)), **keywords).sum()))


@pytest.mark.parametrize("compiled", [False, True])
@SCOPES
def test_weights_and_buffers_can_be_swapped(compiled, scope):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh())
    teacher = mlp()
    run = torch.compile(lambda x: model(x), backend="aot_eager") if compiled else model

    def loss():
        Sine.apply(teacher(run(torch.randn(5, 4)))).sum().item()
        for each in () if compiled else (model, teacher):  # Dynamo's guards hold weak references themselves
            each.load_state_dict({name: value.clone() for name, value in each.state_dict().items()})
            each.to(torch.float32)
        return run(torch.randn(5, 4)).exp().mean()

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        assert_healthy(train(model, loss, scope=scope))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@SCOPES
def test_a_parameter_can_be_resized_after_a_forward_pass(scope):
    model = nn.ParameterList([torch.randn(4, 3)])

    def loss():
        model[0].sin().sum().item()
        model[0].data = torch.randn(len(model[0]) + 1, 3)
        return model[0].sin().square().sum()

    assert_healthy(train(model, loss, scope=scope))


def test_a_parameter_that_is_frozen_before_the_backward_pass_is_no_fault():
    model = mlp()

    def loss():
        value = model.requires_grad_(True)(torch.randn(5, 4)).square().mean()
        model[0].requires_grad_(False)
        return value

    assert_healthy(train(model, loss))


@pytest.mark.parametrize("factor", [1.0, -1.0])
@pytest.mark.parametrize("where", ["operator", "function", "backward", "same graph"])
@SCOPES
def test_a_pass_that_raises_can_be_tried_again(where, factor, scope):
    model = mlp()

    def refuse(_):
        raise OverflowError

    def loss():
        hidden = model[0](torch.randn(5, 4))
        value = Sine.apply(model[1:](hidden), factor).exp().mean()
        with pytest.raises((OverflowError, RuntimeError, AttributeError)), hidden.register_hook(refuse):
            if where == "operator":
                hidden @ hidden
            elif where == "function":
                Sine.apply(None, hidden)
            else:
                value.backward(retain_graph=where == "same graph")
        model.zero_grad()
        if where == "same graph":
            return value
        return Sine.apply(model(torch.randn(5, 4)), factor).exp().mean()

    watch = train(model, loss, scope=scope)
    if factor == 1:
        assert_healthy(watch)
    else:
        assert "Sine" in watch.alerts[0].message


@pytest.mark.parametrize("factor", [1.0, -1.0])
def test_forward_passes_that_are_kept_without_a_backward_pass_do_not_take_the_samples(factor):
    model, kept = mlp(), []

    def loss():
        kept.extend(Sine.apply(model(torch.randn(5, 4)), factor).exp().mean() for _ in range(70))
        return kept[-1]

    watch = train(model, loss, steps=1, scope="operators")
    if factor == 1:
        assert_healthy(watch)
    else:
        assert "Sine" in watch.alerts[0].message


def test_a_forward_mode_derivative_in_the_loss_is_a_gap_and_no_error():
    model = mlp()

    def loss():
        with forward_ad.dual_level():
            value, tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(torch.randn(4), torch.randn(4))))
        return (value + tangent).square().mean()

    watch = train(model, loss)
    assert not watch.alerts and codes(watch) == {"unchecked"} and "forward mode" in watch.notices[0].message


@pytest.mark.parametrize("factor", [1.0, -1.0])
def test_a_function_whose_passes_are_classmethods_is_checked(factor):
    class Cosine(torch.autograd.Function):
        @classmethod
        def forward(cls, ctx, x, rate=1.0):
            ctx.save_for_backward(x)
            return (rate * x).cos()

        @classmethod
        def backward(cls, ctx, gradient):
            return -2 * factor * gradient * (2 * ctx.saved_tensors[0]).sin(), None

    model = mlp()
    watch = train(model, lambda: Cosine.apply(model(torch.randn(5, 4)), 2.0).sum())
    if factor == 1:
        assert_healthy(watch)
    else:
        assert watch.alerts[0].operation == "Cosine"


@pytest.mark.parametrize("factor", [1.0, 1.5])
@pytest.mark.parametrize("by", ["saved", "module", ".grad"])
def test_a_function_that_reads_its_inputs_through_a_module_is_checked(by, factor):
    class Adjoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, net, x, *weights):
            ctx.net = net
            ctx.save_for_backward(x, *weights)
            return torch.tensor(net(x).numpy())

        @staticmethod
        @torch.enable_grad()
        def backward(ctx, gradient):
            x, *weights = ctx.saved_tensors
            weights = weights if by == "saved" else list(ctx.net.parameters())
            if by != ".grad":
                return None, None, *torch.autograd.grad(ctx.net(x), weights, factor * gradient)
            ctx.net(x).backward(factor * gradient)
            gradients = [each.grad for each in weights]
            ctx.net.zero_grad()
            return None, None, *gradients

    model = mlp()
    watch = train(model, lambda: Adjoint.apply(model, torch.randn(5, 4), *model.parameters()).square().mean())
    if factor == 1:
        assert_healthy(watch)
    else:
        assert watch.alerts[0].operation == "Adjoint"


DIAGNOSTICS = {
    "jacobian": lambda f, x: jacobian(f, x, vectorize=True),
    "forward mode": lambda f, x: jacobian(f, x, vectorize=True, strategy="forward-mode"),
    "hessian": lambda f, x: hessian(lambda x: f(x).sum(), x, vectorize=True),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "func hessian": lambda f, x: torch.func.hessian(f)(x),
    "vmap of grad": lambda f, x: torch.vmap(lambda v, y=f(x.requires_grad_()): torch.autograd.grad(y, x, v))(  # noqa: B008
        torch.eye(3)
    ),
}


@pytest.mark.parametrize("diagnostic", DIAGNOSTICS.values(), ids=DIAGNOSTICS)
def test_batched_derivatives_do_not_cost_the_check(diagnostic):
    model = mlp()

    def loss():
        diagnostic(model, torch.randn(4))
        return model(torch.randn(5, 4)).square().mean()

    assert_healthy(train(model, loss))


def test_a_batched_derivative_in_the_loss_is_a_gap_and_no_alarm():
    model, x = mlp(), torch.randn(4)
    watch = train(model, lambda: jacobian(model, x, create_graph=True, vectorize=True).square().sum() + model(x).sum())
    assert not watch.alerts and codes(watch) == {"unchecked"} and "vectorized" in watch.notices[0].message


@pytest.mark.parametrize("rows", [4, 300])
@pytest.mark.parametrize("lender", ["from_numpy", "numpy", "dlpack"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_refilled_buffer_is_a_fault_only_if_autograd_has_saved_it(rows, lender, is_saved):
    model = nn.Linear(4, 256)

    def loss():
        array = np.ones((rows, 256), np.float32)
        tensor = torch.from_dlpack(array) if lender == "dlpack" else torch.from_numpy(array)
        if lender == "numpy":
            tensor = tensor.clone()
            array = tensor.numpy()
        output = model(torch.randn(rows, 4))
        value = (output * tensor if is_saved else output + tensor).square().mean()
        array[:] = -1
        return value

    watch = train(model, loss, steps=1)
    if is_saved:
        assert "NumPy" in watch.alerts[0].message and "hardware" not in watch.alerts[0].message
    else:
        assert_healthy(watch)


def residual(function, x):
    u = function(x).sum(1, keepdim=True)
    (slope,) = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)
    (curvature,) = torch.autograd.grad(slope, x, torch.ones_like(u), create_graph=True)
    return (curvature + u * slope - 1).square().mean() + u.square().mean()


@pytest.mark.parametrize("made", ["before", "inside", "by a kernel"])
def test_a_derivative_by_an_input_that_is_no_leaf_is_checked(made):
    model, source = mlp(1), torch.rand(16, 1, dtype=torch.float64, requires_grad=True)
    points = [source.float()] if made == "before" else []

    def loss():
        points.append(Sine.apply(source.float(), 1.0) if made == "by a kernel" else source.float())
        return residual(model, points[-1 if made == "by a kernel" else 0])

    assert_healthy(train(model, loss, steps=3))


def test_mixed_derivatives_by_columns_of_one_input_are_checked():
    model, points = mlp(2), torch.rand(16, 2, requires_grad=True)

    def loss():
        x, t = points[:, :1], points[:, 1:]
        (slope,) = torch.autograd.grad(model(torch.cat([x, t], 1)).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), t, create_graph=True)[0].square().mean()

    assert_healthy(train(model, loss))


def test_a_derivative_by_something_inside_an_earlier_one_is_a_gap_and_no_alarm():
    model, x = mlp(2), torch.rand(16, 2, requires_grad=True)

    def loss():
        hidden = model[0](x)
        (slope,) = torch.autograd.grad(model[1:](hidden).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), hidden, create_graph=True)[0].square().mean()

    watch = train(model, loss)
    assert not watch.alerts and codes(watch) == {"unchecked"}


def test_a_derivative_through_a_kernel_is_a_gap_and_no_suspicion():
    model, x = mlp(1), torch.rand(16, 1, requires_grad=True)
    watch = train(model, lambda: residual(lambda x: Sine.apply(model(x), 1.0), x))
    assert not watch.alerts and codes(watch) == {"unchecked"}
