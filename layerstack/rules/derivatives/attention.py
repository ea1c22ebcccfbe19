"""The fused attention kernels, which have one derivative, in reverse mode."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import op_of
from layerstack.core.shape_dtype import widened
from layerstack.errors import UnsupportedError
from layerstack.private import OpOverload
from layerstack.rules.derivatives.limits import safe_softmax
from layerstack.rules.derivatives.registry import (
    Pullback,
    beside_kernel,
    register_derivation,
)
from layerstack.rules.nn.attention import FUSED_KERNELS
from layerstack.rules.registry import available


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """Repeat the keys or values that a group of query heads shares."""
    groups = x.shape[-3]
    return x if groups in (1, heads) else x.repeat_interleave(heads // groups, -3)


def attention(op: OpOverload, query: Tensor, key: Tensor, value: Tensor, **named: Any) -> Tensor:
    query = widened(query)
    key, value = (_for_each_head(widened(x), query.shape[-3]) for x in (key, value))
    scale = 1 / math.sqrt(query.shape[-1]) if named["scale"] is None else named["scale"]
    scores = (query * scale) @ key.mT
    mask = named.get("attn_mask", named.get("attn_bias"))
    if mask is not None:
        scores = scores + mask
    queries, keys = scores.shape[-2:]
    # CUDA's flash kernel lines the last query up with the last key; the others, the first.
    is_flash = op_of(op).name.removesuffix("_backward") == "_scaled_dot_product_flash_attention"
    shift = keys - queries if is_flash else 0
    if named["is_causal"]:
        ahead = torch.ones(queries, keys, dtype=torch.bool, device=query.device).triu(1 + shift)
        scores = scores.masked_fill(ahead, -math.inf)
    weights = scores.softmax(-1) if mask is None and shift >= 0 else safe_softmax(scores, -1)
    return torch.dropout(weights, named["dropout_p"], True) @ value


def fused_attention(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return beside_kernel(functools.partial(attention, op), op, *args, **kwargs)


def fused_attention_backward(op: OpOverload, grad: Tensor, *args: Any, **kwargs: Any) -> Pullback:
    facts = op_of(op)
    named = facts.bind((grad, *args), kwargs)
    if named["dropout_p"]:
        raise UnsupportedError(
            f"{op} cannot be differentiated with dropout.",
            "The forward pass ran fused, as only one level was differentiating then, and the "
            "kernel keeps to itself what it dropped.",
            "Run the attention under torch.nn.attention.sdpa_kernel(SDPBackend.MATH).",
        )
    names = ("query", "key", "value", "attn_bias")[: facts.returns]

    def attend(*primals: Tensor) -> Tensor:
        return attention(op, **{**named, **dict(zip(names, primals, strict=True))})

    return Pullback(attend, [named[name] for name in names], grad)


register_derivation(
    fused_attention, *(kernel.default for kernel in available(*FUSED_KERNELS)), reverse=1
)
register_derivation(
    fused_attention_backward, *available(*(f"{kernel}_backward" for kernel in FUSED_KERNELS))
)
