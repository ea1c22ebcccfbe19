"""The derivatives that use structure, checked against the plain ones that they stand for."""

from functools import partial

import torch
from torch.autograd import functional

import layerstack
from tests.conformance.compositions import assert_same, smooth_part
from tests.conformance.database import require
from tests.conformance.differences import (
    along_curve,
    assert_mixed_derivative,
    mixed_derivative,
    mixed_difference,
)
from tests.oracles import central_difference, plain_grad


def taylor(program, rng):
    """Three orders of `jet` are those of nested `jvp`."""
    height = along_curve(*smooth_part(program), 3)
    mixed_difference(height, 3)  # It fails near a kink.

    def fn(t):
        return height(t, t * t, t.sin())

    def run():
        t = torch.zeros((), dtype=torch.float64)
        _, terms = layerstack.jet(fn, (t,), ([t + 1, t, t],))
        nested = [mixed_derivative(lambda *ts: fn(sum(ts)), ["jvp"] * k) for k in (1, 2, 3)]
        assert_same([torch.stack(terms)], [t.new_tensor(nested)], slack=10)

    return run


def implicit(program, rng):
    """The inverse of a function, found by `custom_root`, has the derivatives of an inverse."""
    height, zero = along_curve(*smooth_part(program), 2), torch.zeros((), dtype=torch.float64)
    mixed_difference(height, 2)

    def fn(z):
        return 10 * z + height(z, z * z)

    assert_mixed_derivative(fn, ["autograd"])  # Some gradients are not those of the values.

    def inverse(t):
        return layerstack.custom_root(lambda z: fn(z) - fn(zero) - t, zero, lambda _, z: z)

    def run():
        first, second = layerstack.jvp(layerstack.grad(fn), (zero,), (zero + 1,))
        actual = layerstack.jvp(layerstack.grad(inverse), (zero,), (zero + 1,))
        assert_same(actual, (1 / first, -second / first**3))

    return run


def sparse(order):
    """A sparse Jacobian or Hessian, times a vector, is the product that plain autograd gives."""

    def check(program, rng):
        restricted, primals = smooth_part(program)
        sizes, x = [p.numel() for p in primals], torch.cat([p.flatten() for p in primals])
        require(x.is_floating_point() and 0 < len(x) < 700, "complex, empty or too large")

        def fn(x):
            parts = zip(x.split(sizes), primals, strict=True)
            ys = restricted(*(part.view(p.shape) for part, p in parts))
            y = torch.cat([(y.real + y.imag if y.is_complex() else y).flatten() for y in ys])
            return y if order == 1 else (y * torch.arange(len(y)).cos()).sin().sum()

        v = torch.randn_like(x if order == 2 else fn(x))
        expected = (functional.vjp if order == 1 else functional.vhp)(fn, x, v)[1]
        require(expected.isfinite().all(), "not finite")
        # Plain autograd may be wrong, and some gradients are by design not those of the values.
        u, g = torch.randn_like(x), fn if order == 1 else partial(plain_grad, fn)
        torch.testing.assert_close(
            expected @ u, v @ central_difference(g, x, u), rtol=1e-4, atol=1e-6
        )
        transform = layerstack.sparse_jacobian if order == 1 else layerstack.sparse_hessian
        return lambda: assert_same([v @ transform(fn)(x).to_dense()], [expected], slack=10)

    return check


def curvature(program, rng):
    """The Laplacian is that of nested `jvp`. Idle inputs make it keep its slots."""
    restricted, primals = smooth_part(program)
    count = sum(p.numel() for p in primals)
    require(0 < count < 130 and not any(p.is_complex() for p in primals), "unfit inputs")
    mixed_difference(along_curve(restricted, primals, 2), 2)

    def fn(idle, *xs):
        return restricted(*(x + (x - p).square() for x, p in zip(xs, primals, strict=True)))

    def second(*vs):
        slope = lambda *xs: layerstack.jvp(partial(fn, None), xs, vs)[1]  # noqa: E731
        return layerstack.jvp(slope, tuple(primals), vs)[1]

    def run():
        columns = torch.eye(count, dtype=torch.float64).split([p.numel() for p in primals], 1)
        basis = [c.reshape(count, *p.shape) for c, p in zip(columns, primals, strict=True)]
        expected = [y.sum(0) for y in layerstack.vmap(second, randomness="same")(*basis)]
        laplacian = layerstack.laplacian(fn, tuple(range(len(primals) + 1)))
        actual = laplacian(torch.zeros(count + 12, dtype=torch.float64), *primals)
        assert_same(actual, expected, slack=10)

    return run
