"""A differentiated tensor that is passed for a number never gets a derivative of zero."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from layerstack import ArgumentTypeError, grad, jacfwd, jit, jvp, laplacian, vmap

pytestmark = pytest.mark.filterwarnings("ignore::layerstack.LoopWarning")

X = torch.tensor([-1.0, 0.5, 2.0])
CALLS = {
    "softplus": lambda s: F.softplus(X, beta=s),
    "leaky_relu": lambda s: F.leaky_relu(X, s),
    "pad": lambda s: F.pad(X, (1, 1), value=s),
    "clamp": lambda s: torch.clamp(X, min=s, max=1.0),
}
AGREEING, DIFFERING = torch.tensor([0.7, 0.7]), torch.tensor([0.7, 0.8])
WAYS = {
    "jvp": lambda f, s: jvp(f, (s[0],), (s[0],)),
    "jit": lambda f, s: jit(jacfwd(f))(s[0]),
    "laplacian": lambda f, s: laplacian(f)(s[0]),
    "vmap_jacfwd": lambda f, s: vmap(jacfwd(f))(s),
    "jacfwd_vmap": lambda f, s: jacfwd(vmap(f))(s),
    "laplacian_vmap": lambda f, s: laplacian(vmap(f))(s),
    "grad_vmap": lambda f, s: grad(lambda s: vmap(f)(s).sum())(s),
    "autograd_vmap": lambda f, s: vmap(f)(s.clone().requires_grad_()),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CALLS)
def test_it_is_refused(name, way):
    for numbers in (AGREEING, DIFFERING):
        with pytest.raises(ArgumentTypeError, match=f"where {name} takes a number"):
            WAYS[way](CALLS[name], numbers)


def test_reading_it_on_purpose_makes_a_constant():
    def f(s):
        return s * (s.item() + math.sqrt(s) ** 2 + F.leaky_relu(-torch.ones(()), s.detach()))

    assert_close(jacfwd(f)(torch.tensor(0.7)), torch.tensor(0.7))
    assert_close(grad(lambda s: vmap(f)(s).sum())(AGREEING), AGREEING)
    assert_close(laplacian(lambda s: s * f(s))(AGREEING[0]), torch.tensor(1.4))


def test_a_constant_number_may_meet_a_differentiated_operand():
    slopes = jacfwd(lambda x: vmap(F.leaky_relu)(x, DIFFERING))(-torch.ones(2))
    assert_close(slopes, DIFFERING.diag())


def test_calls_that_are_respelt_with_tensors_have_a_tangent():
    def f(s):
        return torch.add(torch.full((3,), s), X, alpha=s).sum()

    expected = torch.full((2,), 3 + X.sum())
    assert_close(jacfwd(vmap(f))(DIFFERING), expected.diag())


@pytest.mark.parametrize("derivative", [grad, jacfwd])
def test_linspace_and_logspace_move_with_their_ends(derivative):
    def f(s):
        return (torch.linspace(s, 2 * s, 3) * X).sum() + torch.logspace(0, end=s, steps=2)[1]

    def slope(s):
        return -1 + 0.5 * 1.5 + 2 * 2 + 10**s * math.log(10)

    assert_close(derivative(f)(DIFFERING[0]), slope(DIFFERING[0]))
    assert_close(vmap(derivative(f))(DIFFERING), slope(DIFFERING))
    assert_close(derivative(lambda s: vmap(f)(s).sum())(DIFFERING), slope(DIFFERING))
