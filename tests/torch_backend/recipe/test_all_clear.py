"""What a run without alerts says that it has ruled out."""

import json

import pytest
import torch
from handwritten import function
from loops import repeated
from recipes import Applied, Attention, Speaker, train, unmasked
from torch_cases import around

import gradwatch
from gradwatch._cli import report
from gradwatch._torch.capture import samples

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


def not_checked(capsys):
    """By mistake, the reason, for the one run below the working directory."""
    assert report(".", as_json=True) == 0
    stages = json.loads(capsys.readouterr().out)["runs"][0]["stages"]
    return {words: reason for stage in stages for reason, each in stage["not_examined"].items() for words in each}


SOME_LAYERS = "a kernel that is wrong only in some layers"
ADDITIONS = "autograd's own additions, where branches meet"
FORMULA = "a wrong formula in the optimizer"
EDIT = "a wrong edit of .grad"
RIGHT = function(torch.tanh, lambda gradient, x: gradient * (1 - x.tanh() ** 2))


def test_a_run_that_no_caveat_applies_to_gets_none(capsys):
    repeated(*around(RIGHT, RIGHT, RIGHT), 2, every_n_steps=1)
    assert not {SOME_LAYERS, ADDITIONS, FORMULA, EDIT} & not_checked(capsys).keys()


def test_calls_of_a_kernel_that_were_not_tested_are_not_ruled_out(capsys, monkeypatch):
    monkeypatch.setattr(samples, "EVERY_KERNEL_BYTES", 0)
    job = around(RIGHT, RIGHT, RIGHT)
    repeated(*job, 1, scope="operators")
    reasons = not_checked(capsys)
    assert "only some calls of Kernel" in reasons[SOME_LAYERS] and ADDITIONS in reasons
    assert SOME_LAYERS in str(gradwatch.check(*job, scope="operators"))
    assert SOME_LAYERS not in str(gradwatch.check(*job, scope="operators", paths="all"))
    assert not gradwatch.check(*job).caveats


def test_the_formula_of_an_optimizer_that_is_not_torchs_is_not_ruled_out(capsys):
    class Ascent(torch.optim.Optimizer):
        def step(self):
            for each in self.param_groups[0]["params"]:
                each.data += 0.01 * each.grad

    model, loss_fn, batch = around()
    repeated(model, loss_fn, batch, 1, Ascent(model.parameters(), {}), every_n_steps=1)
    assert "Ascent" in not_checked(capsys)[FORMULA]


EDITS = {
    "clipped": (lambda gradient: gradient.mul_(0.1), False),
    "negated": (torch.Tensor.neg_, True),
    "noisy": (lambda gradient: gradient.add_(torch.randn_like(gradient)), True),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_of_the_gradients_is_not_ruled_out(name, capsys):
    edit, is_said = EDITS[name]
    model, loss_fn, batch = around()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradwatch.watch(model, optimizer):
        loss_fn(model, batch).backward()
        for each in model.parameters():
            edit(each.grad)
        optimizer.step()
    assert (EDIT in not_checked(capsys)) == is_said
