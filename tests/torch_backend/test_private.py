"""What gradwatch assumes of torch's private APIs. A failure here points at the one place to adapt."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwatch.pytorch import graph, private


def listening(seen):
    def listener(proceed, *args, **kwargs):
        seen.append((args, kwargs))
        return proceed(*args, **kwargs)

    return listener


def test_the_engine_tap_sees_every_backward_pass_and_leaves_no_trace():
    x, seen, original = torch.ones(2, requires_grad=True), [], torch.autograd._engine_run_backward
    with private.engine.heard_by(listening(seen)):
        x.sum().backward(inputs=[x])
        torch.autograd.grad(x.sum(), x, create_graph=True)
    assert [(args[3], len(args[4]), kwargs["accumulate_grad"]) for args, kwargs in seen] == [
        (False, 1, True),
        (True, 1, False),
    ]
    assert torch.autograd._engine_run_backward is original


def test_clipping_shows_its_norm_and_writes_once():
    layer, seen = nn.Linear(2, 1, bias=False), []
    layer.weight.grad = torch.ones(1, 2)
    with private.total_norms.heard_by(listening(seen)):
        nn.utils.clip_grad_norm_(layer.parameters(), 0.1)
    assert seen[0][0][0][0] is layer.weight.grad and seen[0][0][1] == 2 and private.version_of(layer.weight.grad) <= 1


def test_compiled_code_announces_itself():
    layer, seen = nn.Linear(2, 2), []
    compiled = torch.compile(layer, backend="aot_eager")
    with private.compiled_entries.heard_by(listening(seen)):
        result = compiled(torch.ones(2))
    assert seen[0][0][0] is not None and private.is_compiled_node(result.grad_fn)
    assert (private.compiled_attribute(compiled), private.compiled_attribute(layer)) == ("forward", None)
    layer.compile()
    assert private.compiled_attribute(layer) == "_compiled_call_impl"


def test_phases_can_be_told_apart():
    phases = []

    def note():
        phases.append((private.in_function_forward(), private.in_backward(), private.in_transform()))

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return note() or x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return note() or gradient

    bound, classes = Noting.apply, []
    with torch.no_grad():
        note()
    with private.functions_tapped(lambda cls, proceed, args, kwargs: classes.append(cls) or proceed(*args)):
        bound(torch.ones((), requires_grad=True)).backward()
    torch.vmap(lambda x: note() or x)(torch.ones(1))
    assert phases == [(False, False, False), (True, False, False), (False, True, False), (False, False, True)]
    assert classes == [Noting]


def test_both_kinds_of_checkpointing_are_recognised():
    x, inside = torch.ones(2, requires_grad=True), []
    checkpoint(lambda x: inside.append(private.saves_through_hooks()) or x.sin(), x, use_reentrant=False)
    assert inside == [True] and not private.saves_through_hooks()
    assert private.is_checkpoint_node(checkpoint(torch.sin, x, use_reentrant=True).grad_fn)


def test_nodes_are_numbered_in_order_and_hooks_are_visible():
    x = torch.ones(2, requires_grad=True).sin()
    first, table = private.next_sequence_number(), private.hook_table(x)
    x.register_hook(print)
    assert private.sequence_number(x.grad_fn) < first <= private.sequence_number(graph.node_of(x.cos()))
    assert list(table.values()) == private.gradient_hooks(x) == [print]


def test_vendor_kernels_go_off_and_come_back():
    with private.vendor_kernels_off():
        assert not (torch.backends.mkldnn.enabled or torch.backends.cudnn.enabled)
    assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled
