"""Elementwise ops and their backward kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import op_of
from layerstack.core.private import OpOverload
from layerstack.rules.derivatives.registry import ANY, decomposition, register

aten = torch.ops.aten


def out_of_place(op: OpOverload, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Decompose an in-place op whose functional twin has the derivatives that it lacks."""
    functional = op_of(op).functional
    assert functional is not None
    return target.copy_(functional.overload(target.clone(), *args, **kwargs))


register(out_of_place, aten.acosh_, aten.asinh_, aten.atanh_, aten.igamma_, aten.igammac_)


@decomposition(aten.rrelu_with_noise_, reverse=ANY)
def rrelu_in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(aten.rrelu_with_noise(x.clone(), *args, **kwargs))


# Named here so that they are transposed at once: to find out by trying would draw twice.
register(
    None, aten._standard_gamma, aten._fused_dropout, aten.rrelu_with_noise_functional, reverse=ANY
)


def _mixes_real_and_complex(base: Any, exponent: Any) -> bool:
    operands = base, exponent
    if not any(x.is_complex() if isinstance(x, Tensor) else type(x) is complex for x in operands):
        return False
    real_tensors = any(isinstance(x, Tensor) and not x.is_complex() for x in operands)
    return real_tensors or not isinstance(base, Tensor)


@decomposition(aten.pow, when=_mixes_real_and_complex)
def complex_power(base: Any, exponent: Any) -> Any:
    """PyTorch takes real logarithms of a real base, and drops a tangent's imaginary part."""
    dtype = torch.result_type(base, exponent)
    if not isinstance(base, Tensor):
        base = torch.scalar_tensor(base, dtype=dtype, device=exponent.device)
    return base.to(dtype) ** (exponent.to(dtype) if isinstance(exponent, Tensor) else exponent)


register(out_of_place, aten.pow_, when=_mixes_real_and_complex)


def by_composite_kernel(op: OpOverload, *args: Any) -> Any:
    return op_of(op).run_composite(*args)


register(by_composite_kernel, aten.silu_backward, aten.mish_backward)


@decomposition(aten.hardsigmoid_backward)
def hardsigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    return (grad / 6).masked_fill(x.abs() >= 3, 0)


@decomposition(aten.native_dropout_backward, aten._masked_scale)
def dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    return grad * mask * scale


@decomposition(aten.logit_backward)
def logit_backward(grad: Tensor, x: Tensor, eps: float | None) -> Tensor:
    margin = 0.0 if eps is None else eps
    outside = (x < margin) | (x > 1 - margin)
    x = x.masked_fill(outside, 0.5)
    return (grad / (x * (1 - x))).masked_fill(outside, torch.nan if eps is None else 0.0)
