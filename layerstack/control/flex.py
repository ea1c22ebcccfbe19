"""`flex_attention` in ordinary ops. Like torch's own uncompiled one, it forms all the scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.shape_dtype import widened
from layerstack.transforms.vmap import vmap


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_constants: Sequence[Any] = (),
    mask_constants: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, and each row's log-sum-exp and maximum in base 2, as the op does."""
    mask_mod, device = block_mask[-1], query.device
    if torch.is_autocast_enabled(device.type) and query.dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)

    def adjusted(score: Tensor, *place: Tensor) -> Tensor:
        is_seen = mask_mod(*place, *mask_constants)
        return torch.where(is_seen, score_mod(score, *place, *score_constants), -math.inf)

    # One vmap for each of batch, head, query and key, from the outside in.
    everywhere: Callable[..., Tensor] = adjusted
    for axis in reversed(range(4)):
        everywhere = vmap(everywhere, (0, *(0 if each == axis else None for each in range(4))))

    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    with torch.autocast(device.type, enabled=False):
        scores = widened(query) @ widened(key).mT * scale
        scores = everywhere(scores, *(torch.arange(n, device=device) for n in scores.shape))
        peak = scores.amax(-1)
        # A row that sees no key gives zeros, and no NaN in any derivative.
        is_blind = peak == -math.inf
        scores = scores.masked_fill(is_blind[..., None], 0)
        weights = scores.softmax(-1).masked_fill(is_blind[..., None], 0)
        total = scores.logsumexp(-1).masked_fill(is_blind, -math.inf)
        output = weights.to(query.dtype) @ value.to(query.dtype)
    return output, total / math.log(2), peak.detach() / math.log(2)
