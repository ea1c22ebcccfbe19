import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from layerstack import grad, vmap
from tests.rules.looping import check_refused_like_one_example, check_rule, ops_sent
from tests.rules.samples import cases, ints, mask

aten = torch.ops.aten

OVER_DIMS = (torch.sum, torch.nansum, torch.mean, torch.amax, torch.linalg.vector_norm, torch.any)
OVER_ONE_DIM = (torch.prod, torch.max, torch.argmin, torch.aminmax, torch.median, torch.mode)
ALONG_DIM = (torch.cumsum, torch.cumprod, torch.cummax, torch.logcumsumexp, torch.log_softmax)
WHOLE = (torch.sum, torch.mean, torch.prod, torch.min, torch.all, torch.argmax, torch.norm)


@pytest.mark.parametrize("shape", [(), (3, 3)])
@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("op", [*OVER_DIMS, *OVER_ONE_DIM])
def test_reduction_over_a_dim(op, keepdim, shape):
    check_rule(functools.partial(op, dim=0, keepdim=keepdim), [shape])


@pytest.mark.parametrize("shape", [(), (3, 3)])
@pytest.mark.parametrize("op", ALONG_DIM)
def test_scan_along_a_dim(op, shape):
    check_rule(functools.partial(op, dim=-1), [shape])


@pytest.mark.parametrize("shape", [(), (3, 3)])
@pytest.mark.parametrize("op", [*WHOLE, torch.median, torch.nanmedian, torch.count_nonzero])
def test_reduction_of_the_whole_example(op, shape):
    check_rule(op, [shape])


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@cases(
    empty_list_is_all_dims=(lambda x: x.sum(()), (3, 3)),
    empty_list_is_no_dims=(lambda x: x.any(()), mask(3, 3)),
    argmax_flat_keepdim=(lambda x: x.argmax(keepdim=True), (3, 3)),
    sum_dtype=(lambda x: x.sum(dtype=torch.float32), (3,)),
    sum_of_nothing=(torch.sum, (0, 3)),
    median_of_nothing=(torch.median, (0,)),
    median_of_integers=(torch.median, ints(0, 5, 4)),
    median_with_nans=(lambda x: (x.log().median(), x.log().nanmedian()), (3,)),
    var_mean=(lambda x: torch.var_mean(x, (0, -1), correction=0), (3, 2, 3)),
    std=(torch.std, (3, 3)),
    logsumexp=(lambda x: x.logsumexp((0, 1)), (3, 3)),
    softmax_backward=(lambda g, y: aten._softmax_backward_data(g, y, 0, y.dtype), (3, 3), (3, 3)),
    glu=(lambda x: F.glu(x, 0), (4, 3)),
    renorm=(lambda x: x.renorm(2, 1, 0.5), (3, 3, 2)),
    dist=(lambda x, y: torch.dist(x, y, 3), (3,), (3, 1)),
    trace=(torch.trace, ints(0, 5, 3, 3, dtype=torch.int32)),
)
def test_vmap_equals_the_loop(function, makers):
    check_rule(function, makers)


@pytest.mark.parametrize("op", [torch.max, torch.median, torch.nanmedian])
def test_ties_share_the_gradient(op):
    xs = torch.tensor([[1.0, 2.0, 2.0], [3.0, 3.0, 3.0]])
    expected = torch.tensor([[0, 1 / 2, 1 / 2], [1 / 3, 1 / 3, 1 / 3]])
    assert_close(grad(lambda xs: vmap(op)(xs).sum())(xs), expected)


def test_sum_sends_on_one_op():
    assert ops_sent(torch.sum, [(3, 3)], 4) == [aten.sum.dim_IntList]


@cases(
    dim_before_first=(lambda x: x.sum(-2), (2,)),
    dim_of_scalar=(lambda x: x.cumsum(1), ()),
    trace_of_vector=(torch.trace, (2,)),
)
def test_what_one_example_cannot_do_is_refused(function, makers):
    check_refused_like_one_example(function, makers)
