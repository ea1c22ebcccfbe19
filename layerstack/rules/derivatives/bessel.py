"""Derivatives of any order of the Bessel and Airy functions in `torch.special`.

Each function belongs to a pair whose slopes are sums of terms `coefficient * x ** power * member`,
so all its derivatives are such sums too. Where the terms cancel, a series takes their place.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, special

aten = torch.ops.aten

# A coefficient for each (member of the pair, power of x).
Terms = dict[tuple[int, int], float]

# Below `_NEAR` and above `_FAR`, so many terms of a series are exact to rounding.
_NEAR, _FAR, _TERMS = 3, 25, 16


class Pair(NamedTuple):
    members: tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]
    slopes: tuple[Terms, Terms]


def _by_pair(pair: Pair, terms: Terms, order: int, x: Tensor) -> Tensor:
    """Differentiate a sum of terms `order` times, and evaluate it."""
    for _ in range(order):
        derived: Terms = defaultdict(float)
        for (member, power), coefficient in terms.items():
            derived[member, power - 1] += coefficient * power
            for (other, shift), factor in pair.slopes[member].items():
                derived[other, power + shift] += coefficient * factor
        terms = {key: coefficient for key, coefficient in derived.items() if coefficient}
    values = {member: pair.members[member](x) for member in {member for member, _ in terms}}
    first, *rest = (c * x**power * values[member] for (member, power), c in terms.items())
    return sum(rest, first)


def _by_series(series: dict[float, float], order: int, x: Tensor) -> Tensor:
    """Do the same for a coefficient of each power, where the powers are evenly spaced."""
    for _ in range(order):
        series = {power - 1: c * power for power, c in series.items() if power}
    first, second, *_ = series
    step, total = x ** (second - first), torch.zeros_like(x)
    for coefficient in reversed(series.values()):
        total = total * step + coefficient
    return total * x**first


def _regular(
    pair: Pair, terms: Terms, term: Callable[[int], tuple[int, float]], order: int, x: Tensor
) -> Tensor:
    """For a function that is smooth at 0, where `term(k)` is a power and its coefficient."""
    near = _by_series(dict(map(term, range(_TERMS + order))), order, x)
    return near.where(x.abs() < _NEAR, _by_pair(pair, terms, order, x))


def _first_kind(pair: Pair, sign: int, index: int, order: int, x: Tensor) -> Tensor:
    def term(k: int) -> tuple[int, float]:
        power = 2 * k + index
        return power, sign**k / (2**power * math.factorial(k) * math.factorial(k + index))

    return _regular(pair, {(index, 0): 1}, term, order, x)


def _second_kind(pair: Pair, index: int, order: int, x: Tensor) -> Tensor:
    """These are infinite at 0, where the terms may be infinities of either sign."""
    at_pole = (-1) ** order * pair.members[index](x)
    return _by_pair(pair, {(index, 0): 1}, order, x).where(x != 0, at_pole)


def _scaled_k(index: int, order: int, x: Tensor) -> Tensor:
    """Far out the two members are nearly equal, and the slopes are their difference."""
    series, coefficient = {}, math.sqrt(math.pi / 2)
    for k in range(_TERMS + order):
        series[-k - 0.5] = coefficient
        coefficient *= (4 * index**2 - (2 * k + 1) ** 2) / (8 * (k + 1))
    return _by_series(series, order, x).where(x > _FAR, _second_kind(_SCALED_K, index, order, x))


def _airy_slope(x: Tensor) -> Tensor:
    """No kernel gives Ai', but Ai at a nearby point is linear in Ai and Ai' here.

    The two factors are the solutions of `y'' = x * y` that start as 1 and as the step.
    """
    x = x.clamp(max=200)  # Ai has long since underflowed, and the step must not vanish.
    nearby = x - (1 + x.abs()).rsqrt() / 2
    step, zero = nearby - x, torch.zeros_like(x)
    square, cube = x * step**2, step**3

    def solution(*first_terms: Tensor) -> Tensor:
        terms = [zero, *first_terms]
        for k in range(2, _TERMS + 4):
            terms.append((square * terms[-2] + cube * terms[-3]) / (k * (k - 1)))
        return sum(terms, zero)

    rest: Tensor = special.airy_ai(nearby) - solution(zero + 1, zero) * special.airy_ai(x)
    return rest / solution(zero, step)


def _sinc_term(k: int) -> tuple[int, float]:
    return 2 * k, (-1) ** k / math.factorial(2 * k + 1)


_CYLINDER: tuple[Terms, Terms] = {(1, 0): -1}, {(0, 0): 1, (1, -1): -1}
_J = Pair((special.bessel_j0, special.bessel_j1), _CYLINDER)
_Y = Pair((special.bessel_y0, special.bessel_y1), _CYLINDER)
_I = Pair(
    (special.modified_bessel_i0, special.modified_bessel_i1),
    ({(1, 0): 1}, {(0, 0): 1, (1, -1): -1}),
)
_K = Pair(
    (special.modified_bessel_k0, special.modified_bessel_k1),
    ({(1, 0): -1}, {(0, 0): -1, (1, -1): -1}),
)
_SCALED_K = Pair(
    (special.scaled_modified_bessel_k0, special.scaled_modified_bessel_k1),
    ({(0, 0): 1, (1, 0): -1}, {(0, 0): -1, (1, 0): 1, (1, -1): -1}),
)
_CIRCLE = Pair((torch.sin, torch.cos), ({(1, 0): 1}, {(0, 0): -1}))
_AIRY = Pair((special.airy_ai, _airy_slope), ({(1, 0): 1}, {(0, 1): 1}))

DERIVATIVES: dict[Any, Callable[..., Tensor]] = {
    aten.special_airy_ai.default: partial(_by_pair, _AIRY, {(0, 0): 1}),
    aten.special_bessel_j0.default: partial(_first_kind, _J, -1, 0),
    aten.special_bessel_j1.default: partial(_first_kind, _J, -1, 1),
    aten.special_bessel_y0.default: partial(_second_kind, _Y, 0),
    aten.special_bessel_y1.default: partial(_second_kind, _Y, 1),
    aten.special_modified_bessel_i0.default: partial(_first_kind, _I, 1, 0),
    aten.special_modified_bessel_i1.default: partial(_first_kind, _I, 1, 1),
    aten.special_modified_bessel_k0.default: partial(_second_kind, _K, 0),
    aten.special_modified_bessel_k1.default: partial(_second_kind, _K, 1),
    aten.special_scaled_modified_bessel_k0.default: partial(_scaled_k, 0),
    aten.special_scaled_modified_bessel_k1.default: partial(_scaled_k, 1),
    aten.special_spherical_bessel_j0.default: partial(_regular, _CIRCLE, {(0, -1): 1}, _sinc_term),
}
