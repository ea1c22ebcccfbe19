import pytest
import torch
from torch.nn import functional as F

from layerstack import vmap
from layerstack.errors import DivergenceError
from tests.rules.looping import check_against_loop, check_rule
from tests.rules.samples import cases, distinct, ints, mask, real

aten = torch.ops.aten


@cases(
    {
        "take": (lambda x, i: x.t().take(i), real(2, 3), ints(-6, 6, 2, 2)),
        "put": (torch.put, real(2, 3), distinct(6, 2, 2), real(4)),
        "put, adding": (lambda x, i, v: x.put(i, v, True), real(3), ints(-3, 3, 4), real(4)),
        "masked_scatter": (torch.masked_scatter, real(2, 3), mask(3), real(3, 3)),
        "masked_scatter backward": (
            lambda g, m: aten.masked_scatter_backward(g, m, [3, 3]),
            *(real(2, 3), mask(3)),
        ),
        "nonzero_static": (lambda m: m.nonzero_static(size=3, fill_value=9), mask(2, 3)),
        "one_hot": (lambda i: F.one_hot(i, 4), ints(0, 4, 3)),
        "repeat_interleave": (
            lambda x, n: x.repeat_interleave(n, output_size=3),
            *(real(3), distinct(3, 3)),
        ),
        "segment_reduce": (
            lambda x, n: torch.segment_reduce(x, "sum", lengths=n, unsafe=True),
            *(real(3, 2), distinct(3, 3)),
        ),
    }
)
def test_result_of_fixed_shape(function, makers):
    check_rule(function, makers)


@cases(
    {
        "masked_select": (torch.masked_select, real(2, 3), mask(3, count=2)),
        "repeat_interleave": (torch.repeat_interleave, real(4), distinct(4, 4)),
        "one_hot": (F.one_hot, distinct(4, 4)),
    }
)
def test_result_whose_size_the_lanes_agree_on(function, makers):
    check_against_loop(function, makers)


@pytest.mark.parametrize("function", [F.one_hot, torch.repeat_interleave])
def test_lanes_that_need_different_sizes_are_refused(function):
    with pytest.raises(DivergenceError):
        vmap(function)(torch.tensor([[0, 1], [2, 1]]))


@pytest.mark.skipif(torch.empty(0).is_cuda, reason="a failed check ends the CUDA context")
@pytest.mark.parametrize(
    "function",
    [
        lambda n: torch.repeat_interleave(n, output_size=2),
        lambda n: n.masked_scatter(n > 0, n[:1]),
    ],
    ids=["repeats", "source"],
)
def test_a_lane_cannot_borrow_what_another_has_to_spare(function):
    failure = pytest.raises((IndexError, RuntimeError), match=r"output_size|out of")
    with torch.device("cpu"), failure:  # A failed assertion would end the GPU's context.
        vmap(function)(torch.tensor([[0, 1], [2, 1]]))
