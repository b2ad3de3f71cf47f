"""Wrong gradients that were reported in public and still occur on the CPU. The inputs are written for this file.

Each case has an oracle that does not use gradwatch. A case is skipped when the installed torch agrees with it.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch

PYTORCH = "https://github.com/pytorch/pytorch"
LIVE_ABOVE = 0.05
"""The relative error against the oracle that counts as the reported fault."""


@dataclass(frozen=True)
class Case:
    url: str
    description: str
    build: Callable
    """Returns the model, the loss function and the batch."""
    oracle: Callable
    """Takes those three and returns the right gradients."""
    operations: tuple[str, ...]
    """An alert's operation must contain one of these."""
    outcome: str
    """Less than an alert that names the operation only for the limits in docs/limits.md."""


CASES = []


def case(url, oracle, *operations, outcome="alert"):
    def register(build):
        CASES.append(pytest.param(Case(url, build.__doc__, build, oracle, operations, outcome), id=build.__name__))
        return build

    return register


def gradients(model, loss_fn, batch):
    model.zero_grad()
    torch.manual_seed(1)
    loss_fn(model, batch).backward()
    found = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in model.parameters()]
    model.zero_grad()
    return found


def in_float64(model, batch):
    return copy.deepcopy(model).double(), [t.double() if t.is_floating_point() else t for t in batch]


def differences(model, loss_fn, batch, step=1e-6):
    """Oracle: central differences of the float64 loss, one element at a time."""
    model, batch = in_float64(model, batch)

    def loss_at(values, index, value):
        values[index] = value
        torch.default_generator.manual_seed(1)
        return loss_fn(model, batch).item()

    found = []
    for parameter in model.parameters():
        values, slopes = parameter.data.view(-1), []
        for index, value in enumerate(values.tolist()):
            slopes.append((loss_at(values, index, value + step) - loss_at(values, index, value - step)) / (2 * step))
            values[index] = value
        found.append(torch.tensor(slopes, dtype=torch.float64).view_as(parameter))
    return found


def float64(model, loss_fn, batch):
    """Oracle: autograd in float64."""
    model, batch = in_float64(model, batch)
    return gradients(model, loss_fn, batch)


def eager(model, loss_fn, batch):
    """Oracle: autograd without the compiler."""
    with torch.compiler.set_stance("force_eager"):
        return gradients(model, loss_fn, batch)


def respelled(**options):
    """Oracle: the same loss, with options that steer it around the fault."""
    return lambda model, loss_fn, batch: gradients(model, lambda *args: loss_fn(*args, **options), batch)


def worst_error(model, loss_fn, batch, oracle):
    errors = []
    for got, right in zip(gradients(model, loss_fn, batch), oracle(model, loss_fn, batch), strict=True):
        assert right.isfinite().all()
        gap = (got.double() - right).norm().item()
        errors.append(gap / max(right.norm().item(), 1e-30) if math.isfinite(gap) else math.inf)
    return max(errors)


def mse(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def rows(inputs, outputs, count=8):
    return torch.randn(count, inputs), torch.randn(count, outputs)


# Backward formulas


def _by_frequency(model, loss_fn, batch):
    plain = copy.deepcopy(model)
    plain.scale_grad_by_freq = False
    counts = batch[0].flatten().bincount(minlength=model.num_embeddings).clamp(min=1)
    return [gradients(plain, loss_fn, batch)[0] / counts[:, None]]


@case(
    f"{PYTORCH}/issues/190063",
    _by_frequency,
    "embedding_bag",
    outcome="notice",
)
def embedding_bag_frequency():
    """scale_grad_by_freq divides a row by the count of another row."""
    tokens = torch.tensor([[0, 0, 4], [0, 2, 7], [5, 0, 2], [0, 8, 6]])
    return nn.EmbeddingBag(9, 4, mode="sum", scale_grad_by_freq=True), mse, (tokens, torch.randn(4, 4))


@case(f"{PYTORCH}/pull/188843", differences, "scatter_reduce")
def scatter_reduce_short_index():
    """With an index smaller than the source, source rows that were never read get a gradient."""

    def loss_fn(model, batch):
        x, index, y = batch
        return F.mse_loss(torch.ones_like(y).scatter_reduce(0, index, model(x), "prod"), y)

    return nn.Linear(3, 4), loss_fn, (torch.randn(5, 3), torch.tensor([[1, 0, 2, 1]]), torch.randn(3, 4))


@case(f"{PYTORCH}/issues/104675", differences, "det")
def determinant_of_singular_matrix():
    """The determinant of an exactly singular matrix gets a zero gradient instead of the cofactors."""
    model = nn.Linear(3, 3, bias=False)
    nn.init.zeros_(model.weight[1])
    return model, lambda model, batch: (torch.linalg.det(model(batch[0])) - 1).square().mean(), (torch.randn(4, 3, 3),)


@case(f"{PYTORCH}/issues/97135", differences, "interpolate", "upsample")
def nearest_with_fractional_scale():
    """Nearest upsampling reads one element and sends the gradient to another. Reported in 2D, still so in 1D."""
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Upsample(scale_factor=2.15))
    return model, mse, (torch.randn(2, 2, 6), torch.randn(2, 2, 12))


@case(f"{PYTORCH}/issues/65200", differences, "interpolate", "upsample")
def bicubic_with_unchanged_size():
    """Only one pass uses a scale too small to change the size. Reported for bilinear on CUDA; bicubic has it here."""
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Upsample(scale_factor=1.12, mode="bicubic"))
    return model, mse, (torch.randn(2, 2, 6, 6), torch.randn(2, 2, 6, 6))


# Sparse and complex tensors


@case(f"{PYTORCH}/issues/95550", differences, "to_dense", "to_sparse", outcome="notice")
def sparse_round_trip():
    """to_dense drops the gradient of elements that are not stored, so a zero weight stays zero."""
    model = nn.Linear(4, 4, bias=False)
    nn.init.eye_(model.weight)
    return model, lambda model, batch: F.mse_loss(batch[0] @ model.weight.to_sparse().to_dense(), batch[1]), rows(4, 4)


@case("https://github.com/csteinmetz1/auraloss/issues/49", float64, "angle")
def phase_of_a_fading_signal():
    """The phase of a tiny complex number has a NaN gradient, because its squared magnitude underflows."""

    def loss_fn(model, batch):
        return F.mse_loss(torch.fft.rfft(model(batch[0]))[:, 1:-1].angle(), batch[1])

    frames = torch.randn(4, 16) * torch.logspace(0, -21, 4)[:, None]
    return nn.Linear(16, 16, bias=False), loss_fn, (frames, torch.randn(4, 7))


# Higher derivatives


def _tangent_loss(model, batch):
    x, direction = batch
    return (torch.func.jvp(model, (x,), (direction,))[1] - x).square().mean()


@case(f"{PYTORCH}/issues/196700", differences, "layer_norm", outcome="unnamed alert")
def layer_norm_tangent():
    """Differentiating layer_norm's forward-mode rule treats the mean and variance as constants."""
    return (
        nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.Linear(5, 3, bias=False), nn.Tanh()),
        _tangent_loss,
        rows(3, 3),
    )


@case(f"{PYTORCH}/issues/196699", differences, "batch_norm", outcome="unnamed alert")
def batch_norm_tangent():
    """Differentiating batch_norm's forward-mode rule treats the batch statistics as constants."""
    layers = nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3, track_running_stats=False), nn.Tanh()
    return nn.Sequential(*layers), _tangent_loss, rows(3, 3)


@case(f"{PYTORCH}/issues/192540", differences, "slogdet", outcome="unnamed alert")
def slogdet_tangent():
    """Differentiating slogdet's forward-mode rule drops a second-order term."""

    def loss_fn(model, batch):
        _, change = torch.func.jvp(lambda x: torch.linalg.slogdet(model(x))[1], (batch[0],), (batch[1],))
        return change.square().mean()

    return nn.Linear(3, 3), loss_fn, (torch.eye(3) + 0.2 * torch.randn(4, 3, 3), torch.randn(4, 3, 3))


@case(f"{PYTORCH}/issues/196703", lambda *job: differences(*job, step=1e-3), "sinc")
def sinc_second_derivative():
    """The second derivative of sinc is NaN at zero."""

    def loss_fn(model, batch):
        t = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(torch.sinc(model(t)).sum(), t, create_graph=True)
        return (slope - 1).square().mean()

    model = nn.Linear(1, 4)
    nn.init.zeros_(model.bias)
    return model, loss_fn, (torch.arange(-2.0, 4.0)[:, None] / 2,)


@case(f"{PYTORCH}/issues/79705", differences, "layer_norm", outcome="unnamed alert")
def layer_norm_bias_without_weight():
    """With a bias and no weight, layer_norm's double backward ignores the bias gradient."""

    def loss_fn(model, batch):
        inner = F.mse_loss(F.layer_norm(F.linear(batch[0], model.weight), (4,), None, model.bias), batch[1])
        return torch.autograd.grad(inner, model.bias, create_graph=True)[0].square().sum()

    return nn.Linear(3, 4), loss_fn, rows(3, 4)


# Precision


@case(f"{PYTORCH}/issues/195685", float64, "tanh", outcome="precision loss")
def saturated_tanh():
    """tanh's derivative comes from its rounded output, so it is zero in float32 beyond about 9."""
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    nn.init.constant_(model[0].bias, 12.0)
    return model, mse, rows(3, 2)


@case(f"{PYTORCH}/issues/188375", float64, "layer_norm")
def layer_norm_of_one_element():
    """The weight cannot affect the output, yet it gets a gradient when the inputs are large."""
    return nn.LayerNorm(1), mse, (1e5 * torch.randn(8, 1), torch.randn(8, 1))


@case(f"{PYTORCH}/issues/1516", float64, "sigmoid", "binary_cross_entropy", outcome="precision loss")
def cross_entropy_after_saturated_sigmoid():
    """A confidently wrong prediction gets no gradient once its sigmoid rounds to 1."""
    model = nn.Sequential(nn.Linear(3, 3), nn.Sigmoid())
    nn.init.constant_(model[0].bias[1], 20.0)
    batch = torch.randn(8, 3), torch.randint(2, (8, 3)).float()
    return model, lambda model, batch: F.binary_cross_entropy(model(batch[0]), batch[1]), batch


@case("https://github.com/tenstorrent/tt-metal/pull/53386", float64, "embedding")
def embedding_summed_in_bfloat16():
    """A frequent token's gradient stops growing. Reported for another backend; torch's CPU kernel does the same."""
    batch = torch.randint(2, (4096,)), 3 + torch.randn(4096, 4)
    model = nn.Embedding(2, 4, dtype=torch.bfloat16)
    return model, lambda model, batch: (model(batch[0]) - batch[1]).square().mean(), batch


# NaN from a finite loss


@case(f"{PYTORCH}/issues/49724", differences, "logaddexp")
def logaddexp_of_impossible_paths():
    """logaddexp of two negative infinities has a NaN gradient, though the sum that uses it is finite."""

    def loss_fn(model, batch):
        first, second, third = (model(batch[0]) + batch[1]).unbind(1)
        return torch.logaddexp(torch.logaddexp(first, second), third).mean()

    allowed = torch.zeros(6, 3)
    allowed[4, :2] = -math.inf
    return nn.Linear(4, 3), loss_fn, (torch.randn(6, 4), allowed)


@case("https://github.com/PythonOT/POT/issues/773", differences, "eigh")
def matrix_root_with_repeated_eigenvalues():
    """A matrix square root through eigh is smooth at the identity, but its gradient is NaN."""

    def loss_fn(model, batch):
        values, vectors = torch.linalg.eigh(model.weight @ model.weight.T)
        return F.mse_loss(batch[0] @ (vectors * values.sqrt()) @ vectors.T, batch[1])

    model = nn.Linear(4, 4, bias=False)
    nn.init.eye_(model.weight)
    return model, loss_fn, rows(4, 4)


# Checkpointing


def _checkpointed(**options):
    def loss_fn(model, batch, recompute=True):
        hidden = checkpoint(model[0], batch[0], use_reentrant=False, **options) if recompute else model[0](batch[0])
        return F.mse_loss(model[1](hidden), batch[1])

    return loss_fn


@case(
    f"{PYTORCH}/issues/193671",
    respelled(recompute=False),
    "rrelu",
    "checkpoint",
    outcome="unnamed alert",
)
def rrelu_in_checkpoint():
    """Recomputation stops before RReLU has drawn its slopes, so backward reads uninitialised memory."""
    return nn.Sequential(nn.Sequential(nn.Linear(4, 16), nn.RReLU()), nn.Linear(16, 2)), _checkpointed(), rows(4, 2)


@case("https://github.com/ankanbhunia/PIDM/pull/66", respelled(recompute=False), "dropout", "checkpoint")
def dropout_redrawn_in_checkpoint():
    """With preserve_rng_state=False, backward uses another dropout mask than forward did."""
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3), nn.Tanh()), nn.Linear(16, 2))
    return model, _checkpointed(preserve_rng_state=False), rows(4, 2)


# torch.compile


@case(f"{PYTORCH}/issues/197888", eager, "compile", "adaptive_max_pool3d")
def compiled_pooling_channels_last():
    """Inductor hands channels-last indices to a pooling kernel that reads them as contiguous."""

    def loss_fn(model, batch):
        return F.mse_loss(pool(model(batch[0]).contiguous(memory_format=torch.channels_last_3d)), batch[1])

    pool = torch.compile(lambda volume: F.adaptive_max_pool3d(volume, 2))
    return nn.Conv3d(2, 3, 1), loss_fn, (torch.randn(2, 2, 4, 4, 4), torch.randn(2, 3, 2, 2, 2))


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@case(f"{PYTORCH}/issues/193279", eager, "compile")
def compiled_func_grad_of_custom_function():
    """Under a compiled torch.func.grad, a custom backward is replaced by the derivative of its forward."""

    def loss_fn(model, batch):
        return F.mse_loss(force(model(batch[0])), batch[1])

    force = torch.compile(torch.func.grad(lambda h: _Reverse.apply(h).cos().sum()), backend="aot_eager")
    return nn.Linear(3, 4), loss_fn, rows(3, 4)


@case(f"{PYTORCH}/issues/91468", eager, "compile", "hook")
def hook_on_compiled_intermediate():
    """A hook on one output of a compiled region misses the gradient that reaches it from another output."""

    def block(x, weight):
        hidden = x @ weight.T
        return hidden, hidden.tanh()

    def loss_fn(model, batch):
        hidden, output = block(batch[0], model.weight)
        hidden.register_hook(lambda gradient: None if gradient is None else gradient / 4)
        return F.mse_loss(output, batch[1])

    block = torch.compile(block, backend="aot_eager")
    return nn.Linear(3, 4, bias=False), loss_fn, rows(3, 4)


@pytest.mark.parametrize("case", CASES)
def test_the_fault_is_reported(case):
    model, loss_fn, batch = case.build()
    if worst_error(model, loss_fn, batch, case.oracle) < LIVE_ABOVE:
        pytest.skip(f"torch {torch.__version__} does not show {case.url}")
    report = gradwatch.check(model, loss_fn, batch)
    if case.outcome == "unnamed alert":
        assert report.alerts
        return
    said = {
        "alert": [alert.operation or "" for alert in report.alerts],
        "notice": [notice for notice in report.notices if "first wrong in" in notice],
        "precision loss": [notice for notice in report.notices if "precision loss" in notice],
    }[case.outcome]
    assert any(part in text for text in said for part in case.operations), f"{case.description}\n{case.url}\n{report}"
