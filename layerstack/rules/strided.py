"""Ops that speak of strides and storage.

NOTE [The storage of a lane]
Every lane has the strides and the storage offset of lane 0, and its storage begins one step of the
batch dim after that of the lane before. So a place in storage means the same in every lane.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.shape_dtype import extent
from layerstack.errors import TransformError
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, batch_size_of, lanes_first
from layerstack.rules.registry import batching_rule, register_decomposition

aten = torch.ops.aten
Ints = Sequence[int]


def _check_within_lane(
    op: OpOverload, value: Tensor, size: Ints, stride: Ints, offset: int | None
) -> None:
    """Refuse a window that would reach from one lane (along dim 0) into the next."""
    room, own_start = value.stride(0), value.storage_offset()
    start = own_start if offset is None else offset
    own, wanted = extent(value.shape[1:], value.stride()[1:]), extent(size, stride)
    if wanted == 0 or value.shape[0] < 2 or own > room:
        return
    if max(start + wanted, own_start + own) - min(start, own_start) > room:
        raise TransformError(
            f"vmap cannot run {op} with size {tuple(size)}, stride {tuple(stride)} and storage "
            f"offset {start}.",
            f"That reaches outside the example's own {room} elements, into its neighbour's.",
            "Stay within the example, or take the view before calling vmap.",
        )


@batching_rule(aten.as_strided.default)
def batch_as_strided(
    op: OpOverload, x: Batched, size: Ints, stride: Ints, offset: int | None = None
) -> Batched:
    value = x.at(0)
    _check_within_lane(op, value, size, stride, offset)
    return Batched(op(value, [value.shape[0], *size], [value.stride(0), *stride], offset))


@batching_rule(aten.as_strided_scatter.default)
def batch_as_strided_scatter(
    op: OpOverload, x: Operand, source: Operand, size: Ints, stride: Ints, offset: int | None = None
) -> Batched:
    lanes = batch_size_of(x, source)
    value = lanes_first(x, lanes)
    if value.stride(0) == 0:
        value = _with_own_storage(value)
    _check_within_lane(op, value, size, stride, offset)
    window = [lanes, *size], [value.stride(0), *stride], offset
    return Batched(op(value, lanes_first(source, lanes), *window))


def _with_own_storage(value: Tensor) -> Tensor:
    """Copy lanes that share their memory apart, keeping their strides and offset."""
    lanes, offset, stride = value.shape[0], value.storage_offset(), value.stride()[1:]
    room = offset + extent(value.shape[1:], stride)
    geometry = value.shape, [room, *stride], offset
    if value.ndim == 2 and stride[0] == 1 and offset == 0:
        return value.clone(memory_format=torch.contiguous_format)
    storage = torch.zeros(lanes * room, dtype=value.dtype, device=value.device)
    return storage.as_strided_scatter(value, *geometry).as_strided(*geometry)


def _slice_inverse(op: OpOverload, x: Tensor, base: Tensor, *bounds: Any) -> Tensor:
    return x.as_strided(base.shape, base.stride(), base.storage_offset())


register_decomposition(_slice_inverse, aten.slice_inverse.default)


@batching_rule(aten.new_empty_strided.default)
def batch_new_empty_strided(
    op: OpOverload, x: Batched, size: Ints, stride: Ints, **options: Any
) -> Batched:
    return Batched(op(x.value, [x.batch_size, *size], [extent(size, stride), *stride], **options))


@batching_rule(aten._new_zeros_with_same_feature_meta.default)
def batch_new_tangent(
    op: OpOverload, tangent: Operand, primal: Operand, *, self_num_batch_dims: int = 0
) -> Batched:
    """Forward AD asks for zeros laid out as `primal` is, after the leading dims of `tangent`."""
    leading = self_num_batch_dims
    value = lanes_first(tangent, batch_size_of(tangent, primal))
    if not isinstance(primal, Batched):
        return Batched(op(value, primal, self_num_batch_dims=leading + 1))
    zeros = op(value.movedim(0, leading), primal.at(0), self_num_batch_dims=leading)
    return Batched(zeros, leading)


@batching_rule(aten._has_same_storage_numel.default)
def batch_has_same_storage_numel(op: OpOverload, x: Operand, other: Operand) -> bool:
    """Forward AD asks this to learn whether it must copy a tangent. A lane has no storage size."""
    return True
