"""Ops that reduce dims, and ops that work along a dim and keep it, such as a sort."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import Op
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, batch_size_of, lanes_first, wrap_dim
from layerstack.rules.dims import (
    Parameter,
    after_lanes,
    each_result,
    flattened,
    lanes_at,
    padded,
    register_family,
    require_rank,
)
from layerstack.rules.registry import Rule, batching_rule, register, register_decomposition

aten = torch.ops.aten


def _without_stand_in(result: Any) -> Any:
    """Drop the dim of size 1 that a 0-d example was given to work along, if the op kept it."""
    return each_result(lambda each: each.squeeze(1) if each.ndim > 1 else each, result)


def over_dims(facts: Op) -> Rule:
    """Batch a reduction over a list of dims, where no list means all of them."""
    parameter = Parameter(facts, "dim")
    # An empty list means all dims too, except to these two.
    is_literal = facts.name in ("any", "all")

    def rule(op: OpOverload, x: Batched, *rest: Any, **kwargs: Any) -> Any:
        rank = x.rank
        args = [padded(x, 1), *rest]
        dims = parameter.get(args, kwargs)
        if dims or (is_literal and dims is not None):
            dims = after_lanes(op, dims if isinstance(dims, Sequence) else [dims], rank)
        else:
            dims = list(range(1, max(rank, 1) + 1))
        parameter.set(args, kwargs, dims)
        result = op(*args, **kwargs)
        return lanes_at(0, result if rank else _without_stand_in(result))

    return rule


def over_one_dim(facts: Op) -> Rule:
    """Batch a reduction over one dim, where None means over the flattened example."""
    parameter = Parameter(facts, "dim")

    def rule(op: OpOverload, x: Batched, *rest: Any, **kwargs: Any) -> Any:
        args = [x, *rest]
        dim = parameter.get(args, kwargs)
        args[0] = flattened(x) if dim is None else padded(x, 1)
        parameter.set(args, kwargs, 1 if dim is None else wrap_dim(op, dim, x.rank) + 1)
        result = op(*args, **kwargs)
        if dim is None or x.rank == 0:
            kept = x.batch_size, *[1] * x.rank
            result = each_result(lambda each: each.view(kept) if each.ndim > 1 else each, result)
        return lanes_at(0, result)

    return rule


def along_dim(facts: Op) -> Rule:
    """Batch an op that works along one dim of tensors that all have the same rank."""
    parameter = Parameter(facts, "dim")

    def rule(op: OpOverload, *given: Any, **kwargs: Any) -> Any:
        lanes = batch_size_of(*given)
        args = [lanes_first(x, lanes) if isinstance(x, Batched | Tensor) else x for x in given]
        rank = args[0].ndim - 1
        parameter.set(args, kwargs, wrap_dim(op, parameter.get(args, kwargs), rank) + 1)
        if rank:
            return lanes_at(0, op(*args, **kwargs))
        args = [x.unsqueeze(1) if isinstance(x, Tensor) else x for x in args]
        return lanes_at(0, _without_stand_in(op(*args, **kwargs)))

    return rule


register_family(
    over_dims,
    *(aten.sum.dim_IntList, aten.nansum.default, aten.mean.dim, aten.logsumexp.default),
    *(aten.amax.default, aten.amin.default, aten.any.dims, aten.all.dims),
    *(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction),
    *(aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype, aten.linalg_vector_norm.default),
    *(aten.linalg__powsum.default, aten.count_nonzero.dim_IntList, aten.hash_tensor.default),
)
register_family(
    over_one_dim,
    *(aten.prod.dim_int, aten.any.dim, aten.all.dim, aten.max.dim, aten.min.dim),
    *(aten.argmax.default, aten.argmin.default, aten.aminmax.default, aten._aminmax.dim),
    *(aten.median.dim, aten.nanmedian.dim, aten.mode.default),
)
register_family(
    along_dim,
    *(aten.cumsum.default, aten.cumsum_.default, aten.cumprod.default, aten.cumprod_.default),
    *(aten.cummax.default, aten.cummin.default, aten.logcumsumexp.default),
    *(aten._logcumsumexp.default, aten._softmax.default, aten._log_softmax.default),
    *(aten._safe_softmax.default, aten._softmax_backward_data.default),
    *(aten._log_softmax_backward_data.default, aten.glu.default, aten.glu_backward.default),
    *(aten.glu_jvp.default, aten.glu_backward_jvp.default),
    *(aten.sort.default, aten.sort.stable, aten.topk, aten.kthvalue),
)


# Reductions of the whole example, written as their twins that take dims


def over_all_dims(twin: OpOverload) -> Rule:
    def rule(op: OpOverload, x: Batched, *args: Any, **kwargs: Any) -> Batched:
        value = padded(x, 1)
        return Batched(twin(value, *args, list(range(1, value.ndim)), **kwargs))

    return rule


register(over_all_dims(aten.sum.dim_IntList), aten.sum.default)
register(over_all_dims(aten.mean.dim), aten.mean.default)
register(over_all_dims(aten.amax.default), aten.max.default)
register(over_all_dims(aten.amin.default), aten.min.default)
register(over_all_dims(aten.any.dims), aten.any.default)
register(over_all_dims(aten.all.dims), aten.all.default)


@batching_rule(aten.prod.default)
def batch_prod(op: OpOverload, x: Batched, **kwargs: Any) -> Batched:
    return Batched(aten.prod.dim_int(flattened(x), 1, **kwargs))


@batching_rule(aten.median.default, aten.nanmedian.default)
def batch_median(op: OpOverload, x: Batched) -> Any:
    """Unlike its twin along a dim, this one shares its derivative among ties, as `amax` does."""
    rows = flattened(x)
    if rows.shape[1] == 0:
        return Batched(op(rows.new_empty(0)).expand(x.batch_size).clone())
    twin = aten.median.dim if op is aten.median.default else aten.nanmedian.dim
    middle = twin(rows.detach(), 1, True)[0]
    if not x.dtype.is_floating_point:
        return Batched(middle.squeeze(1))
    return Batched(rows.masked_fill((rows != middle) & ~middle.isnan(), -math.inf).amax(1))


@batching_rule(aten.renorm.default)
def batch_renorm(op: OpOverload, x: Batched, p: float, dim: int, limit: float) -> Batched:
    """Each slice along `dim` is scaled on its own, so the lanes only add more slices."""
    require_rank(op, x.rank, 2)
    dim = wrap_dim(op, dim, x.rank) + 1
    slices = x.at(0).movedim(dim, 1)
    scaled = op(slices.flatten(0, 1), p, 0, limit).unflatten(0, slices.shape[:2])
    return Batched(scaled.movedim(1, dim).contiguous())


def _norm(op: OpOverload, x: Tensor, p: float | None = 2, **kwargs: Any) -> Any:
    twin = aten.norm.ScalarOpt_dim_dtype if kwargs else aten.norm.ScalarOpt_dim
    return twin(x, p, [], False, **kwargs)


def _count_nonzero(op: OpOverload, x: Tensor, dim: int | None = None) -> Any:
    return aten.count_nonzero.dim_IntList(x, [] if dim is None else [dim])


def _trace(op: OpOverload, x: Tensor) -> Tensor:
    require_rank(op, x.ndim, 2, 2)
    return x.diagonal().sum()


register_decomposition(_norm, aten.norm.Scalar, aten.norm.ScalarOpt_dtype)
register_decomposition(_count_nonzero, aten.count_nonzero.default)
register_decomposition(_trace, aten.trace.default)
