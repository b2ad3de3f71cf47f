"""The user's modes, hooks and counters see the same with gradwatch as without, and find torch as they left it."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from loops import assert_healthy
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import gradwatch
from gradwatch._torch import private
from gradwatch._torch.capture.intercept import Listener, unheard


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3 + torch.zeros(())

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 6)
        self.block = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Dropout(0.1))

    def forward(self, x):
        hidden = checkpoint(self.block, Cube.apply(self.first(x)), use_reentrant=True)
        return checkpoint(self.block, hidden, use_reentrant=True).sin().mean()


class FunctionLog(TorchFunctionMode):
    def __init__(self, log):
        self.log = log

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.log.append(func)
        return func(*args, **kwargs or {})


class DispatchLog(private.TorchDispatchMode):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.log.append(func)
        return func(*args, **kwargs or {})


OBSERVERS = {
    "function mode": FunctionLog,
    "dispatch mode": DispatchLog,
    "saved tensors": lambda log: torch.autograd.graph.saved_tensors_hooks(
        lambda saved: log.append(saved.shape) or saved.detach(), lambda saved: log.append(None) or saved
    ),
    "module hook": lambda log: nn.modules.module.register_module_forward_hook(lambda m, *_: log.append(type(m))),
    "optimizer hook": lambda log: register_optimizer_step_post_hook(lambda each, *_: log.append(type(each))),
}


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(5, 4)).backward()
    optimizer.step()


def trained():
    model = Net()
    return model, torch.optim.SGD(model.parameters(), 0.01)


@pytest.mark.parametrize("observer", OBSERVERS.values(), ids=OBSERVERS)
def test_an_observer_sees_only_the_training(observer):
    expected, seen = [], []
    model, optimizer = trained()
    with observer(expected):
        step(model, optimizer)
    model, optimizer = trained()
    with gradwatch.watch(model, optimizer) as watch, observer(seen):
        step(model, optimizer)
    assert seen == expected != []
    assert_healthy(watch)


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("name", ["saved tensors", "module hook", "function mode"])
def test_an_observer_sees_no_eager_run_of_compiled_code(name):
    def observe(watched):
        torch.compiler.reset()
        model, log = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
        compiled = torch.compile(lambda x: model(x).sum(), backend="aot_eager")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with gradwatch.watch(model, optimizer) if watched else contextlib.nullcontext() as watch:
            with OBSERVERS[name](log):
                compiled(torch.randn(5, 4)).backward()
            optimizer.step()
        return log, watch

    seen, watch = observe(True)
    assert seen == observe(False)[0]
    assert_healthy(watch)


def test_a_global_hook_still_sees_other_threads():
    log, layer = [], nn.Identity()
    with OBSERVERS["module hook"](log), unheard(), ThreadPoolExecutor(1) as pool:
        layer(None)
        pool.submit(layer, None).result()
    assert log == [nn.Identity]


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
def test_anomaly_detection_is_off_only_for_own_work():
    x = torch.zeros(1, requires_grad=True)
    with torch.autograd.detect_anomaly():
        with unheard():
            (x.sqrt() * 0).backward()
        with pytest.raises(RuntimeError, match="nan"):
            (x.sqrt() * 0).backward()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_the_default_dtype_does_not_reach_the_checks(dtype):
    model, optimizer = trained()
    torch.set_default_dtype(dtype)
    try:
        with gradwatch.watch(model, optimizer) as watch:
            model(torch.randn(5, 4, dtype=torch.float32)).backward()
            optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_healthy(watch)


def test_the_default_device_does_not_reach_the_checks():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()), torch.randn(5, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradwatch.watch(model, optimizer) as watch, torch.device("meta"):
        model(x).square().mean().backward()
        optimizer.step()
    assert_healthy(watch)


def test_a_kernel_runs_again_with_its_default_device():
    modes = []

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            modes.append(torch.empty(0).device.type)
            return torch.from_numpy(2 * x.detach().numpy())

        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    model, x = nn.Linear(4, 4), torch.randn(5, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradwatch.watch(model, optimizer) as watch:
        with torch.device("meta"):
            loss = Doubled.apply(model(x)).square().mean()
        loss.backward()
        optimizer.step()
    assert len(modes) > 1 and set(modes) == {"meta"}
    assert_healthy(watch)


@contextlib.contextmanager
def default_device():
    torch.set_default_device("cpu")
    yield
    torch.set_default_device(None)


MODES = {
    "device": lambda: torch.device("cpu"),
    "default device": default_device,
    "function": lambda: FunctionLog([]),
    "dispatch": lambda: DispatchLog([]),
}


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize(("enters", "leaves"), [(0, 2), (0, 5), (1, 2), (1, 3), (2, 5), (3, 4)])
def test_a_mode_may_open_and_close_anywhere(mode, enters, leaves):
    model, optimizer = trained()
    with contextlib.ExitStack() as watching, contextlib.ExitStack() as modes:
        stages = [
            lambda: watching.enter_context(gradwatch.watch(model, optimizer, every_n_steps=1)),
            *[lambda: step(model, optimizer)] * 3,
            watching.close,
        ]
        for number, stage in enumerate(stages):
            if number == enters:
                modes.enter_context(mode())
            if number == leaves:
                modes.close()
                assert all(isinstance(each, Listener) for each in private.function_modes())
            stage()
    assert private.function_modes() == private.dispatch_modes() == []


def test_a_default_device_inside_a_device_block_leaves_nothing_behind():
    listener = Listener()
    listener.open()
    with torch.device("meta"), default_device():
        pass
    stack = private.function_modes()
    listener.close()
    assert stack == [listener]


def test_a_listener_that_opens_or_closes_in_own_work_stays_so():
    first, second = Listener(), Listener()
    first.open()
    with FunctionLog([]) as users:
        with unheard():
            first.close()
            second.open()
        assert private.function_modes() == [second, users]
    second.close()
    assert private.function_modes() == []


def test_a_listener_that_opens_inside_a_handler_leaves_the_default_device_at_the_bottom():
    class Opening(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            listener.open()

    listener, tensor = Listener(), torch.ones(1).as_subclass(Opening)
    with default_device():
        torch.sin(tensor)
        assert private.function_modes() == [private.default_device_mode(), listener]
    listener.close()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_listener_that_another_thread_has_closed_leaves_the_fast_path_alone():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    tokens, padding = torch.randn(1, 3, 4), torch.tensor([[False, False, True]])
    listener = Listener()
    listener.open()
    closer = threading.Thread(target=listener.close)
    closer.start()
    closer.join()
    with torch.no_grad():
        encoded = encoder(tokens, src_key_padding_mask=padding)
    assert private.function_modes() == [] and not encoded[0, 2].any()  # only the fast path leaves padding zero
