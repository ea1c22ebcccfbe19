"""Layer, group, RMS, batch, instance and weight norm.

PyTorch's formulas take the saved mean and deviation for constants, so they lose terms as soon as
they are themselves differentiated.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.shape_dtype import widened
from layerstack.rules.derivatives.registry import (
    ANY,
    Pullback,
    by_name,
    decomposition,
    formula,
    never,
    register_derivation,
)
from layerstack.rules.nn import normalization
from layerstack.rules.nn.batch_norm import (
    NEVER_TRAINING,
    RUNNING,
    VENDOR_BACKWARDS,
    as_native_backward,
)
from layerstack.rules.registry import available

aten = torch.ops.aten


def _centred(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return `x` less its mean along `dims`, and its variance."""
    x = widened(x)
    x = x - x.mean(dims, keepdim=True)
    return x, (x * x).mean(dims, keepdim=True)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@formula(aten.native_layer_norm, reverse=1, forward=1)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | Tensor,
) -> Tensor:
    x, variance = _centred(input, tuple(range(-len(normalized_shape), 0)))
    return _affine(x * (variance + eps).rsqrt(), weight, bias)


def statistics(x: Tensor, dims: tuple[int, ...], eps: float) -> tuple[Tensor, Tensor]:
    """Return the mean and the inverse deviation, which the kernels give as constants."""
    return widened(x).mean(dims), (_centred(x, dims)[1] + eps).rsqrt()


def _eps(rstd: Tensor, variance: Tensor) -> Tensor:
    """Work out the constant that the forward kernel added, which its backward is not told."""
    return (widened(rstd).reshape(variance.shape).pow(-2) - variance).detach()


@decomposition(aten.native_layer_norm_backward)
def layer_norm_backward(grad: Tensor, x: Tensor, shape: Sequence[int], *rest: Any) -> Pullback:
    _, rstd, weight, bias, _ = rest
    eps = _eps(rstd, _centred(x, tuple(range(-len(shape), 0)))[1])
    return Pullback(lambda x, w, b: layer_norm(x, shape, w, b, eps), (x, weight, bias), grad)


def _along_channels(vector: Tensor | None, x: Tensor) -> Any:
    return None if vector is None else vector.reshape(-1, *[1] * (x.ndim - 2))


# PyTorch's forward formula takes a view that a channels-last input does not have.
@formula(aten.native_group_norm, reverse=ANY, when=lambda x, *rest: not x.is_contiguous())
def strided_group_norm(input: Tensor, **rest: Any) -> Any:
    return aten.native_group_norm(input.contiguous(), **rest)


@decomposition(aten.native_group_norm_backward)
def group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, *rest: Any
) -> Pullback:
    weight, samples, channels, area, groups, _ = rest
    grouped = samples, groups, channels // groups * area
    eps = _eps(rstd, _centred(x.reshape(grouped), (-1,))[1])

    def group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        normalized = layer_norm(x.reshape(grouped), grouped[2:], None, None, eps).reshape(x.shape)
        return _affine(normalized, _along_channels(weight, x), _along_channels(bias, x))

    return Pullback(group_norm, _with_affine(x, weight), grad)


@decomposition(*available("_fused_rms_norm_backward"))
def rms_norm_backward(grad: Tensor, x: Tensor, shape: Sequence[int], *rest: Any) -> Pullback:
    rstd, weight, _ = rest

    def power(x: Tensor) -> Tensor:
        return widened(x).square().mean(tuple(range(-len(shape), 0)), keepdim=True)

    eps = _eps(rstd, power(x))
    return Pullback(lambda x, w: _affine(x * (power(x) + eps).rsqrt(), w, None), (x, weight), grad)


def _with_affine(x: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Make up the weight and bias that a backward kernel gives gradients for but is not given."""
    if weight is None:
        weight = torch.ones(x.shape[1], dtype=x.dtype, device=x.device)
    return x, weight, torch.zeros_like(weight)


def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Any, eps: float
) -> Tensor:
    """Normalize by the `running` mean and variance or, without them, by the batch's own."""
    if running is None:
        centred, variance = _centred(x, (0, *range(2, x.ndim)))
    else:
        mean, variance = (widened(_along_channels(each, x)) for each in running)
        centred = x - mean
    normalized = centred * (variance + eps).rsqrt()
    return _affine(normalized, _along_channels(weight, x), _along_channels(bias, x))


def _is_training(*args: Any) -> bool:
    """With constant statistics the op is a product, and its formulas are right."""
    return next((arg for arg in args if isinstance(arg, bool)), True)


@formula(
    *available("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
    *available("_native_batch_norm_legit", "_native_batch_norm_legit_functional"),
    *available("_batch_norm_with_update", "_batch_norm_with_update_functional"),
    reverse=1,
    forward=1,
    when=_is_training,
    ignores=RUNNING,
)
def batch_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, **rest: Any) -> Tensor:
    running = None if rest.get("training", True) else [rest[name] for name in RUNNING]
    return _batch_norm(input, weight, bias, running, rest["eps" if "eps" in rest else "epsilon"])


formula(*available(*NEVER_TRAINING), when=never, ignores=RUNNING)(
    functools.partial(batch_norm, training=False)
)


def batch_norm_backward(
    grad_out: Tensor, input: Tensor, weight: Tensor | None, train: bool, eps: float, **rest: Any
) -> Pullback:
    running = None if train else (rest["running_mean"], rest["running_var"])
    primals = _with_affine(input, weight)
    return Pullback(lambda x, w, b: _batch_norm(x, w, b, running, eps), primals, grad_out)


register_derivation(by_name(batch_norm_backward), aten.native_batch_norm_backward)
register_derivation(as_native_backward, *VENDOR_BACKWARDS)


@formula(aten._weight_norm_interface)
def weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    return normalization.weight_norm(v, g, dim)[0]


@decomposition(aten._weight_norm_interface_backward)
def weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Any:
    """The saved norms are constants to autograd, so they are computed again."""
    norms = normalization.weight_norm(v, g, dim)[1]
    return normalization.weight_norm_backward(grad, v, g, norms, dim)
