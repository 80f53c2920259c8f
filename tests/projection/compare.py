"""Comparing an operation with the oracle, in value and gradient."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def agree(ours, oracle, inputs, device, dim=-2, gradients=True, **tolerance):
    """For `dim=-1`, ours gets the inputs of three or more axes transposed."""

    def turn(x):
        return x.mT if dim == -1 and x.ndim > 2 else x

    def run(function, prepare, restore):
        leaves = tree_map_only(
            torch.Tensor,
            lambda x: x.clone().requires_grad_(gradients and x.is_floating_point()),
            inputs,
        )
        results = [
            restore(y) for y in tree_leaves(function(*tree_map_only(torch.Tensor, prepare, leaves)))
        ]
        if not gradients:
            return results
        generator = torch.Generator().manual_seed(1)
        seeds = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in results]
        wanted = [x for x in tree_leaves(leaves) if getattr(x, "requires_grad", False)]
        return results + list(torch.autograd.grad(results, wanted, seeds, materialize_grads=True))

    expected = run(oracle, lambda x: x, lambda y: y)
    actual = run(ours, lambda x: turn(x).to(device).contiguous(), lambda y: turn(y).cpu())
    if not tolerance and expected[0].dtype == torch.float32:
        tolerance = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)


def awkward(*shape, specials=(float("nan"), float("inf"), -float("inf"))):
    """Small integers, so ties everywhere, with a few special values among them."""
    x = torch.randint(-2, 3, shape).float()
    for value in specials:
        x[torch.rand(shape) < 0.01] = value
    return x
