"""Nestings of the transforms, each beside the same thing done with loops and plain autograd.

Each takes `f(w, x)`, which returns a number, the shared `w`, and rows `xs`.
"""

import torch
from torch.testing import assert_close

from layerstack import functionalize, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from tests.oracles import loop, plain_grad, rand


def direction(w):
    return torch.linspace(-1, 2, w.numel(), dtype=w.dtype).view(w.shape)


def mapped(f):
    return vmap(f, (None, 0))


def looped(f):
    return lambda w, xs: loop(lambda x: f(w, x), xs)


def plain(f):
    return lambda w, x: plain_grad(lambda w: f(w, x), w)


def first(f):
    return lambda w, xs: f(w, xs[0])


def total(f):
    """Weigh the lanes differently, so that mixed-up cotangents show."""
    return lambda w, xs: (f(w, xs) * torch.arange(1, len(xs) + 1)).sum()


def by_backward(f):
    """`plain`, through `Tensor.backward`, which is all that a reentrant checkpoint allows."""

    def gradient(w, x):
        w = w.clone().requires_grad_()
        f(w, x).backward()
        return w.grad

    return gradient


def slope(f):
    return lambda w, x: jvp(lambda w: f(w, x), (w,), (direction(w),))[1]


def along(gradient):
    return lambda w, x: (gradient(w, x) * direction(w)).sum()


def plain_with_graph(f):
    return lambda w, x: plain_grad(lambda w: f(w, x), w, create_graph=True)


def plain_hvp(f):
    return plain(along(plain_with_graph(f)))


def times_direction(matrix):
    return lambda w, x: torch.tensordot(matrix(w, x), direction(w), w.ndim)


def pulled_later(f):
    return lambda w, x: vjp(lambda w: f(w, x), w)[1](w.new_ones(()))[0]


def twice(map_):
    return lambda f: lambda w, xs: map_(map_(f))(w, torch.stack([xs, xs.flip(0) / 2, -xs])).sum(0)


VALUES = {
    "vmap": (mapped, looped),
    "vmap(vmap)": (twice(mapped), twice(looped)),
    "functionalize": (lambda f: first(functionalize(f)), first),
    "vmap(functionalize)": (lambda f: mapped(functionalize(f)), looped),
}
REVERSE = {
    "grad": (lambda f: first(grad(f)), lambda f: first(plain(f))),
    "vjp": (lambda f: first(pulled_later(f)), lambda f: first(plain(f))),
    "jacrev": (lambda f: first(jacrev(f)), lambda f: first(plain(f))),
    "vmap(grad)": (lambda f: mapped(grad(f)), lambda f: looped(plain(f))),
    "grad(vmap)": (lambda f: grad(total(mapped(f))), lambda f: plain(total(looped(f)))),
    "backward(vmap)": (lambda f: by_backward(total(mapped(f))), lambda f: plain(total(looped(f)))),
    "grad(vmap(vmap))": (
        lambda f: grad(total(twice(mapped)(f))),
        lambda f: plain(total(twice(looped)(f))),
    ),
    "vmap(grad(vmap))": (
        lambda f: lambda w, xs: mapped(grad(total(mapped(f))))(w, torch.stack([xs, -xs])),
        lambda f: lambda w, xs: looped(plain(total(looped(f))))(w, torch.stack([xs, -xs])),
    ),
    "grad(functionalize)": (lambda f: first(grad(functionalize(f))), lambda f: first(plain(f))),
    "functionalize(grad)": (lambda f: first(functionalize(grad(f))), lambda f: first(plain(f))),
}
FORWARD = {
    "jvp": (lambda f: first(slope(f)), lambda f: first(along(plain(f)))),
    "jacfwd": (lambda f: first(jacfwd(f)), lambda f: first(plain(f))),
    "vmap(jvp)": (lambda f: mapped(slope(f)), lambda f: looped(along(plain(f)))),
    "jvp(vmap)": (lambda f: slope(mapped(f)), lambda f: looped(along(plain(f)))),
}
SECOND = {
    "grad(grad)": (lambda f: first(grad(along(grad(f)))), lambda f: first(plain_hvp(f))),
    "backward(grad)": (lambda f: first(by_backward(along(grad(f)))), lambda f: first(plain_hvp(f))),
    "jvp(grad)": (lambda f: first(slope(grad(f))), lambda f: first(plain_hvp(f))),
    "grad(jvp)": (lambda f: first(grad(slope(f))), lambda f: first(plain_hvp(f))),
    "jvp(jvp)": (lambda f: first(slope(slope(f))), lambda f: first(along(plain_hvp(f)))),
    "vmap(hessian)": (
        lambda f: mapped(times_direction(hessian(f))),
        lambda f: looped(plain_hvp(f)),
    ),
    "grad(vmap(grad))": (
        lambda f: grad(total(mapped(along(grad(f))))),
        lambda f: plain_hvp(total(looped(f))),
    ),
    "jacrev(grad(vmap))": (
        lambda f: times_direction(jacrev(grad(total(mapped(f))))),
        lambda f: plain_hvp(total(looped(f))),
    ),
}
FIRST = VALUES | REVERSE | FORWARD
ALL = FIRST | SECOND


def run(nesting, f, size=3):
    return ALL[nesting][0](f)(rand(size), rand(4, size))


def check(nesting, f, reference=None, size=3):
    ours, oracle = ALL[nesting]
    w, xs = rand(size), rand(4, size)
    assert_close(ours(f)(w, xs), oracle(reference or f)(w, xs))
