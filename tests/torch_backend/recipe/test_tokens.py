"""`future_leak` and `label_shift`, each beside what looks like it and is meant."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from recipes import (
    LENGTH,
    Applied,
    Attention,
    Speaker,
    causal,
    entropy,
    examined,
    next_token,
    suspicions,
    text,
    train,
    unmasked,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch


def convolution(left):
    def convolve(inner, x):
        return x + inner(F.pad(x.mT, (left, 2 - left))).mT

    return Applied(convolve, nn.Conv1d(12, 12, 3))


def recurrent(bidirectional):
    inner = nn.GRU(12, 6 if bidirectional else 12, batch_first=True, bidirectional=bidirectional)
    return Applied(lambda inner, x: inner(x)[0], inner)


def by_fft(inner, x):
    length = x.shape[1]
    spectrum = torch.fft.rfft(x, 2 * length, 1) * torch.fft.rfft(inner.weight[:length], 2 * length, 0)
    return torch.fft.irfft(spectrum, 2 * length, 1)[:, :length]


def by_hand(mask, inner, x):
    scores = (inner(x) @ x.mT / 12).masked_fill(~mask(x.shape[1]), -torch.inf)
    return x + scores.softmax(-1) @ x


def one_ahead(length):
    return torch.ones(length, length, dtype=torch.bool).tril(1)


def within_blocks(length):
    blocks = torch.arange(length) // 4
    return blocks[:, None] >= blocks


def checkpointed(mask, reentrant):
    return Applied(lambda inner, x: checkpoint(inner, x, use_reentrant=reentrant), Attention(mask))


LAYERS = {
    "no mask": (lambda leaks: Attention(unmasked if leaks else causal), "scaled_dot_product_attention"),
    "one ahead": (lambda leaks: Attention(one_ahead if leaks else causal), "scaled_dot_product_attention"),
    "blocks": (lambda leaks: Attention(within_blocks if leaks else causal), "scaled_dot_product_attention"),
    "by hand": (lambda leaks: Applied(partial(by_hand, one_ahead if leaks else causal), nn.Linear(12, 12)), "matmul"),
    "convolution": (lambda leaks: convolution(1 if leaks else 2), "conv1d"),
    "recurrent": (recurrent, "gru"),
    "pooling": (lambda leaks: Applied(lambda _, x: x + (x.mean(1, True) if leaks else x.cumsum(1))), "mean"),
    "checkpoint": (lambda leaks: checkpointed(unmasked if leaks else causal, False), "scaled_dot_product_attention"),
    "reentrant": (lambda leaks: checkpointed(unmasked if leaks else causal, True), "scaled_dot_product_attention"),
}


@pytest.mark.parametrize(("layer", "operation"), LAYERS.values(), ids=LAYERS)
def test_the_layer_that_looks_ahead_is_named_among_causal_ones(layer, operation):
    found = suspicions(train(Speaker(Attention(), layer(True), Attention()), batches=text(3)))
    assert set(found) == {"future_leak"}
    assert f"through {operation} (" in found["future_leak"] and "in layers.1" in found["future_leak"]
    assert not suspicions(train(Speaker(Attention(), layer(False), Attention())))
    assert examined()["future_leak"] == examined()["label_shift"] == ""


def test_the_rounding_of_a_causal_convolution_by_fft_is_no_leak():
    assert not suspicions(train(Speaker(Applied(by_fft, nn.Linear(12, LENGTH, bias=False)))))
    assert examined()["future_leak"] == ""


def shifted_scores(model, tokens):
    return entropy(model(tokens)[:, :-1], tokens[:, 1:])


def padded_targets(model, tokens):
    return entropy(model(tokens), F.pad(tokens[:, 1:], (0, 1), value=-100), label_smoothing=0.1)


def gathered(model, tokens):
    return -model(tokens[:, :-1]).log_softmax(-1).gather(-1, tokens[:, 1:, None]).mean()


def indexed(model, tokens):
    scores = model(tokens[:, :-1]).flatten(0, 1).log_softmax(-1)
    return -scores[torch.arange(len(scores)), tokens[:, 1:].flatten()].mean()


def classes_second(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])


def completion(model, tokens):
    return entropy(model(tokens)[:, 4:-1], tokens[:, 5:])


def in_bfloat16(model, tokens):
    with torch.autocast("cpu", torch.bfloat16):
        return next_token(model, tokens)


@pytest.mark.parametrize(
    "loss_fn", [shifted_scores, padded_targets, gathered, indexed, classes_second, completion, in_bfloat16]
)
def test_each_spelling_of_the_loss(loss_fn):
    assert "future_leak" in suspicions(train(Speaker(Attention(unmasked)), loss_fn))
    assert not suspicions(train(Speaker(), loss_fn))
    assert examined()["future_leak"] == ""


@pytest.mark.parametrize("batch_first", [False, True])
def test_time_may_come_first(batch_first):
    def loss_fn(model, tokens):
        return entropy(model(tokens.T[:-1]), tokens.T[1:])

    def layer(leaks):
        def attend(inner, x):
            x = x.transpose(0, 1) if batch_first else x
            x = inner(x, None if leaks else ~causal(LENGTH - 1))
            return x.transpose(0, 1) if batch_first else x

        return Applied(attend, nn.TransformerEncoderLayer(12, 2, 16, batch_first=batch_first))

    assert "in layers.0.inner.self_attn" in suspicions(train(Speaker(layer(True)), loss_fn))["future_leak"]
    assert not suspicions(train(Speaker(layer(False)), loss_fn))


def test_behind_a_frozen_embedding_in_a_step_too_large_to_keep():
    for mask, expected in ((unmasked, {"future_leak"}), (causal, set())):
        model = Speaker(nn.LayerNorm(12).requires_grad_(False), Attention(mask))
        model.embed.requires_grad_(False)
        assert set(suspicions(train(model, scope="operators"))) == expected


@pytest.mark.parametrize("whole", [False, True])
def test_compiled_code_is_followed_through_its_eager_run(whole):
    for mask, expected in ((unmasked, {"future_leak"}), (causal, set())):
        torch.compiler.reset()
        model = Speaker(Attention(mask))
        if not whole:
            model.compile(backend="aot_eager")
        loss_fn = torch.compile(next_token, backend="aot_eager") if whole else next_token
        assert set(suspicions(train(model, loss_fn))) == expected
    assert examined()["future_leak"] == ""


def test_one_check_finds_it_too():
    report = gradwatch.check(Speaker(Attention(unmasked)), next_token, text(1)[0])
    assert [notice.code for notice in report.notices] == ["future_leak"]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def test_what_the_probe_cannot_pass_is_said():
    assert not suspicions(train(Speaker(Attention(unmasked), Applied(lambda _, x: Doubled.apply(x)))))
    assert "past Doubled" in examined()["future_leak"]


def test_the_probe_changes_nothing_and_no_hook_sees_it():
    def run(watched):
        torch.manual_seed(0)
        calls = []

        def hooked(_, x):
            calls.append("forward")
            x = F.dropout(x, 0.1)
            x.register_hook(lambda gradient: calls.append("hook"))
            return x

        def offloaded(inner, x):
            with torch.autograd.graph.saved_tensors_hooks(lambda each: [each.detach()], list.pop):
                return x + inner(x).tanh()

        block = nn.Sequential(Applied(hooked), Attention(unmasked))
        model = Speaker(
            Applied(offloaded, nn.Linear(12, 12)),
            Applied(lambda inner, x: checkpoint(inner, x, use_reentrant=False), block),
        )
        watch = train(model, watched=watched)
        assert not watched or "future_leak" in suspicions(watch)
        return calls, [each.tolist() for each in model.parameters()]

    assert run(True) == run(False)


SHIFTS = {
    "twice": (lambda model, tokens: entropy(model(tokens[:, :-1])[:, :-1], tokens[:, 2:]), "shifted twice"),
    "not at all": (lambda model, tokens: entropy(model(tokens), tokens), "not shifted at all"),
    "both cut": (lambda model, tokens: entropy(model(tokens)[:, 1:], tokens[:, 1:]), "not shifted at all"),
    "swapped": (lambda model, tokens: entropy(model(tokens[:, 1:]), tokens[:, :-1]), "swapped"),
}


@pytest.mark.parametrize(("loss_fn", "words"), SHIFTS.values(), ids=SHIFTS)
def test_shifted_labels(loss_fn, words):
    found = suspicions(train(Speaker(), loss_fn))
    assert set(found) == {"label_shift"} and words in found["label_shift"]
    assert "cross_entropy (" in found["label_shift"] and "recipes.py:" in found["label_shift"]


def masked(model, tokens):
    hidden = torch.rand(tokens.shape) < 0.05
    return entropy(model(tokens * ~hidden), tokens)


def with_prefix(length):
    return causal(length) | (torch.arange(length) < 7)


def after_prefix(model, tokens):
    losses = entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="none").view(len(tokens), -1)
    return (losses * (torch.arange(LENGTH - 1) >= 6)).mean()


def two_heads(model, tokens):
    scores = model(tokens)
    return entropy(scores[:, :-2].flip(-1), tokens[:, 2:]) + entropy(scores[:, :-1], tokens[:, 1:])


def later_heads(model, tokens):
    scores = model(tokens)
    return entropy(scores[:, :-2].flip(-1), tokens[:, 2:]) + entropy(scores[:, :-3], tokens[:, 3:])


def autoencoded(model, tokens):
    summary = model.embed(tokens[:, 1:]).mean(1, True)
    return entropy(model.head(model.layers(model.embed(tokens[:, :-1]) + summary)), tokens[:, 1:])


def with_latent(model, tokens):
    x = model.embed(tokens[:, :-1])
    latent = x.mean(1) + torch.randn(len(x), 12)
    return entropy(model.head(model.layers(x + latent[:, None])), tokens[:, 1:])


def conditioned(model, tokens):
    labels = tokens.flatten()
    return entropy(model(labels), labels)


MEANT = {
    "a generator that is given the class": (nn.Tanh, conditioned),
    "masked, with a loss everywhere": (lambda: Attention(unmasked), masked),
    "a prefix without a loss": (lambda: Attention(with_prefix), after_prefix),
    "a second head": (Attention, two_heads),
    "only later heads": (Attention, later_heads),
    "an encoder of the targets": (Attention, autoencoded),
    "a variational autoencoder": (Attention, with_latent),
    "right to left": (lambda: Attention(lambda length: causal(length).T), SHIFTS["swapped"][0]),
    "a shift inside": (lambda: Applied(lambda _, x: F.pad(x, (0, 0, 1, -1)).cumsum(1)), SHIFTS["not at all"][0]),
}


@pytest.mark.parametrize(("layer", "loss_fn"), MEANT.values(), ids=MEANT)
def test_what_is_meant_is_quiet(layer, loss_fn):
    assert not suspicions(train(Speaker(layer()), loss_fn, text(3)))


def test_periodic_text_is_quiet():
    batches = (torch.randint(4, (3, 5, 1)) + torch.arange(LENGTH)) % 4
    assert not suspicions(train(Speaker(), completion, batches))


@pytest.mark.parametrize("shared", [False, True])
def test_packed_documents(shared):
    documents = (torch.arange(LENGTH - 1) >= 5).long()
    positions = torch.arange(LENGTH - 1) - 5 * documents
    positions = positions if shared else positions.repeat(5, 1)

    def loss_fn(model, tokens, mask=None, segments=0):
        x = model.embed(tokens[:, :-1]) + positions[..., None].sin()
        x = x + (model.embed(documents) if segments else 0)
        return entropy(model.head(model.layers[0](x, mask)), tokens[:, 1:])

    model = Speaker()
    message = suspicions(train(copy.deepcopy(model), loss_fn))["future_leak"]
    assert "new document at 5" in message and "positions 0 to 4" in message and "scaled_dot_product" in message
    apart = causal(LENGTH - 1) & (documents[:, None] == documents)
    assert not suspicions(train(copy.deepcopy(model), partial(loss_fn, mask=apart)))
    assert not suspicions(train(model, partial(loss_fn, segments=True)))


def test_ignore_takes_a_code_and_then_rules_nothing_out():
    assert not suspicions(train(Speaker(Attention(unmasked)), ignore="future_leak"))
    assert "ignore=" in examined()["future_leak"]


def test_a_future_that_a_scaled_product_subtracts_again_is_no_leak():
    def subtracts_again(inner, x):
        future = x.flip(1).flatten(0, 1)
        nothing = torch.addmm(inner.bias, future, inner.weight.T, alpha=-1) + inner(future)
        return x + nothing.view_as(x)

    assert not suspicions(train(Speaker(Attention(), Applied(subtracts_again, nn.Linear(12, 12)))))
    assert examined()["label_shift"] == ""


@pytest.mark.parametrize("mask", [causal, unmasked])
def test_a_float32_model_whose_backward_pass_runs_under_autocast(mask):
    def in_float32(model, tokens):
        with torch.autocast("cpu", enabled=False):
            return next_token(model, tokens)

    with torch.autocast("cpu", torch.bfloat16):
        watch = train(Speaker(Attention(mask)), in_float32)
    assert ("future_leak" in suspicions(watch)) == (mask is unmasked)
    assert mask is unmasked or examined()["future_leak"] == ""
