"""The connectionist temporal classification loss. Lanes are more sequences."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import op_of
from layerstack.private import OpOverload, composite_kernel
from layerstack.rules.batched import Batched, Operand, lanes_first, rank_of
from layerstack.rules.composites import composite
from layerstack.rules.nn.folding import fold, sized_rule, unfold, unfold_all, within
from layerstack.rules.nn.losses import MEAN, NONE
from layerstack.rules.registry import available, batching_rule

aten = torch.ops.aten

_torch_ctc_loss = composite_kernel(aten.ctc_loss.IntList)


@composite(aten.ctc_loss.IntList)
def ctc_loss(log_probs: Tensor, *args: Any) -> Any:
    """Take the mean here, since torch copies the lengths into a tensor for it."""
    targets, input_lengths, lengths, blank, reduction, zero_infinity = args
    if reduction != MEAN:
        return _torch_ctc_loss(log_probs, *args)
    losses = _torch_ctc_loss(log_probs, targets, input_lengths, lengths, blank, NONE, zero_infinity)
    divisors = torch.tensor(lengths, dtype=losses.dtype, device=losses.device).clamp(min=1)
    return (losses / divisors).mean()


def label_rows(labels: Tensor, lengths: Tensor, width: int) -> Tensor:
    """Give a row to each sequence, whose labels lie end to end along the last dim."""
    places = (lengths.cumsum(-1) - lengths).unsqueeze(-1) + torch.arange(
        width, device=labels.device
    )
    rows = labels.unsqueeze(-2).expand(*lengths.shape, labels.shape[-1])
    return rows.gather(-1, places.clamp(max=labels.shape[-1] - 1))


def _checked(targets: Tensor, lengths: Tensor | list[int], classes: int) -> Tensor:
    """Raise for a label out of range, with which the kernel would read the next sequence."""
    if targets.ndim == 2:
        ends = torch.as_tensor(lengths, device=targets.device).unsqueeze(1)
        targets = targets * (torch.arange(targets.shape[1], device=targets.device) < ends)
    return within(targets if targets.dtype == torch.int32 else targets.long(), classes)


@sized_rule(aten._ctc_loss, aten._ctc_loss_backward)
def batch_ctc_loss(op: OpOverload, size: int, *args: Any) -> Any:
    facts = op_of(op)
    named = facts.bind(args, {})
    targets, lengths = named["targets"], named["target_lengths"]
    if rank_of(targets) == 1 and isinstance(lengths, Batched):
        # Joined end to end, a lane whose lengths do not add up would take another's labels.
        labels, counts = lanes_first(targets, size), lengths.at(0).to(targets.device)
        within(counts.sum(1), labels.shape[1] + 1)
        named["targets"] = Batched(label_rows(labels, counts, labels.shape[1]))
    for name, value in named.items():
        if isinstance(value, Batched | Tensor):
            named[name] = fold(value, size, int(name == "log_probs")).contiguous()
        elif name.endswith("_lengths"):
            named[name] = list(value) * size
    classes = named["log_probs"].shape[-1]
    named["targets"] = _checked(named["targets"], named["target_lengths"], classes)
    results = op(*facts.unbind(named)[0])
    return unfold(results, size, 1) if "grad" in named else unfold_all(results, size)


VENDOR_CHOICES = available("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss")


@batching_rule(*VENDOR_CHOICES)
def choose_native_kernel(op: OpOverload, *args: Operand) -> bool:
    """The native kernel accepts every input."""
    return False
