"""Picking and placing elements by flat position, by mask or by count.

Most of these are written for one example, in ops that have rules. Only those whose result has a
size that depends on values need the lanes to agree, and then only on that size.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import map_leaves
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, batch_size_of, lanes_first, rank_of, wrap_dim
from layerstack.rules.operands import reject
from layerstack.rules.registry import batching_rule, register_decomposition

aten = torch.ops.aten


def _check_dtype(op: OpOverload, x: Tensor, dtype: torch.dtype, role: str) -> None:
    if x.dtype != dtype:
        reject(op, f"{role} of {dtype}", x)


def take(op: OpOverload, x: Tensor, index: Tensor) -> Any:
    _check_dtype(op, index, torch.int64, "an index")
    return aten.index(x.flatten(), [index.flatten()]).view(index.shape)


def put(op: OpOverload, x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    _check_dtype(op, index, torch.int64, "an index")
    if index.numel() != source.numel():
        reject(op, "as many values as indices", index, source)
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


def masked_select(op: OpOverload, x: Tensor, mask: Tensor) -> Any:
    _check_dtype(op, mask, torch.bool, "a mask")
    x, mask = aten.broadcast_tensors([x, mask])
    return aten.index(x.flatten(), [mask.flatten()])


def _turns(mask: Tensor) -> Tensor:
    """Number the true elements from 1 in flat order. The false ones get 0."""
    flat = mask.flatten()
    return flat.cumsum(0) * flat


def masked_scatter(op: OpOverload, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    _check_dtype(op, mask, torch.bool, "a mask")
    _check_dtype(op, source, x.dtype, "a source")
    x, mask = aten.broadcast_tensors([x, mask])
    values = aten.constant_pad_nd(source.flatten(), [1, 0]).index_select(0, _turns(mask))
    return torch.where(mask, values.view(x.shape), x).contiguous()


def masked_scatter_backward(op: OpOverload, grad: Tensor, mask: Tensor, sizes: list[int]) -> Tensor:
    grad, mask = aten.broadcast_tensors([grad, mask])
    slots: Tensor = grad.new_zeros(1 + math.prod(sizes))
    return slots.index_add(0, _turns(mask), grad.flatten())[1:].view(sizes)


def nonzero_static(op: OpOverload, x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    turns = _turns(x.bool())
    places = torch.arange(turns.shape[0], device=x.device)
    slots = turns.new_full((1 + size,), -1).scatter(0, turns * (turns <= size), places)
    found = slots[1:, None]
    columns = [
        found // max(math.prod(x.shape[d + 1 :]), 1) % max(n, 1) for d, n in enumerate(x.shape)
    ]
    return torch.cat([found[:, :0], *columns], 1).masked_fill(found < 0, fill_value)


def repeat_interleave(op: OpOverload, repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if repeats.ndim != 1 or repeats.dtype not in (torch.int32, torch.int64):
        reject(op, "a vector of int32 or int64 repeats", repeats)
    total = repeats.sum()
    size = int(total) if output_size is None else output_size
    aten._assert_async(
        (repeats >= 0).all() & (total == size),
        "repeats can not be negative, and must add up to output_size if that is given",
    )
    places = torch.arange(size, device=repeats.device)
    narrow = repeats.dtype == torch.int32
    return torch.searchsorted(repeats.cumsum(0), places, right=True, out_int32=narrow)


def one_hot(op: OpOverload, x: Tensor, classes: int = -1) -> Tensor:
    """`scatter` checks the range of each label without Python reading any."""
    _check_dtype(op, x, torch.int64, "labels")
    if classes == -1:
        classes = int(x.max()) + 1
    return x.new_zeros(*x.shape, classes).scatter_(-1, x.unsqueeze(-1), 1)


register_decomposition(take, aten.take.default)
register_decomposition(put, aten.put.default)
register_decomposition(masked_select, aten.masked_select.default)
register_decomposition(masked_scatter, aten.masked_scatter.default)
register_decomposition(masked_scatter_backward, aten.masked_scatter_backward.default)
register_decomposition(nonzero_static, aten.nonzero_static.default)
register_decomposition(repeat_interleave, aten.repeat_interleave.Tensor)
register_decomposition(one_hot, aten.one_hot.default)


@batching_rule(aten.segment_reduce, aten._segment_reduce_backward)
def batch_segment_reduce(op: OpOverload, *args: Any, **kwargs: Any) -> Batched:
    """Segments may differ along the dims before `axis`, and the lanes are one more of those."""
    lanes = batch_size_of(args, kwargs)
    kwargs["axis"] = wrap_dim(op, kwargs.get("axis", 0), rank_of(args[0])) + 1
    args, kwargs = map_leaves(
        (Batched, Tensor), lambda x: lanes_first(x, lanes).contiguous(), (args, kwargs)
    )
    return Batched(op(*args, **kwargs))
