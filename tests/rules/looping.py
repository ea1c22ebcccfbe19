"""Checks of a vmapped function against a plain loop over examples that all differ."""

import itertools
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from layerstack import vmap


class Spec(NamedTuple):
    """The shape and dtype of one example. A plain tuple stands for a float64 one."""

    shape: tuple
    dtype: torch.dtype = torch.float64


def table(**cases):
    """Parametrise a test by `name=(fn, *specs)`."""
    values = [(fn, specs) for fn, *specs in cases.values()]
    return pytest.mark.parametrize(("fn", "specs"), values, ids=list(cases))


def examples(spec, *batch):
    shape, dtype = spec if isinstance(spec, Spec) else Spec(spec)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn((*batch, *shape), dtype=dtype)
    return torch.randint(2 if dtype is torch.bool else 5, (*batch, *shape)).to(dtype)


def batchings(specs, batch_size, target=False):
    """Yield arguments and `in_dims`: each argument shared, or mapped first or last in memory."""
    torch.manual_seed(0)
    batches = [examples(spec, batch_size) for spec in specs]
    for in_dims in itertools.product((0, -1, None), repeat=len(specs)):
        if set(in_dims) != {None} and not (target and in_dims[0] is None):
            args = [
                examples(spec) if dim is None else batch.movedim(0, dim).contiguous().clone()
                for spec, batch, dim in zip(specs, batches, in_dims, strict=True)
            ]
            yield args, in_dims


def lane(args, in_dims, i):
    return [x if dim is None else x.select(dim, i) for x, dim in zip(args, in_dims, strict=True)]


def check_against_loop(fn, specs, writes_first=False):
    """Compare results, and the arguments afterwards, for each way to batch the arguments."""
    for batch_size in (1, 3):
        for args, in_dims in batchings(specs, batch_size, writes_first):
            copies = [x.clone() for x in args]
            lanes = [tree_leaves(fn(*lane(copies, in_dims, i))) for i in range(batch_size)]
            expected = [torch.stack(each) for each in zip(*lanes, strict=True)]
            assert_close(tree_leaves(vmap(fn, in_dims)(*args)), expected, equal_nan=True)
            assert_close(args, copies, equal_nan=True)

    empty = tree_leaves(vmap(fn)(*(examples(spec, 0) for spec in specs)))
    assert [(x.shape, x.dtype) for x in empty] == [((0, *x.shape[1:]), x.dtype) for x in expected]
    assert ops_sent(fn, specs, 2) == ops_sent(fn, specs, 5)


def check_refused_like_one_example(fn, specs):
    """A call that one example cannot make fails in the same way, though the sizes coincide."""
    with pytest.raises((RuntimeError, IndexError)) as alone:
        fn(*map(examples, specs))
    for batch_size in (1, 2):
        with pytest.raises(alone.type):
            vmap(fn)(*(examples(spec, batch_size) for spec in specs))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


def ops_sent(fn, specs, batch_size, **options):
    """List the ops that reach the kernels."""
    args = [examples(spec, batch_size) for spec in specs]
    with Recorder() as recorder:
        vmap(fn, **options)(*args)
    return recorder.ops
