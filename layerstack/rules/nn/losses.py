"""Losses. The kernel runs unreduced on all lanes, and the rule then reduces within each."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import map_leaves, op_of
from layerstack.core.shape_dtype import wide_dtype
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, lanes_first, rank_of
from layerstack.rules.nn.folding import cast, fold, reshaped, sized_rule, unfold
from layerstack.rules.operands import aligned, reject

aten = torch.ops.aten

# The values of a loss's `reduction`. The third, 2, is the sum.
NONE, MEAN = 0, 1


def reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _by_lane(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else reshaped(x, x.shape[0], math.prod(x.shape[1:]))


def _reduced_by_lane(losses: Tensor, reduction: int) -> Batched:
    if reduction == NONE:
        return Batched(losses)
    return Batched(_by_lane(losses).mean(1) if reduction == MEAN else _by_lane(losses).sum(1))


@sized_rule(aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss, aten.soft_margin_loss)
@sized_rule(aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits)
@sized_rule(aten.mse_loss_backward, aten.smooth_l1_loss_backward, aten.huber_loss_backward)
@sized_rule(aten.soft_margin_loss_backward, aten.binary_cross_entropy_backward)
def batch_elementwise_loss(op: OpOverload, size: int, *args: Any) -> Any:
    facts = op_of(op)
    named = facts.bind(args, {})
    reduction, shape = named["reduction"], named["self"].shape
    if named["target"].shape != shape:
        shape = torch.broadcast_shapes(shape, named["target"].shape)
    if any(isinstance(x, Batched | Tensor) and rank_of(x) > len(shape) for x in args):
        reject(op, "weights with no more dims than the input", args)
    named = map_leaves(Batched, lambda x: aligned(x, len(shape)), named)
    is_backward = "grad_output" in named
    if is_backward and reduction == MEAN:
        named["grad_output"] = named["grad_output"] / max(math.prod(shape), 1)
    for name in ("grad_output", "self", "target") if is_backward else ("self", "target"):
        named[name] = named[name].expand(size, *shape)
    result = op(*facts.unbind({**named, "reduction": NONE})[0])
    return Batched(result) if is_backward else _reduced_by_lane(result, reduction)


# In the losses below a target names classes, and a lane is one row of scores or a batch of rows.


def _rows(scores: Operand, size: int) -> Tensor:
    if rank_of(scores) > 1:
        return fold(scores, size)
    return lanes_first(scores, size).reshape(size, math.prod(scores.shape))


def _classes(target: Operand, size: int) -> Tensor:
    return fold(target, size) if rank_of(target) else lanes_first(target, size)


def _shared(weight: Operand | None) -> Tensor | None:
    return None if isinstance(weight, Batched) else weight


def _weight_of(weight: Operand, classes: Tensor, size: int) -> Tensor:
    """Look up folded `classes`, each in the class weights of its lane."""
    lanes = _by_lane(unfold(classes, size).value)
    return lanes_first(weight, size).gather(1, lanes).view(classes.shape)


def _unreduced_grad(grad: Tensor, shape: torch.Size, size: int) -> Tensor:
    """Spread each lane's gradient, of one loss or of each, over the folded losses."""
    count = math.prod(shape) // size
    return _by_lane(grad).expand(size, count).contiguous().view(shape)


def _check_weight(op: OpOverload, weight: Operand | None, rows: Tensor) -> None:
    """Check what the kernel would, had it been given the class weights."""
    if isinstance(weight, Batched) and weight.shape != rows.shape[1:2]:
        reject(op, f"a weight for each of {rows.shape[1]} classes", weight)


@sized_rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def batch_nll_loss(
    op: OpOverload, size: int, scores: Operand, target: Operand, weight: Operand | None, *rest: int
) -> Any:
    reduction, ignored = rest
    rows, classes = _rows(scores, size), _classes(target, size)
    _check_weight(op, weight, rows)
    losses, zero = op(rows, classes, _shared(weight), NONE, ignored)
    shares = counted = cast(classes, torch.long) != ignored
    if weight is not None:
        shares = _weight_of(weight, classes.long() * counted, size).masked_fill(~counted, 0)
    if isinstance(weight, Batched):
        losses = losses * shares
    if reduction == NONE and rank_of(scores) > 1:
        return unfold(losses, size), zero

    # Half precision would overflow on the way to a mean.
    exact = wide_dtype(scores.dtype)
    count = classes.numel() // size
    loss, total = (reshaped(x, size, count).sum(1, dtype=exact) for x in (losses, shares))
    if reduction == MEAN:
        loss = loss / total
    return Batched(cast(loss, scores.dtype)), Batched(cast(total, scores.dtype))


@sized_rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def batch_nll_loss_backward(
    op: OpOverload, size: int, grad: Operand, scores: Operand, target: Operand, *rest: Any
) -> Batched:
    weight, reduction, ignored, total = rest
    rows, classes, grads = _rows(scores, size), _classes(target, size), lanes_first(grad, size)
    if reduction == MEAN:
        grads = _by_lane(grads) / _by_lane(lanes_first(total, size))
    grads = _unreduced_grad(grads, classes.shape, size)
    if isinstance(weight, Batched):
        grads = grads * _weight_of(weight, classes.long() * (classes.long() != ignored), size)
    unused = torch.zeros((), dtype=rows.dtype, device=rows.device)
    result = op(grads, rows, classes, _shared(weight), NONE, ignored, unused)
    return Batched(reshaped(result, size, *scores.shape))


@sized_rule(aten.multi_margin_loss)
def batch_multi_margin_loss(
    op: OpOverload, size: int, scores: Operand, target: Operand, *rest: Any
) -> Any:
    power, margin, weight, reduction = rest
    rows, classes = _rows(scores, size), _classes(target, size)
    _check_weight(op, weight, rows)
    losses = op(rows, classes, power, margin, _shared(weight), NONE)
    if isinstance(weight, Batched):
        losses = losses * _weight_of(weight, classes, size)
    return _reduced_by_lane(losses.view(size, *target.shape), reduction)


@sized_rule(aten.multi_margin_loss_backward)
def batch_multi_margin_loss_backward(
    op: OpOverload, size: int, grad: Operand, scores: Operand, target: Operand, *rest: Any
) -> Batched:
    power, margin, weight, reduction = rest
    rows, classes = _rows(scores, size), _classes(target, size)
    grads = _row_grads(grad, rows, size, reduction)
    if isinstance(weight, Batched):
        grads = grads * _weight_of(weight, classes, size)
    result = op(grads, rows, classes, power, margin, _shared(weight), NONE)
    return Batched(reshaped(result, size, *scores.shape))


def _row_grads(grad: Operand, rows: Tensor, size: int, reduction: int) -> Tensor:
    grads = _unreduced_grad(lanes_first(grad, size), rows.shape[:1], size)
    return grads / (rows.shape[0] // size) if reduction == MEAN else grads


@sized_rule(aten.multilabel_margin_loss_forward)
def batch_multilabel_margin_loss(
    op: OpOverload, size: int, scores: Operand, target: Operand, reduction: int
) -> tuple[Batched, Batched]:
    losses, is_target = op(_rows(scores, size), _rows(target, size), NONE)
    losses = losses.view(size, *scores.shape[:-1])
    return _reduced_by_lane(losses, reduction), Batched(is_target.view(size, *target.shape))


@sized_rule(aten.multilabel_margin_loss_backward)
def batch_multilabel_margin_loss_backward(
    op: OpOverload, size: int, grad: Operand, scores: Operand, target: Operand, *rest: Any
) -> Batched:
    reduction, is_target = rest
    rows, labels, is_target = (_rows(x, size).contiguous() for x in (scores, target, is_target))
    result = op(_row_grads(grad, rows, size, reduction), rows, labels, NONE, is_target)
    return Batched(reshaped(result, size, *scores.shape))
