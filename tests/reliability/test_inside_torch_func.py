"""Transforms of layerstack inside those of torch.func, against layerstack alone."""

import itertools

import pytest
import torch
from torch import func, nn
from torch.nn import functional as nnf
from torch.testing import assert_close

import layerstack as ls
from tests.oracles import DoubledSlope, rand

W = torch.linspace(-1, 1, 9, dtype=torch.float64, device="cpu").view(3, 3)


def with_writes(x):
    y = torch.zeros_like(x)
    y[1:3] = x[:2].sin()
    y.mul_(x.clone().add_(1))
    return y


def with_plain_autograd(x):
    leaf = x.detach().requires_grad_()
    return x * torch.autograd.grad(leaf.sin().sum(), leaf)[0]


class Doubled(torch.Tensor):
    def twice(self):
        return 2 * self.as_subclass(torch.Tensor)


PROGRAMS = {
    "layers": lambda x: nnf.silu(nnf.layer_norm(x @ W.to(x), (3,))).softmax(0),
    "writes": with_writes,
    "indexing": lambda x: x[x.argmax()[None]] * x.sort().values,
    "a Function": lambda x: DoubledSlope.apply(x * x) * x,
    "a module": lambda x: ls.functional_call(nn.PReLU(), {"weight": x[:1]}, x.sin()),
    "scan": lambda x: ls.scan(lambda c, x: (c.sin() * x, c), x[0], x)[1],
    "a subclass": lambda x: x.sin().as_subclass(Doubled).twice(),
}
INNER = {
    "grad": lambda f: ls.grad(lambda x: f(x).square().sum()),
    "vmap": lambda f: lambda x: ls.vmap(f)(torch.stack([x, x.cos()])),
    "jvp": lambda f: lambda x: ls.jvp(f, (x,), (x.sin(),))[1],
    "jacrev": ls.jacrev,
    "functionalize": ls.functionalize,
    "jit": lambda f: ls.jit(ls.jacfwd(f)),
}
OUTER = {
    "vmap": lambda lib, f, x: lib.vmap(f)(torch.stack([x, 2 * x])),
    "grad": lambda lib, f, x: lib.grad(lambda x: f(x).sin().sum())(x),
    "jvp": lambda lib, f, x: lib.jvp(f, (x,), (x,)),
    "hessians": lambda lib, f, x: lib.vmap(lib.hessian(lambda x: f(x).sum()))(x[None]),
}


@pytest.mark.parametrize(
    ("program", "inner", "outer"), list(itertools.product(PROGRAMS, INNER, OUTER))[::5]
)
def test_it_gives_what_layerstack_alone_does(program, inner, outer):
    f, x = INNER[inner](PROGRAMS[program]), rand(3)
    assert_close(OUTER[outer](func, f, x), OUTER[outer](ls, f, x))


@pytest.mark.parametrize("outer", OUTER)
def test_a_captured_tensor_of_torch_funcs(outer):
    x = rand(3)
    f = lambda w: ls.vmap(ls.grad(lambda x: (w * x).sin().sum()))(W.to(w))  # noqa: E731
    assert_close(OUTER[outer](func, f, x), OUTER[outer](ls, f, x))


@pytest.mark.parametrize("outer", OUTER)
def test_plain_autograd_inside_a_derivative(outer):
    f, x = INNER["grad"](with_plain_autograd), rand(3)
    assert_close(OUTER[outer](func, f, x), OUTER[outer](ls, f, x))


def test_each_library_handles_its_own_randomness():
    draw = ls.vmap(lambda x: x + torch.rand(()), randomness="same")
    got = torch.vmap(draw, randomness="different")(torch.zeros(2, 3))
    assert got[0].unique().numel() == 1 and got.unique().numel() == 2
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(draw)(torch.zeros(2, 3))


@pytest.mark.parametrize("libraries", [(func, ls, func), (ls, func, ls)])
@pytest.mark.parametrize("name", ["vmap", "jacrev"])
def test_the_libraries_cannot_alternate(libraries, name):
    f = torch.sin
    for library in libraries:
        f = getattr(library, name)(f)
    with pytest.raises(ls.UnsupportedError, match="cannot alternate"):
        f(rand(2, 2, 2))
