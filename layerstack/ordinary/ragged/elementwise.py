"""Ragged rules for ops that treat each element on its own, and for the losses."""

from __future__ import annotations

from collections.abc import Callable
from operator import is_not
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import (
    Args,
    Kwargs,
    Op,
    each_tensor,
    is_differentiable,
    map_tensors,
    op_of,
    tensors_in,
)
from layerstack.core.ragged import Dim, Ragged, count_of
from layerstack.ordinary.ragged.padding import (
    as_zeroed,
    broadcast,
    dims_of,
    fill,
    filled,
    fitted,
    guard,
    is_uneven,
    is_zeroed,
    padded_of,
    ragged,
    require,
    rule,
    same,
    spread_places,
)
from layerstack.rules.nn.ctc import label_rows
from layerstack.rules.nn.losses import NONE, reduced
from layerstack.rules.op_algebra import is_elementwise
from layerstack.rules.pointwise import reads_factor_in_float32, result_type

aten = torch.ops.aten
_DIVISIONS = ("div", "divide", "floor_divide", "remainder", "fmod")
# These make zero of zeros, and have finite derivatives there.
_KEEP_ZERO = ("add", "sub", "mul", "neg", "relu", "gelu", "silu", "tanh")


def _divides_by_integers(op: Op, args: Args) -> bool:
    """Whether the op would raise for a zero in the padding."""
    divisor = args[1] if op.name.removesuffix("_") in _DIVISIONS else None
    return type(divisor) is Ragged and not is_differentiable(divisor)


def _lined_up(op: Op, operands: Args) -> tuple[list[Any], list[Dim]]:
    """Unwrap operands that broadcast, and give the dims of the result."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    dims = broadcast(*map(dims_of, tensors))
    if op.writes:
        require(tensors[0].ndim == len(dims) and not spread_places(tensors[0], dims))

    def unwrap(x: Tensor) -> Tensor:
        places = spread_places(x, dims)
        if not places or not is_differentiable(x):
            return fitted(x, dims)
        if x.ndim == 0:  # It is about to get a dim, and would no longer yield to the others.
            is_wide = reads_factor_in_float32(op, operands) and x is operands[1]
            dtype = torch.float32 if is_wide else result_type(tensors)
            x = x.to(next(tensors_in(dims)).device, dtype)
        return guard(fitted(x, dims), dims, places)

    return each_tensor(unwrap, operands), dims


@rule(aten.copy_.default, aten.fill_.Tensor, aten.isclose)
def pointwise(op: Op, *args: Any, **kwargs: Any) -> Any:
    if op.name == "fill_":
        require(args[1].ndim == 0)
        op = op_of(aten.copy_.default)
    values, dims = _lined_up(op, [*args, *kwargs.values()])
    values, options = values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))
    if _divides_by_integers(op, args):
        values[1] = fill(values[1], dims, 1)
    result = op.call(*values, **options)
    if not isinstance(result, Tensor):
        return map_tensors(lambda y: ragged(y, dims), result)
    if result.dtype is torch.float32 and reads_factor_in_float32(op, args):
        result = result.to(args[0].dtype)
    is_zero = _keeps_zero(op, args, kwargs) and not any(spread_places(x, dims) for x in args)
    return as_zeroed(ragged(result, dims), is_zero)


def _keeps_zero(op: Op, args: Args, kwargs: Kwargs) -> bool:
    is_simple = op.name in _KEEP_ZERO and not kwargs and is_differentiable(args[0])
    return is_simple and all(map(is_zeroed, args))


def if_aligned(send: Callable[..., Any], op: Op, args: Args, kwargs: Kwargs) -> Tensor | None:
    """Take the common op quickly: it is elementwise, and its tensors all have the same dims."""
    if (
        not (is_elementwise(op.overload) and op.flat and op.returns == 1)
        or op.writes
        or op.is_random
    ):
        return None
    first, *others = [x for x in args if isinstance(x, Tensor)]
    if type(first) is not Ragged or _divides_by_integers(op, args):
        return None
    for x in others:
        if type(x) is not Ragged or x.ndim != first.ndim or any(map(is_not, x.dims, first.dims)):
            return None
    result = Ragged(send(op, each_tensor(padded_of, args), kwargs), first.dims)
    return as_zeroed(result, _keeps_zero(op, args, kwargs))


@rule(aten.masked_fill.Tensor, aten.masked_fill_.Tensor)
def masked_fill(op: Op, x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    require(value.ndim == 0)
    result = torch.where(mask, value.to(x.device, x.dtype), x)
    return x.copy_(result) if op.writes else result


@rule(aten.linalg_cross.default)
def cross(op: Op, x: Tensor, y: Tensor, *, dim: int = -1) -> Any:
    require(all(-z.ndim <= dim < z.ndim and not is_uneven(dims_of(z)[dim]) for z in (x, y)))
    return pointwise(op, x, y, dim=dim)


@rule(
    *(aten.alias, aten.detach, aten.clone, aten.contiguous, aten.to, aten._to_copy, aten.type_as),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.zero_),
    *(aten.fill_.Scalar, aten._conj, aten.real, aten.imag, aten.log_sigmoid),
    *(aten.tril, aten.triu, aten.tril_, aten.triu_),
    *(aten.dropout, aten.dropout_, aten.rand_like, aten.randn_like, aten.uniform_, aten.normal_),
)
def same_dims(op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Any other operand lends only its dtype and device."""
    padded = padded_of(x)
    result = op.overload(padded, *map_tensors(padded_of, args), **kwargs)
    if result.device != padded.device:
        return ragged(result, each_tensor(lambda mark: mark.to(result.device), dims_of(x)))
    return x if result is padded else ragged(result, dims_of(x))


@rule(aten.view_as_real.default)
def view_as_real(op: Op, x: Tensor) -> Tensor:
    return ragged(op.overload(padded_of(x)), [*dims_of(x), 2])


@rule(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.result_type)
def options_only(op: Op, *args: Any, **kwargs: Any) -> Any:
    return op.overload(*map_tensors(padded_of, args), **kwargs)


# Losses


@rule(
    *(aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss, aten.soft_margin_loss),
    *(aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits),
)
def elementwise_loss(op: Op, *args: Any, **kwargs: Any) -> Tensor:
    named = op.bind(args, kwargs)
    values, dims = _lined_up(op, list(named.values()))
    named = dict(zip(named, values, strict=True))
    reduction, named["reduction"] = named["reduction"], NONE
    if op.name == "binary_cross_entropy":  # It checks that these are probabilities.
        named |= {name: fill(named[name], dims, 0.5) for name in ("self", "target")}
    return reduced(ragged(op.overload(*op.unbind(named)[0]), dims), reduction)


@rule(aten.cross_entropy_loss, aten.nll_loss_nd, aten.nll_loss.default)
def class_loss(op: Op, *args: Any, **kwargs: Any) -> Tensor:
    """The padding gets the label that is ignored, which no mean counts."""
    named = op.bind(args, kwargs)
    scores, labels = named["self"], named["target"]
    require(labels.dtype is torch.int64 and scores.ndim == labels.ndim + 1 > 1)
    first, classes, *rest = dims_of(scores)
    require(not is_uneven(classes))
    dims = [same(*pair) for pair in zip([first, *rest], dims_of(labels), strict=True)]
    named["self"] = filled(scores, [dims[0], classes, *dims[1:]], 0)
    named["target"] = filled(labels, dims, named["ignore_index"])
    loss: Tensor = op.overload(*op.unbind(named)[0])
    return ragged(loss, dims) if named["reduction"] == NONE else loss


@rule(aten.ctc_loss.Tensor)
def ctc_loss(
    op: Op, scores: Tensor, labels: Tensor, steps: Tensor, lengths: Tensor, *args: Any
) -> Any:
    """Give each sequence a row of the labels, which come end to end."""
    require(labels.ndim == 1 and scores.ndim == 3 and lengths.ndim == 1)
    require(all(padded_of(x) is x for x in (scores, steps, lengths)))
    padded, sizes = padded_of(labels), lengths.to(labels.device)
    aten._assert_async(
        sizes.sum() == count_of(dims_of(labels)[0]), "target_lengths must add up to the targets"
    )
    return op.overload(scores, label_rows(padded, sizes, len(padded)), steps, lengths, *args)
