"""`make demo`, at a small size."""

import re
import runpy
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import pytest

import gradwatch

torch = pytest.importorskip("torch")
pytest.importorskip("pytorch_lightning")
pytest.importorskip("sklearn")

DEMO = Path(__file__).parents[1] / "examples" / "digits.py"


@pytest.fixture(scope="module")
def demo():
    return runpy.run_path(str(DEMO))


def line_at(location):
    return DEMO.read_text().splitlines()[int(location.rpartition(":")[2]) - 1]


@pytest.fixture
def one_thread():
    """As in the demo. Each thread has a sum of its own, so more threads lose less."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_the_fix_changes_no_value(demo):
    values, exponents = torch.arange(-128.0, 128.0)[:, None], torch.arange(-20, 3, dtype=torch.int32)
    values = values.expand(-1, len(exponents))
    assert torch.equal(demo["with_ldexp"](values, exponents), demo["with_product"](values, exponents))


def test_the_bug_costs_accuracy_and_its_line_is_named(demo, tmp_path, capsys):
    probe = torch.ones(1, requires_grad=True)
    torch.ldexp(probe, torch.tensor([-1])).backward()
    if probe.grad.item() == 0.5:
        pytest.skip("this release of torch has the right ldexp")
    with pytest.warns(gradwatch.GradientWarning, match="ldexp"):
        broken, fixed = demo["main"](["--epochs", "3", "--seed", "1", "--log-dir", str(tmp_path)])

    assert broken.losses == sorted(broken.losses, reverse=True)
    assert fixed.accuracy > broken.accuracy + 0.1
    assert not fixed.alerts
    assert {alert.parameter for alert in broken.alerts} == {"conv1.weight", "conv2.weight", "conv3.weight"}
    assert {alert.step for alert in broken.alerts} == set(range(0, 72, 12))
    (location,) = {alert.location for alert in broken.alerts}
    assert "torch.ldexp(" in line_at(location)

    printed = capsys.readouterr().out
    assert "Under bfloat16 autocast" in printed
    address = re.search(r"The report: (file:\S+)", printed)[1]
    page = Path(url2pathname(urlparse(address).path)).read_text("utf-8")
    assert "Wrong gradients, first at step 0" in page and location in page


def test_the_second_bug_exists_only_in_bfloat16_and_its_line_is_named(demo, one_thread, capsys):
    norm = torch.nn.LayerNorm(8)
    norm(torch.ones(4096, 8, dtype=torch.bfloat16)).sum().backward()
    if norm.bias.grad[0] == 4096:
        pytest.skip("this release of torch sums layer_norm's gradients in float32")
    float32, broken, fixed = demo["show_bfloat16_bug"](seed=0)

    for healthy in float32, fixed:
        assert not healthy.alerts and not healthy.notices
        assert healthy.coverage == 1
    assert {alert.parameter for alert in broken.alerts} == {"norm.weight", "norm.bias"}
    (location,) = {alert.location for alert in broken.alerts}
    assert "self.norm(x)" in line_at(location)
    assert f"first wrong in layer_norm, {location}" in capsys.readouterr().out
