"""What the fused attention kernels compute, in plain ops, for the calls that they cannot serve."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import Kwargs, op_of
from layerstack.core.shape_dtype import widened
from layerstack.private import OpOverload


def safe_softmax(self: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A row that is all -inf gives zeros, and so do its derivatives."""
    blind = (self == -math.inf).all(dim, keepdim=True)
    return self.masked_fill(blind, 0).softmax(dim, dtype).masked_fill(blind, 0)


def scale_of(named: Kwargs) -> Any:
    return 1 / math.sqrt(named["query"].shape[-1]) if named["scale"] is None else named["scale"]


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """Repeat the keys or values that a group of query heads shares."""
    groups = x.shape[-3]
    return x if groups in (1, heads) else x.repeat_interleave(heads // groups, -3)


def attention_parts(op: OpOverload, named: Kwargs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the scaled queries, the keys and values of each query head, and the weights."""
    query = widened(named["query"]) * scale_of(named)
    key, value = (_for_each_head(widened(named[x]), query.shape[-3]) for x in ("key", "value"))
    scores = query @ key.mT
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
    return query, key, value, weights
