from functools import partial

import pytest
import torch

from layerstack import vmap
from layerstack.errors import DivergenceError
from tests.rules.looping import check_against_loop, check_op_count
from tests.rules.samples import cases, ints, real


def whole_numbers():
    """Values that fall on the edges of bins."""
    return torch.randint(-1, 6, (12,)).double()


@cases(
    {
        "bincount": (partial(torch.bincount, minlength=5), ints(0, 5, 4)),
        "bincount weighted": (partial(torch.bincount, minlength=5), ints(0, 5, 4), real(4)),
        "histc": (partial(torch.histc, bins=4), real(3, 4)),
        "histc in a range": (partial(torch.histc, bins=4, min=0, max=4), whole_numbers),
        "histc of one value": (partial(torch.histc, bins=3), real()),
    }
)
def test_counts(function, makers):
    check_against_loop(function, makers)
    check_op_count(function, makers)


@cases(
    {
        "own range": (lambda x, w: torch.histogram(x, 4, weight=w), real(3, 4), real(3, 4)),
        "density": (partial(torch.histogram, bins=4, range=(0, 4), density=True), whole_numbers),
        "edges": (lambda x, e: torch.histogram(x, e.sort().values), real(9), real(4)),
        "of none": (partial(torch.histogram, bins=2), real(0)),
        "points": (partial(torch.histogramdd, bins=[2, 3], density=True), real(3, 4, 2)),
    }
)
def test_histogram(function, makers):
    with torch.device("cpu"):  # The only device on which one example runs.
        check_against_loop(function, makers)


def test_bincounts_of_different_lengths_are_refused():
    with pytest.raises(DivergenceError, match="2, 4"):
        vmap(torch.bincount)(torch.tensor([[0, 1], [3, 1]]))
