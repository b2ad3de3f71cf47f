"""Runs gradwatch over PyTorch's own operator and module samples, and lists every alert and changed bit.

usage: python benchmarks/torch_samples.py [--samples N] [--dtypes NAME ...] [--as-if-large] [--only NAME ...]
Needs `expecttest`, which PyTorch's test data imports.
"""

import argparse
import itertools
import re
import warnings
from collections import Counter, defaultdict

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import gradwatch
from gradwatch._torch.aten import residuals, tiles
from gradwatch._torch.capture import samples as line_samples


class Sample(nn.Module):
    """Makes parameters of a sample's differentiable tensors."""

    def __init__(self, function, args, kwargs):
        super().__init__()
        self.function = function
        leaves, self.structure = tree_flatten((args, kwargs))
        self.places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        self.inputs = nn.ParameterList(leaves[place].detach() for place in self.places)
        self.constants = [None if place in self.places else leaf for place, leaf in enumerate(leaves)]

    def forward(self):
        leaves = list(self.constants)
        for place, parameter in zip(self.places, self.inputs, strict=True):
            leaves[place] = parameter.clone()
        args, kwargs = tree_unflatten(leaves, self.structure)
        return self.function(*args, **kwargs)


def weighted_sum(model, _):
    total = 0
    for output in tree_leaves(model()):
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output = output.to_dense()
            output = torch.view_as_real(output.resolve_conj()) if output.is_complex() else output
            total = total + (output.flatten() * (torch.arange(output.numel()) + 0.5).cos()).sum()
    return total


def spread(samples, count):
    samples = list(itertools.islice(samples, 200))
    return samples[len(samples) // (2 * count) :: max(len(samples) // count, 1)][:count]


def operator_samples(dtype, count):
    for info in op_db:
        if info.supports_autograd and dtype in info.supported_backward_dtypes("cpu"):
            for sample in spread(info.sample_inputs("cpu", dtype, requires_grad=True), count):
                yield info.full_name, Sample(info.op, (sample.input, *sample.args), sample.kwargs)


def module_samples(dtype, count):
    for info in module_db:
        options = {"device": "cpu", "dtype": dtype, "requires_grad": True, "training": True}
        for sample in spread(info.module_inputs_func(info, **options), count):
            if sample.forward_input is not None:
                module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).to(dtype)
                yield info.name, Sample(module, sample.forward_input.args, sample.forward_input.kwargs)


def is_trainable(model):
    """Some samples have no gradient, or no kernel in this dtype. This also initialises lazy modules."""
    try:
        weighted_sum(model, None).backward()
    except Exception:
        return False
    model.zero_grad()
    return True


def checked(model, scope):
    """The report, and whether the gradients of the checked pass differ from those of two equal bare ones."""
    passes = []

    def loss_fn(model, _):
        passes.append([])
        return weighted_sum(model, None)

    def note(gradient):
        if gradient is not None:
            passes[-1].append(gradient.detach().to_dense().resolve_conj().contiguous().clone())

    for parameter in model.parameters():
        parameter.register_hook(note)
    for _ in range(2):
        torch.manual_seed(0)
        loss_fn(model, None).backward()
        model.zero_grad()
    torch.manual_seed(0)
    report = gradwatch.check(model, loss_fn, None, scope=scope)
    bits = [[each.reshape(-1).view(torch.uint8).tolist() for each in gradients] for gradients in passes[:3]]
    return report, bits[0] == bits[1] != bits[2]


def in_thirds(call, axes, limit):
    return tiles.tiles(call, axes, max(each.numel() for each in call.tensors) // 3 + 1)


def kind_of(reason):
    return re.sub(r"^.* lies on their way, and |(?<=rounding) in .*(?= is so)", "", reason)[:70]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=3, help="for each operator or module, and dtype")
    parser.add_argument("--dtypes", nargs="*", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--as-if-large", action="store_true", help="through tiles, Freivalds' test and corners")
    parser.add_argument("--only", nargs="*", help="names to run, with their full reports")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.as_if_large:
        residuals.tiles, residuals.SMALL_PRODUCT, line_samples.SMALL = in_thirds, 0, 16
    totals, outcomes = Counter(), defaultdict(Counter)
    dtypes = [getattr(torch, name) for name in options.dtypes]
    for source, dtype in itertools.product((operator_samples, module_samples), dtypes):
        torch.manual_seed(0)
        for name, model in source(dtype, options.samples):
            if (options.only and name not in options.only) or not is_trainable(model):
                continue
            try:
                report, changes_bits = checked(model, "operators" if options.as_if_large else "auto")
            except Exception as error:
                print(f"{name} {dtype}: {error!r}"[:200], flush=True)
                continue
            deliberate = any("If that is intended" in notice for notice in report.notices)
            found = {f"alert: {alert.kind} by {alert.path}" for alert in report.alerts[:1]}
            found |= {"notice"} if deliberate else set()
            found |= {"changes training"} if changes_bits else set()
            found |= {f"not covered: {kind_of(each.reason)}" for each in report.uncovered[:1]}
            for outcome in found:
                outcomes[outcome][f"{name} ({str(dtype)[6:]})"] += 1
            totals[source.__name__, str(dtype)] += 1
            if options.only and found:
                print(f"\n{name}, {dtype}, {[each.shape for each in model.inputs]}, {model.constants}\n{report}")
    for (source, dtype), count in totals.items():
        print(f"{source}, {dtype}: {count}")
    for outcome, names in sorted(outcomes.items()):
        print(f"\n{outcome}: {names.total()}\n  {', '.join(names)}")


if __name__ == "__main__":
    main()
