"""What a trace holds, and that making it changes nothing."""

import copy
import gzip
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compared_jobs import Net, batches, cross_entropy, place_of, run, setting
from torch import nn

import gradwatch
from gradwatch._core.tracer import MOST_FORWARDS
from gradwatch._numerics.sketch import Sketch
from gradwatch._reporting import traces
from gradwatch._reporting.folders import open_folder
from gradwatch._torch.trace import values
from gradwatch._torch.trace.values import TensorValues


def trace_in(folder):
    (trace,) = traces.read(open_folder(folder) / "gradwatch")
    return trace


def sketch(tensor):
    return TensorValues(tensor).sketch().wait()


@pytest.mark.parametrize("shape", [(7,), (1021, 3), (64, 1024), (1, 3, 40000)])
def test_the_host_and_the_device_sketch_alike_in_any_layout(shape, monkeypatch):
    tensor = torch.randn(shape)
    monkeypatch.setattr(values, "PIECE_ON_CPU", 5000)
    transposed = tensor.transpose(0, -1).contiguous().transpose(0, -1)
    assert sketch(transposed).distance(Sketch.of(tensor.numpy())) < 1e-5


@pytest.mark.parametrize("kind", ["noise", "rank one", "one row", "constant"])
def test_a_distance_is_estimated_whatever_its_structure(kind):
    generator = torch.Generator().manual_seed(0)
    for rows, columns in [(32, 64), (128, 768), (1024, 256)]:
        tensor, noise = torch.randn(2, rows, columns, generator=generator)
        change = {
            "noise": noise,
            "rank one": noise[:, :1] * noise[0],
            "one row": noise * (torch.arange(rows) == 3)[:, None],
            "constant": torch.ones_like(noise),
        }[kind]
        change = 0.01 * change * tensor.norm() / change.norm()
        assert 0.005 < sketch(tensor).distance(sketch(tensor + change)) < 0.02


def test_it_holds_neither_data_nor_secrets(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setattr(sys, "argv", ["train.py", "--key", "hunter2"])

    def build():
        model = nn.Sequential(nn.Flatten(), nn.Identity(), nn.Linear(64, 8), nn.Linear(8, 40))
        model.api_key = "hunter2"
        return model

    def optimizer(parameters):
        return torch.optim.SGD([{"params": parameters, "token": "hunter2"}])

    folder = run(build=build, loss=lambda m, x: m(x).square().sum(), data=torch.rand(3, 1, 8, 8), optimizer=optimizer)
    assert b"hunter2" not in gzip.decompress((folder / "gradwatch/trace-0.json.gz").read_bytes())
    update = trace_in(folder).updates[0]
    assert {each.module for each in update.activations.values()} == {"3", ""}
    for each in [*(each.whole for each in update.activations.values()), *(c.gradient for c in update.changes.values())]:
        assert len(each.sums) <= max(each.count / 16, 1)


def test_a_thousand_tensors_take_under_ten_megabytes(monkeypatch):
    """A tenth of them here. They are large enough for the largest sketch, and no sketch grows beyond that."""

    def build():
        return nn.Sequential(*(layer for _ in range(100) for layer in (nn.Linear(32, 32, bias=False), nn.Tanh())))

    folder = run(build=build, loss=lambda m, x: m(x).sum(), data=torch.randn(3, 64, 32), params="0.weight")
    assert len(trace_in(folder).updates[2].changes["0.weight"].gradient.sums) == len(sketch(torch.ones(10**6)).sums)
    assert (folder / "gradwatch/trace-0.json.gz").stat().st_size < 10**6


def trained(**options):
    models = []
    run(lambda model: (models.append(model), setting("layers.0.feed.2", p=0.2)(model)), steps=5, **options)
    return [*models[0].parameters(), torch.get_rng_state()]


def test_training_is_bit_identical():
    assert all(map(torch.equal, trained(trace=False), trained()))


def test_the_model_shows_no_sign_of_it_and_torch_is_left_alone_afterwards():
    attributes = []

    def look(model, optimizer, step):
        attributes.append(vars(nn.Module)["_compiled_call_impl"])
        assert model._compiled_call_impl is None and not model._forward_hooks
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.fx.symbolic_trace(model.head)):
            assert "_compiled_call_impl" not in vars(twin)

    run(before_update=look, steps=5)
    assert [each is None for each in attributes] == [False, False, False, True, True]


class Calling(nn.Linear):
    def __call__(self, x):  # as transformers' layers do. Dynamo then traces torch's own `__call__`.
        return super().__call__(x)


def test_nothing_is_compiled_again_or_broken_up():
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    loss = torch.compile(lambda model, x: model(x).square().mean(), backend=backend, fullgraph=True)
    run(build=lambda: Calling(4, 4), loss=loss, data=torch.randn(6, 5, 4), steps=6)
    assert len(graphs) == 1


def test_a_long_validation_with_gradients_on_is_not_traced_to_its_end():
    model = nn.Linear(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    inputs = torch.randn(32, 64)
    with gradwatch.watch(model, optimizer, log_dir="run", every_n_steps=100):
        for validation_batches in (0, 2 * MOST_FORWARDS, 0):
            for _ in range(validation_batches):
                model(inputs)
            assert (vars(nn.Module)["_compiled_call_impl"] is None) == bool(validation_batches)
            model(inputs).square().mean().backward()
            optimizer.step()
    updates = trace_in("run").updates
    assert [each.is_cut_short for each in updates] == [False, True, False]
    assert all(each.activations and each.passes == 1 for each in updates)


def test_a_freed_weight_is_not_read():
    def free(model):
        model.spare = nn.Parameter(torch.ones(10**6), requires_grad=False)
        model.spare.untyped_storage().resize_(0)

    assert "spare" not in trace_in(run(free, params="head.*")).weights


def test_sparse_and_complex_gradients():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(24, 16, sparse=True)
            self.turn = nn.Parameter(torch.randn(16, dtype=torch.complex64))

        def forward(self, tokens):
            return (self.words(tokens) * self.turn).real.repeat(1, 1, 2)

    dense = run(setting("words", sparse=False), Odd, optimizer=torch.optim.SGD)
    result = gradwatch.compare(dense, run(build=Odd, optimizer=torch.optim.SGD))
    assert result.verdict == "same" and {each.name for each in result.places if each.stage == "update"} == {
        "turn",
        "words.weight",
    }


def test_running_out_of_memory_keeps_the_updates_before(monkeypatch):
    def exhaust(model, optimizer, step):
        if step == 1:
            monkeypatch.setattr(values, "_sketch", lambda *_: torch.empty(2**60, dtype=torch.uint8))

    assert [each.step for each in trace_in(run(before_update=exhaust)).updates] == [0]


def test_optimizers_that_share_a_backward_pass_make_one_update():
    torch.manual_seed(0)
    model = Net()
    parameters = list(model.parameters())
    optimizers = [torch.optim.AdamW(each, 1e-2) for each in (parameters[:3], parameters[3:])]
    with gradwatch.watch(model, optimizers, log_dir="two", paths=["update"]):
        for batch in batches()[:4]:
            model.zero_grad()
            cross_entropy(model, batch).backward()
            for each in optimizers:
                each.step()
    result = gradwatch.compare("two", run())
    assert result.verdict == "same" and sum(each.stage == "update" for each in result.places) == 3 * len(parameters)


BY_HAND = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
for step in range(8):
    model.zero_grad()
    model(torch.randn(16, 8)).square().mean().backward()
    for each in model.parameters():
        each.data -= (float(sys.argv[1]) if step > 1 else 0.1) * each.grad
"""


def test_a_loop_that_updates_by_hand():
    Path("train.py").write_text(BY_HAND)
    for rate in ("0.1", "0.2"):
        subprocess.run([sys.executable, "-m", "gradwatch", "run", "--log-dir", rate, "train.py", rate], check=True)
    assert place_of(gradwatch.compare("0.1", "0.2")) == (2, "update", "weight")
