"""Pairs of real runs: the same up to rounding, or different at one known place."""

import copy
import inspect
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from compared_jobs import Mixer, Net, batches, cross_entropy, place_of, run, setting, unfused
from torch import nn

import gradwatch

compiled = partial(torch.compile, backend="aot_eager")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return run(log_dir=tmp_path_factory.mktemp("base"))


def in_bfloat16(model):
    model.bfloat16()


SAME = {
    "other kernels": {"edit": unfused},
    "autocast": {"autocast": torch.bfloat16},
    "bfloat16 weights": {"edit": in_bfloat16},
    "float64": {"edit": lambda model: model.double()},
    "a loss scaler": {"autocast": torch.float16, "scaler": torch.GradScaler("cpu", 256.0)},
    "a scaler and a fused optimizer": {
        "scaler": torch.GradScaler("cpu", 256.0),
        "optimizer": partial(torch.optim.AdamW, lr=1e-2, fused=True),
    },
    "interleaved micro-batches": {"split": lambda batch: [batch[1::2], batch[::2]]},
    "rows in another order": {"split": lambda batch: [batch.flip(0)]},
    "checkpointing": {"edit": setting("", reentrant=False)},
    "reentrant checkpointing": {"edit": setting("", reentrant=True)},
    "a compiled model": {"wrap": compiled},
    "a compiled loss": {"loss": compiled(cross_entropy)},
    "a compiled layer": {"edit": lambda model: model.layers[0].compile(backend="aot_eager")},
    "a constant in the loss": {"loss": lambda model, rows: cross_entropy(model, rows) + 1},
    "validation": {"before_update": torch.no_grad()(lambda model, *_: model(batches(1)[0, :, 1:]))},
}


@pytest.mark.parametrize("name", SAME)
def test_another_way_to_the_same_training(base, name):
    result = gradwatch.compare(base, run(**SAME[name]))
    assert result.verdict == "same", result
    assert {each.stage for each in result.places} >= {"weights", "data", "loss", "gradient", "update"}


def other_activation(model):
    model.layers[1].feed[1] = nn.ReLU()


def scale_gradients(model, optimizer, step):
    for each in model.parameters():
        each.grad *= 1.3


def halve_rate(model, optimizer, step):
    optimizer.param_groups[0]["lr"] = 1e-2 if step < 2 else 5e-3


def clamp(model, optimizer, step):
    if step == 1:
        model.head.weight.data.clamp_(-0.1, 0.1)


def no_decay_of_norms(parameters):
    parameters = list(parameters)
    groups = [{"params": [each for each in parameters if each.dim() == rank]} for rank in (1, 2)]
    groups[0]["weight_decay"] = 0.0
    return torch.optim.AdamW(groups, 1e-2)


DIFFERENT = {
    "an initializer": ({"edit": lambda model: nn.init.zeros_(model.head.bias)}, (0, "weights", "head.bias")),
    "other data": ({"data": batches(1)}, (0, "data", None)),
    "later data": ({"data": batches()[[0, 1, 3]]}, (2, "data", None)),
    "attention's scale": ({"edit": setting("layers.1.mixer", sharpness=4.0)}, (0, "forward", "layers.1.mixer")),
    "an activation": ({"edit": other_activation}, (0, "forward", "layers.1.feed.1")),
    "a summed loss": ({"loss": lambda model, rows: 8 * cross_entropy(model, rows)}, (0, "loss", None)),
    "a detach": ({"edit": setting("layers.1", cuts=True)}, (0, "gradient", "layers.1.mixer.out.bias")),
    "a frozen weight": ({"edit": lambda model: model.words.requires_grad_(False)}, (0, "gradient", "words.weight")),
    "a common factor": ({"before_update": scale_gradients}, (0, "gradient", None)),
    "a schedule": ({"before_update": halve_rate}, (2, "update", "words.weight")),
    "a clamp": ({"before_update": clamp}, (1, "weights", "head.weight")),
}


@pytest.mark.parametrize("name", DIFFERENT)
@pytest.mark.parametrize(
    "beside",
    [{}, {"autocast": torch.bfloat16}, {"split": lambda batch: batch.chunk(2)}],
    ids=["alone", "autocast", "split"],
)
def test_the_first_difference(base, name, beside):
    change, expected = DIFFERENT[name]
    result = gradwatch.compare(base, run(**change, **beside))
    assert result.verdict == "differs" and place_of(result) == expected, result


def test_a_small_change_is_placed_with_its_setting_first(base):
    def edit(model):
        model.layers[0].mixer.out.eval()
        model.layers[1].norm.eps = 1e-2

    result = gradwatch.compare(base, run(edit, split=lambda batch: batch.chunk(2)))
    assert place_of(result) == (0, "forward", "layers.1.norm")
    assert result.as_json()["settings"][0] == {"name": "eps of layers.1.norm", "a": 1e-5, "b": 1e-2}


def test_weight_decay_of_some_parameters(base):
    result = gradwatch.compare(base, run(optimizer=no_decay_of_norms))
    assert place_of(result) == (0, "update", "layers.0.norm.weight")
    assert result.settings[0].name.startswith("weight_decay of layers.0.norm.weight and")


def test_the_line_is_the_one_that_uses_the_wrong_value(base):
    result = gradwatch.compare(base, run(lambda model: (unfused(model), setting("layers.0.mixer", sharpness=2)(model))))
    lines, first = inspect.getsourcelines(Mixer.forward)
    numbers = [first + index for index, line in enumerate(lines) if "self.out(" in line]
    assert list(result.first.locations) == [f"{inspect.getfile(Mixer)}:{number}" for number in numbers]


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),  # it overwrites the gradients
        torch.optim.RMSprop,
        torch.optim.Adafactor,
        lambda parameters: torch.optim.Muon([each for each in parameters if each.dim() == 2]),
    ],
    ids=["nesterov", "rmsprop", "adafactor", "muon"],
)
def test_other_optimizers_magnify_no_rounding_into_a_difference(optimizer):
    result = gradwatch.compare(run(optimizer=optimizer), run(unfused, optimizer=optimizer))
    assert result.verdict == "same", result


def test_steps_that_16_bit_weights_lose_end_the_comparison():
    slow = partial(torch.optim.AdamW, lr=1e-5)
    result = gradwatch.compare(run(optimizer=slow), run(in_bfloat16, optimizer=slow))
    assert result.verdict == "same" and {each.step for each in result.places} == {0}
    assert "lose small steps" in result.notes[0]


def scaled_gradient(name, factor):
    """At the last step, where rounding has grown most."""

    def scale(model, optimizer, step):
        model.get_parameter(name).grad *= factor if step == 2 else 1

    return scale


def test_the_same_says_how_large_a_difference_could_hide(base):
    name = "layers.0.mixer.query.weight"  # it is measured by its neighbours, whose gradients are larger
    result = gradwatch.compare(base, run(autocast=torch.bfloat16, before_update=scaled_gradient(name, 0.69)))
    hidden = result.as_json()["could_hide"]["gradient"]
    assert result.verdict == "same" and (name in hidden["unseen"] or hidden["most"] > 0.31), result
    assert max(each.could_hide for each in result.places if (each.stage, each.name) == ("gradient", name)) > 0.31
    assert "could have passed as rounding" in result.explanation[0] and "bfloat16" in result.notes[-1]

    sharp = gradwatch.compare(base, run(unfused))
    assert list(sharp.could_hide) == ["weights", "forward", "loss", "gradient", "update"] and not sharp.notes
    gradient = sharp.could_hide["gradient"]
    assert gradient.unseen == ["layers.1.mixer.key.bias", "layers.0.mixer.key.bias"] and gradient.most < 0.05
    larger = gradwatch.compare(base, run(unfused, before_update=scaled_gradient(gradient.at, 1 + 2 * gradient.most)))
    assert place_of(larger) == (2, "gradient", gradient.at) and not larger.could_hide


@pytest.mark.parametrize(("name", "is_doubtful"), [("head.bias", True), ("head.weight", False)])
def test_a_16_bit_difference_that_may_be_rounding_says_so(base, name, is_doubtful):
    result = gradwatch.compare(base, run(autocast=torch.bfloat16, before_update=scaled_gradient(name, -1)))
    assert place_of(result) == (2, "gradient", name)
    assert ("rounding alone can do this" in str(result)) == is_doubtful


def test_another_seed_says_what_to_pin(base):
    result = gradwatch.compare(base, run(seed=1))
    assert result.first.stage == "weights" and "another seed" in str(result) and result.settings[0].name == "seed"


def test_dropout(base):
    with_dropout = setting("layers.0.feed.2", p=0.3)
    first = run(with_dropout)
    assert gradwatch.compare(first, run(with_dropout)).verdict == "same"
    other_masks = gradwatch.compare(first, run(lambda model: (with_dropout(model), torch.rand(1))))
    assert other_masks.verdict == "incomparable" and place_of(other_masks) == (0, "forward", "layers.0.feed.2")
    assert "Set dropout to 0" in str(other_masks)
    assert gradwatch.compare(first, run(with_dropout, **SAME["interleaved micro-batches"])).verdict == "incomparable"
    other_rate = gradwatch.compare(first, run(setting("layers.0.feed.2", p=0.5)))
    assert other_rate.verdict == "differs" and other_rate.settings[0].name == "p of layers.0.feed.2"
    assert "Only one run draws" in str(gradwatch.compare(base, first))


class Transposed(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.matrix = nn.Parameter(linear.weight.detach().T.contiguous())
        self.shift = linear.bias

    def forward(self, x):
        return x @ self.matrix + self.shift


class Port(nn.Module):
    """Net under other names, in one flat module that registers its children backwards."""

    def __init__(self, activation=torch.tanh):
        super().__init__()
        original = Net()
        self.activation = activation
        self.classifier = Transposed(original.head)
        self.parts = nn.ModuleDict()
        for number, layer in reversed(list(enumerate(original.layers))):
            own = {"ln": layer.norm, "attention": layer.mixer, "up": layer.feed[0], "down": layer.feed[3]}
            self.parts.update({f"{name}{number}": each for name, each in own.items()})
        self.token_table = original.words
        self.position_table = original.places
        self.spare = nn.Parameter(torch.randn(5))

    def forward(self, tokens):
        x = self.token_table(tokens) + self.position_table(torch.arange(6))
        for number in range(2):
            norm, attention, up, down = (self.parts[f"{name}{number}"] for name in ("ln", "attention", "up", "down"))
            x = x + attention(norm(x))
            x = x + down((self.activation if number else torch.tanh)(up(x)))
        return self.classifier(x)


def test_a_port_is_aligned_by_its_weights(base):
    result = gradwatch.compare(base, run(build=Port))
    assert result.verdict == "same" and result.unaligned == ([], ["spare"]), result
    labels = {each.labels for each in result.places if each.stage == "gradient"}
    assert labels >= {("layers.1.norm.bias", "parts.ln1.bias"), ("head.weight", "classifier.matrix")}
    wrong = gradwatch.compare(base, run(build=partial(Port, F.gelu)))
    assert place_of(wrong) == (0, "forward", "layers.1.feed") and wrong.first.labels[1] == "parts.down1"


def test_unrelated_models_are_not_the_same(base):
    other = run(build=lambda: nn.Sequential(nn.Embedding(24, 5), nn.Linear(5, 24)))
    result = gradwatch.compare(base, other)
    assert result.verdict == "incomparable" and "0.weight" in result.unaligned[1], result


def test_a_difference_that_comes_to_nothing_does_not_hide_a_later_one(base):
    def rescale(model):
        feed = model.layers[0].feed
        feed[0].register_forward_hook(lambda _, inputs, output: -output)
        feed[1].register_forward_hook(lambda _, inputs, output: -output)

    result = gradwatch.compare(base, run(rescale))
    assert result.verdict == "same" and "layers.0.feed.0" in result.notes[0]
    later = gradwatch.compare(base, run(lambda model: (rescale(model), other_activation(model))))
    assert place_of(later) == (0, "forward", "layers.1.feed.1")


def test_padding_that_the_loss_ignores_is_no_difference(base):
    def padded(model, rows):
        scores = model(F.pad(rows[:, :-1], (0, 0, 0, 3)))[:-3]
        return F.cross_entropy(scores.flatten(0, 1), rows[:, 1:].flatten())

    result = gradwatch.compare(base, run(loss=padded))
    assert result.verdict == "same" and "hashes differ" in result.notes[0], result


def convolutional():
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(72, 3))


def test_images_may_be_rounded_or_laid_out_otherwise():
    images = torch.randn(3, 16, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    job = partial(run, build=convolutional, loss=lambda model, x: model(x).float().square().mean(), data=images)
    first = job()
    assert gradwatch.compare(first, job(lambda model: model.to(memory_format=torch.channels_last))).verdict == "same"
    assert gradwatch.compare(first, job(in_bfloat16, data=images.bfloat16())).verdict == "same"
    assert gradwatch.compare(first, job(autocast=torch.bfloat16, data=images.half().float())).verdict == "same"
    assert place_of(gradwatch.compare(first, job(data=images.flip(-1)))) == (0, "data", None)
    assert place_of(gradwatch.compare(first, job(split=lambda batch: batch.chunk(2)))) == (0, "forward", "1")


def test_a_nan_in_one_run(base):
    result = gradwatch.compare(base, run(before_update=lambda model, *_: model.head.bias.grad.fill_(torch.nan)))
    assert place_of(result) == (0, "gradient", "head.bias") and "NaN" in str(result)


def test_a_nan_in_both_runs_is_no_agreement():
    spoiled = partial(run, loss=lambda model, rows: cross_entropy(model, rows) * torch.nan)
    assert gradwatch.compare(spoiled(), spoiled()).verdict == "incomparable"


def test_the_first_updates_after_a_resume(base):
    folders = [run(), run()]
    run(log_dir=folders[0], state={"step": 500})
    run(log_dir=folders[1], state={"step": 500}, optimizer=torch.optim.AdamW)
    assert place_of(gradwatch.compare(*folders)) == (500, "update", "words.weight")
    assert gradwatch.compare(base, run(state={"step": 500})).verdict == "incomparable"
    run(log_dir=folders[1])  # started afresh, so the resumed run's trace is another run's
    assert gradwatch.compare(*folders).verdict == "same"


def test_a_twin_as_reference_is_an_error_that_points_to_compare():
    model = Net()
    twin = copy.deepcopy(model)
    with pytest.raises(TypeError, match="gradwatch compare"):
        gradwatch.check(model, cross_entropy, batches()[0], reference=twin)
    with pytest.raises(ValueError, match="gradwatch compare"):
        gradwatch.check(model, cross_entropy, batches()[0], reference=lambda _, rows: cross_entropy(twin, rows))
    optimizer = torch.optim.SGD(model.parameters())
    with gradwatch.watch(model, optimizer, reference=lambda _, rows: cross_entropy(twin, rows)) as watch:
        watch.forward(cross_entropy, batches()[0]).backward()
        optimizer.step()
    assert not watch.alerts and any("gradwatch compare" in each for each in watch.notices)
