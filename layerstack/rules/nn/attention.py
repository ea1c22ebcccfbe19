"""Scaled dot-product attention and its fused kernels. Lanes are more sequences."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import Kwargs, map_leaves, op_of
from layerstack.core.private import OpOverload
from layerstack.errors import RandomnessError
from layerstack.rules.batched import Batched, BatchInfo, Operand, lanes_first, rank_of
from layerstack.rules.nn.folding import (
    any_batched,
    available,
    call_sized,
    draws_by_lane,
    fold,
    unfold,
)
from layerstack.rules.operands import aligned
from layerstack.rules.registry import register_random

aten = torch.ops.aten

_MASKS = ("attn_mask", "attn_bias")
# What a kernel saves about its draws, and about ragged batches, belongs to the call as a whole.
_WHOLE_CALL = ("philox_seed", "philox_offset", "cum_seq_q", "cum_seq_k")
# The memory-efficient kernel wants each row of a mask to start at a multiple of this.
_MASK_ALIGNMENT = 16


def _fold_mask(mask: Operand, size: int, samples: int, rank: int, may_broadcast: bool) -> Tensor:
    """Fold a mask, without filling in the dims along which it is only broadcast."""
    if may_broadcast and not isinstance(mask, Batched) and (mask.ndim < rank or len(mask) == 1):
        return mask
    lanes = aligned(Batched(lanes_first(mask, size)), rank)
    shape = (size * samples, *lanes.shape[2:])
    for dim in range(lanes.ndim - 1):
        if lanes.shape[dim] > 1 and lanes.stride(dim) == 0:
            lanes = lanes.narrow(dim, 0, 1)
    if lanes.shape[:2] != (1, 1):
        lanes = lanes.expand(size, samples, *lanes.shape[2:])
    folded, keys = lanes.flatten(0, 1), shape[-1]
    if not may_broadcast:
        padding = folded.new_zeros(*folded.shape[:-1], -keys % _MASK_ALIGNMENT)
        folded = torch.cat([folded, padding], -1).narrow(-1, 0, keys)
    return folded.expand(shape)


def _fold_heads(x: Operand, size: int) -> Tensor:
    folded = fold(x, size)
    return folded if folded.stride(-1) == 1 else folded.clone(memory_format=torch.contiguous_format)


def _folded_kernel(op: OpOverload, size: int, *args: Any, **kwargs: Any) -> Any:
    facts = op_of(op)
    named = facts.bind(args, kwargs)
    query = named["query"]
    on_cpu = "for_cpu" in facts.name
    folded: Kwargs = dict(named)
    for name in facts.tensor_parameters:
        x = named[name]
        if x is None or name in _WHOLE_CALL:
            continue
        if name in _MASKS:
            folded[name] = _fold_mask(x, size, query.shape[0], 4, may_broadcast=on_cpu)
        elif name == "logsumexp":
            folded[name] = fold(x, size) if on_cpu else fold(x, size).contiguous()
        else:
            folded[name] = _fold_heads(x, size)
    positional, keywords = facts.unbind(folded)
    results = op(*positional, **keywords)
    # Results with a row for each sequence have heads and positions too; the rest are bookkeeping.
    return tuple(unfold(x, size) if isinstance(x, Tensor) and x.ndim > 2 else x for x in results)


def batch_fused_attention(op: OpOverload, info: BatchInfo, *args: Any, **kwargs: Any) -> Any:
    by_lane = draws_by_lane(op, info, op_of(op).bind(args, kwargs)["dropout_p"])
    if not by_lane and not any_batched(args, kwargs):
        return op(*args, **kwargs)
    if by_lane is False:
        raise RandomnessError(
            f'vmap cannot run {op} with dropout and randomness="same".',
            "The fused kernel draws a different mask for each sequence of a batch.",
            "Run the attention under torch.nn.attention.sdpa_kernel(SDPBackend.MATH).",
        )
    return call_sized(_folded_kernel, op, info.batch_size, *args, **kwargs)


def batch_fused_attention_backward(
    op: OpOverload, info: BatchInfo, *args: Any, **kwargs: Any
) -> Any:
    """Batch a backward kernel. It only repeats the forward's draws, so any randomness will do."""
    if not any_batched(args, kwargs):
        return op(*args, **kwargs)
    named = op_of(op).bind(args, kwargs)
    if named["dropout_p"] and not isinstance(named["out"], Batched):
        # The draws follow the position in the batch, and the forward call was not folded.
        return NotImplemented
    return call_sized(_folded_kernel, op, info.batch_size, *args, **kwargs)


_KERNELS = [
    f"_scaled_dot_product_{name}"
    for name in (
        *("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"),
        "fused_attention_overrideable",
    )
]
register_random(batch_fused_attention, *(kernel.default for kernel in available(*_KERNELS)))
register_random(batch_fused_attention_backward, *available(*(f"{k}_backward" for k in _KERNELS)))


def _folded_attention(op: OpOverload, size: int, *args: Any, **kwargs: Any) -> Any:
    query, key, value, mask, *options = args
    rank = rank_of(query)
    if rank == 4 and all(x.shape[:-3] == query.shape[:1] for x in (key, value)):
        if mask is not None:
            mask = _fold_mask(mask, size, query.shape[0], rank, may_broadcast=True)
        heads = (_fold_heads(x, size) for x in (query, key, value))
        return unfold(op(*heads, mask, *options, **kwargs), size)
    # Otherwise the lanes are one more dim to broadcast. For rank 3 that is the kernels' layout.
    rank = max(map(rank_of, (query, key, value)))
    heads = (aligned(Batched(lanes_first(x, size)), rank) for x in (query, key, value))
    mask = map_leaves(Batched, lambda x: aligned(x, rank), mask)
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
