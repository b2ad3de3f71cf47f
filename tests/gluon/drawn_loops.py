"""Gluon training loops drawn from a seed, and a clock that only their steps and checks move."""

import contextlib
import random
from dataclasses import dataclass

import mxnet as mx
from gluon_loops import weights
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import gradwatch

STEPS = 48
STEP_SECONDS = 2.0
WIDTH = 4
OPTIMIZERS = ("sgd", "nag", "adam", "adamax", "rmsprop", "adagrad", "adadelta")


@dataclass(frozen=True)
class Loop:
    seed: int
    optimizer: str
    tasks: int
    """Heads that take turns."""
    branch_period: int
    branch_start: int
    branch_has_weights: bool
    critic_period: int | None
    """A second net with its own Trainer, which is frozen for the first net's turn."""
    thaw: int
    micro_batches: int
    hybridizes: bool
    through_forward: bool
    validation_period: int | None
    rollout: int
    failures: dict[int, str]
    """By step, where it fails before it is tried again."""
    resume: int | None
    site: str
    """Where a wrong backward can be planted."""


def draw(seed):
    choose = random.Random(seed)
    tasks = choose.choice([1, 1, 2, 3])
    critic_period = choose.choice([None, None, 1, 3])
    sites = ["trunk", "branch", "branch", f"head {choose.randrange(tasks)}"]
    if critic_period:
        sites.append("critic")
    return Loop(
        seed=seed,
        optimizer=choose.choice(OPTIMIZERS),
        tasks=tasks,
        branch_period=choose.randint(1, 5),
        branch_start=choose.choice([0, choose.randint(1, 24)]),
        branch_has_weights=choose.random() < 0.5,
        critic_period=critic_period,
        thaw=choose.choice([0, choose.randint(1, 36)]),
        micro_batches=choose.choice([1, 1, 1, 2]),
        hybridizes=choose.random() < 0.4,
        through_forward=choose.random() < 0.5,
        validation_period=choose.choice([None, 1, 7]),
        rollout=choose.choice([0, 0, 12]),
        failures={
            choose.randrange(choose.choice([3, STEPS])): choose.choice(["forward", "backward", "update"])
            for _ in range(choose.randrange(4))
        },
        resume=choose.choice([None, choose.randint(1, 20)]),
        site=choose.choice(sites),
    )


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class Sine(autograd.Function):
    def __init__(self, is_wrong):
        super().__init__()
        self.sign = -1 if is_wrong else 1

    def forward(self, x):
        self.save_for_backward(x)
        return x.sin()

    def backward(self, gradient):
        return self.sign * gradient * self.saved_tensors[0].cos()


class BadBatch(Exception):
    pass


def dense(name):
    return nn.Dense(WIDTH, "tanh", in_units=WIDTH, prefix=f"{name}_")


class Job:
    def __init__(self, loop, is_wrong=False, clock=None):
        """With a clock it is watched."""
        mx.random.seed(loop.seed)
        self.loop = loop
        self.clock = clock
        self.is_wrong = is_wrong
        self.trunk = nn.HybridSequential()
        self.trunk.add(dense("trunk"), nn.Dropout(0.25))
        self.heads = [dense(f"head{number}") for number in range(loop.tasks)]
        self.branch = dense("branch")
        self.critic = dense("critic")
        self.net = nn.Sequential()
        self.net.add(self.trunk, *self.heads)
        if loop.branch_has_weights:
            self.net.add(self.branch)
        self.nets = [self.net, self.critic] if loop.critic_period else [self.net]
        for net in self.nets:
            net.initialize(mx.init.Xavier())
        self.trunk.hybridize(loop.hybridizes)
        self.request = "add" if loop.micro_batches > 1 else "write"
        self.net.collect_params().setattr("grad_req", self.request)
        self.trainers = []
        self.watches = []

    def train(self):
        """Returns the weights, and the next random number."""
        resume = self.loop.resume or STEPS
        self.attempt(range(resume))
        if resume < STEPS:
            self.attempt(range(resume, STEPS))
        return [weights(net) for net in self.nets], nd.random.uniform().asscalar()

    def attempt(self, steps):
        earlier = self.trainers
        self.trainers = [
            gluon.Trainer(net.collect_params(), self.loop.optimizer, {"learning_rate": 0.01}) for net in self.nets
        ]
        for old, new in zip(earlier, self.trainers, strict=False):
            old.save_states("states")
            new.load_states("states")
        with contextlib.ExitStack() as stack:
            if self.clock:
                states = [watch.state_dict() for watch in self.watches]
                self.watches = [
                    stack.enter_context(gradwatch.watch(net, trainer, log_dir=f"log/{number}"))
                    for number, (net, trainer) in enumerate(zip(self.nets, self.trainers, strict=True))
                ]
                for watch, state in zip(self.watches, states, strict=False):
                    watch.load_state_dict(state)
            for step in steps:
                if not self.alerts:
                    self.step(step)

    @property
    def alerts(self):
        return [alert for watch in self.watches for alert in watch.alerts]

    def step(self, step):
        loop = self.loop
        if self.clock:
            self.clock.now += STEP_SECONDS
        self.set_trainable(self.trunk, step >= loop.thaw, self.request)
        self.set_trainable(self.branch, step >= loop.branch_start, self.request)
        self.roll_out()
        if loop.critic_period and step % loop.critic_period == 0:
            self.critic_turn()
        failure = loop.failures.get(step)
        try:
            self.net_turn(step, failure)
        except BadBatch:
            self.net.collect_params().zero_grad()
            self.net_turn(step, None)
        if loop.validation_period and step % loop.validation_period == 0:
            self.loss(step, nd.random.normal(shape=(5, WIDTH))).wait_to_read()

    def set_trainable(self, block, is_trainable, request):
        block.collect_params().setattr("grad_req", request if is_trainable else "null")

    def sine(self, site, x):
        """Hand-written at one site only, since testing it takes most of a check's time."""
        return Sine(self.is_wrong)(x) if site == self.loop.site else x.sin()

    def roll_out(self):
        state = nd.ones((1, WIDTH))
        for number in range(self.loop.rollout):
            with autograd.record() if number % 2 else autograd.pause():
                state = self.heads[0](state.detach())

    def critic_turn(self):
        self.set_trainable(self.critic, True, "write")
        fake = self.trunk(nd.random.normal(shape=(8, WIDTH)))
        with autograd.record():
            loss = (self.sine("critic", self.critic(fake)) - 1).square().mean()
        loss.backward()
        self.trainers[1].step(1)
        self.set_trainable(self.critic, False, "write")

    def net_turn(self, step, failure):
        for _ in range(self.loop.micro_batches):
            batch = nd.random.normal(shape=(8, WIDTH))
            with autograd.record():
                if self.watches and self.loop.through_forward:
                    loss = self.watches[0].forward(lambda _, batch: self.loss(step, batch, failure), batch)
                else:
                    loss = self.loss(step, batch, failure)
            loss.backward()
            if failure == "backward":
                raise BadBatch
        try:
            self.trainers[0].step(self.loop.micro_batches, ignore_stale_grad=failure != "update")
        except UserWarning:  # a head had no turn
            self.trainers[0].step(self.loop.micro_batches, ignore_stale_grad=True)
        if self.request == "add":
            self.net.collect_params().zero_grad()

    def loss(self, step, batch, failure=None):
        loop = self.loop
        features = self.trunk(batch)
        if step >= loop.thaw:
            features = self.sine("trunk", features)
        if failure == "forward":
            raise BadBatch
        task = step % loop.tasks
        outputs = self.sine(f"head {task}", self.heads[task](features))
        if step >= loop.branch_start and (step - loop.branch_start) % loop.branch_period == 0:
            outputs = self.branch(outputs) if loop.branch_has_weights else outputs
            outputs = self.sine("branch", outputs)
        if loop.critic_period:
            outputs = outputs + self.critic(outputs)
        return (outputs - batch).square().mean()
