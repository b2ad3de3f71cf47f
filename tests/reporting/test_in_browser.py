"""A run as its user sees it in TensorBoard."""

import pytest
from browsing import chromium, find, tensorboard, wait_for
from staged_runs import run

LAYER = '/**b** `c` [d](e) | <img src="x"><h1>f</h1> $\\g{$'


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    """Opens a tab by name."""
    root = tmp_path_factory.mktemp("dashboard")
    with chromium() as page:
        run(root / "run", wrong_from=4, names=[f"{LAYER}.weight", f"{LAYER}.bias", "head.weight"])
        with tensorboard(root) as address:

            def open_tab(name):
                page.get(f"{address}#{name}")
                return page

            yield open_tab


def test_the_opening_screen_starts_with_the_verdict_and_the_alerts(dashboard):
    page = dashboard("")
    wait_for(page, lambda: find(page, "image-card img") and len(find(page, "card-view .tag")) >= 3)
    titles = [each.get_attribute("title") or "".join(each.text.split()) for each in find(page, "card-view .tag")[:3]]
    assert titles == ["gradwatch/0_verdict", "gradwatch/1_alerts", "gradwatch/2_suspicions"]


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
    assert cells[5].startswith(f"step 4: {LAYER}.weight is wrong")
    assert not find(page, "#markdown :is(img, h1, a, strong, code)")


def test_the_pictures_load_under_their_tags(dashboard):
    page = dashboard("images")
    wait_for(page, lambda: sum(image.get_property("naturalWidth") > 500 for image in find(page, "img")) == 3)
    titles = [card.text.splitlines()[0] for card in find(page, "tf-image-loader")]
    tagged = LAYER.replace('"', "_").replace("\\", "_")
    assert titles == ["gradwatch/0_verdict", "gradwatch/heat_map", f"gradwatch/scatter/{tagged}.weight"]
