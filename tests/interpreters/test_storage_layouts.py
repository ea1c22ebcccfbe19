"""Results whose layout in memory a layer must carry through: strided windows and sparse lanes."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from layerstack import LoopWarning, functionalize, grad, vjp, vmap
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
