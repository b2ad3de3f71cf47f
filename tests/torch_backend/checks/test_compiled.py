from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from loops import repeated
from torch import nn
from torch_cases import around, assert_same_state, autocast, regression

import gradwatch


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


class Compiler:
    """A backend that counts its graphs, and multiplies tanh's gradient by `factor`."""

    def __init__(self, factor=1.0):
        self.graphs, self._factor = 0, factor

    def __call__(self, graph, inputs):
        from torch._dynamo.backends.common import aot_autograd

        def backward(graph, _):
            for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh_backward.default):
                node.target = self.tanh_backward
            graph.recompile()
            return graph

        self.graphs += 1
        return aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=backward)(graph, inputs)

    @property
    def tanh_backward(self):
        def tanh_backward(gradient, output):
            return self._factor * torch.ops.aten.tanh_backward(gradient, output)

        return tanh_backward


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(16, 16)

    def forward(self, x):
        return self.inner(x).tanh()


def wrapped(model, backend):
    return torch.compile(model, backend=backend, fullgraph=True), regression


def in_place(model, backend):
    model[1].compile(backend=backend, fullgraph=True)
    return model, regression


def submodule(model, backend):
    model[1] = torch.compile(model[1], backend=backend, fullgraph=True)
    return model, regression


def forward_attribute(model, backend):
    model[1].forward = torch.compile(model[1].forward, backend=backend, fullgraph=True)
    return model, regression


def loss_function(model, backend):
    return model, torch.compile(regression, backend=backend, fullgraph=True)


WAYS = [wrapped, in_place, submodule, forward_attribute, loss_function]


def trained(way, factor=1.0, **options):
    torch.compiler.reset()
    torch.manual_seed(0)
    (model, _, batch), compiler = around(Block()), Compiler(factor)
    model, loss_fn = way(model, compiler)
    return model, compiler.graphs, repeated(model, loss_fn, batch, 3, **options), compiler.graphs


@pytest.mark.parametrize("scope", ["step", "operators"])
@pytest.mark.parametrize("way", WAYS)
def test_nothing_is_recompiled_and_nothing_changes(way, scope):
    bare, _, _, bare_graphs = trained(way)
    model, _, watch, graphs = trained(way, every_n_steps=1, scope=scope)
    assert_same_state(bare, model)
    assert graphs == bare_graphs == 1 and not watch.alerts
    assert not watch.notices


@pytest.mark.parametrize("scope", ["step", "operators"])
@pytest.mark.parametrize("way", WAYS)
def test_a_compiler_fault_is_blamed_on_its_region(way, scope):
    alert = trained(way, -1, every_n_steps=100, scope=scope)[2].alerts[0]
    assert (alert.kind, alert.operation) == ("sign_flip", "torch.compile")
    assert alert.parameter.startswith("1.inner")
    assert "narrowed to tanh" in alert.message and alert.module == "1"


def test_a_moderate_compiler_fault_in_bfloat16_is_no_precision_loss():
    model, _, batch = around(Block())
    report = gradwatch.check(torch.compile(model, backend=Compiler(1.2)), autocast(regression), batch)
    assert {(alert.kind, alert.path, alert.operation) for alert in report.alerts} == {
        ("scale", "eager", "torch.compile")
    }


@pytest.mark.parametrize("scope", ["step", "operators"])
@pytest.mark.parametrize("broken", [False, True])
def test_inductors_dropout_gets_finite_differences(broken, scope):
    def pool(x):  # torch 2.13 compiles the gradient of ceil_mode wrongly
        return F.avg_pool2d(x.view(32, 1, 4, 4), 3, ceil_mode=broken).flatten(1).tile(4 if broken else 16)

    model, loss_fn, batch = around(nn.Dropout(0.4), pool)
    report = gradwatch.check(torch.compile(model), loss_fn, batch, scope=scope)
    assert {alert.operation for alert in report.alerts} == ({"torch.compile"} if broken else set())
    assert report.coverage == 1 and not report.notices


def test_a_detach_beside_compiled_dropout_is_no_alert():
    model, loss_fn, batch = around(nn.Dropout(0.4), lambda x: x * x.detach())
    assert not gradwatch.check(torch.compile(model), loss_fn, batch).alerts


def test_outputs_that_alias_each_other_or_are_detached():
    def block(x):
        y = x.tanh()
        return y, y.view(-1), y.detach(), x

    for factor in (1, -1):
        torch.compiler.reset()
        compiled = torch.compile(block, backend=Compiler(factor))
        report = gradwatch.check(*around(lambda x, f=compiled: sum(each.view_as(x) for each in f(x))))
        assert bool(report.alerts) == (factor < 0) and report.coverage == 1, str(report)


def test_dynamo_looks_at_none_of_the_frames_that_follow_random_generators(monkeypatch):
    files = set()
    convert = torch._dynamo.convert_frame.CatchErrorsWrapper.__call__

    def noting(wrapper, frame, *args, **kwargs):
        files.add(Path(frame.f_code.co_filename).name)
        return convert(wrapper, frame, *args, **kwargs)

    monkeypatch.setattr(torch._dynamo.convert_frame.CatchErrorsWrapper, "__call__", noting)
    assert not gradwatch.check(*around(torch.compile(lambda x: x.sin(), backend="aot_eager"))).alerts
    assert Path(__file__).name in files and "random_streams.py" not in files


def test_a_compiled_scan():
    from torch._higher_order_ops.associative_scan import associative_scan

    def scan(x):
        return associative_scan(lambda a, b: a + b, x.tanh(), 0, combine_mode="generic")

    for factor in (1, -1):
        torch.compiler.reset()
        report = gradwatch.check(*around(torch.compile(scan, backend=Compiler(factor))))
        assert bool(report.alerts) == (factor < 0) and report.coverage == 1, str(report)


def test_a_lasting_fault_is_narrowed_once():
    (model, _, (x, y)), compiler, graphs = around(Block()), Compiler(-1), set()
    model = torch.compile(model, backend=compiler, fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradwatch.watch(model, optimizer, every_n_steps=2) as watch:
        for _ in range(3):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            graphs.add(compiler.graphs)
    assert len(graphs) == 1 and {(a.step, a.kind) for a in watch.alerts} == {(0, "sign_flip"), (2, "sign_flip")}


def test_a_whole_step_on_the_eager_backend_gives_its_reason_and_a_remedy_that_works():
    def uncovered(compiles_backward):
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        loss_fn = torch.compile(lambda x: model(x).tanh().sum(), backend="eager")

        def step(x):
            loss_fn(x).backward()

        with gradwatch.watch(model, optimizer) as watch:
            (torch.compile(step, backend="eager") if compiles_backward else step)(torch.randn(3, 4))
            optimizer.step()
        return watch.state_dict()["uncovered"]

    (gap,) = uncovered(compiles_backward=True)
    assert "call backward() outside" in gap["reason"] and not uncovered(compiles_backward=False)
