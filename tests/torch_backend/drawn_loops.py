"""Training loops drawn from a seed, with the irregular habits of real ones."""

import contextlib
import random
import sys
from dataclasses import dataclass, field

import torch
from torch import nn, optim

import gradwatch

STEPS = 48
OPTIMIZERS = {
    "sgd": lambda parameters: optim.SGD(parameters, 0.02),
    "nesterov": lambda parameters: optim.SGD(parameters, 0.01, 0.8, nesterov=True, foreach=True),
    "adam": lambda parameters: optim.Adam(parameters, 0.003),
    "fused": lambda parameters: optim.AdamW(parameters, 0.003, fused=True),
    "rmsprop": lambda parameters: optim.RMSprop(parameters, 0.001),
}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0].cos()


class Hiccup(Exception):
    pass


@dataclass
class Task:
    """One net, trained on the steps that it `runs` on."""

    period: int
    phase: int
    start: int
    optimizer: str | None
    """None if it shares the first task's."""
    micro_batches: int
    update: str
    zeroing: str
    to_none: bool
    clips: bool
    branch: int | None
    """A further term of the loss comes on each of this many of its turns."""
    feeds_first: bool
    """Its loss passes through the first net, as an actor's does through its critic."""

    def runs(self, step):
        return step >= self.start and step % self.period == self.phase


@dataclass
class Plan:
    tasks: list[Task]
    freezes_others: bool
    between: dict[int, str] = field(default_factory=dict)
    hiccups: dict[int, str] = field(default_factory=dict)
    overflows: set[int] = field(default_factory=set)
    resume: tuple[int, int] | None = None
    """At which step, and what gradwatch's count has reached by then."""
    names_all: bool = True
    """Whether `watch` is given every optimizer, or must find the others."""
    fault: tuple[int, str] = (0, "main")


def draw(seed):
    draws = random.Random(seed)
    tasks = [_draw_task(draws, is_first=not number) for number in range(draws.choice([1, 2, 2, 3]))]
    plan = Plan(tasks, freezes_others=draws.random() < 0.4, names_all=draws.random() < 0.7)

    def some_steps(most):
        return [draws.choice([0, 1, 2, draws.randrange(STEPS)]) for _ in range(draws.randint(0, most))]

    plan.between = {step: draws.choice(["validate", "forget_no_grad", "rollout", "replace"]) for step in some_steps(4)}
    plan.hiccups = {step: draws.choice(["forward", "backward", "step"]) for step in some_steps(2)}
    plan.overflows = set(some_steps(3))
    if draws.random() < 0.3:
        plan.resume = draws.randrange(1, STEPS), draws.choice([0, 50_000])
    faulty = draws.randrange(len(tasks))
    plan.fault = faulty, draws.choice(["main", "branch"]) if tasks[faulty].branch else "main"
    return plan


def _draw_task(draws, is_first):
    period = draws.choice([1, 1, 2] if is_first else [1, 1, 2, 3, 5, 7])
    return Task(
        period=period,
        phase=draws.randrange(period),
        start=0 if is_first else draws.choice([0, 0, 3, 11]),
        optimizer=draws.choice([*OPTIMIZERS, *([] if is_first else [None, None])]),
        micro_batches=draws.choice([1, 1, 2, 3]),
        update=draws.choice(["plain", "plain", "closure", "scaler", "own_scaler"]),
        zeroing=draws.choice(["first", "after_forward", "both_ends"]),
        to_none=draws.random() < 0.7,
        clips=draws.random() < 0.3,
        branch=draws.choice([None, None, 3, 4, 8]) if period < 3 else None,
        feeds_first=not is_first and draws.random() < 0.5,
    )


class Training:
    def __init__(self, plan, is_faulty=False, tick=lambda: None):
        torch.manual_seed(0)
        self.plan, self.is_faulty, self.tick = plan, is_faulty, tick
        self.model = nn.ModuleDict({f"net{index}": nn.Linear(4, 4) for index in range(len(plan.tasks))})
        self.nets = list(self.model.values())
        self.optimizers = []
        for task, net in zip(plan.tasks, self.nets, strict=True):
            if task.optimizer is None:
                self.optimizers[0].add_param_group({"params": list(net.parameters())})
            self.optimizers.append(
                OPTIMIZERS[task.optimizer](net.parameters()) if task.optimizer else self.optimizers[0]
            )
        self.scalers = [torch.GradScaler("cpu", enabled=task.update == "scaler") for task in plan.tasks]
        self.turns = [0] * len(plan.tasks)
        self.watches = []
        self.hiccup = None

    def run(self, **options):
        resume_at, count = self.plan.resume or (STEPS, 0)
        state = None
        for steps in filter(None, (range(resume_at), range(resume_at, STEPS))):
            named = list(dict.fromkeys(self.optimizers)) if self.plan.names_all else self.optimizers[0]
            with gradwatch.watch(self.model, named, **options) if options else contextlib.nullcontext() as watch:
                if watch:
                    self.watches.append(watch)
                    watch.load_state_dict(state and {**state, "step": state["step"] + count})
                for step in steps:
                    self.step(step)
                state = watch and watch.state_dict()
        return self

    def step(self, step):
        self.tick()
        if step in self.plan.between:
            getattr(self, self.plan.between[step])()
        self.hiccup = self.plan.hiccups.get(step)
        for index, task in enumerate(self.plan.tasks):
            if task.runs(step):
                self.turns[index] += 1
                for net in self.nets:
                    net.requires_grad_(net is self.nets[index] or not self.plan.freezes_others)
                try:
                    self.turn(index, task, step in self.plan.overflows)
                except Hiccup:
                    self.scalers[index] = torch.GradScaler("cpu", enabled=task.update == "scaler")
                    self.turn(index, task, overflows=False)

    def turn(self, index, task, overflows):
        optimizer, scaler = self.optimizers[index], self.scalers[index]
        if task.update == "own_scaler" and overflows:
            self.gradients(index, task, lambda loss: loss * torch.inf)
        if task.update == "closure":
            self.apply(optimizer, lambda: optimizer.step(lambda: self.gradients(index, task, scaler.scale)))
        else:
            factor = torch.inf if task.update == "scaler" and overflows else 1
            self.gradients(index, task, lambda loss: scaler.scale(loss) * factor)
            self.apply(optimizer, lambda: scaler.step(optimizer))
            scaler.update()
        if task.zeroing == "both_ends":
            optimizer.zero_grad(task.to_none)

    def gradients(self, index, task, scale):
        optimizer = self.optimizers[index]
        if task.zeroing != "after_forward":
            optimizer.zero_grad(task.to_none)
        for number in range(task.micro_batches):
            loss = self.loss(index, task) / task.micro_batches
            if task.zeroing == "after_forward" and not number:
                optimizer.zero_grad(task.to_none)
            scale(loss).backward()
        if task.clips:
            self.scalers[index].unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.nets[index].parameters(), 0.5)

    def loss(self, index, task):
        hidden = self.nets[index](torch.randn(16, 4))
        self.maybe_fail("forward")
        outputs = self.sine(hidden, index, "main")
        if self.hiccup == "backward":
            outputs.register_hook(lambda _: self.maybe_fail("backward"))
        loss = ((self.nets[0](outputs) if task.feeds_first else outputs) - 2).square().mean()
        if task.branch and self.turns[index] % task.branch == 0:
            loss = loss + self.sine(hidden, index, "branch").exp().mean()
        return loss

    def sine(self, x, *place):
        return Reversed.apply(x) if self.is_faulty and place == self.plan.fault else x.sin()

    def apply(self, optimizer, step):
        if self.hiccup != "step":
            return step()

        class Failing(list):
            """The optimizer runs out of memory as it goes through its groups."""

            def __iter__(groups):
                if sys._getframe(1).f_code.co_name == "step":
                    self.maybe_fail("step")
                return list.__iter__(groups)

        optimizer.param_groups = Failing(groups := optimizer.param_groups)
        try:
            return step()
        finally:
            optimizer.param_groups = groups

    def maybe_fail(self, place):
        if self.hiccup == place and not gradwatch.is_replaying():
            self.hiccup = None
            raise Hiccup

    def validate(self):
        with torch.no_grad():
            self.forget_no_grad()

    def forget_no_grad(self):
        for net in self.nets:
            net(torch.randn(3, 4)).tanh().sum().item()

    def rollout(self):
        state = torch.randn(1, 4)
        with torch.inference_mode():
            for _ in range(30):
                state = self.nets[-1](state).tanh()

    def replace(self):
        net, optimizer = self.nets[0], self.optimizers[0]
        old, net.bias = net.bias, nn.Parameter(net.bias.detach().clone(), net.bias.requires_grad)
        optimizer.param_groups[0]["params"][1] = net.bias
        optimizer.state[net.bias] = optimizer.state.pop(old, {})
