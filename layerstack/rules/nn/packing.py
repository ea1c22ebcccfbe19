"""Packed sequences. Their lengths decide shapes, so all lanes must agree on them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, agreed, rank_of
from layerstack.rules.composites import composite
from layerstack.rules.dims import require_rank
from layerstack.rules.nn.folding import sized_rule
from layerstack.rules.operands import reject

aten = torch.ops.aten


@sized_rule(aten._pack_padded_sequence)
def batch_pack(op: OpOverload, size: int, x: Operand, lengths: Operand, batch_first: bool) -> Any:
    """The kernel moves whole time steps, so the lanes are one more dim of the features."""
    if isinstance(lengths, Batched):
        lengths = agreed(op, lengths.at(0), "the lengths of the sequences")
    if not isinstance(x, Batched):
        return op(x, lengths, batch_first)
    require_rank(op, rank_of(x), 2)
    data, batch_sizes = op(x.at(2), lengths, batch_first)
    return Batched(data, 1), batch_sizes


def _padded(data: Tensor, sizes: list[int], shape: tuple[int, int], fill: float) -> Tensor:
    """Spread packed rows over a grid of (time steps, sequences)."""
    slots = [time * shape[1] + row for time, size in enumerate(sizes) for row in range(size)]
    grid = data.new_full((shape[0] * shape[1], *data.shape[1:]), fill)
    grid = grid.index_copy(0, torch.tensor(slots, device=data.device), data)
    return torch.unflatten(grid, 0, shape)


@composite(aten._pad_packed_sequence.default)
def pad_packed(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, total_length: int
) -> tuple[Tensor, Tensor]:
    sizes = batch_sizes.tolist()
    if not sizes or 0 < total_length < len(sizes):
        reject(aten._pad_packed_sequence, "a total length that holds every time step", batch_sizes)
    padded = _padded(data, sizes, (max(total_length, len(sizes)), sizes[0]), fill)
    lengths = [sum(size > row for size in sizes) for row in range(sizes[0])]
    return padded.transpose(0, 1) if batch_first else padded, torch.tensor(lengths, device="cpu")


@composite(aten._pack_padded_sequence_backward.default)
def pack_backward(grad: Tensor, shape: list[int], batch_sizes: Tensor, batch_first: bool) -> Tensor:
    grid = (shape[1], shape[0]) if batch_first else (shape[0], shape[1])
    padded = _padded(grad, batch_sizes.tolist(), grid, 0)
    return padded.transpose(0, 1) if batch_first else padded
