"""Each op in the table of linear ops is linear in each of its groups."""

import pytest
import torch
from torch.testing import assert_close

from layerstack.core.ops import map_tensors, op_of, tensors_in
from layerstack.extend import is_copy, is_elementwise, linear_ops
from tests.oracles import rand

aten = torch.ops.aten
INDEX = torch.tensor([1, 0])
# The arguments of one call. A set stands for a random tensor with that many dims of size 2.
CALLS = {
    "alias clone _to_copy t squeeze tril triu diagonal diag_embed unbind": ({2},),
    "neg _neg_view sum mean trace": ({2},),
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
    "index _unsafe_index": ({2}, [INDEX]),
    "index_select gather": ({1}, 0, INDEX),
    "avg_pool2d _adaptive_avg_pool2d": ({3}, [1, 2]),
    "avg_pool3d _adaptive_avg_pool3d": ({4}, [1, 1, 2]),
    "div add sub rsub copy slice_scatter mul mm": ({2}, {2}),
    "select_scatter": ({2}, {1}, 0, 1),
    "diagonal_scatter mv": ({2}, {1}),
    "masked_fill": ({1}, INDEX > 0, {0}),
    "constant_pad_nd": ({1}, [1, 1], 0),
    "index_put": ({1}, [INDEX[:1]], {0}),
    "index_add index_copy scatter_add scatter": ({1}, 0, INDEX, {1}),
    "index_fill": ({1}, 0, INDEX[:1], {0}),
    "masked_scatter": ({1}, INDEX > 0, {1}),
    "where": (INDEX > 0, {1}, {1}),
    "take embedding": ({2}, INDEX),
    "masked_select": ({1}, INDEX > 0),
    "diagonal_backward": ({1}, [2, 2], 0, 0, 1),
    "unfold_backward": ({2}, [3], 0, 2, 1),
    "im2col": ({3}, [1, 2], [1, 1], [0, 1], [1, 1]),
    "col2im": ({2}, [1, 3], [1, 2], [1, 1], [0, 0], [1, 1]),
    "pixel_shuffle": ({3}, 1),
    "pixel_unshuffle": ({3}, 2),
    "_fft_c2c": ({1}, [0], 0, True),
    "reflection_pad1d replication_pad1d": ({2}, [1, 1]),
    "reflection_pad2d replication_pad2d": ({3}, [1, 1, 0, 1]),
    "reflection_pad3d replication_pad3d": ({4}, [1, 1, 0, 1, 1, 0]),
    "upsample_nearest1d": ({3}, [3]),
    "upsample_nearest2d": ({4}, [3, 4]),
    "upsample_nearest3d": ({5}, [3, 4, 1]),
    "upsample_linear1d": ({3}, [3], False),
    "upsample_bilinear2d upsample_bicubic2d": ({4}, [3, 4], False),
    "upsample_trilinear3d": ({5}, [3, 4, 1], False),
    "bmm": ({3}, {3}),
    "dot": ({1}, {1}),
}
ARGUMENTS = {name: args for names, args in CALLS.items() for name in names.split()}


NAMES = sorted({op_of(op).name for op in linear_ops()})
# The kernels of these take no complex numbers.
REAL = [name for name in NAMES if "pool" in name or "upsample" in name]


def made(spec, is_complex=False):
    if isinstance(spec, set):
        parts = rand(2, *[2] * min(spec))
        return torch.complex(*parts) if is_complex else parts[0]
    return [made(each, is_complex) for each in spec] if isinstance(spec, list | tuple) else spec


def summed(one, other):
    return list(map(summed, one, other)) if isinstance(one, list | tuple) else one + other


def groups_of(op):
    (groups,) = {groups for each, groups in linear_ops().items() if each.overloadpacket is op}
    return groups


@pytest.mark.parametrize("name", NAMES)
def test_linear_in_each_group(name):
    op, (x, y) = getattr(aten, name), made([ARGUMENTS[name]] * 2, name == "_fft_c2c")
    for group in groups_of(op):
        other = [map_tensors(lambda t: t * -3, y[i]) if i in group else a for i, a in enumerate(x)]
        both = [summed(a, other[i]) if i in group else a for i, a in enumerate(x)]
        assert_close(op(*both), summed(op(*x), op(*other)))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in REAL])
def test_linear_over_the_complex_numbers(name):
    def turned(value):
        return map_tensors(lambda t: t * 1j, value)

    op, x = getattr(aten, name), made(ARGUMENTS[name], is_complex=True)
    for group in groups_of(op):
        assert_close(op(*[turned(a) if i in group else a for i, a in enumerate(x)]), turned(op(*x)))


@pytest.mark.parametrize("name", sorted({op_of(op).name for op in linear_ops() if is_copy(op)}))
def test_a_copy_makes_no_new_number(name):
    op, x = getattr(aten, name), made(ARGUMENTS[name])
    (group,) = groups_of(op)
    given = torch.cat([t.flatten() for t in tensors_in([x[i] for i in group])])
    for result in tensors_in(op(*x)):
        assert (torch.isin(result, given) | (result == 0)).all()


def test_copies():
    assert is_copy(aten.flip.default) and is_copy(aten.where.self)
    assert not is_copy(aten.neg.default) and not is_copy(torch.flip)


def test_elementwise():
    assert is_elementwise(aten.sin.default) and is_elementwise(aten.hardswish.default)
    assert not is_elementwise(aten.cumsum.default) and not is_elementwise(torch.sin)
    assert not is_elementwise(aten.equal.default)
