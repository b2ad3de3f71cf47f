"""`gradwatch run` follows the processes that a script starts, and leaves alone those that do not train."""

import os
from pathlib import Path

import logs
import pytest
from scripts import GRADWATCH, IN_STEM, alerted, run, totals
from torch_cases import TORCHRUN


def outcomes():
    return sorted((each["finished"], each["steps"], bool(each["alert_count"])) for each in totals().values())


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_gets_a_run_beside_its_parents(method):
    body = f"""
        import multiprocessing
        def work():
            train(Net(is_broken=True), steps=2)
            raise KeyError
        if __name__ == "__main__":
            model = Net()
            optimizer = adam(model)
            step(model, optimizer)
            child = multiprocessing.get_context("{method}").Process(target=work)
            child.start()
            child.join()
            step(model, optimizer), step(model, optimizer)
    """
    done = run(body)
    assert outcomes() == [(True, 2, True), (True, 3, False)], done.stderr
    assert totals()["logs/run-2"]["crash"] and alerted("logs/run-2") == IN_STEM
    assert "logs/gradwatch: Healthy" in done.stderr and "logs/run-2/gradwatch: " in done.stderr


def test_a_pool_that_terminates_its_workers():
    body = """
        import multiprocessing
        def work(is_broken):
            train(Net(is_broken))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(work, [False, True])
    """
    done = run(body)
    assert outcomes() == [(True, 3, False), (True, 3, True)], done.stderr


def test_lightning_on_two_devices():
    body = """
        import pytorch_lightning as pl
        class Module(Net, pl.LightningModule):
            def training_step(self, x):
                self.is_broken = self.global_rank == 1
                return self(x)
            def configure_optimizers(self):
                return adam(self)
        trainer = pl.Trainer(max_epochs=1, accelerator="cpu", devices=2)
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(96, 4), 16))
    """
    done = run(body)
    assert done.returncode == 0 and outcomes() == [(True, 3, True)] and alerted() == IN_STEM, done.stderr
    assert {line["rank"] for line in logs.alert_lines(Path("logs"))} == {1}


@pytest.mark.parametrize("command", [[*TORCHRUN, *GRADWATCH[1:]], [*GRADWATCH, *TORCHRUN[1:]]], ids=["in", "around"])
def test_with_torchrun(command):
    body = """
        torch.distributed.init_process_group("gloo")
        train(nn.parallel.DistributedDataParallel(Net(is_broken=torch.distributed.get_rank() == 1)))
        torch.distributed.destroy_process_group()
    """
    done = run(body, command=command)
    assert done.returncode == 0 and alerted() == IN_STEM and "nothing was checked" not in done.stderr, done.stderr
    assert {line["rank"] for line in logs.alert_lines(Path("logs"))} == {1}


def test_a_child_that_does_not_train_is_left_as_it_was(monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MARK = 'the site ran'")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    body = """
        import subprocess, sys
        code = "import sys; print(sys.path, sys.modules['sitecustomize'].MARK, 'numpy' in sys.modules, flush=True)"
        subprocess.run([sys.executable, "-c", code], check=True)
        code = "import sys, torch; print({'torch._dynamo', 'gradwatch._torch'} & set(sys.modules))"
        subprocess.run([sys.executable, "-c", code], check=True)
    """
    done = run(body, start="")
    assert done.stdout == run(body, command=GRADWATCH[:1], start="").stdout and "the site ran False" in done.stdout
    assert len(done.stderr.splitlines()) == 1


def test_a_loaders_workers_may_take_gradients():
    body = """
        def refine(rows):
            x = torch.stack(rows).requires_grad_()
            optimizer = torch.optim.SGD([x])
            x.square().sum().backward()
            optimizer.step()
            return x.detach()
        model = Net()
        optimizer = adam(model)
        for x in torch.utils.data.DataLoader(torch.randn(48, 4), 16, num_workers=1, collate_fn=refine):
            step(model, optimizer)
    """
    done = run(body)
    assert outcomes() == [(True, 3, False)], done.stderr
