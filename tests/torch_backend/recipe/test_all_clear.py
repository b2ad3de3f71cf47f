"""What a run without alerts says that it has ruled out."""

import json

import torch
from handwritten import function
from recipes import Applied, Attention, Speaker, train, unmasked

from gradwatch._cli import report

STAGES = ["data", "objective", "kernels", "reduction", "update", "resume"]


def test_an_all_clear_goes_through_the_stages_and_ends_with_compare(capsys, tmp_path):
    train(Speaker(), log_dir="run")
    summary = capsys.readouterr().err.splitlines()
    assert report("run", html=tmp_path / "page.html") == 0
    printed = capsys.readouterr().out.splitlines()
    assert summary[-8:] == printed[-8:]
    *stages, unseen, last = printed[-8:]
    assert [line.split(":")[0].strip() for line in stages] == STAGES
    assert "Ruled out: a position that sees its target; shifted labels" in stages[1]
    assert "Ruled out" not in stages[5] and "(no resume)" in stages[5]
    assert "No check can see" in unseen and "gradwatch compare" in last
    assert "What was ruled out" in (tmp_path / "page.html").read_text()


def test_what_is_suspected_is_not_ruled_out(capsys):
    train(Speaker(Attention(unmasked)), log_dir="run")
    assert "Ruled out" not in capsys.readouterr().err
    report("run", as_json=True)
    objective = json.loads(capsys.readouterr().out)["runs"][0]["stages"][1]
    assert objective["suspected"] == ["future_leak"] and "a position that sees its target" not in objective["ruled_out"]


def test_a_run_with_alerts_counts_their_causes_and_shows_the_line(capsys):
    wrong = function(torch.tanh, lambda gradient, x: gradient * (1 - x.tanh()))

    def layer(_, x):
        return wrong(x)

    train(Speaker(Applied(layer), Attention(), Applied(layer)), log_dir="run")
    assert "1 cause behind " in capsys.readouterr().err
    assert report("run") == 1
    printed = capsys.readouterr().out
    assert "\n  line: return wrong(x)\n" in printed and "Ruled out" not in printed
