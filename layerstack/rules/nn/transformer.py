"""The fused inference kernels of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from layerstack.rules.registry import available, batching_decomposition

# The kind of mask that is (sequences, keys). The other two broadcast as they are.
_KEY_PADDING = 1


@batching_decomposition(*available("_masked_softmax"))
def masked_softmax(x: Tensor, mask: Tensor, dim: int | None, mask_type: int | None) -> Tensor:
    if mask_type == _KEY_PADDING and (mask.ndim, x.ndim) == (2, 4):
        mask = mask[:, None, None]
    return x.masked_fill(mask, -math.inf).softmax(-1 if dim is None else dim)


@batching_decomposition(*available("_masked_softmax_backward"))
def masked_softmax_backward(grad: Tensor, output: Tensor, mask: Tensor, dim: int | None) -> Tensor:
    weighted = (grad * output).masked_fill(mask, 0)
    total = weighted.sum(-1 if dim is None else dim, keepdim=True)
    return (weighted - output * total).masked_fill(mask, 0)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, -1, (heads, -1)).transpose(1, 2)


@batching_decomposition(*available("_transform_bias_rescale_qkv"))
def split_projections(qkv: Tensor, bias: Tensor, heads: int) -> tuple[Tensor, ...]:
    query, key, value = (_split_heads(x, heads).contiguous() for x in (qkv + bias).chunk(3, -1))
    return query / math.sqrt(query.shape[-1]), key, value


@batching_decomposition(*available("_native_multi_head_attention"))
def multi_head_attention(*args: Any) -> tuple[Tensor, Tensor | None]:
    inputs, (_, heads, weight, bias, out_weight, out_bias) = args[:3], args[3:9]
    mask, wants_weights, average, mask_type = args[9:]
    projections = map(functional.linear, inputs, weight.chunk(3), bias.chunk(3))
    query, key, value = (_split_heads(x, heads) for x in projections)
    scores = (query / math.sqrt(query.shape[-1])) @ key.mT
    if mask is None:
        weights = scores.softmax(-1)
    else:
        weights = masked_softmax(scores, mask.to(torch.bool), -1, mask_type)
    output = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not wants_weights:
        return output, None
    return output, weights.mean(1) if average else weights


@batching_decomposition(*available("_transformer_encoder_layer_fwd"))
def encoder_layer(x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps) = args[:4], args[4:7]
    norms, up, down = (args[7:9], args[9:11]), args[11:13], args[13:15]
    mask, mask_type = args[15:]

    def attend(x: Tensor) -> Tensor:
        options = mask, False, False, mask_type
        return multi_head_attention(x, x, x, width, heads, *projections, *options)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *up)
        form = "tanh" if x.is_cuda else "none"  # As in the kernel of each device.
        hidden = functional.gelu(hidden, approximate=form) if use_gelu else hidden.relu()
        return functional.linear(hidden, *down)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x
