"""Fused attention whose dropout all lanes share, which the kernels cannot do.

They draw by position in the batch, so both directions are computed from the attention weights. The
forward hands the mask that it drew to the backward in the place of the kernel's seed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import Kwargs
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, lanes_first, rank_of
from layerstack.rules.nn.unfused import attention_parts, scale_of
from layerstack.rules.operands import aligned


def is_drawn_mask(seed: Any) -> bool:
    return isinstance(seed, Batched | Tensor) and rank_of(seed) == 4


def _prepare(op: OpOverload, named: Kwargs, size: int) -> tuple[Tensor, ...]:
    """Return the `attention_parts`, with lanes first."""
    lanes = {name: lanes_first(named[name], size) for name in ("query", "key", "value")}
    if named.get("attn_bias") is not None:
        lanes["attn_bias"] = aligned(named["attn_bias"], 4)
    return attention_parts(op, named | lanes)


def _rescaled(x: Tensor, kept: Tensor, named: Kwargs) -> Tensor:
    scaled: Tensor = x * kept / (1 - named["dropout_p"])
    return scaled


def forward(
    op: OpOverload, named: Kwargs, size: int, undropped: tuple[Any, ...]
) -> tuple[Any, ...]:
    """Put the output and the mask among the results that the kernel gave without dropout."""
    *_, value, weights = _prepare(op, named, size)
    kept = torch.rand(weights.shape[1:], device=weights.device) >= named["dropout_p"]
    output = torch.empty_like(undropped[0].value).copy_(_rescaled(weights, kept, named) @ value)
    seed = 2 if len(undropped) == 4 else 6  # Its place in the efficient kernel, or the others.
    return Batched(output), *undropped[1:seed], kept, *undropped[seed + 1 :]


def backward(op: OpOverload, named: Kwargs, size: int, grad_out: Batched | Tensor) -> list[Batched]:
    """Return the gradients of the query, the key, the value and the bias."""
    query, key, value, weights = _prepare(op, named, size)
    grad, kept = lanes_first(grad_out, size).to(weights.dtype), aligned(named["philox_seed"], 4)
    weighted = weights * _rescaled(grad @ value.mT, kept, named)
    by_score = weighted - weights * weighted.sum(-1, keepdim=True)
    by_key, by_value = (
        x.unflatten(2, (named["key"].shape[1], -1)).sum(3)
        for x in (by_score.mT @ query, _rescaled(weights, kept, named).mT @ grad)
    )
    grads = by_score @ key * scale_of(named), by_key, by_value, by_score
    return [Batched(x.to(grad_out.dtype)) for x in grads]
