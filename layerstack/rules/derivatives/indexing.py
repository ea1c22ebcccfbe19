"""Indexing ops whose kernel or backward reads more values into Python than the op needs.

Under a vmap the lanes would have to agree on those values, although the derivative is the same
function of each lane's indices.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.rules.derivatives.registry import ANY, decomposition, register_derivation
from layerstack.rules.indexing import Indices, fill_by_mask, fills_by_mask
from layerstack.rules.selection import one_hot

aten = torch.ops.aten


def _fills_from_a_variable(x: Tensor, indices: Indices, values: Tensor, *_: bool) -> bool:
    return values.requires_grad and fills_by_mask(x, indices, values)


@decomposition(aten.index_put.default, forward=ANY, when=_fills_from_a_variable)
def fill_where(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    """PyTorch's backward selects by the mask, which counts its true elements."""
    return fill_by_mask(x, indices, values, accumulate)


@decomposition(aten.index_put_.default, forward=ANY, when=_fills_from_a_variable)
def fill_where_in_place(x: Tensor, *args: Any) -> Tensor:
    return x.copy_(fill_by_mask(x, *args))


def _fills_slices_from_a_variable(x: Tensor, dim: int, index: Tensor, value: Tensor) -> bool:
    return value.requires_grad


def _fill_slices(op: Any, x: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    """PyTorch's backward counts the distinct indices."""
    chosen = torch.zeros_like(x, dtype=torch.bool).index_fill(dim, index, True)
    return (x.masked_fill if op is aten.index_fill.int_Tensor else x.masked_fill_)(chosen, value)


register_derivation(
    _fill_slices,
    aten.index_fill.int_Tensor,
    aten.index_fill_.int_Tensor,
    forward=ANY,
    when=_fills_slices_from_a_variable,
)


@decomposition(aten.is_nonzero.default, when=lambda x: x.dtype != torch.bool)
def truth(x: Tensor) -> bool:
    """The kernel reads the value, of which only the truth is wanted."""
    return x.bool().is_nonzero()


# The kernel does not check the labels of a wrapper, and gives zeros for one out of range.
register_derivation(one_hot, aten.one_hot.default)
