"""Small kernels whose formulas are missing or mistaken."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import is_differentiable
from layerstack.private import OpOverload
from layerstack.rules.derivatives.registry import (
    ANY,
    Pullback,
    decomposition,
    formula,
    register_derivation,
)
from layerstack.rules.products import addmm_activation
from layerstack.rules.stock import by_composite_kernel, by_torch_decomposition, out_of_place

aten = torch.ops.aten


register_derivation(
    out_of_place, aten.acosh_, aten.asinh_, aten.atanh_, aten.igamma_, aten.igammac_
)
register_derivation(by_composite_kernel, aten.silu_backward, aten.mish_backward)
register_derivation(by_torch_decomposition, aten._chunk_cat)
register_derivation(addmm_activation, aten._addmm_activation)
# These are transposed at once, since trying their forward formula first would draw twice.
register_derivation(None, aten._standard_gamma, aten._fused_dropout, reverse=ANY)
# Their forward formulas give a tangent of the wrong shape.
register_derivation(None, aten.masked_scatter_backward, aten._foreach_norm, reverse=ANY)


@decomposition(aten.rrelu_with_noise_, reverse=ANY)
def rrelu_in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(aten.rrelu_with_noise(x.clone(), *args, **kwargs))


@decomposition(aten.native_dropout_backward, aten._masked_scale)
def dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    return grad * mask * scale


@decomposition(aten.floor_divide)
def floor_divide(x: Tensor, y: Any) -> Tensor:
    return torch.div(x, y, rounding_mode="floor")


@decomposition(aten.remainder.Scalar_Tensor)
def remainder_of_number(number: float, y: Tensor) -> Tensor:
    return torch.full_like(y, number) % y


@formula(aten.heaviside)
def heaviside(self: Tensor, values: Tensor) -> Tensor:
    return torch.where(self == 0, values, self > 0)


register_derivation(out_of_place, aten.floor_divide_, aten.heaviside_)


def _keeps_numbers(x: Tensor, dtype: torch.dtype) -> bool:
    return is_differentiable(x) and x.dtype.to_real() is dtype.to_real()


@decomposition(aten.view.dtype, when=_keeps_numbers)
def view_as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch takes every such view for a constant, also one that shows the same numbers."""
    shape = x.detach().view(dtype).shape
    if dtype is x.dtype:
        return x.view(shape)
    if dtype.is_complex:
        return torch.view_as_complex(x.view(*shape, 2))
    return torch.view_as_real(x).view(shape)


def unpool(op: OpOverload, x: Tensor, indices: Tensor, *sizes: Any) -> Any:
    """Its backward takes a view that only dense indices allow."""
    return op(x, indices.contiguous(), *sizes)


register_derivation(
    unpool, aten.max_unpool2d, aten.max_unpool3d, when=lambda x, at, *_: not at.is_contiguous()
)


@formula(aten.hardsigmoid, reverse=1, forward=1)
def hardsigmoid(self: Tensor) -> Tensor:
    return (self / 6 + 0.5).masked_fill(self <= -3, 0).masked_fill(self >= 3, 1)


@decomposition(aten.hardsigmoid_backward)
def hardsigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    return (grad / 6).masked_fill(x.abs() >= 3, 0)


@formula(aten.frexp.Tensor)
def frexp(self: Tensor) -> Tensor:
    """PyTorch scales by a float32 power of 2, whatever the dtype. One power could overflow."""
    exponent = torch.frexp(self.detach()).exponent.to(self.dtype)
    half = (exponent / 2).floor()
    return self * (-half).exp2() * (half - exponent).exp2()


def _is_euclidean(x: Tensor, p: Any = 2, *rest: Any, **options: Any) -> bool:
    return p is None or bool(p == 2)


# The forward formula of the 2-norm overwrites a tensor that its own second derivative needs.
register_derivation(
    None, aten.linalg_vector_norm.default, reverse=ANY, forward=2, when=_is_euclidean
)
register_derivation(None, aten.dist.default, reverse=ANY, forward=2)
# These have that fault too, and some give a tangent of the wrong shape or, for half, dtype.
_NORMS = "Scalar", "ScalarOpt_dtype", "ScalarOpt_dim", "ScalarOpt_dim_dtype"
register_derivation(None, aten.renorm, *(getattr(aten.norm, name) for name in _NORMS), reverse=ANY)
register_derivation(out_of_place, aten.renorm_, reverse=ANY)


@formula(aten.glu, reverse=1)
def glu(self: Tensor, dim: int) -> Tensor:
    """The kernel for its tangent does not take half precision."""
    values, gates = self.chunk(2, dim)
    return values * gates.sigmoid()


@decomposition(aten.glu_backward, reverse=ANY, forward=1)
def glu_backward(grad: Tensor, x: Tensor, dim: int) -> Pullback:
    return Pullback(lambda x: glu(x, dim), [x], grad)


@decomposition(aten.logit_backward)
def logit_backward(grad: Tensor, x: Tensor, eps: float | None) -> Tensor:
    margin = 0.0 if eps is None else eps
    outside = (x < margin) | (x > 1 - margin)
    x = x.masked_fill(outside, 0.5)
    return (grad / (x * (1 - x))).masked_fill(outside, torch.nan if eps is None else 0.0)


@decomposition(aten.div.Tensor, reverse=ANY, forward=1, when=lambda x, y: isinstance(y, Tensor))
def quotient(x: Tensor, y: Tensor) -> Any:
    """Its tangent is computed from its result, which other formulas then overwrite."""
    return aten.div.Tensor(x, y).clone()


def _scatters_real_into_complex(x: Tensor, source: Tensor, *place: Any) -> bool:
    return x.is_complex() and not source.is_complex()


def scatter_as_complex(op: OpOverload, x: Tensor, source: Tensor, *place: Any) -> Any:
    """PyTorch would give the real source a complex gradient. The backward of `eigh` does this."""
    return op(x, source.to(x.dtype), *place)


register_derivation(
    scatter_as_complex,
    *(aten.diagonal_scatter, aten.select_scatter, aten.slice_scatter),
    when=_scatters_real_into_complex,
)


def _has_idle_padding(*args: Any) -> bool:
    transposed, output_padding = args[6:8]
    return not transposed and any(output_padding)


@decomposition(aten.convolution, forward=ANY, when=_has_idle_padding)
def convolution(*args: Any) -> Any:
    """The double backward of a transposed one leaves a padding that only the backward rejects."""
    padding: Sequence[int] = args[7]
    return aten.convolution(*args[:7], [0] * len(padding), args[8])
