"""Softmax and the losses."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from layerstack.core.ops import op_of
from layerstack.core.shape_dtype import widened
from layerstack.private import OpOverload
from layerstack.rules.derivatives.registry import (
    ANY,
    Pullback,
    by_name,
    decomposition,
    detached,
    formula,
    never,
    register_derivation,
)
from layerstack.rules.nn.ctc import VENDOR_CHOICES, choose_native_kernel, label_rows
from layerstack.rules.nn.losses import MEAN, NONE, reduced

aten = torch.ops.aten


@decomposition(aten._softmax_backward_data, reverse=ANY)
def softmax_backward(grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    weighted = widened(grad) * output
    return (weighted - output * weighted.sum(dim, keepdim=True)).to(dtype).contiguous()


@decomposition(aten._log_softmax_backward_data, reverse=ANY)
def log_softmax_backward(grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad = widened(grad)
    return (grad - widened(output).exp() * grad.sum(dim, keepdim=True)).to(dtype).contiguous()


def nll_loss_backward(op: OpOverload, grad: Tensor, *rest: Any) -> Any:
    """The loss is linear, so its gradient is a constant times that of each sample."""
    ones = torch.ones(grad.shape, dtype=grad.dtype, device=grad.device)
    return op(ones, *detached(rest)) * (
        grad.unsqueeze(1) if rest[0].ndim > 1 and grad.ndim else grad
    )


register_derivation(
    nll_loss_backward, aten.nll_loss_backward, aten.nll_loss2d_backward, reverse=ANY
)


def _weighted(losses: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    return reduced(losses if weight is None else widened(losses) * weight, reduction)


@formula(aten.nll_loss_forward, aten.nll_loss2d_forward, when=never, ignores=("weight",))
def nll_loss(
    self: Tensor, target: Tensor, weight: Tensor, reduction: int, ignore_index: int
) -> Tensor:
    scores = widened(self if self.ndim > 1 else self.unsqueeze(0))
    labels = target.long().reshape(scores.shape[0], 1, *scores.shape[2:])
    ignored = labels == ignore_index
    labels = labels.masked_fill(ignored, 0)
    shares = widened(weight)[labels].masked_fill(ignored, 0)
    losses = -scores.gather(1, labels).masked_fill(ignored, 0) * shares
    if reduction == NONE:
        return losses.reshape(target.shape if self.ndim > 1 else ())
    return losses.sum() / shares.sum() if reduction == MEAN else losses.sum()


@formula(aten.binary_cross_entropy, when=never, ignores=("weight",))
def binary_cross_entropy(self: Tensor, target: Tensor, weight: Tensor, reduction: int) -> Tensor:
    return _weighted(aten.binary_cross_entropy(self, target, None, 0), weight, reduction)


@formula(aten.binary_cross_entropy_with_logits, when=never, ignores=("weight", "pos_weight"))
def binary_cross_entropy_with_logits(
    self: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: int
) -> Tensor:
    positive = target if pos_weight is None else target * pos_weight
    losses = -positive * functional.logsigmoid(self) - (1 - target) * functional.logsigmoid(-self)
    return _weighted(losses, weight, reduction)


@formula(aten.soft_margin_loss, when=never, ignores=("target",))
def soft_margin_loss(self: Tensor, target: Tensor, reduction: int) -> Tensor:
    return reduced(-functional.logsigmoid(self * target), reduction)


@formula(aten.multi_margin_loss, reverse=1, ignores=("weight",))
def multi_margin_loss(
    self: Tensor, target: Tensor, p: int, margin: float, weight: Any, reduction: int, **_: Any
) -> Tensor:
    x, labels = torch.atleast_2d(self), target.reshape(-1, 1)
    hinges = (margin - x.gather(1, labels) + x).relu().scatter(1, labels, 0)
    losses = (hinges if p == 1 else hinges * hinges).mean(1)
    if weight is not None:
        losses = losses * weight.reshape(-1)[labels[:, 0]]
    return reduced(losses if self.ndim == 2 else losses.reshape(target.shape), reduction)


@formula(aten.multilabel_margin_loss_forward, reverse=1)
def multilabel_margin_loss(self: Tensor, target: Tensor, reduction: int, **_: Any) -> Tensor:
    x, labels = torch.atleast_2d(self), torch.atleast_2d(target)
    listed = (labels < 0).cumsum(1) == 0  # The first negative label ends a row's list.
    labels = labels * listed
    others = torch.zeros_like(labels).scatter_add(1, labels, listed.long()) == 0
    hinges = (1 - x.gather(1, labels).unsqueeze(2) + x.unsqueeze(1)).relu()
    losses = hinges.masked_fill(~(listed.unsqueeze(2) & others.unsqueeze(1)), 0).sum(1).mean(1)
    return reduced(losses.reshape(self.shape[:-1]), reduction)


def _backward_of(loss: Any) -> Any:
    def backward(grad_output: Tensor, self: Tensor, **named: Any) -> Pullback:
        return Pullback(lambda x: loss(x, **named), [self], grad_output)

    return by_name(backward)


register_derivation(_backward_of(multi_margin_loss), aten.multi_margin_loss_backward)
register_derivation(_backward_of(multilabel_margin_loss), aten.multilabel_margin_loss_backward)


def _padded_labels(targets: Tensor, lengths: Tensor, longest: int) -> Tensor:
    """Give each sequence a row of labels, with 0 past its end."""
    places = torch.arange(longest, device=targets.device)
    if targets.ndim == 1:
        targets = label_rows(targets, lengths, longest)
    return targets[:, :longest].long() * (places < lengths.unsqueeze(1))


@formula(aten._ctc_loss, reverse=1)
def ctc_loss(log_probs: Tensor, targets: Tensor, blank: int, **named: Any) -> Tensor:
    """Sum over alignments, one time step after another."""
    device, never = log_probs.device, torch.finfo(log_probs.dtype).min / 4
    steps, lengths = (
        torch.as_tensor(named[name], device=device).long().unsqueeze(1)
        for name in ("input_lengths", "target_lengths")
    )
    given = named["target_lengths"]
    longest = targets.shape[-1] if isinstance(given, Tensor) else max(given, default=0)
    labels = _padded_labels(targets.to(device), lengths[:, 0], longest)
    # The states are the labels with a blank before, between and after them.
    blanks = torch.full_like(labels, blank)
    states = torch.constant_pad_nd(torch.stack([blanks, labels], 2).flatten(1), (0, 1), blank)
    count = states.shape[1]

    def shifted(x: Tensor, by: int, fill: float) -> Tensor:
        return torch.constant_pad_nd(x, (by, 0), fill)[:, :count]

    repeats = states == shifted(states, 2, -1)
    places = torch.arange(count, device=device)
    alpha = torch.zeros_like(states, dtype=log_probs.dtype).masked_fill(places > 0, never)
    emissions = log_probs.gather(2, states.expand(len(log_probs), -1, -1))
    for time, emitted in enumerate(emissions.clamp(min=never).unbind()):
        ways = alpha, shifted(alpha, 1, never), shifted(alpha, 2, never).masked_fill(repeats, never)
        advanced = (torch.stack(ways).logsumexp(0) + emitted).clamp(min=never)
        alpha = torch.where(time < steps, advanced, alpha)
    unfinished = (places > 2 * lengths) | (places < 2 * lengths - 1)
    loss = -alpha.masked_fill(unfinished, never).logsumexp(1)

    # PyTorch's gradient also has that of the total probability, which `log_softmax` cancels.
    times = torch.arange(len(log_probs), device=device).unsqueeze(1)
    total = log_probs.exp().sum(2).masked_fill(times >= steps[:, 0], 0).sum(0)
    return (loss + (total - total.detach())).masked_fill(loss > -never / 2, math.inf)


def ctc_loss_backward(op: OpOverload, grad: Tensor, log_probs: Tensor, *rest: Any) -> Pullback:
    named = op_of(op).bind((grad, log_probs, *rest), {})
    return Pullback(lambda x: ctc_loss(**{**named, "log_probs": x}), [log_probs], grad)


register_derivation(ctc_loss_backward, aten._ctc_loss_backward)
# The vendors' kernels return their gradient as a constant.
register_derivation(choose_native_kernel, *VENDOR_CHOICES, reverse=1)
