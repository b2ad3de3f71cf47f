"""Real engines on real gloo ranks. Each file of jobs is launched once, and these tests judge what its ranks found."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from torch_cases import TORCHRUN

HERE = Path(__file__).parent
RANKS = {"data_parallel": 2, "model_parallel": 2, "zero": 2, "four_ranks": 4}
REDUCTION = "the gradient reduction"

HEALTHY = {
    "data_parallel": "hook by_hand zero in_backward fsdp1 fsdp1_original fsdp2 compiled gathered gathered_functionally "
    "gathered_unseen own_rows logged",
    "model_parallel": "dtensor sequence by_hand deep masters megatron megatron_sequence pipeline pipeline_by_hand",
    "zero": "stage1 stage2 stage3 overflowing wide_accumulation no_zero under_accelerate under_trainer under_lightning",
    "four_ranks": "fsdp_and_dtensor ddp_and_tensors_by_hand fsdp_and_pipeline",
}
# What a healthy job has to take on trust, and says so.
TRUSTED = {
    ("model_parallel", "sequence"): {"dtensor_rules"},
    ("model_parallel", "masters"): {"common_factor"},
    ("zero", "no_zero"): {"common_factor"},
}
# The cause of all alerts, a parameter that they name, and words of the first one.
ALERTS = {
    ("data_parallel", "hook:divided"): (REDUCTION, "words.weight", "wrong size (0.5"),
    ("data_parallel", "zero:not sent"): ("the broadcast of the weights", "out.weight", "step 1"),
    ("data_parallel", "in_backward:kernel"): ("HalfTanh", "layers.1.wide.weight", "jobs.py"),
    ("data_parallel", "in_backward:nan"): (None, "out.weight", "NaN"),
    ("data_parallel", "in_backward:optimizer"): ("Ascent.step", "out.weight", "update"),
    ("data_parallel", "fsdp1:kernel"): ("HalfTanh", "layers.1.wide.weight", "in layers.1"),
    ("data_parallel", "fsdp1:divided"): (REDUCTION, "layers.0.wide.bias", "wrong size (0.5"),
    ("data_parallel", "fsdp1_original:kernel"): ("HalfTanh", "layers.1.wide.weight", "in layers.1"),
    ("data_parallel", "fsdp2:one divided"): (REDUCTION, "layers.0.wide.bias", "wrong size (0.5"),
    ("data_parallel", "fsdp2:all divided"): (REDUCTION, "out.weight", "wrong size (0.5"),
    ("data_parallel", "compiled:kernel"): ("torch.compile", "layers.1.wide.weight", "not the derivative"),
    ("data_parallel", "gathered_unseen:not made up for"): ("all_gather", "out.weight", "wrong size (0.5"),
    ("data_parallel", "gathered_unseen:own rows"): ("all_gather", "out.weight", "has a wrong gradient"),
    ("data_parallel", "own_rows:not made up for"): ("TimesRanks", "out.weight", "wrong size (0.5"),
    ("data_parallel", "logged:statistics"): ("all_reduce", "out.weight", "data_parallel.py"),
    ("model_parallel", "dtensor:kernel"): ("HalfTanh", "layers.1.inner.wide.weight", "jobs.py"),
    ("model_parallel", "dtensor:summed"): ("_ToTorchTensor", "layers.1.gain", "wrong size (2 times"),
    ("model_parallel", "sequence:not summed"): ("_ToTorchTensor", "layers.1.gain", "all-reduce is missing"),
    ("model_parallel", "by_hand:not summed"): ("Fork", "layers.1.norm.weight", "in layers.1"),
    ("model_parallel", "by_hand:summed"): ("Merge", "layers.1.narrow.weight", "wrong size (2 times"),
    ("model_parallel", "deep:summed"): ("Merge", "layers.4.narrow.weight", "in layers.4"),
    ("model_parallel", "masters:not copied"): ("the copy back from the optimizer", "out.weight", "step 1"),
    ("model_parallel", "masters:summed"): ("Merge", "layers.1.narrow.weight", "wrong size (2 times"),
    ("model_parallel", "megatron:not summed"): ("LinearWithGradAccumulationAndAsyncCommunication", "norm.bias", "wide"),
    ("model_parallel", "megatron_sequence:norm not summed"): ("all_reduce", "norm.weight", "step 0"),
    ("model_parallel", "pipeline:untied"): ("all_reduce", "end.weight", "step 0"),
    ("model_parallel", "pipeline_by_hand:swapped"): ("the pipeline's send and receive", "end.weight", "than rank 1"),
    ("zero", "stage1:not gathered"): ("the broadcast of the weights", "out.weight", "step 1"),
    ("zero", "stage2:kernel"): ("HalfTanh", "layers.1.wide.weight", "in layers.1"),
    ("zero", "stage2:nan"): (None, "out.weight", "NaN"),
    ("zero", "stage3:first part lost"): (REDUCTION, "out.weight", "step 0"),
    ("zero", "under_accelerate:kernel"): ("HalfTanh", "layers.1.wide.weight", "in layers.1"),
    ("zero", "under_trainer:kernel"): ("HalfTanh", "layers.1.wide.weight", "in layers.1"),
    ("zero", "under_lightning:kernel"): ("HalfTanh", "layers.1.wide.weight", "in layers.1"),
    ("four_ranks", "fsdp_and_dtensor:divided"): (REDUCTION, "layers.0.wide.weight", "wrong size (0.5"),
    ("four_ranks", "ddp_and_tensors_by_hand:summed"): ("Merge", "layers.1.narrow.weight", "wrong size (2 times"),
    ("four_ranks", "ddp_and_tensors_by_hand:over all ranks"): (REDUCTION, "out.weight", "wrong size (0.5"),
}
# What the script does to .grad itself may be meant.
SUSPICIONS = {
    ("data_parallel", "by_hand:divided"): ("altered_gradient", "gets 1/2 of"),
    ("data_parallel", "compiled:straight through"): ("altered_gradient", "torch.compile"),
    ("model_parallel", "masters:not cleared"): ("altered_gradient", "main_grad"),
    ("model_parallel", "megatron_sequence:norm averaged"): ("altered_gradient", "norm.weight has the wrong size (0.5"),
    ("model_parallel", "pipeline:divided"): ("altered_gradient", "wrong size (0.5"),
    ("four_ranks", "fsdp_and_pipeline:divided"): ("altered_gradient", "wrong size (0.5"),
    ("model_parallel", "pipeline:clipped apart"): ("clipping", "different factors"),
}
GAPS = {
    ("data_parallel", "clipped_by_value"): "the script changes their .grad",
    ("data_parallel", "one_rank_skips"): "a rank did not answer",
    ("model_parallel", "dtensor_compiled"): "communicates with other ranks",
    ("model_parallel", "one_rank_fails:out of memory"): "do not fit in the free memory",
    ("model_parallel", "one_rank_fails:absent"): "repeating its collective failed",
}


ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def launch(file, ranks, *arguments):
    command = [*TORCHRUN, "--nproc-per-node", str(ranks), HERE / f"{file}.py", *arguments]
    return subprocess.run(command, env=ENVIRONMENT, timeout=900, capture_output=True, text=True)


@pytest.fixture(scope="session")
def found(tmp_path_factory):
    @cache
    def run_all(file):
        directory = tmp_path_factory.mktemp(file)
        return directory, launch(file, RANKS[file], directory)

    def found(file, name):
        """By rank 0. It asserts that every rank has trained as it does without gradwatch."""
        directory, done = run_all(file)
        if done.returncode:
            pytest.fail("\n".join([line for line in done.stderr.splitlines() if line.startswith("[rank")][-30:]), False)
        ranks = [json.loads((directory / f"rank{rank}.json").read_text())[name] for rank in range(RANKS[file])]
        assert all(each["unchanged"] for each in ranks)
        (summary,) = (directory / name.replace(":", "-")).rglob("run.json")
        return {**json.loads(summary.read_text()), **ranks[0]}

    return found


@pytest.mark.parametrize(("file", "name"), [(file, name) for file, names in HEALTHY.items() for name in names.split()])
def test_a_healthy_job_is_covered_and_quiet(found, file, name):
    result = found(file, name)
    assert (result["alerts"], result["notices"], result["coverage"]) == ([], [], 1.0)
    assert {"dtensor_rules", "common_factor"} & set(result["examined"]) == TRUSTED.get((file, name), set())
    assert result["examined"]["applied"] == result["examined"]["update"] == ""


@pytest.mark.parametrize(("file", "name"), ALERTS)
def test_a_fault_is_an_alert_with_its_cause(found, file, name):
    operation, parameter, words = ALERTS[file, name]
    alerts = found(file, name)["alerts"]
    assert {alert["operation"] for alert in alerts} == {operation}
    assert parameter in {alert["parameter"] for alert in alerts}
    assert words in alerts[0]["message"].replace("(0.49", "(0.5")


@pytest.mark.parametrize(("file", "name"), SUSPICIONS)
def test_an_edit_by_the_script_is_a_suspicion(found, file, name):
    code, words = SUSPICIONS[file, name]
    result = found(file, name)
    suspicions = [each for each in result["notices"] if each["code"] != "unchecked"]
    assert not result["alerts"] and {each["code"] for each in suspicions} == {code}
    assert words in suspicions[0]["text"].replace("(0.49", "(0.5")


@pytest.mark.parametrize(("file", "name"), GAPS)
def test_what_could_not_be_checked_is_said(found, file, name):
    result = found(file, name)
    assert not result["alerts"] and {each["code"] for each in result["notices"]} == {"unchecked"}
    assert any(GAPS[file, name] in each["text"] for each in result["notices"])


@pytest.mark.parametrize("dead", [0, 1])
def test_a_rank_that_dies_inside_a_check_ends_the_other_as_it_would_anyway(tmp_path, dead):
    """Without a launcher, which would stop the survivor itself."""
    command = [sys.executable, HERE / "dying.py", tmp_path, str(dead)]
    children = [subprocess.Popen([*command, str(rank)], env=ENVIRONMENT, stderr=subprocess.PIPE) for rank in (0, 1)]
    try:
        errors = [child.communicate(timeout=240)[1].decode() for child in children]
    finally:
        for child in children:
            child.kill()
    assert (children[dead].returncode, children[1 - dead].returncode) == (9, 1)
    assert "in total\n" in errors[1 - dead]  # the job's own all-reduce has raised


@pytest.mark.parametrize(
    ("file", "name", "is_part"),
    [("zero", "stage1", True), ("zero", "no_zero", False)],
)
def test_a_norm_of_one_ranks_part_is_said_to_be_that(found, file, name, is_part):
    assert ("whole_norm" in found(file, name)["examined"]) == is_part


def test_groups_that_train_apart_are_not_added_up(found):
    result = found("four_ranks", "two_models")
    assert not result["alerts"] and not result["notices"] and "shared by all ranks" in result["examined"]["applied"]
