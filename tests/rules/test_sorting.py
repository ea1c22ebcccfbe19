from functools import partial

import pytest
import torch

from layerstack import vmap
from layerstack.errors import DivergenceError
from tests.rules.looping import check_against_loop, check_rule
from tests.rules.samples import cases, distinct, ints, real


def ascending(*shape):
    return lambda: real(*shape)().sort().values


def shuffled(values):
    """The same distinct values in each example, in another order and with another offset."""
    return lambda: torch.tensor(values)[torch.randperm(len(values))] + torch.randint(9, ())


def with_nans():
    return torch.tensor([torch.nan, torch.nan, torch.nan, torch.inf, torch.randint(3, ())])


@cases(
    {
        "sort": (partial(torch.sort, dim=0, descending=True), real(3, 3)),
        "sort stable": (partial(torch.sort, stable=True), ints(0, 2, 2, 5)),
        "sort 0-d": (torch.sort, real()),
        "topk": (partial(torch.topk, k=2), real(3, 3)),
        "kthvalue": (partial(torch.kthvalue, k=2, dim=0, keepdim=True), real(3, 3)),
        "kthvalue 0-d": (partial(torch.kthvalue, k=1), real()),
        "searchsorted": (partial(torch.searchsorted, right=True), ascending(5), real(3, 2)),
        "searchsorted rows": (torch.searchsorted, ascending(3, 5), real(3, 2)),
        "searchsorted a number": (lambda x: torch.searchsorted(x, 0.1), ascending(5)),
        "searchsorted with a sorter": (
            lambda x, v: torch.searchsorted(x, v, sorter=x.argsort()),
            *(real(5), real()),
        ),
        "bucketize": (partial(torch.bucketize, out_int32=True), real(3, 2), ascending(4)),
        "isin": (torch.isin, ints(0, 6, 3, 2), ints(0, 6, 3)),
        "isin inverted": (partial(torch.isin, invert=True), ints(0, 3), ints(0, 3, 2)),
        "isin among NaNs": (torch.isin, with_nans, with_nans),
        "isin among none": (torch.isin, real(3), real(0)),
        "a number isin": (lambda x: torch.isin(1, x), ints(0, 3, 2)),
        "isin a number": (lambda x: torch.isin(x, 1), ints(0, 3)),
    }
)
def test_sorting_and_searching(function, makers):
    check_rule(function, makers)


def test_a_0d_example_is_compared_in_the_dtype_of_the_table():
    table = partial(torch.tensor, [0.1, 0.7], dtype=torch.float32)
    key = partial(torch.tensor, 0.7, dtype=torch.float64)
    check_against_loop(torch.searchsorted, [table, key])


everything = {"return_inverse": True, "return_counts": True}


@cases(
    {
        "unique": (lambda x: x.view(2, 3).unique(**everything), shuffled([0, 0, 1, 4, 4, 4])),
        "unique of none": (lambda x: x.unique(**everything), real(0)),
        "unique columns": (
            lambda x: torch.stack([x % 2, x]).unique(dim=1, **everything),
            shuffled([0, 0, 1, 4, 4]),
        ),
        "consecutive": (
            lambda x: x[[0, 0, 1, 0, 2, 2]].unique_consecutive(**everything),
            distinct(9, 3),
        ),
        "consecutive rows": (
            lambda x: x[[0, 0, 1, 0]].unique_consecutive(dim=0, **everything),
            real(2, 3),
        ),
        "quantile": (lambda x, q: x.quantile(q.sigmoid(), dim=1), real(3, 5), real(2)),
    }
)
def test_lanes_that_agree_on_all_that_python_reads(function, makers):
    check_against_loop(function, makers)


def test_unequally_many_distinct_elements_are_refused():
    with pytest.raises(DivergenceError, match="1, 2"):
        vmap(torch.unique)(torch.tensor([[1, 1], [1, 2]]))
