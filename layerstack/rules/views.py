"""Ops that return a view. Most send on one op and leave the lanes where they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import map_tensors
from layerstack.errors import TransformError
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, batch_size_of, lanes_first, wrap_dim
from layerstack.rules.dims import (
    lanes_at,
    padded,
    physical_dim,
    require_rank,
    unchanged_dims,
)
from layerstack.rules.registry import batching_rule, register, register_decomposition

aten = torch.ops.aten

register(
    unchanged_dims,
    *(aten.alias.default, aten.detach.default, aten.lift_fresh.default, aten.lift.default),
    *(aten._conj.default, aten._neg_view.default, aten.view_as_real.default),
    *(aten._fw_primal.default, aten._lazy_clone.default),
)


def _alias(x: Batched) -> Batched:
    return Batched(aten.alias.default(x.value), x.dim)


# Views of part of a dim


@batching_rule(aten.select.int)
def batch_select(op: OpOverload, x: Batched, dim: int, index: int) -> Batched:
    dim = physical_dim(op, x, dim)
    return Batched(op(x.value, dim, index), x.dim - (dim < x.dim))


@batching_rule(aten.unbind.int)
def batch_unbind(op: OpOverload, x: Batched, dim: int = 0) -> Any:
    dim = physical_dim(op, x, dim)
    return lanes_at(x.dim - (dim < x.dim), op(x.value, dim))


@batching_rule(aten.slice.Tensor, aten.narrow.default)
def batch_slice(op: OpOverload, x: Batched, dim: int = 0, *bounds: int | None) -> Batched:
    return Batched(op(x.value, physical_dim(op, x, dim), *bounds), x.dim)


@batching_rule(aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default)
@batching_rule(aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
def batch_split(op: OpOverload, x: Batched, sizes: int | Sequence[int], dim: int = 0) -> Any:
    return lanes_at(x.dim, op(x.value, sizes, physical_dim(op, x, dim)))


@batching_rule(aten.unfold.default)
def batch_unfold(op: OpOverload, x: Batched, dim: int, size: int, step: int) -> Batched:
    if x.rank == 0:
        return Batched(op(padded(x, 1), wrap_dim(op, dim, 0) + 1, size, step).select(1, 0))
    return Batched(op(x.value, physical_dim(op, x, dim), size, step), x.dim)


@batching_rule(aten.diagonal.default)
def batch_diagonal(
    op: OpOverload, x: Batched, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Batched:
    dim1, dim2 = physical_dim(op, x, dim1), physical_dim(op, x, dim2)
    return Batched(op(x.value, offset, dim1, dim2), x.dim - (dim1 < x.dim) - (dim2 < x.dim))


# Views that reorder, add or drop dims


@batching_rule(aten.transpose.int)
def batch_transpose(op: OpOverload, x: Batched, dim0: int, dim1: int) -> Batched:
    if x.value.ndim == 1 and wrap_dim(op, dim0, 0) == wrap_dim(op, dim1, 0):
        return _alias(x)
    return Batched(op(x.value, physical_dim(op, x, dim0), physical_dim(op, x, dim1)), x.dim)


@batching_rule(aten.t.default)
def batch_t(op: OpOverload, x: Batched) -> Batched:
    if x.value.ndim == 3:
        return Batched(torch.transpose(x.value, *((1, 2), (0, 2), (0, 1))[x.dim]), x.dim)
    require_rank(op, x.rank, 0, 2)
    return _alias(x)


@batching_rule(aten.permute.default)
def batch_permute(op: OpOverload, x: Batched, dims: Sequence[int]) -> Batched:
    require_rank(op, x.rank, len(dims), len(dims))
    return Batched(op(x.value, [x.dim, *[physical_dim(op, x, dim) for dim in dims]]))


@batching_rule(aten.unsqueeze.default)
def batch_unsqueeze(op: OpOverload, x: Batched, dim: int) -> Batched:
    dim = wrap_dim(op, dim, x.value.ndim)
    if dim < x.dim:
        return Batched(op(x.value, dim), x.dim + 1)
    return Batched(op(x.value, dim + 1), x.dim)


@batching_rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def batch_squeeze(op: OpOverload, x: Batched, dims: int | Sequence[int] | None = None) -> Batched:
    """The dims are always named to the kernel, which would otherwise squeeze a batch of one."""
    if dims is None:
        dims = range(x.rank)
    elif not isinstance(dims, Sequence):
        dims = (dims,)
    if x.rank == 0:
        for dim in dims:
            wrap_dim(op, dim, 0)
        return _alias(x)
    shape = x.value.shape
    physical = [physical_dim(op, x, dim) for dim in dims]
    dropped = sum(1 for dim in physical if dim < x.dim and shape[dim] == 1)
    return Batched(aten.squeeze.dims(x.value, physical), x.dim - dropped)


@batching_rule(aten.expand.default)
def batch_expand(op: OpOverload, x: Batched, size: Sequence[int], **kwargs: Any) -> Batched:
    if len(size) > x.rank:
        return Batched(op(padded(x, len(size)), [-1, *size], **kwargs))
    require_rank(op, x.rank, 0, len(size))
    return Batched(op(x.value, [*size[: x.dim], -1, *size[x.dim :]], **kwargs), x.dim)


# Views that read the same memory anew


@batching_rule(aten.view.default, aten._unsafe_view.default, aten._reshape_copy.default)
def batch_view(op: OpOverload, x: Batched, size: Sequence[int]) -> Batched:
    value = x.at(0)
    lanes = value.shape[0]
    if lanes == 0:
        size = _inferred(op, x.shape, size)
    return Batched(op(value, [lanes, *size]))


def _inferred(op: OpOverload, shape: Sequence[int], size: Sequence[int]) -> list[int]:
    """Fill in a -1, which the kernel cannot do for a batch with no elements."""
    count, known = math.prod(shape), math.prod(n for n in size if n != -1)
    inferred = [count // known if n == -1 and known else n for n in size]
    if math.prod(inferred) != count:
        raise TransformError(
            f"shape '{list(size)}' is invalid for input of size {count} in {op}.",
            f"Each example has shape {tuple(shape)}.",
            "Give a shape with as many elements as one example has.",
        )
    return inferred


@batching_rule(aten._reshape_alias.default)
def batch_reshape_alias(op: OpOverload, x: Batched, size: Sequence[int], stride: Any) -> Batched:
    """`reshape` calls this once it knows that `view` would work, with the strides `view` finds."""
    return batch_view(aten.view.default, x, size)


@batching_rule(aten.view.dtype)
def batch_view_dtype(op: OpOverload, x: Batched, dtype: torch.dtype) -> Any:
    if dtype.itemsize == x.dtype.itemsize:
        return unchanged_dims(op, x, dtype)
    require_rank(op, x.rank, 1)
    return Batched(op(x.at(0), dtype))


@batching_rule(aten.view_as_complex.default)
def batch_view_as_complex(op: OpOverload, x: Batched) -> Batched:
    require_rank(op, x.rank, 1)
    return Batched(op(x.at(0)))


# Plain forward AD, whose tangents live on the physical tensors


@batching_rule(aten._make_dual.default)
def batch_make_dual(op: OpOverload, primal: Operand, tangent: Operand, level: int) -> Batched:
    lanes = batch_size_of(primal, tangent)
    value = lanes_first(primal, lanes)
    if not isinstance(primal, Batched):
        # The tangent is stored in the primal's layout, and needs room for every lane.
        value = value.contiguous()
    return Batched(op(value, lanes_first(tangent, lanes), level))


@batching_rule(aten._unpack_dual.default)
def batch_unpack_dual(op: OpOverload, x: Batched, level: int) -> tuple[Batched, Batched | None]:
    primal, tangent = op(x.value, level)
    return Batched(primal, x.dim), None if tangent is None else Batched(tangent, x.dim)


# The `*_copy` twins, which functionalization calls in place of views


def view_then_copy(op: OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if op in (aten.view_copy.default, aten._reshape_alias_copy.default):
        views = x.reshape(args[0])
    else:
        packet, _, overload = str(op).removeprefix("aten.").partition(".")
        views = getattr(getattr(aten, packet.removesuffix("_copy")), overload)(x, *args, **kwargs)
    return map_tensors(lambda view: view.clone(memory_format=torch.contiguous_format), views)


register_decomposition(
    view_then_copy,
    *(aten.alias_copy, aten.detach_copy, aten.lift_fresh_copy, aten._conj_copy),
    *(aten._neg_view_copy, aten._fw_primal_copy, aten._make_dual_copy),
    *(aten.select_copy, aten.unbind_copy, aten.slice_copy, aten.narrow_copy, aten.split_copy),
    *(aten.split_with_sizes_copy, aten.unfold_copy, aten.diagonal_copy, aten.transpose_copy),
    *(aten.t_copy, aten.permute_copy, aten.unsqueeze_copy, aten.squeeze_copy, aten.expand_copy),
    *(aten.view_copy, aten._reshape_alias_copy, aten.as_strided_copy),
    *(aten.view_as_real_copy, aten.view_as_complex_copy),
)
