"""Run a function through the backend and through eager torch."""

import torch
from torch.utils._pytree import tree_leaves

import opweld.torch


def compiled(function, **options):
    return torch.compile(function, backend=opweld.torch.backend, **options)


def assert_same(got, expected, tolerance=1e-5):
    """Within `tolerance` of the largest finite value of each tensor."""
    for a, b in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        if a is not None or b is not None:
            scale = b.detach().double().nan_to_num(0, 0, 0).abs().max().item() if b.numel() else 0
            limit = tolerance * scale if b.is_floating_point() else 0
            torch.testing.assert_close(a, b, rtol=0, atol=limit, equal_nan=True)


def gradients(results, inputs):
    outputs = [y for y in tree_leaves(results) if y.requires_grad]
    seeds = torch.Generator().manual_seed(1)
    weights = [torch.randn(y.shape, generator=seeds).to(y.dtype) for y in outputs]
    wanted = [x for x in inputs if x.requires_grad]
    return torch.autograd.grad(outputs, wanted, weights, allow_unused=True) if outputs else ()


def check(function, *inputs, left=(), tolerance=1e-5, **options):
    """Results, and the gradients of inputs that want them. Only the ops `left` go to torch."""
    got, expected = compiled(function, fullgraph=True, **options)(*inputs), function(*inputs)
    assert_same(got, expected, tolerance)
    assert_same(gradients(got, inputs), gradients(expected, inputs), tolerance)
    assert set(opweld.torch.left_to_torch()) == set(left), opweld.torch.left_to_torch()
    return got
