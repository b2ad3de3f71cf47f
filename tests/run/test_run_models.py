"""What `gradwatch run` takes for one run, and loops without an optimizer."""

import pytest
from scripts import IN_STEM, PYTHON, alerted, run, totals


def prefixed(prefix):
    return {(f"{prefix}.{name}", operation) for name, operation in IN_STEM}


@pytest.mark.parametrize(
    "body",
    [
        "models = [Net(number == 1, 4 + number) for number in range(3)]\nfor model in models: train(model, steps=6)",
        "train(Net(width=3))\ntrain(Net(True))\ntrain(Net(width=5))",
        "a = Net(); first = adam(a); step(a, first)\n"
        "b = Net(True); second = adam(b); step(b, second)\n"
        "c = Net(); third = adam(c); step(c, third)",
    ],
    ids=["loop", "calls", "all alive"],
)
def test_each_model_of_a_sweep_has_its_own_result(body):
    done = run(body)
    results = {
        name: (each["coverage"], bool(each["alert_count"]), each["suspicions"]) for name, each in totals().items()
    }
    assert results == {"logs": (1, False, []), "logs/run-2": (1, True, []), "logs/run-3": (1, False, [])}, done.stderr
    assert alerted("logs/run-2") == IN_STEM and done.stderr.count("gradwatch: Healthy") == 2


def test_each_pair_of_a_sweep_is_one_run():
    body = """
        for is_broken in (False, True):
            actor, critic = Net(), Net(is_broken)
            first = adam(actor)
            second = adam(critic)
            for _ in range(3):
                step(actor, first), step(critic, second)
    """
    done = run(body)
    assert [bool(each["alert_count"]) for each in totals().values()] == [False, True], done.stderr
    assert alerted("logs/run-2") == prefixed("critic")


def test_a_late_critic_and_a_new_optimizer_join_the_run():
    body = """
        actor = Net()
        train(actor)
        first = adam(actor)
        step(actor, first)
        critic = Net(True, width=5)
        second = adam(critic)
        for _ in range(4):
            step(actor, first), step(critic, second)
    """
    done = run(body, "--every-n-steps", "1", "train.py")
    assert list(totals()) == ["logs"] and alerted() == prefixed("critic"), done.stderr


def test_an_optimizer_that_never_trains_leaves_no_run():
    done = run("adam(Net())\ntrain(Net(True))\nloaded = adam(Net())")
    assert list(totals()) == ["logs"] and alerted() == IN_STEM, done.stderr


def test_an_unpickled_optimizer_is_found():
    body = """
        if len(sys.argv) > 1:
            model = Net(True)
            torch.save((model, adam(model)), "both.pt")
        model, optimizer = torch.load("both.pt", weights_only=False)
        for _ in range(3):
            step(model, optimizer)
    """
    run(body, "train.py", "save", command=PYTHON)
    done = run(body, cold=True)
    assert alerted() == IN_STEM, done.stderr


@pytest.mark.parametrize(("outer", "folders"), [("adam(model)", 1), ("None", 10)])
def test_a_new_model_at_every_step_is_no_sweep(outer, folders):
    body = f"""
        import copy
        model = Net()
        outer = {outer}
        for _ in range(40):
            learner = copy.deepcopy(model)
            step(learner, torch.optim.SGD(learner.parameters(), 0.1))
            if outer:
                step(model, outer)
    """
    done = run(body)
    assert len(totals()) == folders and done.stderr.count("gradwatch: Healthy") == folders, done.stderr
    assert not any(each["suspicions"] for each in totals().values())


BY_HAND = {
    "module": """
        model = Net()
        for x in torch.randn(6, 16, 4):
            model.zero_grad()
            model(x).backward()
            for each in model.parameters():
                each.data -= 0.1 * each.grad
        print(model(x).item())
    """,
    "idle optimizer": """
        model = Net()
        optimizer = adam(model)
        for x in torch.randn(12, 16, 4):
            optimizer.zero_grad()
            model(x).backward()
            for each in model.parameters():
                each.data -= 0.1 * each.grad
        print(model(x).item())
    """,
    "accumulation": """
        model = Net()
        for number, x in enumerate(torch.randn(12, 16, 4)):
            (model(x) / 3).backward()
            if number % 3 == 2:
                for each in model.parameters():
                    each.data = each.data - 0.1 * each.grad
                model.zero_grad(set_to_none=False)
        print(model(x).item())
    """,
    "autograd.grad": """
        model = Net()
        for x in torch.randn(6, 16, 4):
            for each, gradient in zip(model.parameters(), torch.autograd.grad(model(x), model.parameters())):
                each.data -= 0.1 * gradient
        print(model(x).item(), [each.grad for each in model.parameters()])
    """,
    "tensors": """
        stem = torch.randn(4, 8, requires_grad=True)
        for x in torch.randn(6, 16, 4):
            Tanh.apply(x @ stem, "broken" in sys.argv).square().mean().backward()
            with torch.no_grad():
                stem -= 0.1 * stem.grad
                stem.grad.zero_()
        print(stem.sum().item())
    """,
}


@pytest.mark.parametrize("loop", BY_HAND)
def test_weights_that_are_updated_by_hand(loop):
    done = run(BY_HAND[loop])
    assert done.stdout == run(BY_HAND[loop], command=PYTHON).stdout and "gradwatch: Healthy" in done.stderr, done.stderr
    assert [each["suspicions"] for each in totals().values()] == [[]], done.stderr
    done = run(BY_HAND[loop], "--steps", "2", "train.py", "broken")
    assert done.returncode == 1, done.stderr
    assert {name.partition(".")[0] for each in totals() for name, _ in alerted(each)} == {"stem"}


DESCEND = """
def descend(model):
    model.zero_grad()
    model(torch.randn(16, 4)).backward()
    for each in model.parameters():
        each.data -= 0.1 * each.grad
"""


def test_a_second_model_that_is_updated_by_hand():
    body = "actor, critic = Net(), Net(True)\nfor _ in range(8):\n    descend(actor)\n    descend(critic)"
    done = run(DESCEND + body)
    assert list(totals()) == ["logs"] and alerted() >= prefixed("critic"), done.stderr


def test_a_sweep_by_hand():
    done = run(DESCEND + "for model in (Net(), Net(True)):\n    for _ in range(6): descend(model)")
    assert [bool(each["alert_count"]) for each in totals().values()] == [False, True], done.stderr


def test_backward_passes_before_training_are_no_run():
    body = """
        model = Net()
        for x in torch.randn(5, 16, 4):
            model(x).backward()
        train(model, steps=10**9)
    """
    done = run(body, "--steps", "2", "train.py")
    assert done.returncode == 0 and [each["steps"] for each in totals().values()] == [2], done.stderr


def test_an_optimizer_that_moves_the_weights_between_passes_is_no_loop_by_hand():
    body = """
        model = Net()
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1)
        x = torch.randn(16, 4)
        def closure():
            optimizer.zero_grad()
            loss = model(x)
            loss.backward()
            return loss
        optimizer.step(closure), optimizer.step(closure)
    """
    done = run(body)
    assert [each["steps"] for each in totals().values()] == [2], done.stderr
