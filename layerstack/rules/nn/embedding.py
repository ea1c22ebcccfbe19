"""Embeddings. Tables that differ between lanes are stacked, and each lane's indices offset."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.allocation import large_result
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, lanes_first
from layerstack.rules.nn.folding import fold, lane_offsets, sized_rule, unfold, within
from layerstack.rules.registry import batching_decomposition

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)


def _stacked_rows(indices: Operand, size: int, rows: int, padding: int = -1) -> Tensor:
    """Index the stacked tables. Kernels skip one padding row, so all lanes use the first one's."""
    own = within(lanes_first(indices, size), rows)
    stacked = own + lane_offsets(size, rows, own)
    return stacked if padding < 0 else torch.where(own == padding, own, stacked)


@sized_rule(aten.embedding)
def batch_embedding(
    op: OpOverload,
    size: int,
    weight: Operand,
    indices: Operand,
    padding: int,
    by_frequency: bool,
    sparse: bool,
) -> Batched:
    # Frequencies are counted within a lane, so for them even a shared table has to be stacked.
    if not isinstance(weight, Batched) and not by_frequency:
        return Batched(op(weight, lanes_first(indices, size), padding, False, sparse))
    result = op(fold(weight, size), _stacked_rows(indices, size, weight.shape[0]), -1, by_frequency)
    if not 0 <= padding < weight.shape[0]:
        return Batched(result)
    # The padding rows are read, but get no gradient: look them up as one row that is padding.
    own = lanes_first(indices, size)
    row = lanes_first(weight, size)[:, padding].reshape(1, -1)
    row = op(row, torch.zeros(1, dtype=torch.long, device=row.device), 0)
    row = row.view(size, *[1] * (own.ndim - 1), weight.shape[1])
    return Batched(torch.where((own == padding).unsqueeze(-1), row, result).contiguous())


@sized_rule(aten.embedding_dense_backward)
def batch_embedding_backward(
    op: OpOverload,
    size: int,
    grad: Operand,
    indices: Operand,
    rows: int,
    padding: int,
    by_frequency: bool,
) -> Batched:
    grads, stacked = lanes_first(grad, size), _stacked_rows(indices, size, rows, padding)
    width = grads.shape[-1]
    tables = None if by_frequency else large_result(lambda: (size * rows, width), grads, stacked)
    if tables is None:
        return unfold(op(grads, stacked, size * rows, padding, by_frequency), size)
    # The kernel cannot be handed its memory, and getting that is most of the work.
    tables.zero_().index_add_(0, stacked.flatten(), grads.reshape(-1, width))
    if 0 <= padding < rows:
        tables[padding] = 0
    return unfold(tables, size)


@batching_decomposition(aten.embedding_backward, aten.embedding_sparse_backward)
def dense_embedding_backward(*args: Any) -> Any:
    """Give a dense gradient whatever was asked for: a sparse one has no fixed size to batch."""
    return aten.embedding_dense_backward(*args[:5])


@sized_rule(aten.embedding_renorm)
def batch_embedding_renorm(
    op: OpOverload, size: int, weight: Operand, indices: Operand, *options: float
) -> Batched:
    rows, own = weight.shape[0], lanes_first(indices, size)
    stacked = _stacked_rows(Batched(torch.where(own < 0, own + rows, own)), size, rows)
    return unfold(op(fold(weight, size), stacked, *options), size)


@sized_rule(aten._embedding_bag, aten._embedding_bag_forward_only)
def batch_embedding_bag(
    op: OpOverload, size: int, weight: Operand, indices: Operand, offsets: Operand, *options: Any
) -> Any:
    by_frequency, mode, sparse, scales, has_end, padding = options
    rows, (length,), (bags,) = weight.shape[0], indices.shape, offsets.shape
    if by_frequency:  # The CPU backward misreads its counts, and would take another lane's.
        return NotImplemented
    stack = isinstance(weight, Batched)
    if stack:
        weight, sparse = fold(weight, size), False
        indices = Batched(_stacked_rows(indices, size, rows, padding))
    starts = lanes_first(offsets, size)
    starts = torch.cat([within(starts[:, :1], 1), within(starts[:, 1:], length + 1)], 1)
    scales = None if scales is None else fold(scales, size)
    # A final offset opens one more bag, which is dropped below. The kernel without derivatives was
    # chosen because a batched tensor never seems to require grad, so it is not used.
    result, bag_of, counts, largest = aten._embedding_bag(
        weight,
        fold(indices, size).long().contiguous(),
        (starts + lane_offsets(size, length, starts)).flatten(),
        *(by_frequency, mode, sparse, scales, False, padding),
    )

    def kept(x: Tensor) -> Batched:
        return Batched(unfold(x, size).value[:, : bags - has_end].contiguous())

    bag_of = unfold(bag_of, size).value
    winners = kept(largest)
    if stack and mode == _MAX:
        winners = Batched(winners.value % rows)
    return kept(result), Batched(bag_of - lane_offsets(size, bags, bag_of)), kept(counts), winners


def _bag_members(
    indices: Tensor, offsets: Tensor, bags: int, padding: int
) -> tuple[Tensor, Tensor]:
    """Return the bag of each index, and whether the index counts towards it."""
    positions = torch.arange(indices.shape[0], device=indices.device)
    bag = torch.searchsorted(offsets.long().contiguous(), positions, right=True) - 1
    return bag.clamp(max=bags - 1), (bag < bags) & (indices != padding)


@batching_decomposition(aten._embedding_bag_backward)
def embedding_bag_backward(grad: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Any:
    # Which of the other saved tensors the forward kernel filled in depends on the path it took.
    _, _, winners, rows, by_frequency, mode, _, scales, padding = rest
    bags, width = grad.shape
    if bags == 0:
        return grad.new_zeros(rows, width)
    bag, counted = _bag_members(indices, offsets, bags, padding)
    if mode != _SUM:
        counts = bag.new_zeros(bags).scatter_add(0, bag, counted.long()).unsqueeze(1)
        if mode == _MAX:
            empty = counts == 0
            targets = winners[:bags].long().masked_fill(empty, 0)
            return grad.new_zeros(rows, width).scatter_add(0, targets, grad.masked_fill(empty, 0))
        grad = grad / counts.clamp(min=1)
    spread = grad.index_select(0, bag).masked_fill(~counted.unsqueeze(1), 0)
    if scales is not None:
        spread = spread * scales.unsqueeze(1)
    return aten.embedding_dense_backward(spread, indices, rows, padding, by_frequency)


@batching_decomposition(aten._embedding_bag_per_sample_weights_backward)
def embedding_bag_scales_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, *rest: Any
) -> Tensor:
    if grad.shape[0] == 0:
        return grad.new_zeros(indices.shape)
    bag, counted = _bag_members(indices, offsets, grad.shape[0], padding=rest[-1])
    products = grad.index_select(0, bag) * weight.index_select(0, indices)
    return products.sum(1).masked_fill(~counted, 0)
