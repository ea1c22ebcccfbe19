"""Ops that make a tensor after the pattern of another, and ops that ask about that pattern.

A tensor made from a batched one is batched even if its lanes are equal, so that each example can
write into its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import op_of
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand
from layerstack.rules.dims import require_rank
from layerstack.rules.registry import batching_rule, register_decomposition

aten = torch.ops.aten

_CHANNELS_LAST_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


@batching_rule(aten.clone.default, aten._to_copy.default, aten._pin_memory.default)
@batching_rule(aten.empty_like.default, aten.full_like.default)
@batching_rule(aten.zeros_like.default, aten.ones_like.default)
def batch_like(op: OpOverload, x: Batched, *args: Any, **options: Any) -> Any:
    """Batch an op whose result has the shape of `x`, in a memory format that applies to a lane."""
    if options.get("layout") not in (None, torch.strided):
        return NotImplemented
    rank = _CHANNELS_LAST_RANKS.get(options.get("memory_format", torch.preserve_format))
    if rank is None:
        return Batched(op(x.at(0), *args, **options))
    require_rank(op, x.rank, rank, rank)
    options["memory_format"] = torch.contiguous_format
    return Batched(op(x.at(0).movedim(2, -1), *args, **options).movedim(-1, 2))


@batching_rule(aten.new_empty.default, aten.new_full.default)
@batching_rule(aten.new_zeros.default, aten.new_ones.default)
def batch_new(op: OpOverload, x: Batched, size: Sequence[int], *args: Any, **options: Any) -> Any:
    return Batched(op(x.value, [x.batch_size, *size], *args, **options))


def _spaced(op: OpOverload, start: Any, end: Any, steps: int, *base: float, **options: Any) -> Any:
    """Write `linspace` or `logspace` between tensors as arithmetic, as the kernel reads them."""
    ends = [x for x in (start, end) if isinstance(x, Tensor)]
    for x in ends:
        require_rank(op, x.ndim, 0, 0)
    is_complex = any(x.is_complex() for x in ends) or complex in (type(start), type(end))
    default = torch.get_default_dtype()
    dtype = options.get("dtype") or (default.to_complex() if is_complex else default)
    device = options.get("device") or ends[0].device
    is_linear = op_of(op).name == "linspace"
    exact = torch.promote_types(dtype, torch.float32 if device.type == "mps" else torch.float64)
    # The linear kernel truncates the ends of an integer range before it steps between them.
    start, end = (
        (x.detach() if isinstance(x, Tensor) else torch.full((), x, dtype=exact))
        .to(device, dtype if is_linear else exact)
        .to(exact)
        for x in (start, end)
    )
    index = torch.arange(steps, device=device)
    step = (end - start) / max(steps - 1, 1)
    first_half = index < max(steps // 2, 1)
    points = torch.where(first_half, start + step * index, end - step * (steps - 1 - index))
    return (points if is_linear else (base[0] if base else 10.0) ** points).to(dtype)


register_decomposition(
    _spaced,
    *(aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor),
    *(aten.logspace.Tensor_Tensor, aten.logspace.Tensor_Scalar, aten.logspace.Scalar_Tensor),
)


# Questions, which have one answer for all lanes


@batching_rule(aten.is_set_to.default)
def batch_is_set_to(op: OpOverload, x: Operand, other: Operand) -> bool:
    return isinstance(x, Batched) and isinstance(other, Batched) and op(x.at(0), other.at(0))


@batching_rule(aten.is_pinned.default, aten.record_stream.default, aten.sparse_dim.default)
def batch_about_memory(op: OpOverload, x: Batched, *args: Any) -> Any:
    return op(x.value, *args)


@batching_rule(aten.dense_dim.default)
def batch_dense_dim(op: OpOverload, x: Batched) -> int:
    dims: int = op(x.value)
    return dims - 1


@batching_rule(aten._assert_tensor_metadata.default)
def batch_assert_metadata(op: OpOverload, x: Batched, *args: Any, **kwargs: Any) -> None:
    if x.batch_size:
        op(x.value.select(x.dim, 0), *args, **kwargs)
