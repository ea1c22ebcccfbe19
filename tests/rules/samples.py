"""The cases that rules are checked on: a function, and a maker for each of its arguments.

Each call of a maker gives one example. A shape stands for `real(*shape)`.
"""

import pytest
import torch


def real(*shape, dtype=torch.float64):
    return lambda: torch.randn(shape, dtype=dtype)


def cplx(*shape):
    return real(*shape, dtype=torch.complex128)


def ints(low, high, *shape, dtype=torch.int64):
    return lambda: torch.randint(low, high, shape, dtype=dtype)


def distinct(size, *shape):
    """Indices below `size`, none of them twice."""
    return lambda: torch.randperm(size)[: torch.Size(shape).numel()].view(shape)


def mask(*shape, count=None):
    """A mask with `count` true elements, or any number of them."""
    if count is None:
        return lambda: torch.rand(shape) < 0.5
    return lambda: torch.randperm(torch.Size(shape).numel()).view(shape) < count


def cases(table=(), /, **more):
    """Parametrise a test over `{name: (function, *makers)}`, given as a dict or as keywords."""
    table = dict(table, **more)
    rows = [(function, makers) for function, *makers in table.values()]
    return pytest.mark.parametrize(("function", "makers"), rows, ids=list(table))


def draw(makers, in_dims, lanes):
    """Make the arguments of a vmap, in which each lane has its own values."""
    makers = [make if callable(make) else real(*make) for make in makers]
    return [
        make() if dim is None else torch.stack([make() for _ in range(lanes)], dim)
        for make, dim in zip(makers, in_dims, strict=True)
    ]
