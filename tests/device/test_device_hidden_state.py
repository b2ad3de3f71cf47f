"""What lives outside ordinary tensors is left as it is: graphs' buffers, dropout state, parameters' own attributes."""

import contextlib
from functools import partial

import pytest
import rig
import torch
import torch.nn.functional as F
from rig import DEVICE, STATE, Job, assert_quiet, assert_unchanged, batch, loss_fn, network
from torch import nn


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def with_static_buffers(layer):
    """As `make_graphed_callables` does: each call overwrites the same output, and the same gradients."""
    inputs, output = torch.zeros(32, layer.in_features, device=DEVICE), torch.zeros(32, 16, device=DEVICE)
    gradients = [torch.zeros_like(each) for each in (inputs, layer.weight, layer.bias)]

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *parameters):
            return output.copy_(F.linear(inputs.copy_(x), layer.weight, layer.bias)).detach()

        @staticmethod
        def backward(ctx, incoming):
            values = incoming @ layer.weight, incoming.T @ inputs, incoming.sum(0)
            return tuple(buffer.copy_(value).detach() for buffer, value in zip(gradients, values, strict=True))

    layer.forward = lambda x: Graphed.apply(x, layer.weight, layer.bias)


@pytest.mark.parametrize("scope", ["step", "operators"])
def test_gradients_that_live_in_static_buffers_are_left_alone(scope):
    def job():
        model = network(nn.Linear(16, 16))
        with_static_buffers(model[2])
        return Job(model, before_update=clip)

    assert not assert_unchanged(job, scope=scope).alerts


@contextlib.contextmanager
def capturing():
    STATE.is_capturing = True
    yield
    STATE.is_capturing = False


@pytest.mark.simulated
@pytest.mark.on("cuda")
@pytest.mark.parametrize("scope", ["step", "operators"])
def test_a_graph_may_be_captured_while_a_step_is_being_recorded(scope):
    job = Job()
    with job.watched(scope=scope) as watch:
        given = batch()
        with capturing():
            torch.autograd.grad(loss_fn(job.model, given), list(job.model.parameters()))
        job.step()
    assert_quiet(watch)
    assert watch.state_dict()["checked_steps"] == 1


@pytest.mark.simulated
@pytest.mark.on("cuda")
@pytest.mark.parametrize("interval", [1, rig.ONLY_THE_FIRST])
def test_capturing_a_whole_step_works_and_is_reported_as_a_gap(interval):
    job, given = Job(make_optimizer=torch.optim.SGD), batch()
    with job.watched(every_n_steps=interval) as watch:
        job.step(given)
        with capturing():
            job.step(given)
    assert not watch.alerts
    assert [(notice.code, "CUDA graph" in notice) for notice in watch.notices] == [("unchecked", True)]


@pytest.mark.real
@pytest.mark.on("cuda")
@pytest.mark.parametrize("scope", ["step", "operators"])
def test_a_graphed_callable_is_left_alone(scope):
    def job():
        model = network(nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2)))
        torch.cuda.make_graphed_callables(model[2], (torch.ones(32, 16, device=DEVICE, requires_grad=True),))
        return Job(model, before_update=clip)

    assert not assert_unchanged(job, scope=scope).alerts


class DrawsInside(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = torch.rand_like(x) < 0.8
        return x * ctx.mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.mask


@pytest.mark.on("cuda")
@pytest.mark.parametrize(
    "other",
    [nn.Dropout(0.2), DrawsInside.apply],
    ids=["dropout", "a kernel that draws"],
)
def test_cudnns_rnn_dropout_state_is_never_reset(other):
    """Any write to the generator's state resets it, even of the state that it already has."""
    writes = rig.SIMULATOR and STATE.generator_writes
    watch = assert_unchanged(lambda: Job(network(rig.Recurrent(16, 16, 2, dropout=0.2), other)))
    assert not watch.alerts
    assert not rig.SIMULATOR or STATE.generator_writes == writes


class Quantized(nn.Parameter):
    """Like bitsandbytes' parameters: integers with a scale beside them, a constructor of its own, and an eager `to`."""

    def __new__(cls, data, *, scale):
        self = torch.Tensor._make_subclass(cls, data, False)
        self.scale = scale
        return self

    def to(self, *args, **kwargs):
        raise AssertionError("this would quantize it again")


class Tagged(nn.Parameter):
    def __new__(cls, data, *, tag):
        self = super().__new__(cls, data)
        self.tag = tag
        return self


class QuantizedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight.data.float() * weight.scale
        return x @ ctx.weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight.T, None


def with_subclasses():
    model = network(nn.Identity())
    frozen = model[2].weight = Quantized(torch.randint(-8, 8, (16, 16), dtype=torch.int8).to(DEVICE), scale=0.05)
    model[2].forward = lambda x: QuantizedProduct.apply(x, frozen)
    model[0].weight = Tagged(model[0].weight.detach(), tag="first")
    return Job(model, make_optimizer=partial(torch.optim.AdamW, foreach=False))


@pytest.mark.parametrize("scope", ["step", "operators"])
def test_parameter_subclasses_are_left_alone_and_hide_no_fault(scope):
    assert not assert_unchanged(with_subclasses, scope=scope).alerts
    with rig.wrong_tanh():
        job = with_subclasses().run(1, scope=scope)
    assert {(alert.operation, alert.parameter) for alert in job.watch.alerts} == {
        ("tanh", "0.weight"),
        ("tanh", "0.bias"),
    }
    assert (job.model[0].weight.tag, job.model[2].weight.scale) == ("first", 0.05)
