"""Higher derivatives, checked against finite differences, which share no formula with PyTorch.

An operator is made into a real function of a few real numbers, one for each level. Its mixed
derivative at 0 is the same number however each level takes its part.
"""

import itertools
import math

import torch

import layerstack

STEP = 1e-3


def _randn_like(x):
    return torch.randn(x.shape, dtype=x.dtype, device=x.device)


def along_curve(fn, primals, order):
    """Make a function of `order` numbers out of one from tensors to a sequence of tensors.

    It is not linear on either side of `fn`, so tangents and cotangents vary too.
    """
    outputs = fn(*primals)
    weights = [_randn_like(y) for y in outputs]
    directions = [torch.randn(*x.shape, order, dtype=x.dtype) / 4 for x in primals]

    def project(results):
        return sum((y * w).real.sum() for y, w in zip(results, weights, strict=True))

    base, scale = project(outputs).item(), 1 + sum(y.detach().norm().item() for y in outputs)

    def height(*numbers):
        steps = torch.stack(numbers)
        steps = steps * (1 + steps.sum())
        moved = [x + v @ steps.to(x.dtype) for x, v in zip(primals, directions, strict=True)]
        return ((project(fn(*moved)) - base) / scale + 1).square()

    return height


def zeros(order):
    return [torch.zeros((), dtype=torch.float64) for _ in range(order)]


def mixed_difference(fn, order):
    """Estimate the mixed derivative of a function near 1, and the error of the estimate."""

    def estimate(step):
        corners = itertools.product((1, -1), repeat=order)
        total = sum(
            math.prod(signs) * fn(*torch.tensor(signs, dtype=torch.float64).mul(step)).item()
            for signs in corners
        )
        return total / (2 * step) ** order

    # Three steps, since with a kink in reach two may agree by chance.
    coarse, fine, finest = (estimate(STEP * factor) for factor in (2, 1, 0.5))
    spread = max(abs(coarse - fine), abs(finest - fine))
    rounding = 1e-14 / STEP**order
    assert spread < 1e-3 * abs(fine) + rounding, "the function is not smooth here"
    return fine, 2 * spread + 1e-5 * abs(fine) + rounding


def _by_autograd(fn, number):
    number = number.requires_grad_()
    height = fn(number)
    if not height.requires_grad:
        return torch.zeros_like(number)
    return torch.autograd.grad(height, number, create_graph=True, materialize_grads=True)[0]


def _by_idle_level(fn, number):
    """Take the slope while a level in between differentiates something else."""
    one = torch.ones_like(number)
    return layerstack.grad(lambda s: layerstack.grad(lambda t: t * fn(s))(one))(number)


SLOPES = {
    "grad": lambda fn, number: layerstack.grad(fn)(number),
    "jvp": lambda fn, number: layerstack.jvp(fn, (number,), (torch.ones_like(number),))[1],
    "linearize": lambda fn, number: layerstack.linearize(fn, number)[1](torch.ones_like(number)),
    "autograd": _by_autograd,
    "idle": _by_idle_level,
}


def mixed_derivative(fn, modes):
    """Differentiate `fn` once in each argument, by `modes`, which go from the outside in."""

    def nested(*numbers):
        if len(numbers) == len(modes):
            return fn(*numbers)
        return SLOPES[modes[len(numbers)]](lambda s: nested(*numbers, s), *zeros(1))

    return nested().item()


def assert_mixed_derivative(fn, modes, estimate=None):
    expected, error = estimate or mixed_difference(fn, len(modes))
    actual = mixed_derivative(fn, modes)
    assert abs(actual - expected) <= error, f"{modes}: {actual} is not {expected} +- {error:.1e}"
