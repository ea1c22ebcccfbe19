"""Running and scattered products, which PyTorch differentiates by dividing by their factors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack.rules.derivatives.registry import (
    ANY,
    Pullback,
    decomposition,
    formula,
    register_derivation,
    with_value,
)
from layerstack.rules.stock import out_of_place

aten = torch.ops.aten


def _scan(x: Tensor, combine: Callable[[Tensor, Tensor, int], Tensor]) -> Tensor:
    """Accumulate along the last dim by `combine(later, earlier, distance)`, in log(n) steps."""
    reach = 1
    while reach < x.shape[-1]:
        x = torch.cat([x[..., :reach], combine(x[..., reach:], x[..., :-reach], reach)], -1)
        reach *= 2
    return x


def _cumulative(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    rows = torch.atleast_1d(x.clone()).movedim(dim, -1)
    return _scan(rows, lambda a, b, _: combine(a, b)).movedim(-1, dim).reshape(x.shape)


@formula(aten.cumprod.default, reverse=ANY, forward=1)
def cumprod(self: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    return _cumulative(self.to(dtype or self.dtype), dim, torch.mul)


@formula(aten.logcumsumexp.default, reverse=1)
def logcumsumexp(self: Tensor, dim: int) -> Tensor:
    """Its backward takes the logarithm of the cotangent, which may well be 0."""
    return with_value(self.detach().logcumsumexp(dim), _cumulative(self, dim, torch.logaddexp))


def _running_products(factors: Tensor, slots: Tensor) -> Tensor:
    """Multiply up each run of equal `slots` along the last dim."""

    def combine(later: Tensor, earlier: Tensor, reach: int) -> Tensor:
        return later * earlier.masked_fill(slots[..., reach:] != slots[..., :-reach], 1)

    return _scan(factors, combine)


def _multiplies(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **_: Any) -> bool:
    return reduce == "prod" and index.numel() > 0


@formula(aten.scatter_reduce, when=_multiplies)
def scatter_product(
    self: Tensor, dim: int, index: Tensor, src: Tensor, include_self: bool, **_: Any
) -> Tensor:
    x, index, src = map(torch.atleast_1d, (self, index, src))
    src = src[tuple(map(slice, index.shape))]
    target, index, src = (each.movedim(dim, -1) for each in (x, index.long(), src))
    slots, order = index.sort(-1)
    products = _running_products(src.gather(-1, order), slots)
    # The last of each run holds its whole product.
    last = torch.cat([slots[..., 1:], torch.full_like(slots[..., :1], -1)], -1) != slots
    scattered = torch.zeros_like(target).scatter_add(-1, slots, products.masked_fill(~last, 0))
    touched = torch.zeros_like(target, dtype=torch.bool).scatter(-1, slots, True)
    kept = target if include_self else target.masked_fill(touched, 1)
    return (kept * scattered.masked_fill(~touched, 1)).movedim(-1, dim).reshape(self.shape)


@formula(aten.index_reduce)
def index_reduce(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Any:
    x, source = (torch.atleast_1d(each).movedim(dim, -1) for each in (self, source))
    result = x.scatter_reduce(
        -1, index.long().expand(source.shape), source, reduce, include_self=include_self
    )
    return result.movedim(-1, dim).reshape(self.shape)


# What a segment's reduction starts from, and its name in `scatter_reduce`.
_SEGMENTS = {
    "sum": (0.0, "sum"),
    "mean": (0.0, "sum"),
    "prod": (1.0, "prod"),
    "max": (-math.inf, "amax"),
    "min": (math.inf, "amin"),
}


@formula(aten.segment_reduce, reverse=1)
def segment_reduce(data: Tensor, reduce: str, axis: int, initial: Any, **named: Any) -> Any:
    bounds = named["offsets"]
    if bounds is None:
        bounds = torch.constant_pad_nd(named["lengths"].cumsum(-1), (1, 0))
    x = data.reshape(*data.shape[: axis % data.ndim + 1], math.prod(data.shape[axis:][1:]))
    places = torch.arange(x.shape[-2], device=x.device).expand(x.shape[:-1])
    # Slot 0 and the last one take what lies before and after all segments.
    slots = torch.searchsorted(bounds.long().contiguous(), places.contiguous(), right=True)
    neutral, name = _SEGMENTS[reduce]
    shape = (*x.shape[:-2], bounds.shape[-1] + 1, x.shape[-1])
    start = x.new_full(shape, neutral if initial is None else initial)
    result = start.scatter_reduce(-2, slots.unsqueeze(-1).expand(x.shape), x, name)[..., 1:-1, :]
    if reduce == "mean":
        counts = bounds.diff().unsqueeze(-1)
        result = result / counts.clamp(min=1)
        result = result.masked_fill(counts == 0, math.nan) if initial is None else result
    return result.reshape(*result.shape[:-1], *data.shape[axis:][1:])


@decomposition(aten._segment_reduce_backward)
def segment_reduce_backward(
    grad: Tensor, output: Tensor, data: Tensor, reduce: str, **given: Any
) -> Pullback:
    options = {"offsets": None, "axis": 0, "initial": None, **given}
    return Pullback(lambda x: segment_reduce(x, reduce, **options), [data], grad)


register_derivation(out_of_place, aten.scatter_reduce_, when=_multiplies)
register_derivation(out_of_place, aten.index_reduce_)
register_derivation(out_of_place, aten.cumprod_.default, reverse=ANY, forward=1)
