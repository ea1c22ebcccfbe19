"""Reading and writing along one dim: `gather`, `scatter` and the `index_*` family.

An index that differs between lanes turns an `index_*` op into its `gather` or `scatter` twin,
which checks the range of each lane's index on its own.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import op_of
from layerstack.core.wrapper import is_recorded
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, batch_size_of, rank_of, wrap_dim
from layerstack.rules.dims import padded
from layerstack.rules.operands import lanes_then_dims, reject
from layerstack.rules.registry import batching_rule

aten = torch.ops.aten


def _shaped_like(x: Operand, result: Tensor) -> Batched:
    """Undo `lanes_then_dims`."""
    return Batched(result if rank_of(x) else result.squeeze(1))


def _index_rows(op: OpOverload, index: Batched) -> Tensor:
    if index.rank > 1:
        reject(op, "an index of at most one dim", index)
    return padded(index, 1)


def _spread(rows: Tensor, dim: int, like: Tensor) -> Tensor:
    """Expand one row of indices per lane so that it runs along physical `dim` of `like`."""
    lanes, count = rows.shape
    before, after = like.shape[1:dim], like.shape[dim + 1 :]
    rows = rows.view(lanes, *(1,) * len(before), count, *(1,) * len(after))
    return rows.expand(lanes, *before, count, *after)


@batching_rule(aten.gather.default)
def batch_gather(op: OpOverload, x: Operand, dim: int, index: Operand, **_: bool) -> Batched:
    dim = wrap_dim(op, dim, rank_of(x))
    if isinstance(x, Tensor) and isinstance(index, Batched) and x.ndim == index.rank > 0:
        # Expanding `x` instead would cost a gradient of its size for each lane.
        folded = index.at(dim)
        return Batched(op(x, dim, folded.flatten(dim, dim + 1)).view(folded.shape), dim)
    lanes = batch_size_of(x, index)
    result = op(lanes_then_dims(x, lanes), dim + 1, lanes_then_dims(index, lanes))
    return _shaped_like(index, result)


@batching_rule(
    aten.scatter,
    aten.scatter_,
    aten.scatter_add,
    aten.scatter_add_,
    aten.scatter_reduce,
    aten.scatter_reduce_,
)
def batch_scatter(
    op: OpOverload, x: Operand, dim: int, index: Operand, source: Any, *args: Any, **kwargs: Any
) -> Batched:
    dim = wrap_dim(op, dim, rank_of(x)) + 1
    lanes = batch_size_of(x, index, source)
    if isinstance(source, Batched | Tensor):
        source = lanes_then_dims(source, lanes)
    target, index = lanes_then_dims(x, lanes), lanes_then_dims(index, lanes)
    return _shaped_like(x, op(target, dim, index, source, *args, **kwargs))


@batching_rule(aten.index_select.default)
def batch_index_select(op: OpOverload, x: Operand, dim: int, index: Operand) -> Batched:
    dim = wrap_dim(op, dim, rank_of(x))
    if rank_of(x) == 0 and index.shape not in ((), (1,)):
        reject(op, "one index into a 0-d tensor", x, index)
    source = lanes_then_dims(x, batch_size_of(x, index))
    if not isinstance(index, Batched):
        return _shaped_like(x, op(source, dim + 1, index))
    rows = _index_rows(op, index)
    if isinstance(x, Tensor) and x.ndim:
        return Batched(op(x, dim, rows.flatten()).unflatten(dim, rows.shape), dim)
    if is_recorded(source):  # `gather` saves its source, which the user may go on to write.
        rows = rows.masked_fill(rows < 0, source.shape[dim + 1])
        lanes = torch.arange(rows.shape[0], device=rows.device).unsqueeze(1)
        chosen = aten.index.Tensor(source.movedim(dim + 1, 1), [lanes, rows])
        return _shaped_like(x, chosen.movedim(1, dim + 1).contiguous())
    return _shaped_like(x, source.gather(dim + 1, _spread(rows, dim + 1, source)))


_SCATTER_TWINS = {
    aten.index_add: aten.scatter_add.default,
    aten.index_add_: aten.scatter_add_.default,
    aten.index_copy: aten.scatter.src,
    aten.index_copy_: aten.scatter_.src,
    aten.index_reduce: aten.scatter_reduce.two,
    aten.index_reduce_: aten.scatter_reduce_.two,
}


@batching_rule(*_SCATTER_TWINS)
def batch_index_update(
    op: OpOverload, x: Operand, dim: int, index: Operand, source: Operand, *args: Any, **kwargs: Any
) -> Batched:
    dim = wrap_dim(op, dim, rank_of(x)) + 1
    lanes = batch_size_of(x, index, source)
    target, update = lanes_then_dims(x, lanes), lanes_then_dims(source, lanes)
    if not isinstance(index, Batched):
        return _shaped_like(x, op(target, dim, index, update, *args, **kwargs))
    spread = _spread(_index_rows(op, index), dim, target)
    if update.shape != spread.shape:
        reject(op, "a source with one slice of the target for each index", x, index, source)
    if (alpha := kwargs.pop("alpha", 1)) != 1:
        update = update * torch.scalar_tensor(alpha, dtype=update.dtype, device=update.device)
    twin = _SCATTER_TWINS[op.overloadpacket]
    return _shaped_like(x, twin(target, dim, spread, update, *args, **kwargs))


@batching_rule(aten.index_fill, aten.index_fill_)
def batch_index_fill(op: OpOverload, x: Operand, dim: int, index: Operand, value: Any) -> Batched:
    dim = wrap_dim(op, dim, rank_of(x)) + 1
    lanes = batch_size_of(x, index, value)
    target = lanes_then_dims(x, lanes)
    if not isinstance(index, Batched) and not isinstance(value, Batched):
        return _shaped_like(x, op(target, dim, index, value))

    size = target.shape[dim]
    rows = _index_rows(op, Batched(lanes_then_dims(index, lanes)))
    rows = torch.where(rows < 0, rows + size, rows)  # Only this op of the family counts backwards.
    chosen = rows.new_zeros((lanes, size), dtype=torch.bool).scatter(1, rows, True)
    chosen = _spread(chosen, dim, target)
    if not isinstance(value, Batched):
        result = target.masked_fill(chosen, value)
    elif value.rank:
        reject(op, "a 0-d value", value)
    else:
        result = torch.where(chosen, padded(value, target.ndim - 1).to(target), target)
    return _shaped_like(x, target.copy_(result) if op_of(op).writes else result)
