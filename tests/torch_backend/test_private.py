"""What gradwatch assumes of torch's private APIs. A failure here points at the one place to adapt."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from gradwatch._core.patch import patched
from gradwatch._torch import private


def listening(symbol, seen):
    def listener(proceed, *args, **kwargs):
        seen.append((args, kwargs))
        return proceed(*args, **kwargs)

    return patched(*private.locate(symbol), listener)


def test_this_torch_has_every_symbol():
    assert private.missing_features() == {}


def test_the_engine_shows_every_backward_pass():
    x, seen = torch.ones(2, requires_grad=True), []
    with listening(private.ENGINE, seen):
        x.sum().backward(inputs=[x])
        torch.autograd.grad(x.sum(), x, create_graph=True)
    assert [(args[3], len(args[4]), kwargs["accumulate_grad"]) for args, kwargs in seen] == [
        (False, 1, True),
        (True, 1, False),
    ]


def test_a_function_is_seen_though_its_apply_was_bound_earlier():
    class Noting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: phases.append(private.in_backward()) or x.clone())
        backward = staticmethod(lambda ctx, gradient: phases.append(private.in_backward()) or gradient)

    bound, seen, phases = Noting.apply, [], []
    with listening(private.FUNCTION_CONTEXT, seen):
        bound(torch.ones((), requires_grad=True)).backward()
    assert private.function_of(seen[0][0][0]) is Noting and phases == [False, True]


def test_clipping_shows_its_tensors_and_writes_once():
    layer, seen = nn.Linear(2, 1, bias=False), []
    layer.weight.grad = torch.ones(1, 2)
    with listening(private.TOTAL_NORM, seen):
        nn.utils.clip_grad_norm_(layer.parameters(), 0.1)
    assert seen[0][0][0][0] is layer.weight.grad and seen[0][0][1] == 2 and private.version(layer.weight.grad) <= 1


def test_a_compiled_graph_runs_through_one_function():
    result = torch.compile(nn.Linear(2, 2), backend="aot_eager")(torch.ones(2))
    assert result.grad_fn.name().startswith(private.COMPILED_GRAPH)


def test_compiled_graphs_are_told_apart():
    x = torch.ones(2, requires_grad=True)
    sine, cosine = (torch.compile(each, backend="aot_eager") for each in (lambda x: x.sin(), lambda x: x.cos()))
    first, again, other = (private.compiled_graph_id(private.function_of(f(x).grad_fn)) for f in (sine, sine, cosine))
    assert first == again != other and None not in (first, other)
    assert private.compiled_graph_id(torch.autograd.Function) is None


def test_autograd_nodes_are_counted():
    x, before = torch.ones(2, requires_grad=True), private.autograd_node_count()
    y = x.sin().cos()
    x.detach().sin()
    assert (private.autograd_node_count(), private.nodes_made_before(y.grad_fn)) == (before + 2, before + 1)


def test_a_tensors_identity_is_not_that_of_a_later_one():
    tensor = torch.ones(2)
    identity = private.identity_of(tensor)
    assert identity == private.identity_of(tensor) != private.identity_of(tensor.add_(1))
    del tensor
    assert all(private.identity_of(torch.ones(2)) != identity for _ in range(20))


def test_checkpointing_and_transforms_are_recognised():
    x, seen = torch.ones(2, requires_grad=True), []
    checkpoint(lambda x: seen.append(private.saved_tensor_hook()) or x.sin(), x, use_reentrant=False)
    torch.vmap(lambda x: seen.append(private.is_tracing() and private.is_transformed(x)) or x)(x)
    assert "checkpoint" in seen[0] and seen[1] and not private.saved_tensor_hook() and not private.is_tracing()


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_module_becomes_a_function_of_its_tensors():
    module, x = torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.0))), torch.ones(2)
    function, tensors, names = private.function_of_script(module.forward)
    assert torch.equal(function(x, *tensors), module(x)) and len(tensors) == 2 and {"linear", "dropout"} <= names


def test_an_operators_schema_says_what_it_writes():
    assert private.written_arguments(torch.ops.aten.add_.Tensor) == [(0, "self")]
    assert private.qualified_name(torch.ops.aten.add.Tensor) == "aten::add"


def test_step_hooks_run_in_the_order_of_their_tables():
    optimizer, calls = torch.optim.SGD([torch.ones(1)]), []
    for name in "ab":
        optimizer.register_step_pre_hook(lambda *_, name=name: calls.append(name))
    table = private.step_hook_tables(optimizer)[0]
    table.move_to_end(next(iter(table)))
    optimizer.step()
    assert calls == ["b", "a"]


def test_the_dispatch_stack_can_be_set_without_entering_a_mode():
    seen = []

    class Noting(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(private.named_arguments(func, args, kwargs or {}))
            return func(*args, **kwargs or {})

    x, mode = torch.ones(2), Noting()
    private.set_dispatch_modes([mode])
    try:
        stack, _ = private.dispatch_modes(), torch.add(x, x, alpha=3)
    finally:
        private.set_dispatch_modes([])
    x.sin()
    assert stack == [mode] and [list(each) for each in seen] == [["self", "other", "alpha"]]


def test_a_compiled_graph_shows_its_calls_and_the_gradients_that_it_returns():
    graphs, returned = [], []

    def forward_compiler(graph, _):
        return make_boxed_func(lambda *given: (graphs.append(private.running_graph()), graph(*given))[1])

    torch.compiler.reset()
    compiled = torch.compile(lambda x: x.sin() * x.detach(), backend=aot_autograd(fw_compiler=forward_compiler))
    x = torch.ones(2, requires_grad=True)
    output = compiled(x)
    private.after_backward_of(output.grad_fn, lambda sent, _: returned.extend(each.clone() for each in sent))
    output.sum().backward()
    assert graphs[0][0] >= {"sin", "detach"} and private.running_graph() is None
    assert torch.equal(*returned, x.grad)
