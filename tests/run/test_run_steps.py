"""`gradwatch run --steps`, on scripts that would never end."""

import re
import subprocess
import textwrap
from pathlib import Path

import pytest
from scripts import GRADWATCH, IN_STEM, START, alerted, run, totals
from torch_cases import TORCHRUN

STEPS = ["--steps", "3", "train.py"]


@pytest.mark.parametrize(("state", "status"), [("healthy", 0), ("broken", 1)])
def test_it_ends_a_script_that_catches_everything(state, status):
    body = """
        import atexit, signal, subprocess
        atexit.register(open, "saved", "w")
        signal.signal(signal.SIGTERM, lambda *_: open("saved", "w"))
        helper = subprocess.Popen(["sleep", "1000"])  # it would hold the pipes open
        model = Net()
        optimizer = adam(model)
        while True:
            try:
                for x in torch.utils.data.DataLoader(torch.randn(640, 4), 16, num_workers=2):
                    print("update")
                    step(model, optimizer)
            except BaseException:
                open("saved", "w")
    """
    done = run(body, *STEPS, state, cold=True)
    assert (done.returncode, done.stdout) == (status, "update\n" * 3), done.stderr
    assert "3 of 3 steps checked" in done.stderr and "Traceback" not in done.stderr
    assert not Path("saved").exists()


@pytest.mark.parametrize(("period", "turns"), [(7, 3), (25, 4)])
def test_it_waits_for_an_optimizer_that_steps_rarely(period, turns):
    body = f"""
        actor, critic = Net(), Net(is_broken=True, width=5)
        often, rarely = adam(actor), adam(critic)
        for number in range(1, 10**9):
            step(actor, often)
            if number % {period} == 0:
                print("critic")
                step(critic, rarely)
    """
    done = run(body, *STEPS)
    assert done.returncode == 1 and 3 <= done.stdout.count("critic") <= turns, done.stderr
    assert alerted() == {(f"critic.{name}", operation) for name, operation in IN_STEM}


def test_updates_that_a_loss_scaler_skips_do_not_count():
    body = """
        model = Net()
        optimizer = adam(model)
        scaler = torch.GradScaler("cpu", init_scale=2.0**22)
        while True:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(16, 4))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    done = run(body, *STEPS)
    assert done.returncode == 0 and totals()["logs"]["overflows"] > 3, done.stderr
    assert totals()["logs"]["checked_steps"] == 3


def test_it_gives_up_on_an_optimizer_that_never_steps_and_says_so():
    body = """
        model, spare = Net(), Net()
        optimizer, unused = adam(model), torch.optim.SGD(spare.parameters())
        while True:
            step(model, optimizer)
    """
    done = run(body, *STEPS)
    assert done.returncode == 0 and "ended before the script's SGD had stepped" in done.stderr, done.stderr
    assert totals()["logs"]["checked_steps"] < totals()["logs"]["steps"] / 2


@pytest.mark.parametrize(
    "body",
    [
        "while True: model(torch.randn(2, 4)).backward()",
        "model.head.bias.grad = torch.ones(1)\nwhile True: optimizer.step()",
        "step(model, optimizer)\n1 / 0",
        "",
    ],
    ids=["no update", "no backward pass", "crash", "no training"],
)
def test_too_little_is_no_all_clear(body):
    done = run(f"model = Net()\noptimizer = adam(model)\n{body}", *STEPS)
    assert done.returncode == 3 and "Healthy" not in done.stderr, done.stderr


def test_a_script_that_ends_by_itself_gets_the_reports_status():
    assert run("train(Net(), steps=2)", *STEPS, "broken").returncode == 1


def test_a_long_wait_has_a_progress_line():
    body = """
        import time
        model = Net()
        optimizer = adam(model)
        step(model, optimizer)
        time.sleep(1000)
    """
    Path("train.py").write_text(START + textwrap.dedent(body))
    with subprocess.Popen([*GRADWATCH, *STEPS], stderr=subprocess.PIPE, text=True) as process:
        line = next(each for each in process.stderr if "updates checked" in each)
        process.kill()
    assert re.fullmatch(r"gradwatch: [01] of 3 updates checked after \d+ s\n", line)


def test_under_torchrun():
    body = """
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(Net())
        torch.manual_seed(torch.distributed.get_rank())
        train(model, steps=10**9)
    """
    done = run(body, *STEPS, command=[*TORCHRUN, *GRADWATCH[1:]])
    assert done.returncode == 0 and done.stderr.count("Healthy") == 1, done.stderr
    assert totals()["logs"]["checked_steps"] == 3


def test_in_spawned_ranks():
    body = """
        def work(rank, store):
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
            train(nn.parallel.DistributedDataParallel(Net(is_broken=rank == 1)), steps=10**9)
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, [f"file://{os.getcwd()}/store"], nprocs=2)
    """
    done = run(body, *STEPS)
    assert done.returncode == 1 and "Traceback" not in done.stderr and alerted() == IN_STEM, done.stderr
    assert [each["checked_steps"] for each in totals().values()] == [3]
