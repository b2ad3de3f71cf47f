"""The float64 reference of attention, which works in blocks of queries, against autograd on the plain formula."""

from types import SimpleNamespace

import pytest
import torch

from gradwatch._torch.aten import formulas
from gradwatch._torch.aten.call import AtenCall


@pytest.mark.parametrize("name", ["efficient_attention", "flash_attention"])
@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (150, 150), (70, 200), (200, 70)])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_it_gives_the_outputs_and_gradients_of_the_plain_formula(name, queries, keys, is_causal, key_heads):
    generator = torch.Generator().manual_seed(0)

    def draw(length, heads, width=8):
        return torch.randn(2, length, heads, width, dtype=torch.float64, generator=generator).transpose(1, 2)

    inputs = {
        "query": draw(queries, 4),
        "key": draw(keys, key_heads),
        "value": draw(keys, key_heads),
        "attn_bias": draw(queries, 1, keys),
    }
    query, key, value, bias = leaves = [each.clone().requires_grad_() for each in inputs.values()]
    key, value = (each.repeat_interleave(4 // key_heads, 1) for each in (key, value))
    visible = torch.ones(queries, keys, dtype=torch.bool)
    if is_causal:
        visible = visible.tril(keys - queries if name == "flash_attention" else 0)
    output = ((query @ key.mT / 8**0.5 + bias).masked_fill(~visible, -1e30).softmax(-1) * visible) @ value
    incoming = draw(queries, 4)
    gradients = torch.autograd.grad(output, leaves, incoming)

    kernel = SimpleNamespace(overloadpacket=SimpleNamespace(__name__=name))
    arguments = {"grad_out": incoming, **inputs, "out": output.detach(), "is_causal": is_causal}
    call = AtenCall(kernel, arguments, list(gradients))
    torch.testing.assert_close([*formulas.attention(call), *formulas.attention_backward(call)], [output, *gradients])
