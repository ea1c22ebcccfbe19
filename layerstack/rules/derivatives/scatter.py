"""Scattered reductions. PyTorch differentiates a scattered product by dividing by its factors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.rules.derivatives.elementwise import out_of_place
from layerstack.rules.derivatives.registry import formula, register

aten = torch.ops.aten


def _running_products(factors: Tensor, slots: Tensor) -> Tensor:
    """Multiply up each run of equal `slots` along the last dim, doubling the reach at each step."""
    reach = 1
    while reach < slots.shape[-1]:
        joined = slots[..., reach:] == slots[..., :-reach]
        products = factors[..., reach:] * factors[..., :-reach].masked_fill(~joined, 1)
        factors = torch.cat([factors[..., :reach], products], -1)
        reach *= 2
    return factors


def _multiplies(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **_: Any) -> bool:
    return reduce == "prod" and index.numel() > 0


@formula(aten.scatter_reduce, reverse=1, when=_multiplies)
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


@formula(aten.index_reduce, reverse=1)
def index_reduce(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    x, source = (torch.atleast_1d(each).movedim(dim, -1) for each in (self, source))
    result = x.scatter_reduce(
        -1, index.long().expand(source.shape), source, reduce, include_self=include_self
    )
    return result.movedim(-1, dim).reshape(self.shape)


register(out_of_place, aten.scatter_reduce_, reverse=1, when=_multiplies)
register(out_of_place, aten.index_reduce_, reverse=1)
