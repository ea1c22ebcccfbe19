"""Derivatives of any order of the orthogonal polynomials in `torch.special`.

They come from the recurrence `P[n + 1] = (a * x + b) * P[n] - c * P[n - 1]`, where `P[0] = 1`. The
closed forms divide by 0 at the ends of the interval, and lose their digits near there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Gives `a`, `b` and `c` for each `n`.
Recurrence = Callable[[int], tuple[float, float, float]]


def _derivative(recurrence: Recurrence, order: int, x: Tensor, degree: Tensor | float) -> Tensor:
    if isinstance(degree, Tensor):
        degree = degree.nan_to_num(0, 0, 0).trunc()
        highest = int(degree.max()) if degree.numel() else 0
    else:
        highest = int(degree)
    result = zero = torch.zeros_like(x)
    # The polynomials `n - 1` and `n`, each followed by its derivatives up to `order`.
    previous, current = [zero] * (order + 1), [torch.ones_like(x), *[zero] * order]
    for n in range(highest):
        a, b, c = recurrence(n)
        factor = a * x + b
        following = [factor * now - c * then for now, then in zip(current, previous, strict=True)]
        for k in range(1, order + 1):
            following[k] = following[k] + k * a * current[k - 1]
        previous, current = current, following
        result = current[-1].where(degree > n, result) if torch.is_tensor(degree) else current[-1]
    return result


def _chebyshev(slope: int, offset: int) -> Recurrence:
    """The four kinds differ only in `P[1] = slope * x + offset`."""
    return lambda n: (2, 0, 1) if n else (slope, offset, 0)


def _shifted(recurrence: Recurrence) -> Recurrence:
    """Put `2 * x - 1` in the place of `x`."""

    def shifted(n: int) -> tuple[float, float, float]:
        a, b, c = recurrence(n)
        return 2 * a, b - a, c

    return shifted


_CHEBYSHEV = {
    "chebyshev_polynomial_t": _chebyshev(1, 0),
    "chebyshev_polynomial_u": _chebyshev(2, 0),
    "chebyshev_polynomial_v": _chebyshev(2, -1),
    "chebyshev_polynomial_w": _chebyshev(2, 1),
}
_RECURRENCES: dict[str, Recurrence] = {
    **_CHEBYSHEV,
    **{f"shifted_{name}": _shifted(recurrence) for name, recurrence in _CHEBYSHEV.items()},
    "hermite_polynomial_h": lambda n: (2, 0, 2 * n),
    "hermite_polynomial_he": lambda n: (1, 0, n),
    "laguerre_polynomial_l": lambda n: (-1 / (n + 1), (2 * n + 1) / (n + 1), n / (n + 1)),
    "legendre_polynomial_p": lambda n: ((2 * n + 1) / (n + 1), 0, n / (n + 1)),
}
DERIVATIVES: dict[Any, Callable[..., Tensor]] = {
    getattr(getattr(torch.ops.aten, f"special_{name}"), overload): functools.partial(
        _derivative, recurrence
    )
    for name, recurrence in _RECURRENCES.items()
    for overload in ("default", "n_scalar")
}
