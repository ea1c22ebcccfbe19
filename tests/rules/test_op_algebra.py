"""Each op in the table of linear ops is linear in each of its groups."""

import pytest
import torch
from torch.testing import assert_close

from layerstack.core.ops import map_tensors, op_of
from layerstack.extend import is_elementwise, linear_ops
from tests.oracles import rand

aten = torch.ops.aten
INDEX = torch.tensor([1, 0])
# The arguments of one call. A set stands for a random tensor with that many dims of size 2.
CALLS = {
    "alias clone _to_copy t squeeze tril triu diagonal diag_embed unbind": ({2},),
    "neg sum mean trace": ({2},),
    "_unsafe_view expand expand_copy repeat": ({2}, [2, 2]),
    "transpose select slice": ({2}, 0, 1),
    "unsqueeze cumsum split": ({2}, 1),
    "permute": ({2}, [1, 0]),
    "flip roll": ({2}, [1]),
    "split_with_sizes": ({2}, [1, 1]),
    "unfold": ({2}, 0, 1, 1),
    "select_backward": ({1}, [2, 2], 0, 1),
    "slice_backward": ({2}, [3, 2], 0, 0, 2, 1),
    "cat stack": ([{2}, {2}],),
    "index": ({2}, [INDEX]),
    "index_select gather": ({1}, 0, INDEX),
    "avg_pool2d _adaptive_avg_pool2d": ({3}, [1, 2]),
    "avg_pool3d _adaptive_avg_pool3d": ({4}, [1, 1, 2]),
    "div add sub rsub copy slice_scatter mul mm": ({2}, {2}),
    "select_scatter": ({2}, {1}, 0, 1),
    "diagonal_scatter mv": ({2}, {1}),
    "masked_fill": ({1}, INDEX > 0, {0}),
    "constant_pad_nd": ({1}, [1, 1], 0),
    "index_put": ({1}, [INDEX[:1]], {0}),
    "index_add scatter_add": ({1}, 0, INDEX, {1}),
    "index_fill": ({1}, 0, INDEX[:1], {0}),
    "masked_scatter": ({1}, INDEX > 0, {1}),
    "where": (INDEX > 0, {1}, {1}),
    "bmm": ({3}, {3}),
    "dot": ({1}, {1}),
}
ARGUMENTS = {name: args for names, args in CALLS.items() for name in names.split()}


def made(spec):
    if isinstance(spec, set):
        return rand(2, *[2] * min(spec))[0]
    return [made(each) for each in spec] if isinstance(spec, list | tuple) else spec


def summed(one, other):
    return list(map(summed, one, other)) if isinstance(one, list | tuple) else one + other


@pytest.mark.parametrize("name", sorted({op_of(op).name for op in linear_ops()}))
def test_linear_in_each_group(name):
    op, x, y = getattr(aten, name), made(ARGUMENTS[name]), made(ARGUMENTS[name])
    (groups,) = {groups for each, groups in linear_ops().items() if each.overloadpacket is op}
    for group in groups:
        other = [map_tensors(lambda t: t * -3, y[i]) if i in group else a for i, a in enumerate(x)]
        both = [summed(a, other[i]) if i in group else a for i, a in enumerate(x)]
        assert_close(op(*both), summed(op(*x), op(*other)))


def test_elementwise():
    assert is_elementwise(aten.sin.default) and is_elementwise(aten.hardswish.default)
    assert not is_elementwise(aten.cumsum.default) and not is_elementwise(torch.sin)
    assert not is_elementwise(aten.equal.default)
