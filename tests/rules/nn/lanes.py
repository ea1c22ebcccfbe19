"""Compares a layer under vmap with a loop over its examples and plain autograd."""

import itertools
from typing import NamedTuple

import torch
from torch.testing import assert_close

import layerstack
from tests.rules.looping import looped
from tests.rules.samples import draw
from tests.rules.samples import real as real

SIZE = 3


def unit(*shape, dtype=torch.float64):
    return lambda: torch.rand(shape, dtype=dtype) * 0.8 + 0.1


def index(bound, *shape, low=0):
    return lambda: torch.randint(low, bound, shape)


def constant(make):
    """Mark a floating-point argument as one that is not differentiated."""

    def made():
        return make()

    made.is_constant = True
    return made


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def mapped(fn, in_dims, **options):
    return layerstack.vmap(lambda *args: as_tuple(fn(*args)), tuple(in_dims), **options)


def plain_vjp(fn, primals, cotangents):
    primals = [x.detach().requires_grad_() for x in primals]
    return torch.autograd.grad(fn(*primals), primals, cotangents, materialize_grads=True)


def our_vjp(fn, primals, cotangents):
    return layerstack.vjp(fn, *primals)[1](tuple(cotangents))


class Layer:
    """A function, and for each of its arguments a way to draw one example."""

    def __init__(self, fn, *makers, tolerance=None):
        self.fn, self.makers = fn, makers
        self.tolerance = {} if tolerance is None else {"rtol": tolerance, "atol": tolerance}

    def draw(self, in_dims, size=SIZE):
        return draw(self.makers, in_dims, size)

    def patterns(self):
        """Map every argument, and each alone, along the first and the last dim in turn."""
        count, dims = len(self.makers), itertools.cycle((-1, 0))
        yield (0,) * count
        for chosen in range(count):
            yield tuple(next(dims) if i == chosen else None for i in range(count))

    def close(self, actual, expected, in_dims):
        assert_close(actual, expected, **self.tolerance, msg=lambda text: f"{in_dims}: {text}")

    def smooth(self, fn, args):
        """Restrict `fn` to the differentiable arguments and the floating-point results."""
        positions = [
            i
            for i, (make, x) in enumerate(zip(self.makers, args, strict=True))
            if x.is_floating_point() and not hasattr(make, "is_constant")
        ]

        def restricted(*primals):
            changes = dict(zip(positions, primals, strict=True))
            results = as_tuple(fn(*(changes.get(i, x) for i, x in enumerate(args))))
            return tuple(y for y in results if y.is_floating_point())

        return Restricted(restricted, [args[i] for i in positions])

    def check_vmap(self):
        for in_dims in self.patterns():
            args = self.draw(in_dims)
            self.close(mapped(self.fn, in_dims)(*args), looped(self.fn, in_dims)(*args), in_dims)

    def check_nested_vmap(self):
        count = len(self.makers)
        inner = (0,) + (None,) * (count - 1)
        outer = (None,) * (count > 1) + (0,) * max(count - 1, 1)
        draws = zip(self.draw(inner), self.draw(inner), outer, strict=True)
        args = [a if dim is None else torch.stack([a, b]) for a, b, dim in draws]
        actual = mapped(mapped(self.fn, inner), outer)(*args)
        self.close(actual, looped(looped(self.fn, inner), outer)(*args), (outer, inner))

    def check_vmap_of_vjp(self):
        count = len(self.makers)

        def pulled_back(vjp):
            return lambda *args: vjp(*self.smooth(self.fn, args[:count]), args[count:])

        fn, primals = self.smooth(self.fn, self.draw((None,) * count))
        outputs = fn(*primals)
        # With no argument mapped, only the backward ops see lanes, as under jacrev.
        for i, pattern in enumerate([(None,) * count, *self.patterns()]):
            shared = i > 1 and i % 2 == 0
            cotangents = [y.new_empty(SIZE, *y.shape).normal_() for y in outputs]
            args = self.draw(pattern) + [y[0] if shared else y for y in cotangents]
            in_dims = pattern + (None if shared else 0,) * len(outputs)
            expected = looped(pulled_back(plain_vjp), in_dims)(*args)
            self.close(mapped(pulled_back(our_vjp), in_dims)(*args), expected, in_dims)

    def check_vjp_of_vmap(self):
        for in_dims in self.patterns():
            args = self.draw(in_dims)
            loop = self.smooth(looped(self.fn, in_dims), args)
            cotangents = [torch.randn_like(y) for y in loop.fn(*loop.primals)]
            actual = our_vjp(*self.smooth(mapped(self.fn, in_dims), args), cotangents)
            self.close(actual, plain_vjp(*loop, cotangents), in_dims)


class Restricted(NamedTuple):
    fn: object
    primals: list
