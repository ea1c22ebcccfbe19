"""Smooth functions whose formulas take a special case at one point, or overflow far from 0.

The special case gives the right slope but is a constant, so the next derivative is lost.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from layerstack.rules.derivatives.registry import (
    ANY,
    decomposition,
    formula,
    register_derivation,
    with_value,
)
from layerstack.rules.nn.unfused import safe_softmax
from layerstack.rules.stock import out_of_place

aten = torch.ops.aten

# Within this distance of 0, so many terms of a series are exact to rounding.
_NEAR, _TERMS = 0.1, 8


def _with_series(
    x: Tensor, function: Callable[[Tensor], Tensor], coefficients: Sequence[float], odd: bool
) -> Tensor:
    """Compute an even or odd function, near 0 from its coefficients in `x ** 2`."""
    near = x.abs() < _NEAR
    small = x.masked_fill(~near, 0)
    square = small * small
    series = square * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        series = (series + coefficient) * square
    series = series + coefficients[0]
    return torch.where(near, series * small if odd else series, function(x.masked_fill(near, 1)))


@formula(aten.sinc.default, forward=1)
def sinc(self: Tensor) -> Tensor:
    terms = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(_TERMS)]
    return _with_series(self, torch.sinc, terms, odd=False)


@formula(aten.special_i1, forward=1)
def bessel_i1(self: Tensor) -> Tensor:
    terms = [0.5 / (4**k * math.factorial(k) * math.factorial(k + 1)) for k in range(_TERMS)]
    return _with_series(self, torch.special.i1, terms, odd=True)


@formula(aten.mish, forward=1)
def mish(self: Tensor) -> Tensor:
    return self * functional.softplus(self, threshold=40).tanh()


@formula(aten.logaddexp, reverse=1, forward=1)
def logaddexp(self: Tensor, other: Tensor) -> Tensor:
    pair = torch.stack(torch.broadcast_tensors(self, other))
    finite = pair.isfinite().all(0)
    derived = pair.masked_fill(~finite, 0).logsumexp(0)
    if derived.is_complex():
        derived = with_value(torch.logaddexp(*pair.detach()), derived)  # On its branch.
    # At an infinity `logsumexp` has no gradient at all, so PyTorch's formula stands.
    return derived.where(finite, torch.logaddexp(*pair.masked_fill(finite, 0)))


@formula(aten.logaddexp2, reverse=1, forward=1)
def logaddexp2(self: Tensor, other: Tensor) -> Tensor:
    return logaddexp(self * math.log(2), other * math.log(2)) / math.log(2)


formula(aten._safe_softmax, reverse=ANY, forward=1)(safe_softmax)


def _promoted(base: Any, exponent: Any) -> list[Tensor]:
    """PyTorch takes real logarithms of a real base, and drops a tangent's imaginary part."""
    dtype = torch.result_type(base, exponent)
    device = (base if isinstance(base, Tensor) else exponent).device
    return [
        x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype, device=device)
        for x in (base, exponent)
    ]


def _is_mixed(base: Any, exponent: Any) -> bool:
    if isinstance(base, Tensor):
        return isinstance(exponent, complex) and not base.is_complex()
    return isinstance(base, complex) or exponent.is_complex()


@decomposition(aten.pow.Tensor_Scalar, aten.pow.Scalar, when=_is_mixed)
def complex_power(base: Any, exponent: Any) -> Tensor:
    return torch.pow(*_promoted(base, exponent))


@formula(aten.pow.Tensor_Tensor, reverse=1, ignores=("exponent",))
def power(self: Tensor, exponent: Tensor) -> Tensor:
    """Where the exponent is 0, PyTorch's slope along the base ignores that it may move."""
    base, exponent = _promoted(self, exponent)
    flat = exponent == 0
    has_logarithm = flat & (base != 0 if base.is_complex() else base > 0)
    by_logarithm = (exponent * base.masked_fill(~has_logarithm, 1).log()).exp()
    return torch.where(flat, by_logarithm, base.masked_fill(flat, 1) ** exponent)


register_derivation(out_of_place, aten.pow_.Tensor, reverse=1, ignores=("exponent",))
register_derivation(out_of_place, aten.sinc_, aten.mish_, forward=1)
register_derivation(out_of_place, aten.hardsigmoid_, reverse=1, forward=1)
