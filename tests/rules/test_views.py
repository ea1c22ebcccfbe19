import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from layerstack import grad, vmap
from layerstack.errors import DivergenceError, TransformError
from tests.rules.looping import (
    batchings,
    check_refused_like_one_example,
    check_rule,
    lane,
    ops_sent,
)
from tests.rules.samples import cases, cplx

aten = torch.ops.aten
COMPLEX = cplx(3)

views = cases(
    select=(lambda x: x.select(-2, -1), (3, 2, 3)),
    slice=(lambda x: x[1:, ::2], (3, 3)),
    narrow=(lambda x: x.narrow(-1, 1, 2), (3, 3)),
    unbind=(lambda x: x.unbind(1)[1], (3, 3)),
    split=(lambda x: x.split(2, -1)[1], (3, 3)),
    split_with_sizes=(lambda x: x.split([1, 2])[1], (3, 3)),
    chunk=(lambda x: x.chunk(2)[0], (3, 3)),
    unfold=(lambda x: x.unfold(0, 2, 2), (4, 3)),
    unfold_scalar=(lambda x: x.unfold(0, 1, 1), ()),
    diagonal=(lambda x: x.diagonal(1, 2, 0), (3, 2, 3)),
    transpose=(lambda x: x.transpose(0, -1), (3, 2, 3)),
    transpose_scalar=(lambda x: x.transpose(0, -1), ()),
    t=(torch.t, (3, 3)),
    t_vector=(torch.t, (3,)),
    permute=(lambda x: x.permute(2, 0, 1), (3, 2, 3)),
    unsqueeze=(lambda x: x[None, :, None].unsqueeze(-1), (3,)),
    squeeze=(torch.squeeze, (1, 3, 1)),
    squeeze_dims=(lambda x: x.squeeze((0, 1)), (1, 3, 1)),
    squeeze_scalar=(lambda x: x.squeeze(0), ()),
    view=(lambda x: x.view(-1, 2), (2, 3)),
    view_scalar=(lambda x: x.view(()), (1,)),
    reshape=(lambda x: x.reshape(3, 2, -1), (3, 4)),
    view_dtype=(lambda x: x.view(torch.int64), (3,)),
    view_as_real=(torch.view_as_real, COMPLEX),
    conj=(torch.conj, COMPLEX),
    negated_imag=(lambda z: z.conj().imag, COMPLEX),
    detach=(torch.detach, (3,)),
    as_strided=(lambda x: x.as_strided((2, 2), (2 * x.stride(0), x.stride(0))), (4,)),
)


@views
def test_a_write_through_a_view_reaches_the_argument(function, makers):
    check_rule(lambda x: function(x).mul_(2), makers, writes_first=True)


@views
def test_a_view_has_the_strides_of_one_example(function, makers):
    def geometry(x):
        view = function(x)
        steps = [step for size, step in zip(view.shape, view.stride(), strict=True) if size > 1]
        return torch.tensor([view.storage_offset(), *steps])

    for args, in_dims in batchings(makers, 3):
        assert_close(vmap(geometry, in_dims)(*args)[0], geometry(*lane(args, in_dims, 0)))


@cases(
    expand=(lambda x: x.expand(3, -1), (1, 2)),
    expand_rank=(lambda x: x.expand(2, 3, 3), (3,)),
    view_as_complex=(lambda x: torch.view_as_complex(x.contiguous()), (3, 2)),
    view_narrower_dtype=(lambda x: x.contiguous().view(torch.int32), (3,)),
    select_copy=(lambda x: torch.select_copy(x, 1, -1), (3, 3)),
    split_copy=(lambda x: torch.split_copy(x, 2), (3, 3)),
    view_copy=(lambda x: torch.view_copy(x.t(), (-1,)), (3, 2)),
    expand_copy=(lambda x: torch.expand_copy(x, (2, 3)).add_(1), (3,)),
    alias_copy=(lambda x: torch.alias_copy(x).add_(1), (3,)),
    as_strided_offset=(lambda x: x.clone().as_strided((2, 2), (1, 1), 1), (4,)),
    as_strided_base=(lambda x: x.clone()[2:].as_strided((3,), (1,), 0), (4,)),
    as_strided_scatter=(lambda x, y: x.clone().as_strided_scatter(y, (2,), (2,), 1), (2, 2), (2,)),
    as_strided_scatter_transposed=(
        lambda x, y: x.clone().t().as_strided_scatter(y, (2,), (1,), 1),
        (2, 3),
        (2,),
    ),
)
def test_vmap_equals_the_loop(function, makers):
    check_rule(function, makers)


@cases(
    select=(lambda x: x[1], (3, 3)),
    slice=(lambda x: x[1:], (3, 3)),
    view=(lambda x: x.view(-1), (3, 3)),
    t=(torch.t, (3, 3)),
    unsqueeze=(lambda x: x.unsqueeze(0), (3,)),
    expand=(lambda x: x.expand(1, 3), (1, 3)),
)
def test_common_views_send_on_one_op(function, makers):
    # Returned, a view of an argument would be copied.
    assert len(ops_sent(lambda x: function(x).ndim, makers, 4)) == 1


@cases(
    select_scalar=(lambda x: x.select(0, 0), ()),
    unbind_scalar=(torch.unbind, ()),
    dim_before_first=(lambda x: x.select(-2, 0), (2,)),
    t=(torch.t, (2, 2, 2)),
    permute=(lambda x: x.permute(0), (2, 2)),
    expand_to_fewer_dims=(lambda x: x.expand(2), (2, 2)),
    view_as_complex=(torch.view_as_complex, ()),
    view_dtype=(lambda x: x.view(torch.int32), ()),
)
def test_what_one_example_cannot_do_is_refused(function, makers):
    check_refused_like_one_example(function, makers)


def test_tensor_split_reads_split_points_that_the_examples_agree_on():
    def loss(x, points):
        return x.tensor_split(points)[1].sum()

    points = torch.tensor([1, 3], device="cpu")
    expected = torch.tensor([0.0, 1, 1, 0]).expand(2, 4)
    assert_close(vmap(grad(loss))(torch.ones(2, 4), points.repeat(2, 1)), expected)
    with pytest.raises(DivergenceError):
        vmap(loss)(torch.ones(2, 4), torch.stack([points, points - 1]))


def test_as_strided_cannot_read_the_next_example():
    with pytest.raises(TransformError, match="neighbour"):
        vmap(lambda x: x[:2].as_strided((4,), (1,), 1))(torch.randn(3, 4)[:2])


@pytest.mark.parametrize("in_dim", [0, 1, 2])
def test_gradient_of_a_write_through_a_view(in_dim):
    def loss(x):
        y = x.sin()
        y.t()[1:, 1].mul_(x[0, :2])
        return y.square().sum()

    xs = torch.randn(3, 3, 3, dtype=torch.float64)
    leaves = [x.clone().requires_grad_() for x in xs.unbind(in_dim)]
    expected = torch.stack([torch.autograd.grad(loss(x), x)[0] for x in leaves])
    assert_close(vmap(grad(loss), in_dim)(xs), expected)


def test_plain_forward_ad_works_inside_vmap():
    def derivative(x, tangent):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(forward_ad.make_dual(x, tangent).sin()).tangent

    for args, in_dims in batchings([(2,), (2,)], 3):
        lanes = [lane(args, in_dims, i) for i in range(3)]
        expected = torch.stack([x.cos() * tangent for x, tangent in lanes])
        assert_close(vmap(derivative, in_dims)(*args), expected)
