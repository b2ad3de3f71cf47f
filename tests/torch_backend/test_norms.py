"""The sentinel's norms are those of the gradients, however it computes them."""

import pytest
import torch
from torch import nn

from gradwatch._torch.capture.norms import SMALL_TOTAL, Norms

GRADIENTS = {
    "plain": lambda: [torch.randn(3, 4), torch.randn(()), torch.randn(5)],
    "transposed": lambda: [torch.randn(4, 3).T, torch.randn(12)[::2]],
    "mixed": lambda: [torch.randn(3).bfloat16(), torch.randn(3).half(), torch.randn(3).double()],
    "squares beyond float32": lambda: [torch.full((3,), 1e-30), torch.full((3,), 1e30)],
    "not finite": lambda: [torch.tensor([1.0, torch.nan]), torch.ones(2), torch.tensor([torch.inf])],
    "complex": lambda: [torch.randn(3), torch.randn(3, dtype=torch.complex64)],
    "sparse": lambda: [torch.randn(3), torch.eye(3).to_sparse()],
    "empty": lambda: [torch.randn(0, 3), torch.randn(3)],
    "in a graph": lambda: [torch.randn(3, requires_grad=True).sin()],
    "large": lambda: [torch.randn(SMALL_TOTAL), torch.randn(3)],
}


@pytest.fixture
def norms():
    norms = Norms()
    yield norms
    norms.close()


def assert_read_right(norms, gradients):
    parameters = [nn.Parameter(torch.zeros(each.shape, dtype=each.dtype)) for each in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    expected = [each.detach().to_dense().abs().double().norm().item() for each in gradients]
    approximately = pytest.approx([0, *expected], rel=1e-4, abs=0, nan_ok=True)
    assert norms.read([nn.Parameter(torch.ones(2)), *parameters], None).norms().tolist() == approximately


@pytest.mark.parametrize("kind", GRADIENTS)
def test_every_kind_of_gradient(norms, kind):
    for _ in range(2):
        assert_read_right(norms, GRADIENTS[kind]())


def test_optimizers_that_take_turns_with_equal_sizes_in_other_shapes(norms):
    for shape in [(2, 3), (3, 2), (6,), (1, 6)] * 2:
        assert_read_right(norms, [torch.randn(shape)])


def test_a_first_reading_in_inference_mode(norms):
    gradients = [torch.randn(3)]
    with torch.inference_mode():
        assert_read_right(norms, gradients)
    assert_read_right(norms, gradients)


def test_a_single_gradient_is_left_as_it_is(norms):
    gradient = torch.full((2, 3), 3.0, dtype=torch.float64)
    assert_read_right(norms, [gradient])
    assert (gradient == 3).all()
