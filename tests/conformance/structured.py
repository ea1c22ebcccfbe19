"""The derivatives that use structure, checked against the plain ones that they stand for."""

import torch

import layerstack
from tests.conformance.compositions import assert_same, smooth_part
from tests.conformance.differences import (
    along_curve,
    assert_mixed_derivative,
    mixed_derivative,
    mixed_difference,
)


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
