"""Ways to nest transforms around a program, each with an answer from loops and plain autograd.

A program takes a vector of four numbers and returns a tensor. Each nesting returns (got, want).
"""

import itertools
import warnings

import pytest
import torch
from torch.testing import assert_close

import layerstack as ls
from tests.oracles import central_difference, loop, rand


def scalar(f):
    return lambda x: f(x).double().sin().sum()


def plain_grad(f, x):
    x = x.detach().requires_grad_()
    y = f(x)
    return torch.autograd.grad(y, x, materialize_grads=True)[0] if y.requires_grad else x * 0


def looped(f):
    return lambda xs: loop(f, xs)


def vmap(f):
    xs = rand(3, 4)
    return ls.vmap(f)(xs), loop(f, xs)


def vmap_last_dim(f):
    xs = rand(4, 4)
    return ls.vmap(f, in_dims=1)(xs), loop(f, xs.T)


def vmap_chunks(f):
    xs = rand(3, 4)
    return ls.vmap(f, chunk_size=2)(xs), loop(f, xs)


def vmap_vmap(f):
    xs = rand(2, 3, 4)
    return ls.vmap(ls.vmap(f))(xs), loop(looped(f), xs)


def functionalize(f):
    x = rand(4)
    return ls.functionalize(f)(x), f(x)


def vmap_functionalize(f):
    xs = rand(3, 4)
    return ls.vmap(ls.functionalize(f))(xs), loop(f, xs)


def functionalize_vmap(f):
    xs = rand(3, 4)
    return ls.functionalize(ls.vmap(f))(xs), loop(f, xs)


def last_of(jitted, *calls):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ls.RetraceWarning)
        return [jitted(*args) for args in calls][-1]


def jit_vmap(f):
    xs = rand(3, 4)
    return last_of(ls.jit(ls.vmap(f)), [rand(3, 4)], [rand(3, 4)], [xs]), loop(f, xs)


def pure_jit_vmap(f):
    xs = rand(3, 4)
    return last_of(ls.jit(ls.vmap(f), pure=True), [rand(3, 4)], [xs]), loop(f, xs)


def taken_over(transform, f, xs):
    """Run `f` in a call that has been replayed up to there, so that it starts on a placeholder."""
    jitted = ls.jit(lambda xs, g: transform(lambda x: g(x * 1))(xs))
    return last_of(jitted, [xs, torch.sin], [xs, f])


def late_vmap(f):
    xs = rand(3, 4)
    return taken_over(ls.vmap, f, xs), loop(f, xs)


def late_vmap_grad(f):
    xs = rand(3, 4)
    got = taken_over(lambda g: ls.vmap(ls.grad(scalar(g))), f, xs)
    return got, loop(lambda x: plain_grad(scalar(f), x), xs)


def grad(f):
    x = rand(4)
    return ls.grad(scalar(f))(x), plain_grad(scalar(f), x)


def vmap_grad(f):
    xs = rand(3, 4)
    return ls.vmap(ls.grad(scalar(f)))(xs), loop(lambda x: plain_grad(scalar(f), x), xs)


def grad_vmap(f):
    xs = rand(3, 4)
    return ls.grad(scalar(ls.vmap(f)))(xs), plain_grad(scalar(looped(f)), xs)


def backward_vmap(f):
    xs = rand(3, 4)
    return plain_grad(scalar(ls.vmap(f)), xs), plain_grad(scalar(looped(f)), xs)


def jacrev(f):
    x = rand(4)
    return ls.jacrev(f)(x), torch.autograd.functional.jacobian(f, x)


def jvp_vmap(f):
    xs, vs = rand(3, 4), rand(3, 4)
    return ls.jvp(ls.vmap(f), (xs,), (vs,))[1], central_difference(looped(f), xs, vs)


def vmap_jvp(f):
    xs, vs = rand(3, 4), rand(3, 4)
    got = ls.vmap(lambda x, v: ls.jvp(f, (x,), (v,))[1])(xs, vs)
    return got, central_difference(looped(f), xs, vs)


def vmap_hessian(f):
    xs = rand(2, 4)
    want = loop(lambda x: torch.autograd.functional.hessian(scalar(f), x), xs)
    return ls.vmap(ls.hessian(scalar(f)))(xs), want


MAPPED = [vmap, vmap_last_dim, vmap_chunks, vmap_vmap, jit_vmap, pure_jit_vmap, late_vmap]
FUNCTIONAL = [functionalize, vmap_functionalize, functionalize_vmap]
REVERSE = [grad, vmap_grad, grad_vmap, backward_vmap, jacrev, late_vmap_grad]
FORWARD = [jvp_vmap, vmap_jvp, vmap_hessian]
ALL = MAPPED + FUNCTIONAL + REVERSE + FORWARD


def under(nestings):
    """Turn a function that sets up and returns a program into a test of it under each nesting."""

    def decorate(make):
        @pytest.mark.parametrize("nesting", nestings)
        def test(nesting):
            got, want = nesting(make())
            assert type(got) is torch.Tensor
            assert_close(got, want, rtol=1e-5, atol=1e-6)

        return test

    return decorate


def program(nestings):
    """As `under`, for a program that needs no setting up."""
    return lambda f: under(nestings)(lambda: f)


def mlp(*widths):
    pairs = itertools.pairwise(widths)
    layers = [m for a, b in pairs for m in (torch.nn.Linear(a, b), torch.nn.Tanh())]
    return torch.nn.Sequential(*layers[:-1]).double()
