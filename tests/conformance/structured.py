"""The derivatives that use structure, checked against the plain ones that they stand for."""

import torch

import layerstack
from tests.conformance.compositions import assert_same, smooth_part
from tests.conformance.differences import along_curve, mixed_derivative, mixed_difference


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
