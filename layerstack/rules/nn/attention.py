"""Scaled dot-product attention and its fused kernels. Lanes are more sequences."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import Kwargs, map_leaves, op_of
from layerstack.errors import LoopWarning, warn
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, BatchInfo, Operand, any_batched, lanes_first, rank_of
from layerstack.rules.dims import padded
from layerstack.rules.loop import loop_over
from layerstack.rules.nn import shared_dropout
from layerstack.rules.nn.folding import call_sized, draws_by_lane, fold, unfold
from layerstack.rules.registry import available, register_random

aten = torch.ops.aten

_MASKS = ("attn_mask", "attn_bias")
# What a kernel saves about its draws, and about ragged batches, belongs to the call as a whole.
_WHOLE_CALL = ("philox_seed", "philox_offset", "cum_seq_q", "cum_seq_k")
# The memory-efficient kernel wants each row of a mask to start at a multiple of this.
_MASK_ALIGNMENT = 8


def _fold_mask(mask: Operand, size: int, samples: int) -> Tensor:
    """Fold a mask that broadcasts against (samples, heads, queries, keys)."""
    lanes = padded(Batched(lanes_first(mask, size)), 4)
    return lanes.expand(size, samples, *lanes.shape[2:]).flatten(0, 1)


def _with_aligned_rows(mask: Tensor) -> Tensor:
    if mask.stride(-1) == 1 and not any(step % _MASK_ALIGNMENT for step in mask.stride()[:-1]):
        return mask
    keys = mask.shape[-1]
    spare = mask.new_zeros(*mask.shape[:-1], -keys % _MASK_ALIGNMENT)
    return torch.cat([mask, spare], -1).narrow(-1, 0, keys)


def _fold_heads(x: Operand, size: int) -> Tensor:
    folded = fold(x, size)
    return folded if folded.stride(-1) == 1 else folded.clone(memory_format=torch.contiguous_format)


def _folded_kernel(op: OpOverload, size: int, *args: Any, **kwargs: Any) -> Any:
    facts = op_of(op)
    named = facts.bind(args, kwargs)
    folded: Kwargs = dict(named)
    for name in facts.tensor_parameters:
        x = named[name]
        if x is None or name in _WHOLE_CALL:
            continue
        if name in _MASKS:
            folded[name] = _fold_mask(x, size, named["query"].shape[0])
            if "efficient" in facts.name:
                folded[name] = _with_aligned_rows(folded[name])
        elif name == "logsumexp":
            folded[name] = fold(x, size) if x.device.type == "cpu" else fold(x, size).contiguous()
        elif name == "out" and "efficient" in facts.name:
            # In half precision the backward assumes the layout that the forward gives.
            folded[name] = fold(x, size).transpose(1, 2).contiguous().transpose(1, 2)
        else:
            folded[name] = _fold_heads(x, size)
    positional, keywords = facts.unbind(folded)
    results = op(*positional, **keywords)
    # Results with a row for each sequence have heads and positions too; the rest are bookkeeping.
    return tuple(unfold(x, size) if isinstance(x, Tensor) and x.ndim > 2 else x for x in results)


def _looped(op: OpOverload, info: BatchInfo, case: str, args: Any, kwargs: Kwargs) -> Any:
    """Loop over an op that is tagged as random, in a call that draws nothing new."""
    warn(
        f"{op} has no batching rule for {case}, so vmap runs it once for each example. The result "
        "is right, but slow; scaled_dot_product_attention under SDPBackend.MATH avoids the loop.",
        LoopWarning,
    )
    return loop_over(info.batch_size, op, *args, **kwargs)


def _dropping_alike(op: OpOverload, size: int, *args: Any, **kwargs: Any) -> Any:
    facts = op_of(op)
    named = facts.bind(args, kwargs)
    positional, keywords = facts.unbind({**named, "dropout_p": 0.0})
    undropped = _folded_kernel(op, size, *positional, **keywords)
    return shared_dropout.forward(op, named, size, undropped)


def batch_fused_attention(op: OpOverload, info: BatchInfo, *args: Any, **kwargs: Any) -> Any:
    by_lane = draws_by_lane(op, info, op_of(op).bind(args, kwargs)["dropout_p"])
    if not by_lane and not any_batched(args, kwargs):
        return op(*args, **kwargs)
    rule = _dropping_alike if by_lane is False else _folded_kernel
    return call_sized(rule, op, info.batch_size, *args, **kwargs)


def batch_fused_attention_backward(
    op: OpOverload, info: BatchInfo, *args: Any, **kwargs: Any
) -> Any:
    """Batch a backward kernel. It only repeats the forward's draws, so any randomness will do."""
    if not any_batched(args, kwargs):
        return op(*args, **kwargs)
    facts = op_of(op)
    named = facts.bind(args, kwargs)
    if shared_dropout.is_drawn_mask(named.get("philox_seed")):
        return tuple(shared_dropout.backward(op, named, info.batch_size, args[0])[: facts.returns])
    if named["dropout_p"] and not isinstance(named["out"], Batched):
        # The draws follow the position in the batch, and the forward call was not folded.
        return _looped(op, info, "dropout that was drawn outside the vmap", args, kwargs)
    return call_sized(_folded_kernel, op, info.batch_size, *args, **kwargs)


FUSED_KERNELS = [
    f"_scaled_dot_product_{name}"
    for name in (
        *("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"),
        "fused_attention_overrideable",
    )
]
register_random(batch_fused_attention, *(kernel.default for kernel in available(*FUSED_KERNELS)))
register_random(
    batch_fused_attention_backward, *available(*(f"{k}_backward" for k in FUSED_KERNELS))
)


def batch_ragged_attention(op: OpOverload, info: BatchInfo, *args: Any, **kwargs: Any) -> Any:
    """The kernels beneath the ones above take ragged batches, which do not fold."""
    if op_of(op).bind(args, kwargs)["dropout_p"]:
        return NotImplemented
    if not any_batched(args, kwargs):
        return op(*args, **kwargs)
    return _looped(op, info, "direct calls", args, kwargs)


register_random(
    batch_ragged_attention,
    *available("_flash_attention_forward", "_efficient_attention_forward"),
    *available("_cudnn_attention_forward"),
)


def batch_kernel_choice(op: OpOverload, info: BatchInfo, *args: Any, **kwargs: Any) -> Any:
    """The choice is tagged as random, but reads only shapes and dtypes."""
    return op(*map_leaves(Batched, lambda x: x.value.sum(x.dim, dtype=x.dtype), args), **kwargs)


register_random(batch_kernel_choice, *available("_fused_sdp_choice"))


def _folded_attention(op: OpOverload, size: int, *args: Any, **kwargs: Any) -> Any:
    query, key, value, mask, *options = args
    rank = rank_of(query)
    if rank == 4 and all(x.shape[:-3] == query.shape[:1] for x in (key, value)):
        # A shared mask that already broadcasts over the samples stays as small as it is.
        if isinstance(mask, Batched) or (mask is not None and math.prod(mask.shape[:-3]) != 1):
            mask = _fold_mask(mask, size, query.shape[0])
        heads = (_fold_heads(x, size) for x in (query, key, value))
        return unfold(op(*heads, mask, *options, **kwargs), size)
    # Otherwise the lanes are one more dim to broadcast. For rank 3 that is the kernels' layout.
    rank = max(map(rank_of, (query, key, value)))
    heads = (padded(Batched(lanes_first(x, size)), rank) for x in (query, key, value))
    mask = padded(mask, rank) if isinstance(mask, Batched) else mask
    return Batched(op(*heads, mask, *options, **kwargs).contiguous())


def batch_attention(op: OpOverload, info: BatchInfo, *args: Any, **kwargs: Any) -> Any:
    """Fold before a kernel is chosen, so that the choice sees which tensors require grad."""
    named = op_of(op).bind(args, kwargs)
    by_lane = draws_by_lane(op, info, named["dropout_p"])
    if not by_lane and not any_batched(args):
        return op(*args, **kwargs)
    ranks, mask = [rank_of(x) for x in args[:3]], named["attn_mask"]
    if by_lane is False or min(ranks) < 2 or (mask is not None and rank_of(mask) > max(ranks)):
        return NotImplemented
    return call_sized(_folded_attention, op, info.batch_size, *args, **kwargs)


register_random(batch_attention, aten.scaled_dot_product_attention)
