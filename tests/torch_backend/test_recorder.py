"""When the recorder stops listening, and what it makes of a forward pass whose start it missed."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwatch._torch import private
from gradwatch._torch.capture.recorder import Recorder, Scope
from gradwatch._torch.model import Model
from gradwatch._torch.recording import Kind


@contextlib.contextmanager
def recording(model, patience=float("inf")):
    passes = []
    recorder = Recorder(Model(model), passes.append, pytest.fail, Scope())
    recorder.patience = patience
    recorder.open()
    try:
        yield recorder, passes
    finally:
        recorder.finish()


def reasons(recorded):
    return [node.name for node in recorded.nodes if node.kind is Kind.UNRECORDED]


@pytest.mark.parametrize("has_graph", [False, True])
def test_it_gives_up_on_passes_that_lead_to_no_backward_and_leaves_the_stack(has_graph):
    model, x = nn.Linear(3, 3), torch.ones(3)
    with recording(model, 0.02) as (recorder, _), torch.set_grad_enabled(has_graph):
        for _ in range(20_000):
            last = model(x).sum()
        assert recorder.gave_up and recorder.wasted > 0.018 and last.requires_grad == has_graph
        assert private.function_modes() == [] and sys.getprofile() is None


@pytest.mark.parametrize("checkpointed", [False, True])
def test_it_never_gives_up_on_a_forward_pass_that_waits_for_its_backward(checkpointed):
    model, x = nn.Linear(3, 3), torch.ones(3, requires_grad=True)
    with recording(model, 0.005) as (recorder, passes):
        for _ in range(300):
            x = checkpoint(model, x, use_reentrant=True) if checkpointed else model(x)
        x.sum().backward()
    assert not recorder.gave_up and not reasons(passes[-1]) and recorder.wasted < recorder.seconds / 2


def test_it_gives_up_on_a_rollout_in_compiled_code():
    model, x = nn.Linear(3, 3), torch.ones(3)
    compiled = torch.compile(lambda x: model(x), backend="eager")
    with recording(model, 0.01) as (recorder, _), torch.no_grad():
        for _ in range(100):
            compiled(x)
        assert recorder.gave_up and private.function_modes() == []


def test_each_stretch_has_the_whole_patience():
    model, x = nn.Linear(3, 3), torch.ones(3)
    with recording(model, 0.5) as (recorder, passes):
        for _ in range(4):
            with torch.no_grad():
                for _ in range(40_000):
                    x.neg()
            model(x).sum().backward()
    assert not recorder.gave_up and len(passes) == 4 and 0.1 < recorder.wasted < 0.5 < recorder.seconds


def test_a_forward_pass_from_before_the_recording_is_told_from_a_whole_one():
    model = nn.Linear(3, 3)
    early = model(torch.ones(3))
    with recording(model) as (_, passes):
        early.sin().sum().backward()
        model(torch.ones(3)).sum().backward()
    assert [each.began_earlier for each in passes] == [True, False]
    assert "before the check began" in reasons(passes[0])[0]


def test_a_checkpoint_from_before_the_recording_began_earlier_too():
    model = nn.Linear(3, 3)
    early = checkpoint(model, torch.ones(3, requires_grad=True), use_reentrant=True).sum()
    with recording(model) as (_, passes):
        early.backward()
    assert passes[0].parameters and passes[0].began_earlier


def test_an_input_from_before_the_recording_is_no_earlier_forward_pass():
    model, x = nn.Linear(3, 3), torch.ones(3, requires_grad=True) * 2
    with recording(model) as (_, passes):
        model(x).sum().backward()
    assert not passes[0].began_earlier


def test_another_threads_forward_pass_counts_as_earlier_only_until_the_update():
    model = nn.Linear(3, 3)
    for _ in range(20):
        model(torch.ones(3))
    with recording(model) as (recorder, passes), ThreadPoolExecutor(1) as pool:
        recorder.before_update(list(model.parameters()))
        pool.submit(model, torch.ones(3)).result().sum().backward()
    assert not passes[0].began_earlier and "another thread" in reasons(passes[0])[0]
