import pytest
import torch
from torch.testing import assert_close

from layerstack import grad, vmap
from layerstack.errors import TransformError
from tests.rules.looping import check_rule
from tests.rules.samples import cases

FACTORS = torch.tensor([2.0, 3.0], device="cpu")


@cases(
    unary=(lambda x, y: torch._foreach_sin([x, y]), (3,), ()),
    lists=(lambda x, y: torch._foreach_add([x, y], [y, y], alpha=2), (3,), (3,)),
    numbers=(lambda x, y: torch._foreach_mul([x, y], [2, 3]), (3,), (2,)),
    one_tensor=(lambda x, scale: torch._foreach_div([x, x[0]], scale), (3,), ()),
    number_first=(lambda x: torch._foreach_pow(2.0, [x]), (3,)),
    addcmul=(lambda x, y: torch._foreach_addcmul([x], [y], [y], 2), (3,), (3,)),
    addcdiv=(lambda x, y: torch._foreach_addcdiv([x, y], [y, x], [x, y], FACTORS), (3,), (3,)),
    lerp=(lambda x, y: torch._foreach_lerp([x], [y], 0.25), (3,), (3,)),
    maximum=(lambda x, y: torch._foreach_maximum([x], [y]), (3,), (3,)),
    minimum_number=(lambda x: torch._foreach_minimum([x], 0.0), (3,)),
    norm=(lambda x, y: torch._foreach_norm([x, y], 1), (3, 3), ()),
    max=(lambda x: torch._foreach_max([x]), (3, 3)),
)
def test_vmap_equals_the_loop(function, makers):
    check_rule(function, makers)


@pytest.mark.parametrize("name", ["add", "maximum", "copy"])
def test_in_place_ops_write_what_the_loop_writes(name):
    def update(x, y):
        getattr(torch, f"_foreach_{name}_")([x[0], x[1]], [y, -y])
        return x

    check_rule(update, [(2, 3), (3,)], writes_first=True)


def test_lists_of_unequal_length_are_refused():
    with pytest.raises(TransformError, match="one length"):
        vmap(lambda x: torch._foreach_add([x, x], [x]))(torch.ones(2, 3))


def test_grad_follows_a_write_into_an_earlier_view_and_notices_one_into_a_saved_tensor():
    def f(take, x):
        y = x * 1
        taken = take(y)
        torch._foreach_mul_([y], 2.0)
        return taken.sum()

    x = torch.ones(2)
    assert_close(grad(f, 1)(lambda y: y[:1], x), torch.tensor([2.0, 0.0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(f, 1)(torch.sin, x)
