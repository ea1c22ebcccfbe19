import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from layerstack import vmap
from layerstack.errors import DivergenceError
from tests.rules.looping import check_against_loop, check_rule
from tests.rules.samples import cases, distinct, ints, mask, real

aten = torch.ops.aten
ALL = slice(None)


def assigned(x, key, values):
    x = x.clone()
    x[key] = values
    return x


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    shapes=st.lists(st.sampled_from([None, (), (3,), (2, 1)]), min_size=1, max_size=3).filter(
        lambda shapes: any(shape is not None for shape in shapes)
    ),
    value_rank=st.integers(0, 5),
)
def test_any_pattern_of_indices_reads_and_accumulates_as_the_loop(shapes, value_rank):
    makers = [ints(-3, 3, *shape) for shape in shapes if shape is not None]

    def key(indices):
        given = iter(indices)
        return [None if shape is None else next(given) for shape in shapes]

    x = real(3, 3, 3, 2)
    selected = aten.index(x(), key([make() for make in makers])).shape
    values = real(*selected[max(len(selected) - value_rank, 0) :])
    check_against_loop(lambda x, *i: aten.index(x, key(i)), [x, *makers])
    check_against_loop(lambda x, v, *i: aten.index_put(x, key(i), v, True), [x, values, *makers])


@cases(
    {
        "rows": (lambda x, i: x[i], real(3, 3), ints(-3, 3, 2)),
        "separated": (lambda x, i: x[:, i, :, i], real(2, 3, 3, 3), ints(0, 3, 3)),
        "assign": (
            lambda x, i, v: assigned(x, (ALL, i), v),
            real(3, 4),
            distinct(4, 3),
            real(3, 1),
        ),
        "fill by mask": (lambda x, m: assigned(x, m, 2.0), real(3, 4), mask(3, 4)),
        "fill by mask from a tensor": (assigned, real(3, 4), mask(3, 4), real()),
        "fill rows by mask": (assigned, real(3, 2, 4), mask(3, 2), real(4)),
        "fill inner dims by mask": (
            lambda x, m, v: assigned(x, (ALL, m), v),
            *(real(3, 2, 3, 3), mask(2, 3), real(3, 1, 3)),
        ),
        "add by mask": (lambda x, m, v: x.index_put((m,), v, True), real(4), mask(4), real(1)),
        "masked read": (
            lambda x, m, i: aten._unsafe_masked_index(x, m, [i], 7),
            *(real(4), mask(3), ints(0, 4, 3)),
        ),
        "masked add": (
            lambda x, m, i, v: aten._unsafe_masked_index_put_accumulate(x, m, [i], v),
            *(real(4), mask(3), ints(0, 4, 3), real(3)),
        ),
    }
)
def test_indexing(function, makers):
    check_rule(function, makers)


@cases(
    {
        "read": (lambda x, m: x[m], real(3, 2, 3), mask(3, 2, count=3)),
        "read none": (lambda x, m: x[m], real(3), mask(3, count=0)),
        "with an index": (
            lambda x, m, i: x[m, :, i],
            real(3, 2, 3),
            mask(3, count=2),
            ints(0, 3, 2),
        ),
        "assign": (assigned, real(2, 3), mask(2, 3, count=3), real(3)),
    }
)
def test_masks_that_select_equally_many(function, makers):
    check_against_loop(function, makers)


def test_masks_that_select_unequally_many_are_refused_with_the_counts():
    x = torch.tensor([[1.0, -1.0, -1.0], [1.0, 1.0, 1.0]])
    with pytest.raises(DivergenceError, match="1, 3"):
        vmap(lambda x: x[x > 0])(x)


def test_assignment_reaches_the_callers_tensor():
    x = torch.tensor([[1.0, -1.0], [-2.0, -3.0], [4.0, 5.0]])
    expected = x.relu()

    def clear(column):
        column[column < 0] = 0
        return column

    vmap(clear, in_dims=1)(x)
    assert_close(x, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i, i],
        lambda x, i: x[torch.stack([i, i]) > 0],
        lambda x, i: assigned(x, i > 0, 1.0),
    ],
    ids=["too many indices", "mask of too many dims", "mask of the wrong size"],
)
def test_indices_that_do_not_fit_one_example_raise(function):
    with pytest.raises(IndexError):
        vmap(function)(torch.randn(2, 2), torch.zeros(2, 1, dtype=torch.int64))
