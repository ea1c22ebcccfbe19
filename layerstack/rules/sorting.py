"""Searching sorted data, and finding the distinct elements."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import op_of
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, batch_size_of, lanes_first, rank_of, wrap_dim
from layerstack.rules.dims import flattened
from layerstack.rules.operands import reject
from layerstack.rules.reads import true_positions
from layerstack.rules.registry import batching_rule, register_decomposition

aten = torch.ops.aten


# Searching


def _common_dtype(left: Any, right: Any) -> torch.dtype:
    """Promote as for one example, where a 0-d tensor yields to one with dims."""
    stand_ins = [
        torch.empty((0,) * rank_of(x), dtype=x.dtype, device="meta")
        if isinstance(x, Batched)
        else x
        for x in (left, right)
    ]
    return torch.result_type(*stand_ins)


@batching_rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def batch_searchsorted(
    op: OpOverload, table: Operand, keys: Any, *, sorter: Operand | None = None, **options: Any
) -> Batched:
    lanes, search = batch_size_of(table, keys, sorter), aten.searchsorted.Tensor
    if not isinstance(keys, Batched | Tensor):
        keys = torch.full((), keys, dtype=_common_dtype(table, keys), device=table.device)
    if rank_of(table) != 1 and not 0 < rank_of(table) == rank_of(keys):
        reject(op, "a 1-d sequence, or one with the leading dims of the values", table, keys)
    wanted = lanes_first(keys, lanes).contiguous()
    if keys.dtype != table.dtype:
        wanted = wanted.to(_common_dtype(table, keys))
    if rank_of(table) == 1 and not isinstance(table, Batched) and not isinstance(sorter, Batched):
        return Batched(search(table, wanted, sorter=sorter, **options))
    tables = lanes_first(table, lanes).contiguous()
    sorters = None if sorter is None else lanes_first(sorter, lanes).contiguous()
    rows = flattened(Batched(wanted)) if rank_of(table) == 1 else wanted
    return Batched(search(tables, rows, sorter=sorters, **options).view(wanted.shape))


def bucketize(op: OpOverload, keys: Any, boundaries: Tensor, **options: bool) -> Any:
    if boundaries.ndim != 1:
        reject(op, "1-d boundaries", boundaries)
    return aten.searchsorted(boundaries, keys, **options)


register_decomposition(bucketize, aten.bucketize)


@batching_rule(aten.isin)
def batch_isin(op: OpOverload, elements: Any, pool: Any, **options: bool) -> Batched:
    if not isinstance(pool, Batched) and elements.rank:
        return Batched(op(elements.at(0), pool, **options))
    lanes, dtype = batch_size_of(elements, pool), _common_dtype(elements, pool)
    device = elements.device if isinstance(elements, Batched) else pool.device
    wanted, pools = (
        lanes_first(x, lanes).to(dtype)
        if isinstance(x, Batched | Tensor)
        else torch.full((lanes,), x, dtype=dtype, device=device)
        for x in (elements, pool)
    )
    rows, ordered = (
        flattened(Batched(wanted)).contiguous(),
        flattened(Batched(pools)).contiguous().sort().values,
    )
    if ordered.shape[1] == 0:
        found = torch.zeros_like(rows, dtype=torch.bool)
    else:
        # NaN sorts last, but would send a binary search the wrong way.
        places = torch.searchsorted(ordered.nan_to_num(torch.inf, torch.inf, -torch.inf), rows)
        found = ordered.gather(1, places.clamp(max=ordered.shape[1] - 1)) == rows
    return Batched((~found if options.get("invert") else found).view(wanted.shape))


# Distinct elements


def _run_starts(keys: Tensor) -> Tensor:
    """Mark the keys that differ from the one before along dim 1."""
    first = torch.ones_like(keys[:, :1], dtype=torch.bool)
    return torch.cat([first, keys[:, 1:] != keys[:, :-1]], 1)


def _row_keys(rows: Tensor) -> Tensor:
    """Turn `(lanes, count, width)` rows into single keys that compare as the rows do.

    Each round replaces the entries by their ranks within a column, and merges pairs of columns.
    """
    while rows.shape[2] > 1:
        ordered, order = rows.sort(dim=1)
        ranks = order.scatter(1, order, _run_starts(ordered).cumsum(1) - 1)
        ranks = aten.constant_pad_nd(ranks, [0, rows.shape[2] % 2])
        rows = ranks[:, :, 0::2] * rows.shape[1] + ranks[:, :, 1::2]
    return rows.sum(2, dtype=rows.dtype)


def _distinct(op: OpOverload, keys: Tensor, consecutive: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For each lane, return where each distinct key stands, the inverse, and the counts."""
    lanes, size = keys.shape
    order = torch.arange(size, device=keys.device).expand(lanes, size)
    if not consecutive:
        keys, order = keys.sort(dim=1, stable=True)
    is_new = _run_starts(keys)
    starts = true_positions(op, is_new).squeeze(2)
    inverse = order.scatter(1, order, is_new.cumsum(1) - 1)
    counts = starts.diff(dim=1, append=starts.new_full((lanes, 1), size))
    return order.gather(1, starts), inverse, counts


@batching_rule(
    aten._unique,
    aten._unique2,
    aten.unique_consecutive,
    aten.unique_dim,
    aten.unique_dim_consecutive,
)
def batch_unique(op: OpOverload, x: Batched, *args: Any) -> tuple[Operand, ...]:
    facts = op_of(op)
    named, consecutive = facts.bind((x, *args), {}), "consecutive" in facts.name
    value, dim = x.at(0), named.get("dim")
    if dim is None:
        rows = flattened(Batched(value))
        places, inverse, counts = _distinct(op, rows.detach(), consecutive)
        distinct, inverse = rows.gather(1, places), inverse.view(value.shape)
    else:
        dim = wrap_dim(op, dim, x.rank) + 1
        slices = value.movedim(dim, 1)
        keys = _row_keys(slices.detach().unsqueeze(-1).flatten(2))
        places, inverse, counts = _distinct(op, keys, consecutive)
        lanes = torch.arange(x.batch_size, device=x.device).unsqueeze(1)
        distinct = aten.index(slices, [lanes, places]).movedim(1, dim).contiguous()
    return (Batched(distinct), Batched(inverse), Batched(counts))[: facts.returns]
