"""Checks of a vmapped function against a plain loop. `samples` says what a case is."""

import itertools

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from layerstack import vmap
from tests.oracles import OpLog
from tests.rules.samples import draw


def patterns(count, writes_first=False):
    """Yield `in_dims` for each choice of mapped arguments, with lanes first or last in memory."""
    for in_dims in itertools.product((0, -1, None), repeat=count):
        dims = [dim for dim in in_dims if dim is not None]
        is_typical = not any(dims) or dims == [-1, 0, -1, 0, -1, 0][: len(dims)]
        if dims and (count < 3 or is_typical) and not (writes_first and in_dims[0] is None):
            yield in_dims


def batchings(makers, lanes, writes_first=False):
    """Yield arguments and their `in_dims`."""
    torch.manual_seed(0)
    for in_dims in patterns(len(makers), writes_first):
        yield draw(makers, in_dims, lanes), in_dims


def lane(args, in_dims, i):
    return [x if dim is None else x.select(dim, i) for x, dim in zip(args, in_dims, strict=True)]


def looped(function, in_dims, dense=True):
    """The oracle. Some kernels ignore strides, so it copies each example unless told not to."""

    def run(*args):
        size = next(x.shape[dim] for x, dim in zip(args, in_dims, strict=True) if dim is not None)
        lanes = [lane(args, in_dims, i) for i in range(size)]
        if dense:
            pairs = (zip(each, in_dims, strict=True) for each in lanes)
            lanes = [[x if dim is None else x.clone() for x, dim in each] for each in pairs]
        results = [tree_leaves(function(*each)) for each in lanes]
        return tuple(map(torch.stack, zip(*results, strict=True)))

    return run


def check_against_loop(function, makers, lanes=3, writes_first=False):
    """Compare the results, and the arguments afterwards.

    Three lanes, since sizes that coincide with the batch are where a misplaced dim hides.
    """
    for args, in_dims in batchings(makers, lanes, writes_first):
        copies = [x.clone() for x in args]
        expected = looped(function, in_dims, dense=not writes_first)(*copies)
        assert_close(
            (tree_leaves(vmap(function, in_dims)(*args)), args),
            (expected, copies),
            equal_nan=True,
            msg=lambda text, in_dims=in_dims: f"in_dims={in_dims}: {text}",
        )


def ops_sent(function, makers, lanes, **options):
    """List the ops that reach the kernels."""
    args = draw(makers, [0] * len(makers), lanes)
    with OpLog() as log:
        vmap(function, **options)(*args)
    return log.ops


def check_op_count(function, makers):
    """More lanes must not send more ops to the kernels."""
    assert len(ops_sent(function, makers, 2)) == len(ops_sent(function, makers, 7))


def check_empty_batch(function, makers, writes_first=False):
    example = draw(makers, [None] * len(makers), 1)
    expected = [x.unsqueeze(0)[:0] for x in tree_leaves(function(*example))]
    for in_dims in patterns(len(makers), writes_first):
        if -1 not in in_dims:
            args = [x if d is None else x[None][:0] for x, d in zip(example, in_dims, strict=True)]
            assert_close(tree_leaves(vmap(function, in_dims)(*args)), expected)


def check_rule(function, makers, writes_first=False):
    for lanes in (1, 3):
        check_against_loop(function, makers, lanes, writes_first)
    check_op_count(function, makers)
    check_empty_batch(function, makers, writes_first)


def check_refused_like_one_example(function, makers):
    """A call that one example cannot make fails in the same way, though the sizes coincide."""
    with pytest.raises((RuntimeError, IndexError)) as alone:
        function(*draw(makers, [None] * len(makers), 1))
    for lanes in (1, 2):
        with pytest.raises(alone.type):
            vmap(function)(*draw(makers, [0] * len(makers), lanes))


class ResultLog(OpLog):
    """Also keeps what each op returned."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, super().__torch_dispatch__(op, types, args, kwargs)))
        return self.calls[-1][1]
