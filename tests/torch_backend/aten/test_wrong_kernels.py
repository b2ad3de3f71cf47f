"""torch's own kernels, forward and backward, made wrong at training's precision."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from loops import repeated
from torch import nn
from torch_cases import Apply
from wrong_kernels import last_rows_unwritten, one_column_negated, scaled, wrong

import gradwatch


def attention(x):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads.flip(-1), heads, is_causal=True).transpose(1, 2).flatten(2)


def on_images(layer):
    return nn.Sequential(nn.Unflatten(2, (4, 8)), layer, nn.Flatten(2))


# The kernel, a word of the operator's name, and a layer that keeps the shape 8 x 16 x 32.
SITES = [
    ("gelu", "gelu", nn.GELU),
    ("silu_backward", "silu", nn.SiLU),
    ("tanh_backward", "tanh", nn.Tanh),
    ("threshold_backward", "relu", nn.ReLU),
    ("_softmax", "softmax", lambda: nn.Softmax(-1)),
    ("_softmax_backward_data", "softmax", lambda: nn.Softmax(-1)),
    ("native_layer_norm", "layer_norm", lambda: nn.LayerNorm(32)),
    ("native_layer_norm_backward", "layer_norm", lambda: nn.LayerNorm(32)),
    ("native_group_norm_backward", "group_norm", lambda: nn.GroupNorm(4, 16)),
    ("native_batch_norm", "batch_norm", lambda: nn.BatchNorm1d(16)),
    ("_scaled_dot_product_flash_attention_for_cpu", "attention", lambda: Apply(attention)),
    ("_scaled_dot_product_flash_attention_for_cpu_backward", "attention", lambda: Apply(attention)),
    ("addmm", "linear", nn.Identity),
    ("mm", "linear", nn.Identity),
    ("bmm", "matmul", lambda: Apply(lambda x: x @ x.mT @ x / 32)),
    ("convolution", "conv", lambda: nn.Conv1d(16, 16, 3, padding=1)),
    ("convolution_backward", "conv", lambda: nn.Conv1d(16, 16, 3, padding=1)),
    ("avg_pool2d_backward", "pool", lambda: on_images(nn.AvgPool2d(3, 1, 1))),
    ("max_pool2d_with_indices_backward", "pool", lambda: on_images(nn.MaxPool2d(3, 1, 1))),
    ("cumsum", "cumsum", lambda: Apply(lambda x: x.cumsum(1) / 4)),
]


def job(layer, dtype):
    model = nn.Sequential(nn.Linear(32, 32), layer(), nn.Linear(32, 32)).to(dtype)
    batch = torch.randn(8, 16, 32).to(dtype), torch.randn(8, 16, 32)
    return model, lambda model, batch: (model(batch[0]).float() - batch[1]).square().sum() / 8, batch


@pytest.mark.parametrize(
    ("dtype", "corrupt", "scope"),
    [
        (torch.bfloat16, scaled, "operators"),
        (torch.bfloat16, one_column_negated, "step"),
        (torch.float16, last_rows_unwritten, "operators"),
        (torch.float32, scaled, "step"),
    ],
)
@pytest.mark.parametrize(("kernel", "operator", "layer"), SITES, ids=[site[0] for site in SITES])
def test_a_wrong_kernel_is_named_and_nothing_else(kernel, operator, layer, dtype, corrupt, scope):
    with wrong(kernel, corrupt, dtype) as calls:
        watch = repeated(*job(layer, dtype), 1, scope=scope, repro_bundles=False)
    assert calls and watch.alerts
    for alert in watch.alerts:
        assert operator in alert.operation or "linear" in alert.operation, alert.message
        assert alert.persistent and f"its kernel {kernel}" in alert.message, alert.message


@pytest.mark.parametrize(
    ("corrupt", "place"), [(last_rows_unwritten, "the last 8 of 128 rows"), (one_column_negated, "column 5 of 32")]
)
def test_the_alert_says_where_in_the_tensor(corrupt, place):
    with wrong("gelu_backward", corrupt, torch.bfloat16):
        report = gradwatch.check(*job(nn.GELU, torch.bfloat16))
    assert f"its kernel gelu_backward is wrong in bfloat16, in {place}" in report.alerts[0].message
    assert report.alerts[0].module == "1"


def test_one_wrong_row_of_a_large_product_is_found():
    def one_row(values):
        return torch.cat([values[:700], -values[700:701], values[701:]])

    model = nn.Linear(256, 256).bfloat16()
    with wrong("addmm", one_row, torch.bfloat16):
        watch = repeated(
            model, lambda m, x: m(x).float().square().mean(), torch.randn(1024, 256).bfloat16(), 1, every_n_steps=1
        )
    assert "row 700 of 1024" in watch.alerts[0].message


def test_a_kernel_that_fails_once_is_not_called_persistent():
    factors = iter([2.0])
    with wrong("gelu_backward", lambda values: values * next(factors, 1.0), torch.bfloat16):
        report = gradwatch.check(*job(nn.GELU, torch.bfloat16))
    assert report.alerts and {alert.persistent for alert in report.alerts} == {False}


def test_a_kernels_bundle_passes_where_the_kernel_is_right(tmp_path):
    with wrong("gelu_backward", scaled, torch.bfloat16):
        repeated(*job(nn.GELU, torch.bfloat16), 1, log_dir=tmp_path)
    (script,) = tmp_path.rglob("repro.py")
    assert "gelu_backward" in script.read_text()
    assert subprocess.run([sys.executable, script], capture_output=True, text=True).stdout.endswith(": ok\n")


def test_a_kernel_whose_inputs_must_fit_each_other_gets_no_made_up_bundle(tmp_path):
    def attend(model, batch):
        return torch.nn.functional.scaled_dot_product_attention(*[model(batch)] * 3).square().sum()

    with wrong("_scaled_dot_product_flash_attention_for_cpu_backward", torch.neg, torch.float32):
        report = gradwatch.check(nn.Linear(8, 16), attend, torch.randn(2, 2, 8, 8), log_dir=tmp_path)
    assert 'repro_bundles="data"' in report.alerts[0].message


def test_a_reversed_embedding_gradient_is_found_beside_a_padding_row():
    model = nn.Sequential(nn.Embedding(20, 16, padding_idx=0), nn.Linear(16, 4))
    tokens, loss = torch.arange(64) % 20, lambda model, tokens: model(tokens).square().mean()
    report = gradwatch.check(model, loss, tokens)
    assert not report.alerts and report.coverage == 1
    with (
        wrong("embedding_dense_backward", torch.neg, torch.float32),
        wrong("embedding_dense_backward", torch.neg, torch.float64),
    ):
        report = gradwatch.check(model, loss, tokens)
    assert {(alert.operation, alert.kind) for alert in report.alerts} == {("embedding", "sign_flip")}


@pytest.mark.parametrize(
    ("kernel", "decompose"),
    [
        ("_linalg_svd", lambda x: torch.linalg.svd(x, full_matrices=False)[0].square()),
        ("linalg_qr", lambda x: torch.linalg.qr(x)[0].square()),
        ("linalg_lu", lambda x: torch.linalg.lu(x)[2]),
    ],
)
def test_a_decomposition_is_covered_and_a_wrong_one_is_named(kernel, decompose):
    model, batch = nn.Linear(6, 6), torch.randn(9, 6)

    def loss(model, batch):
        return decompose(model(batch)).cumsum(0).sin().sum()

    report = gradwatch.check(model, loss, batch)
    assert not report.alerts and report.coverage == 1, str(report)
    with wrong(kernel, scaled, torch.float32, output=1):
        assert f"its kernel {kernel}" in gradwatch.check(model, loss, batch).alerts[0].message


@pytest.mark.parametrize(("rows", "is_alert"), [(3_200, False), (100_000, True)])
def test_a_sum_that_is_kept_in_16_bits_is_named_as_that(rows, is_alert):
    """The CPU adds an embedding's gradients row by row, in the weight's dtype."""
    model, weights = nn.Embedding(4, 8).bfloat16(), torch.rand(rows, 8) + 0.5
    report = gradwatch.check(model, lambda m, tokens: (m(tokens) * weights).sum(), torch.arange(rows) % 4)
    said = [alert.message for alert in report.alerts] if is_alert else report.notices
    assert bool(report.alerts) == is_alert and any("a sum that is kept in 16 bits" in each for each in said), str(
        report
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("shape", "size"), [((28,), 46), ((26, 14), (46, 46)), ((33, 7), (10, 23))])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_interpolation_is_healthy_at_any_ratio(mode, shape, size, dtype):
    model = nn.Sequential(nn.Linear(shape[-1], shape[-1]), nn.Upsample(size, mode=mode)).to(dtype)
    report = gradwatch.check(model, lambda m, x: m(x).float().sin().mean(), torch.randn(2, 3, *shape).to(dtype))
    assert not report.alerts and report.coverage == 1, str(report)


@pytest.mark.parametrize("scope", ["step", "operators"])
@pytest.mark.parametrize(("scale", "kinds"), [(1e-9, {"zero"}), (1024.0, set())])
def test_float16_underflow_that_leaves_no_gradient_is_an_alert(scale, kinds, scope):
    model, loss_fn, batch = job(nn.GELU, torch.float16)
    report = gradwatch.check(model, lambda *given: scale * loss_fn(*given) / 512, batch, scope=scope)
    assert {alert.kind for alert in report.alerts} == kinds, str(report)
    assert all("a loss scale would prevent" in alert.message for alert in report.alerts)


def written_to(x):
    before = x + 1
    x[:, :2] = 0.5
    return before + x.relu_()


@pytest.mark.parametrize("scope", ["step", "operators"])
@pytest.mark.parametrize("write", [torch.relu_, written_to])
def test_a_linear_layer_whose_output_is_overwritten_is_covered(write, scope):
    case = job(lambda: Apply(write), torch.float32)
    report = gradwatch.check(*case, scope=scope)
    assert report.coverage == 1 and not report.alerts and not report.notices, str(report)
    with wrong("mm", scaled, torch.float32):
        alerts = gradwatch.check(*case, scope=scope).alerts
    assert "0.weight" in {alert.parameter for alert in alerts} and {alert.operation for alert in alerts} == {"linear"}


def normalised_twice(x):
    x = F.layer_norm(F.layer_norm(x, (32,)), (32,))
    return x - x.mean(-1, keepdim=True)


def softmax_by_hand(x):
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layer", [normalised_twice, softmax_by_hand])
def test_a_side_result_that_is_zero_in_truth_costs_no_coverage(layer, dtype):
    report = gradwatch.check(*job(lambda: Apply(layer), dtype))
    assert report.coverage == 1 and not report.alerts, str(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_grid_sampling_is_healthy_where_rounding_picks_another_pixel(mode, dtype):
    model = nn.ParameterList([torch.randn(2, 3, 5, 20), torch.rand(2, 30, 30, 2) * 2 - 1]).to(dtype)
    report = gradwatch.check(model, lambda m, _: F.grid_sample(*m, mode, align_corners=False).float().sin().sum(), None)
    assert not report.alerts, str(report)


@pytest.mark.parametrize("seed", [0, 4])
def test_a_narrow_sum_that_eight_parts_hardly_improve_is_no_alert(seed):
    """Its terms differ widely in size and cancel, so its error of some 5% falls only slowly."""
    torch.manual_seed(seed)
    model = nn.LayerNorm(8, bias=False).bfloat16()
    x = torch.randn(12800, 8).bfloat16()
    weights = (1.5 * torch.randn(12800, 1)).exp() * torch.randn(12800, 8)
    report = gradwatch.check(model, lambda m, b: (m(b).float() * weights).sum(), x)
    assert not report.alerts, str(report)
