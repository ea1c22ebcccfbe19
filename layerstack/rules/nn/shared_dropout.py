"""Fused attention whose dropout all lanes share, which the kernels cannot do.

They draw by position in the batch, so both directions are computed from the attention weights. The
forward hands the mask that it drew to the backward in the place of the kernel's seed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import Kwargs
from layerstack.core.shape_dtype import wide_dtype
from layerstack.rules.batched import Batched, lanes_first, rank_of
from layerstack.rules.operands import aligned

aten = torch.ops.aten


def is_drawn_mask(seed: Any) -> bool:
    return isinstance(seed, Batched | Tensor) and rank_of(seed) == 4


def _prepare(named: Kwargs, size: int) -> tuple[Tensor, ...]:
    """Return the scaled queries, a key and a value for each query head, and the weights."""
    exact = wide_dtype(named["query"].dtype)
    query, key, value = (lanes_first(named[x], size).to(exact) for x in ("query", "key", "value"))
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    query, bias = query * _scale(named), named.get("attn_bias")
    _, weights = aten._scaled_dot_product_attention_math(
        *(query, key, value, None if bias is None else aligned(bias, 4).to(exact)),
        is_causal=named["is_causal"],
        scale=1.0,
    )
    return query, key, value, weights


def _scale(named: Kwargs) -> Any:
    return named["query"].shape[-1] ** -0.5 if named["scale"] is None else named["scale"]


def _rescaled(x: Tensor, kept: Tensor, named: Kwargs) -> Tensor:
    scaled: Tensor = x * kept / (1 - named["dropout_p"])
    return scaled


def forward(named: Kwargs, size: int, undropped: tuple[Any, ...]) -> tuple[Any, ...]:
    """Put the output and the mask among the results that the kernel gave without dropout."""
    *_, value, weights = _prepare(named, size)
    kept = torch.rand(weights.shape[1:], device=weights.device) >= named["dropout_p"]
    output = torch.empty_like(undropped[0].value).copy_(_rescaled(weights, kept, named) @ value)
    seed = 2 if len(undropped) == 4 else 6  # Its place in the efficient kernel, or the others.
    return Batched(output), *undropped[1:seed], kept, *undropped[seed + 1 :]


def backward(named: Kwargs, size: int, grad_out: Batched | Tensor) -> list[Batched]:
    """Return the gradients of the query, the key, the value and the bias."""
    query, key, value, weights = _prepare(named, size)
    grad, kept = lanes_first(grad_out, size).to(weights.dtype), aligned(named["philox_seed"], 4)
    weighted = weights * _rescaled(grad @ value.mT, kept, named)
    by_score = weighted - weights * weighted.sum(-1, keepdim=True)
    by_key, by_value = (
        x.unflatten(2, (named["key"].shape[1], -1)).sum(3)
        for x in (by_score.mT @ query, _rescaled(weights, kept, named).mT @ grad)
    )
    grads = by_score @ key * _scale(named), by_key, by_value, by_score
    return [Batched(x.to(grad_out.dtype)) for x in grads]
