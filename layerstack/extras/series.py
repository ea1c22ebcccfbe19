"""Every derivative of an elementwise function along a curve, in time quadratic in the order.

If y = f(x), then y' = f'(x) x', and Leibniz's rule gives y's k-th derivative from the first k - 1
of f'(x). So each function needs only its slope, written in terms of x, y and other such functions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
# A tensor or a number. None is a derivative that is known to be zero.
Term = Any


def add_product(total: Term, weight: float, a: Term, b: Term) -> Term:
    """Return `total + weight * a * b`, in as few ops as may be."""
    if a is None or b is None:
        return total
    if not isinstance(a, Tensor):
        a, b = b, a
    if isinstance(b, Tensor):
        if isinstance(total, Tensor):
            return torch.addcmul(total, a, b, value=float(weight))
        a, b = a * b, 1
    term = a if weight * b == 1 else a * float(weight * b)
    return term if total is None else total + term


class Series:
    """A value and its derivatives, each of which `rule` computes when it is first asked for."""

    def __init__(self, rule: Callable[[int], Term], functions: dict[Any, Series]) -> None:
        # The functions that have been applied so far. They are shared, so that the slope of `sin`
        # and the slope of that `cos` lead back to one series.
        self.functions = functions
        self._rule, self._terms = rule, list[Term]()

    def __getitem__(self, order: int) -> Term:
        while len(self._terms) <= order:
            self._terms.append(self._rule(len(self._terms)))
        return self._terms[order]

    def __add__(self, other: Series | float) -> Series:
        def term(k: int) -> Term:
            added = other[k] if isinstance(other, Series) else None if k else other
            return add_product(self[k], 1, added, 1)

        return Series(term, self.functions)

    def __mul__(self, other: Series | float) -> Series:
        def term(k: int) -> Term:
            if not isinstance(other, Series):
                return add_product(None, other, self[k], 1)
            total, is_square = None, other is self
            for j in range(k // 2 + 1 if is_square else k + 1):
                weight = math.comb(k, j) * (2 if is_square and 2 * j < k else 1)
                total = add_product(total, weight, self[j], other[k - j])
            return total

        return Series(term, self.functions)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, number: float) -> Series:
        return self * -1 + number

    def __pow__(self, exponent: float) -> Series:
        return self if exponent == 1 else self.apply(aten.pow.Tensor_Scalar, exponent)

    def apply(self, op: Any, *options: Any, value: Tensor | None = None) -> Series:
        """Apply an op of `SLOPES`, whose `value` may be known."""
        key, functions = (op, self, *options), self.functions

        def term(k: int) -> Term:
            if not k:
                return op(self[0], *options) if value is None else value
            if (key, "slope") not in functions:
                functions[key, "slope"] = SLOPES[op](self, functions[key], *options)
            slope, total = functions[key, "slope"], None
            for j in range(k):
                if self[k - j] is not None:
                    total = add_product(total, math.comb(k - 1, j), slope[j], self[k - j])
            return total

        return functions.setdefault(key, Series(term, functions))


def _over(x: Series) -> Series:
    return x.apply(aten.reciprocal.default)


def _over_root(x: Series) -> Series:
    return x.apply(aten.rsqrt.default)


def _bell(x: Series) -> Series:
    return (x * x * -1).apply(aten.exp.default) * (2 / math.sqrt(math.pi))


def _constant(x: Series, value: Term) -> Series:
    return Series(lambda k: None if k else value, x.functions)


def _of_power(x: Series, y: Series, exponent: float) -> Series:
    """Dividing by x would give NaN at 0, so it waits until the slope is infinite there anyway."""
    if exponent in (0, 1):
        return _constant(x, exponent or None)
    return exponent * (x ** (exponent - 1) if exponent > 1 else y * _over(x))


# The slope of each function of a real x, given x, the result y, and the op's other arguments.
SLOPES: dict[Any, Callable[..., Series]] = {
    aten.exp.default: lambda x, y: y,
    aten.expm1.default: lambda x, y: y + 1,
    aten.exp2.default: lambda x, y: y * math.log(2),
    aten.log.default: lambda x, y: _over(x),
    aten.log1p.default: lambda x, y: _over(x + 1),
    aten.log2.default: lambda x, y: _over(x * math.log(2)),
    aten.log10.default: lambda x, y: _over(x * math.log(10)),
    aten.reciprocal.default: lambda x, y: y * y * -1,
    aten.sqrt.default: lambda x, y: _over(y) * 0.5,
    aten.rsqrt.default: lambda x, y: y * y * y * -0.5,
    aten.pow.Tensor_Scalar: _of_power,
    aten.sin.default: lambda x, y: x.apply(aten.cos.default),
    aten.cos.default: lambda x, y: x.apply(aten.sin.default) * -1,
    aten.tan.default: lambda x, y: y * y + 1,
    aten.sinh.default: lambda x, y: x.apply(aten.cosh.default),
    aten.cosh.default: lambda x, y: x.apply(aten.sinh.default),
    aten.tanh.default: lambda x, y: 1 - y * y,
    aten.sigmoid.default: lambda x, y: y * (1 - y),
    aten.asin.default: lambda x, y: _over_root(1 - x * x),
    aten.acos.default: lambda x, y: _over_root(1 - x * x) * -1,
    aten.atan.default: lambda x, y: _over(x * x + 1),
    aten.asinh.default: lambda x, y: _over_root(x * x + 1),
    aten.acosh.default: lambda x, y: _over_root(x * x + -1),
    aten.atanh.default: lambda x, y: _over(1 - x * x),
    aten.erf.default: lambda x, y: _bell(x),
    aten.erfc.default: lambda x, y: _bell(x) * -1,
}


def through(op: Any, value: Tensor, terms: Sequence[Term], *options: Any) -> list[Term]:
    """Return the derivatives of `value`, which is `op(terms[0], *options)`."""
    x = Series(terms.__getitem__, {})
    try:
        y = x.apply(op, *options, value=value)
        return [y[k] for k in range(1, len(terms))]
    finally:
        x.functions.clear()  # They refer to one another, which would keep their tensors alive.
