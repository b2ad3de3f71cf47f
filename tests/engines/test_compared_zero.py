"""`gradwatch compare` of one process against DeepSpeed on two ranks. This file is also the ranks' script."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from jobs import STEPS, Speller, loss_of, rows

import gradwatch

STAGES = (2, 3)


def in_two_groups(model):
    groups = [{"params": [each for each in model.parameters() if each.dim() == rank]} for rank in (1, 2)]
    groups[0]["weight_decay"] = 0.0
    return torch.optim.AdamW(groups, 1e-2)


def test_zero_is_the_same_training_as_one_process(tmp_path):
    from torch_cases import TORCHRUN

    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run([*TORCHRUN, __file__, tmp_path], env=environment, timeout=400, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    model = Speller()
    optimizer = in_two_groups(model)
    with gradwatch.watch(model, optimizer, log_dir="one"):
        for step in range(STEPS):
            optimizer.zero_grad()
            words, targets = map(torch.cat, zip(*(rows(step, part) for part in range(4)), strict=True))
            loss_of(model(words), targets).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
    for stage in STAGES:
        result = gradwatch.compare("one", tmp_path / str(stage))
        assert result.verdict == "same" and not result.remarks, result
        assert sum(each.stage == "update" for each in result.places) == STEPS * len(list(model.parameters()))


if __name__ == "__main__":
    from zero import config, deepspeed

    deepspeed.init_distributed("gloo")
    for stage in STAGES:
        model = Speller()
        engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=in_two_groups(model), config=config(stage))
        with gradwatch.watch(engine, optimizer, log_dir=Path(sys.argv[1], str(stage)), every_n_steps=99):
            for step in range(STEPS):
                for part in range(2):
                    words, targets = rows(step, 2 * part + torch.distributed.get_rank())
                    engine.backward(loss_of(engine(words), targets))
                    engine.step()
