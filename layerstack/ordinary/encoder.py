"""The zeros that `nn.TransformerEncoder` leaves at padded positions when it infers.

They come from a path through nested tensors, which torch does not take under a transform. Its
other results are the same, so the zeros are put in just when a plain call would take that path.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn


def encode(
    forward: Any,
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    if src_key_padding_mask is None:
        return forward(encoder, src, mask, src_key_padding_mask, is_causal)
    dense = copy.copy(encoder)
    vars(dense)["use_nested_tensor"] = False
    if mask is not None or not _would_nest(encoder, src):
        return forward(dense, src, mask, src_key_padding_mask, is_causal)
    vars(dense)["norm"] = None  # It comes after the zeros.
    output = forward(dense, src, mask, src_key_padding_mask, is_causal)
    padded = src_key_padding_mask.bool()
    if getattr(encoder, "mask_check", True):  # All the padding must come at the end.
        padded = padded & (padded[:, 1:] >= padded[:, :-1]).all()
    output = output.masked_fill(padded[..., None], 0)
    return output if encoder.norm is None else encoder.norm(output)


def _would_nest(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    first = encoder.layers[0]
    is_offered = torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled()
    if not is_offered or not getattr(encoder, "use_nested_tensor", False) or first.training:
        return False
    if src.ndim != 3 or src.device.type not in ("cpu", "cuda", "xpu"):
        return False
    tensors = (src, *first.parameters())
    return not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))
