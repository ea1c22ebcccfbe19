"""Results whose layout in memory a layer must carry through: strided windows and sparse lanes."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from layerstack import LoopWarning, UnsupportedError, functionalize, grad, jacfwd, jacrev, vjp, vmap
from tests.oracles import loop, plain_grad, rand


@pytest.mark.parametrize("layout", [torch.clone, lambda x: x.mT.clone()])
def test_a_functionalized_write_through_as_strided_has_the_gradient_of_the_write(layout):
    def f(x):
        y = layout(x)
        y.as_strided((2, 2), (2, 1), 1).mul_(x[:2, :2])
        return (y.sin() * x).sum()

    xs = rand(2, 3, 3)
    assert_close(vmap(grad(functionalize(f)))(xs), loop(partial(plain_grad, f), xs))


def test_a_pullback_that_returns_a_stale_view_is_differentiated_again():
    x, source, u, v = rand(4), rand(2), rand(4), rand(4)

    def pull(u):
        return vjp(lambda x: x.as_strided_scatter(source, (2,), (2,)), x)[1](u)[0]

    assert_close(vjp(pull, u)[1](v)[0] @ u, pull(u) @ v)


def test_a_sparse_lane_knows_that_it_is_sparse():
    xs = rand(3, 2, 2).relu()
    with pytest.warns(LoopWarning):
        assert_close(vmap(lambda x: x.to_sparse().to_dense())(xs), xs)


def test_as_strided_scatter_gives_no_gradient_to_what_it_overwrites():
    x, source, c = rand(4), rand(2), rand(4)
    gradient = grad(lambda x: x.as_strided_scatter(source, (2,), (1,), 1) @ c)(x)
    assert_close(gradient, c * c.new_tensor([1, 0, 0, 1]))


def reshapes_the_base(y, x):
    row = y[0]
    y.t_()
    return row


def writes_under_a_reshaped_view(y, x):
    view = y[:2].t_()
    y.mul_(x)
    return view


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
@pytest.mark.parametrize("edit", [reshapes_the_base, writes_under_a_reshaped_view])
def test_a_view_that_autograd_would_misplace_is_refused(transform, edit):
    with pytest.raises(UnsupportedError, match="reshaped in place"):
        transform(lambda x: edit(x.sin(), x))(rand(2, 2))


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_a_view_can_be_reshaped_in_place_again_and_again(transform):
    def f(x):
        y = x.sin()
        return y[:2].t_().unsqueeze_(0).transpose_(0, 1) * x[0] + y.sum()

    x = rand(2, 2)
    assert_close(transform(f)(x), torch.autograd.functional.jacobian(f, x))
