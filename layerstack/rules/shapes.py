"""Ops that join, move or embed elements, among them the inverses of the views."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, lanes_first, rank_of, wrap_dim
from layerstack.rules.dims import (
    after_lanes,
    flattened,
    is_channels_last,
    laid_out,
    padded,
    require_rank,
)
from layerstack.rules.registry import batching_rule, register_decomposition

aten = torch.ops.aten
Ints = Sequence[int]


def _in_format_of(values: Sequence[Tensor], result: Tensor) -> Batched:
    """Lay lanes out channels-last if those of all `values` are, and otherwise contiguously.

    The kernel chooses in the same way, but takes the lanes for a dim of an image.
    """
    return laid_out(result, all(is_channels_last(Batched(value)) for value in values))


def _all_lanes_first(operands: Sequence[Operand]) -> list[Tensor]:
    lanes = next(x for x in operands if isinstance(x, Batched)).batch_size
    return [lanes_first(x, lanes) for x in operands]


# Joining


@batching_rule(aten.stack.default, aten._stack.default)
def batch_stack(op: OpOverload, operands: Sequence[Operand], dim: int = 0) -> Batched:
    values = _all_lanes_first(operands)
    return Batched(op(values, wrap_dim(op, dim, values[0].ndim) + 1).contiguous())


@batching_rule(aten.cat.default)
def batch_cat(op: OpOverload, operands: Sequence[Operand], dim: int = 0) -> Batched:
    values = _all_lanes_first(operands)
    ranks = {value.ndim - 1 for value in values}
    require_rank(op, min(ranks), 1)
    # An empty vector may be joined to anything along any dim, and still counts for the dtype.
    full = next((value for value in values if not _holds_empty_vectors(value)), None)
    if full is None:
        return Batched(op(values, 1))
    dim = wrap_dim(op, dim, full.ndim - 1) + 1
    if len(ranks) > 1:
        empty = [*full.shape[:dim], 0, *full.shape[dim + 1 :]]
        values = [value.view(empty) if _holds_empty_vectors(value) else value for value in values]
    return _in_format_of(values, op(values, dim))


def _holds_empty_vectors(value: Tensor) -> bool:
    return value.ndim == 2 and value.shape[1] == 0


def _block_diag(op: OpOverload, blocks: Sequence[Tensor]) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (block.dtype for block in blocks))
    for block in blocks:
        require_rank(op, block.ndim, 0, 2)
    matrices = [torch.atleast_2d(block).to(dtype) for block in blocks]
    rows, left, right = [], 0, sum(matrix.shape[1] for matrix in matrices)
    for matrix in matrices:
        right -= matrix.shape[1]
        rows.append(torch.constant_pad_nd(matrix, (left, right)))
        left += matrix.shape[1]
    return torch.cat(rows)


register_decomposition(_block_diag, aten.block_diag.default)


# Moving


@batching_rule(aten.flip.default)
def batch_flip(op: OpOverload, x: Batched, dims: Ints) -> Batched:
    dims = after_lanes(op, dims, x.rank)
    return Batched(op(x.at(0), dims if x.rank else []))


@batching_rule(aten.roll.default)
def batch_roll(op: OpOverload, x: Batched, shifts: Ints, dims: Ints = ()) -> Batched:
    if not dims:
        return Batched(op(flattened(x), shifts, [1]).view(x.batch_size, *x.shape))
    require_rank(op, x.rank, 1)
    value = x.at(0)
    return _in_format_of([value], op(value, shifts, after_lanes(op, dims, x.rank)))


@batching_rule(aten.rot90.default)
def batch_rot90(op: OpOverload, x: Batched, turns: int = 1, dims: Ints = (0, 1)) -> Batched:
    require_rank(op, x.rank, 2)
    return Batched(op(x.at(0), turns, after_lanes(op, dims, x.rank)))


@batching_rule(aten.repeat.default)
def batch_repeat(op: OpOverload, x: Batched, repeats: Ints) -> Batched:
    require_rank(op, x.rank, 0, len(repeats))
    return Batched(op(padded(x, len(repeats)), [1, *repeats]))


@batching_rule(aten.tril.default, aten.triu.default, aten.tril_.default, aten.triu_.default)
def batch_triangle(op: OpOverload, x: Batched, *diagonal: int) -> Batched:
    require_rank(op, x.rank, 2)
    return Batched(op(x.at(0), *diagonal))


# Embedding in zeros or a constant


@batching_rule(aten.constant_pad_nd.default)
def batch_constant_pad(op: OpOverload, x: Batched, pad: Ints, *constant: Any) -> Batched:
    require_rank(op, x.rank, len(pad) // 2)
    value = x.at(0)
    return _in_format_of([value], op(value, pad, *constant))


@batching_rule(aten.diag_embed.default)
def batch_diag_embed(
    op: OpOverload, x: Batched, offset: int = 0, dim1: int = -2, dim2: int = -1
) -> Batched:
    return Batched(op(x.at(0), offset, *after_lanes(op, (dim1, dim2), x.rank + 1)))


@batching_rule(aten.select_backward.default, aten.slice_backward.default)
def batch_part_backward(op: OpOverload, grad: Batched, size: Ints, dim: int, *at: int) -> Batched:
    value = grad.at(0)
    return Batched(op(value, [value.shape[0], *size], wrap_dim(op, dim, len(size)) + 1, *at))


@batching_rule(aten.unfold_backward.default)
def batch_unfold_backward(
    op: OpOverload, grad: Batched, size: Ints, dim: int, window: int, step: int
) -> Batched:
    if not size:
        return Batched(grad.at(0).sum(1))
    return batch_part_backward(op, grad, size, dim, window, step)


@batching_rule(aten.diagonal_backward.default)
def batch_diagonal_backward(
    op: OpOverload, grad: Batched, size: Ints, offset: int, *dims: int
) -> Batched:
    physical = after_lanes(op, dims, len(size))
    return Batched(op(grad.at(0), [grad.batch_size, *size], offset, *physical))


# Embedding in another tensor


@batching_rule(aten.select_scatter.default, aten.slice_scatter.default)
def batch_part_scatter(
    op: OpOverload, x: Operand, source: Operand, dim: int = 0, *at: int | None
) -> Batched:
    require_rank(op, rank_of(x), 1)
    return Batched(op(*_all_lanes_first((x, source)), wrap_dim(op, dim, rank_of(x)) + 1, *at))


@batching_rule(aten.diagonal_scatter.default)
def batch_diagonal_scatter(
    op: OpOverload, x: Operand, source: Operand, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Batched:
    dims = after_lanes(op, (dim1, dim2), rank_of(x))
    return Batched(op(*_all_lanes_first((x, source)), offset, *dims))
