"""The fused attention kernels, which have one derivative, in reverse mode."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import op_of
from layerstack.errors import UnsupportedError
from layerstack.private import OpOverload
from layerstack.rules.derivatives.registry import Pullback, beside_kernel, register_derivation
from layerstack.rules.nn.attention import FUSED_KERNELS
from layerstack.rules.nn.unfused import attention_parts
from layerstack.rules.registry import available


def attention(op: OpOverload, **named: Any) -> Tensor:
    *_, value, weights = attention_parts(op, named)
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
