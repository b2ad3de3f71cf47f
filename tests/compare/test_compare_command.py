"""`gradwatch compare`, its page, and the files that it reads."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compared_jobs import Net, run, setting
from reporting.browsing import chromium, find
from torch import nn

import gradwatch
from gradwatch._cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAME = "<img src=x><b>\x1b[31m"


def oddly_named(sharpness):
    def edit(model):
        setting("layers.1.mixer", sharpness=sharpness)(model)
        model.layers[1].feed.add_module(NAME, nn.Identity())

    return edit


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return [str(run(oddly_named(each), log_dir=tmp_path_factory.mktemp("run"))) for each in (1, 1, 3)]


def test_it_needs_no_framework(runs):
    code = "import sys; sys.modules.update(torch=None, mxnet=None); from gradwatch._cli import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", code, "compare", runs[0], runs[2], "--json"], capture_output=True)
    result = json.loads(done.stdout)
    assert (done.returncode, result["version"], result["verdict"], result["settings"]) == (1, 1, "differs", [])
    first = result["first"]
    assert (first["step"], first["stage"], first["name"]) == (0, "forward", "layers.1.mixer")
    assert "compared_jobs.py:" in first["location"] and first["distance"] > 100 * first["explained"]


def test_the_text_is_the_objects(runs, capsys):
    assert main(["compare", runs[0], f"{runs[1]}/gradwatch"]) == 0
    assert "the same up to rounding at steps 0, 1, 2" in capsys.readouterr().out
    assert main(["compare", runs[0], runs[2]]) == 1
    assert capsys.readouterr().out == f"{gradwatch.compare(runs[0], runs[2])}\n"


def test_runs_at_a_url(runs):
    assert gradwatch.compare(runs[0], run(oddly_named(1), log_dir="memory://compared")).verdict == "same"


def test_the_page_shows_the_jump(runs, tmp_path):
    main(["compare", runs[0], runs[2], "--html", str(tmp_path / "page.html")])
    with chromium() as page:
        page.get((tmp_path / "page.html").as_uri())
        assert find(page, "h1")[0].text == "The runs first differ at step 0: forward of layers.1.mixer"
        rows = find(page, ".places tr[class]")
        names = [row.text.split("\n")[0] for row in rows]
        widths = [bar.size["width"] for bar in page.find_elements("css selector", "details[open] .bar b")]
        jump = rows.index(find(page, "#first")[0])
        assert names[0].startswith("words") and names[jump].startswith("input of layers.1.mixer.out")
        assert max(widths[:jump]) == 0 and widths[jump] > find(page, "#first i")[0].size["width"] > 0
        assert any("<img src=x><b>" in name for name in names) and not find(page, "img")
        find(page, "header a")[0].click()
        assert page.execute_script("return document.querySelector('#first').getBoundingClientRect().top < innerHeight")
        assert page.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def refusal(capsys, *folders):
    assert main(["compare", *map(str, folders)]) == 2
    return capsys.readouterr().err


def test_what_cannot_be_read_is_refused(runs, tmp_path, capsys):
    assert "has no trace" in refusal(capsys, runs[0], FIXTURES / "v1/run")
    assert "has no trace" in refusal(capsys, runs[0], run(trace=False))
    assert "is not a directory" in refusal(capsys, runs[0], "nowhere")
    shutil.copytree(runs[0], "sweep/a")
    shutil.copytree(runs[0], "sweep/b")
    assert "holds 2 runs" in refusal(capsys, runs[0], "sweep")
    file = Path("sweep/a/gradwatch/trace-0.json.gz")
    values = json.loads(gzip.decompress(file.read_bytes()))
    for content, words in [
        (file.read_bytes()[:200], "is damaged"),
        (gzip.compress(b"[]"), "is damaged"),
        (gzip.compress(json.dumps({**values, "updates": [3]}).encode()), "is damaged"),
        (gzip.compress(json.dumps({**values, "version": 2}).encode()), "upgrade gradwatch"),
    ]:
        file.write_bytes(content)
        assert words in refusal(capsys, runs[0], "sweep/a")


def test_a_stored_trace_still_matches_a_new_run():
    """Its weights and data are made without a generator, whose streams may change with torch."""
    assert gradwatch.compare(FIXTURES / "trace-v1", fixed_run("new")).verdict == "same"


def fixed_run(log_dir):
    def fill(model):
        for number, each in enumerate(model.parameters()):
            each.data = (torch.arange(each.numel(), dtype=torch.float64) ** 2 + number).sin().view(
                each.shape
            ).float() / 4

    tokens = (torch.arange(168) ** 2 // 5 % 24).view(3, 8, 7)
    return run(fill, build=lambda: nn.Sequential(Net().words, nn.Linear(16, 96)), data=tokens, log_dir=log_dir)
