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
from layerstack.rules.registry import available, batching_rule

aten = torch.ops.aten

_NONE, _MEAN = 0, 1
_torch_ctc_loss = composite_kernel(aten.ctc_loss.IntList)


@composite(aten.ctc_loss.IntList)
def ctc_loss(log_probs: Tensor, *args: Any) -> Any:
    """Take the mean here, since torch copies the lengths into a tensor for it."""
    targets, input_lengths, lengths, blank, reduction, zero_infinity = args
    if reduction != _MEAN:
        return _torch_ctc_loss(log_probs, *args)
    losses = _torch_ctc_loss(
        log_probs, targets, input_lengths, lengths, blank, _NONE, zero_infinity
    )
    divisors = torch.tensor(lengths, dtype=losses.dtype, device=losses.device).clamp(min=1)
    return (losses / divisors).mean()


def _padded(targets: Tensor, lengths: Tensor) -> Tensor:
    """Give a row to each of the targets that a lane has concatenated."""
    total, lengths = targets.shape[1], lengths.to(targets.device)
    positions = torch.arange(total, device=targets.device)
    within(lengths.sum(1), total + 1)
    sources = (lengths.cumsum(1) - lengths).unsqueeze(2) + positions
    rows = targets.unsqueeze(1).expand(sources.shape)
    return rows.gather(2, sources.clamp(max=total - 1))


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
        named["targets"] = Batched(_padded(lanes_first(targets, size), lengths.at(0)))
    for name, value in named.items():
        if isinstance(value, Batched | Tensor):
            named[name] = fold(value, size, int(name == "log_probs")).contiguous()
        elif name.endswith("_lengths"):
            named[name] = list(value) * size
    classes = named["log_probs"].shape[-1]
    named["targets"] = _checked(named["targets"], named["target_lengths"], classes)
    results = op(*facts.unbind(named)[0])
    return unfold(results, size, 1) if "grad" in named else unfold_all(results, size)


@batching_rule(*available("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"))
def batch_use_vendor_ctc_loss(op: OpOverload, *args: Operand) -> bool:
    """Choose the native kernel, which accepts every input."""
    return False
