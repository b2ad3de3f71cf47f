"""Where the CPU raises for a bad argument, CUDA hits a device-side assert, and every later CUDA call of the process
fails. So gradwatch must never hand a device's kernel an argument that is out of range. These kernels note such calls.
"""

import contextlib

import pytest
import rig
import torch
import torch.nn.functional as F
from rig import DEVICE, Job
from torch import nn
from torch.utils._pytree import tree_map_only

pytestmark = [pytest.mark.simulated, pytest.mark.on("cuda")]


@contextlib.contextmanager
def asserts_in(*names):
    """The device's kernels work as before. What the CPU refuses is listed, since CUDA would not survive it."""
    hit = []

    def noting(name):
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")

        def kernel(*args, **kwargs):
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
            try:
                return operator(*args, **kwargs).to(DEVICE)
            except (IndexError, RuntimeError) as error:
                if any(words in str(error) for words in ("out of bounds", "out of range", "between 0 and 1")):
                    hit.append(f"{name}: {error}")
                raise

        return kernel

    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(rig.kernel(name, noting(name)))
        yield hit


LOOKUPS = {
    "x[index]": lambda x, index: x[index],
    "index_select": lambda x, index: x.index_select(0, index),
    "gather": lambda x, index: x.gather(0, index[:, None].expand(-1, x.shape[1])),
    "index_add": lambda x, index: torch.zeros_like(x).index_add(0, index, x),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_cut_operator_keeps_its_indices_in_range(name):
    """A graph network's messages, or a mixture of experts' tokens: 8192 x 128 numbers, under the default options."""
    index = torch.randperm(8192).to(DEVICE)
    model = nn.Sequential(nn.Linear(8, 128), rig.Apply(lambda x: LOOKUPS[name](x, index)), nn.Linear(128, 1))
    job = Job(model.to(DEVICE), lambda model, x: model(x).square().mean())
    with asserts_in("index.Tensor", "index_select", "gather", "index_add") as hit, job.watched():
        job.step(torch.randn(8192, 8).to(DEVICE))
    assert not hit


def test_finite_differences_keep_a_probability_below_one():
    """A confident classifier or discriminator with sigmoid and BCELoss: some logits are above 10."""
    model = nn.Sequential(nn.Linear(8, 1), nn.Sigmoid()).to(DEVICE)
    x = 20 * torch.randn(64, 8).to(DEVICE)
    y = (model(x) > 0.5).float()
    job = Job(model, lambda model, batch: F.binary_cross_entropy(model(batch[0]), batch[1]))
    with asserts_in("binary_cross_entropy") as hit, job.watched():
        job.step((x, y))
    assert not hit


def test_a_packed_sequence_keeps_all_the_rows_that_its_batch_sizes_count(monkeypatch):
    """cuDNN sizes the output by the input's rows, and fills it by `batch_sizes`. Nothing compares the two."""
    calls, lstm = [], torch.ops.aten.lstm.data

    def noting(keys, data, batch_sizes, *rest):
        calls.append((len(data), int(batch_sizes.sum())))
        return lstm.decompose(data, batch_sizes, *rest)

    class Tagger(nn.LSTM):
        def forward(self, x):
            return super().forward(nn.utils.rnn.pack_padded_sequence(x, [64] * 32 + [48] * 32))[0].data

    job = Job(Tagger(256, 64).to(DEVICE), lambda model, x: model(x).square().mean())
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("lstm.data", noting, "AutogradCUDA", with_keyset=True)
        with job.watched():
            job.step(torch.randn(64, 64, 256).to(DEVICE))
    assert [(rows, counted) for rows, counted in calls if rows != counted] == []
