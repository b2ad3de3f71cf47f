"""A real training run, as its user sees it in TensorBoard."""

import pytest
from browsing import chromium, find, tensorboard, wait_for

import gradwatch

torch = pytest.importorskip("torch")

LAYER = '/**b** `c` [d](e) | <img src="x"><h1>f</h1> $\\g{$'


def train(directory):
    from torch_cases import Faulty

    class Model(torch.nn.ModuleDict):
        def forward(self, x, factor):
            return self["head"](Faulty.apply(self[LAYER](x), lambda gradient: gradient * factor).tanh())

    torch.manual_seed(0)
    model = Model({LAYER: torch.nn.Linear(4, 8), "head": torch.nn.Linear(8, 1)})
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradwatch.watch(model, optimizer, log_dir=directory, every_n_steps=2) as watch:
        for step in range(6):
            optimizer.zero_grad()
            batch = torch.randn(16, 4), -1 if step >= 3 else 1
            watch.forward(lambda model, batch: model(*batch).square().mean(), batch).backward()
            optimizer.step()
    assert not watch.notices


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    """Opens a tab by name."""
    root = tmp_path_factory.mktemp("dashboard")
    with chromium() as page:
        train(root / "run")
        assert [path.name for path in root.glob("*/*")] == ["gradwatch"]
        assert [path.name for path in root.glob("run/gradwatch/*") if path.is_dir()] == ["step_4"]
        with tensorboard(root) as address:

            def open_tab(name):
                page.get(f"{address}#{name}")
                return page

            yield open_tab


def test_the_first_chart_is_excess_against_its_threshold(dashboard):
    page = dashboard("custom_scalars")

    def series():
        cards = find(page, "tf-custom-scalar-multi-line-chart-card")
        names = cards and page.execute_script("return arguments[0]._seriesNames", cards[0])
        return {name.split()[0] for name in names or ()}

    assert wait_for(page, series) >= {"gradwatch/excess/float64", "gradwatch/threshold"}
    assert find(page, "tf-custom-scalar-multi-line-chart-card")[0].text.startswith("Excess")


def test_alerts_are_a_table_and_a_name_is_text(dashboard):
    page = dashboard("text")
    wait_for(page, lambda: "Wrong gradients, first at step 4" in [each.text for each in find(page, "#markdown h3")])
    cells = [cell.text for cell in find(page, "#markdown td")]
    assert cells[:3] == ["4", "sign_flip", f"{LAYER}.weight, {LAYER}.bias"]
    assert cells[5].startswith(f"step 4: {LAYER}.weight has the wrong sign")
    assert not find(page, "#markdown :is(img, h1, a, strong, code)")


def test_both_pictures_load_under_their_tags(dashboard):
    page = dashboard("images")
    wait_for(page, lambda: sum(image.get_property("naturalWidth") > 500 for image in find(page, "img")) == 2)
    titles = [card.text.splitlines()[0] for card in find(page, "tf-image-loader")]
    tagged = LAYER.replace('"', "_").replace("\\", "_")
    assert titles == ["gradwatch/heat_map", f"gradwatch/scatter/{tagged}.weight"]
