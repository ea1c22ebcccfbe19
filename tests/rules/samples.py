"""Checks one function against a loop, for every choice of which arguments are mapped.

A case is a function and a maker for each argument. Each call of a maker gives one example.
"""

import itertools

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from layerstack import vmap


def real(*shape, dtype=torch.float64):
    return lambda: torch.randn(shape, dtype=dtype)


def cplx(*shape):
    return real(*shape, dtype=torch.complex128)


def ints(low, high, *shape):
    return lambda: torch.randint(low, high, shape)


def distinct(size, *shape):
    """Indices below `size`, none of them twice."""
    return lambda: torch.randperm(size)[: torch.Size(shape).numel()].view(shape)


def mask(*shape, count=None):
    """A mask with `count` true elements, or any number of them."""
    if count is None:
        return lambda: torch.rand(shape) < 0.5
    return lambda: torch.randperm(torch.Size(shape).numel()).view(shape) < count


def cases(table):
    """Parametrise a test over `{name: (function, *makers)}`."""
    rows = [(function, makers) for function, *makers in table.values()]
    return pytest.mark.parametrize(("function", "makers"), rows, ids=list(table))


def stacked(makers, in_dims, lanes):
    return [
        make() if dim is None else torch.stack([make() for _ in range(lanes)], dim)
        for make, dim in zip(makers, in_dims, strict=True)
    ]


def looped(function, in_dims, args, lanes):
    def example(i):
        pairs = zip(args, in_dims, strict=True)
        return [x if dim is None else x.select(dim, i).contiguous() for x, dim in pairs]

    results = [tree_leaves(function(*example(i))) for i in range(lanes)]
    return [torch.stack(column) for column in zip(*results, strict=True)]


class OpLog(TorchDispatchMode):
    """Lists the ops that reach the kernels, each with its results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, result))
        return result


def check_against_loop(function, makers, lanes=3):
    """Three lanes, since sizes that coincide with the batch are where a misplaced dim hides."""
    torch.manual_seed(0)
    for mapped in itertools.product([False, True], repeat=len(makers)):
        for dim in (0, -1) if any(mapped) else ():
            in_dims = tuple(dim if is_mapped else None for is_mapped in mapped)
            args = stacked(makers, in_dims, lanes)
            expected = looped(function, in_dims, args, lanes)
            assert_close(
                tree_leaves(vmap(function, in_dims)(*args)),
                expected,
                equal_nan=True,
                msg=lambda text, in_dims=in_dims: f"in_dims={in_dims}: {text}",
            )


def check_op_count(function, makers):
    """More lanes must not send more ops to the kernels."""
    counts = []
    for lanes in (2, 7):
        args = stacked(makers, [0] * len(makers), lanes)
        with OpLog() as log:
            vmap(function)(*args)
        counts.append(len(log.calls))
    assert counts[0] == counts[1]


def check_empty_batch(function, makers):
    example = [make() for make in makers]
    expected = [x.unsqueeze(0)[:0] for x in tree_leaves(function(*example))]
    for in_dims in set(itertools.product([0, None], repeat=len(makers))) - {(None,) * len(makers)}:
        args = [x if d is None else x[None][:0] for x, d in zip(example, in_dims, strict=True)]
        assert_close(tree_leaves(vmap(function, in_dims)(*args)), expected)


def check_rule(function, makers):
    check_against_loop(function, makers)
    check_op_count(function, makers)
    check_empty_batch(function, makers)
