"""Advanced indexing: `x[indices]` and `x[indices] = values`.

Lanes get an index of their own, never an offset added to the user's, so an index that is out of
range raises as it would for one example and cannot reach into another lane.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack.core.ops import MASK_DTYPES, op_of
from layerstack.errors import DimensionError
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, batch_size_of, lanes_first, rank_of
from layerstack.rules.dims import padded
from layerstack.rules.operands import aligned, broadcasts_to, reject
from layerstack.rules.reads import true_positions
from layerstack.rules.registry import batching_rule, register_decomposition

aten = torch.ops.aten
Indices = Sequence[Operand | None]


class Selection(NamedTuple):
    """`source[indices]` holds each lane's selection, of `rank` dims, with lanes at `result_dim`."""

    source: Tensor
    source_dim: int
    indices: list[Tensor | None]
    result_dim: int
    rank: int


def _is_mask(index: Operand) -> bool:
    return index.dtype in MASK_DTYPES


def _check_mask(op: OpOverload, x: Operand, mask: Operand, start: int) -> None:
    if mask.shape != x.shape[start : start + rank_of(mask)]:
        raise DimensionError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed "
            f"tensor {list(x.shape)} from dim {start} in {op}.",
            "These are the shapes of one example; the mapped dim is hidden inside vmap.",
            "Give the mask the sizes of the dims that it selects from.",
        )


def _without_masks(op: OpOverload, x: Operand, indices: Indices) -> Indices:
    """Replace each mask by the integer indices of its true elements, one for each of its dims."""
    result: list[Operand | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            result.append(index)
            continue
        _check_mask(op, x, index, len(result))
        if isinstance(index, Batched):
            result += map(Batched, true_positions(op, index.at(0).bool()).unbind(2))
        else:
            result += index.nonzero().unbind(1)
    return result


def _select(op: OpOverload, x: Operand, indices: Indices) -> Selection:
    mapped = any(isinstance(index, Batched) for index in indices)
    if mapped:
        indices = _without_masks(op, x, indices)
    places = [place for place, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    index_rank = max((1 if _is_mask(index) else rank_of(index) for index in given), default=0)
    consumed = sum(rank_of(index) if _is_mask(index) else 1 for index in given)
    if len(indices) - len(given) + consumed > rank_of(x) or not given:
        raise DimensionError(
            f"Too {'many' if given else 'few'} indices for tensor of dimension {rank_of(x)}.",
            f"Each example has shape {tuple(x.shape)}; the mapped dim is hidden inside vmap.",
            "Index as for a single example.",
        )
    rank = rank_of(x) - consumed + index_rank
    # The dims of adjacent indices stay in place. Those of separated ones move to the front.
    first = places[0]
    adjacent = places[-1] - first == len(places) - 1
    physical = [None if index is None else aligned(index, index_rank) for index in indices]
    if not isinstance(x, Batched):
        return Selection(x, 0, physical, first if adjacent else 0, rank)
    if not mapped:
        return Selection(x.at(0), 0, [None, *physical], 0 if adjacent else index_rank, rank)
    lanes = torch.arange(x.batch_size, device=given[0].device)
    physical.insert(first, padded(Batched(lanes), index_rank))
    return Selection(x.at(first), first, physical, first if adjacent else 0, rank)


@batching_rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def batch_index(op: OpOverload, x: Operand, indices: Indices) -> Batched:
    selection = _select(op, x, indices)
    return Batched(op(selection.source, selection.indices), selection.result_dim)


def fills_by_mask(x: Operand, indices: Indices, values: Operand) -> bool:
    """Whether the only index is a mask, and every place that it selects gets the same values."""
    given = [index for index in indices if index is not None]
    if len(given) != 1 or not _is_mask(given[0]) or values.dtype != x.dtype:
        return False
    start, mask = _first_given(indices)
    end = start + rank_of(mask)
    selection = (*x.shape[:start], 1, *x.shape[end:])
    return mask.shape == x.shape[start:end] and broadcasts_to(values.shape, selection)


def _first_given(indices: Indices) -> tuple[int, Operand]:
    return next((place, index) for place, index in enumerate(indices) if index is not None)


def fill_by_mask(x: Operand, indices: Indices, values: Operand, accumulate: bool) -> Tensor:
    """Compute `x[mask] = values` with no need to count. Any lanes come first in the result."""
    start, mask = _first_given(indices)
    end = start + rank_of(mask)
    after = rank_of(x) - end
    fill = aligned(values, start + 1 + after).to(x.device)
    if fill.ndim > after:
        cut = fill.ndim - after
        fill = fill.view(*fill.shape[: cut - 1], *(1,) * rank_of(mask), *fill.shape[cut:])
    chosen = aligned(mask, end).to(x.device, torch.bool)
    old = aligned(x, rank_of(x))
    return torch.where(
        chosen.view(chosen.shape + (1,) * after), old + fill if accumulate else fill, old
    )


@batching_rule(
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl.default,
    aten._index_put_impl_.default,
    aten._unsafe_index_put.default,
)
def batch_index_put(
    op: OpOverload, x: Operand, indices: Indices, values: Operand, *flags: bool
) -> Batched:
    if not isinstance(x, Batched):
        x = Batched(lanes_first(x, batch_size_of(indices, values)))
    if fills_by_mask(x, indices, values) and any(isinstance(index, Batched) for index in indices):
        result = fill_by_mask(x, indices, values, accumulate=any(flags[:1]))
        return Batched(x.at(0).copy_(result) if op_of(op).writes else result)

    selection = _select(op, x, indices)
    if rank_of(values) > selection.rank:
        reject(op, f"values that broadcast to a selection of {selection.rank} dims", values)
    trailing = selection.rank - selection.result_dim
    if isinstance(values, Batched):
        values = Batched(padded(values, selection.rank)).at(selection.result_dim)
    elif values.ndim > trailing:
        values = values.unsqueeze(-trailing - 1)
    return Batched(op(selection.source, selection.indices, values, *flags), selection.source_dim)


def masked_index(op: OpOverload, x: Tensor, mask: Tensor, indices: list[Any], fill: Any) -> Any:
    if x.numel() == 0:
        indexed = {dim for dim, index in enumerate(indices) if index is not None}
        x = x.new_zeros([1 if dim in indexed else size for dim, size in enumerate(x.shape)])
    # Any index is allowed where the mask is false.
    pairs = zip(indices, x.shape, strict=False)
    clamped = [None if index is None else index.clamp(-n, n - 1) for index, n in pairs]
    return aten.index(x, clamped).masked_fill(~mask, fill)


register_decomposition(masked_index, aten._unsafe_masked_index.default)
