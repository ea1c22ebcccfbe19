"""Group, layer, RMS and weight normalisation."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import map_tensors
from layerstack.core.shape_dtype import wide_dtype, widened
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, any_batched, lanes_first, rank_of
from layerstack.rules.nn.folding import cast, laid_out_like, sized_rule, summed
from layerstack.rules.operands import aligned, reject
from layerstack.rules.registry import available, batching_decomposition

aten = torch.ops.aten

# Group norm sees the samples of all lanes as more groups of one sample. That moves no data, gives
# each lane its own weight, and keeps the weight's gradient apart by lane, all in the fused kernel.
# The number of groups cannot be symbolic, so under export the lanes are more samples instead.


def _as_one_sample(x: Operand, size: int, *shape: int) -> Tensor:
    return lanes_first(x, size).contiguous().view(1, *shape)


def _for_each_sample(x: Operand | None, size: int, samples: int) -> Tensor | None:
    if x is None:
        return None
    return aligned(x, 2).expand(size, samples, -1).contiguous().view(-1)


@sized_rule(aten.native_group_norm)
def batch_group_norm(
    op: OpOverload, size: int, x: Operand, weight: Operand | None, bias: Operand | None, *rest: Any
) -> Any:
    samples, channels, area, groups, eps = rest
    if samples * channels == 0:
        return _without_elements(x, size, samples, groups)
    if any(p is not None and p.shape != (channels,) for p in (weight, bias)):
        reject(op, f"parameters for {channels} channels", weight, bias)
    count = size * samples
    if isinstance(count, torch.SymInt):
        return _group_norm_of_samples(size, x, weight, bias, *rest)
    result, *statistics = op(
        _as_one_sample(x, size, count * channels, area),
        _for_each_sample(weight, size, samples),
        _for_each_sample(bias, size, samples),
        *(1, count * channels, area, count * groups, eps),
    )
    return (
        laid_out_like(Batched(result.view(size, *x.shape)), x),
        *(Batched(each.view(size, samples, groups)) for each in statistics),
    )


def _group_norm_of_samples(
    size: int, x: Operand, weight: Operand | None, bias: Operand | None, *rest: Any
) -> tuple[Batched, ...]:
    samples, channels, area, groups, eps = rest
    inputs = lanes_first(x, size).contiguous().view(size * samples, channels, area)
    result, *statistics = aten.native_group_norm(inputs, None, None, *inputs.shape, groups, eps)
    result = result.view(size, samples, channels, area)
    for parameter, apply in ((weight, operator.mul), (bias, operator.add)):
        if parameter is not None:
            result = apply(result, aligned(parameter, 2).unsqueeze(-1))
    return (
        laid_out_like(Batched(cast(result, x.dtype).view(size, *x.shape)), x),
        *(Batched(each.view(size, samples, groups)) for each in statistics),
    )


def _group_norm_backward_of_samples(
    size: int, grad: Operand, x: Operand, mean: Operand, rstd: Operand, weight: Any, *rest: Any
) -> tuple[Batched | None, ...]:
    samples, channels, area, groups, wanted = rest
    count = size * samples
    grads = lanes_first(grad, size).reshape(size, samples, channels, area)
    inputs = lanes_first(x, size).contiguous().view(count, channels, area)
    means, rstds = (
        lanes_first(each, size).contiguous().view(count, groups) for each in (mean, rstd)
    )
    scaled = grads if weight is None else cast(grads * aligned(weight, 2).unsqueeze(-1), x.dtype)
    grad_input = aten.native_group_norm_backward(
        *(scaled.contiguous().view(inputs.shape), inputs, means, rstds, None),
        *(*inputs.shape, groups, [True, False, False]),
    )[0]
    unit = _normalized(inputs.view(count, groups, -1), rstds.unsqueeze(-1), [-1], centered=True)
    affine = ((grads * unit.view(grads.shape)).sum((1, 3)), grads.sum((1, 3)))
    results = (
        laid_out_like(Batched(grad_input.view(size, *x.shape)), x),
        *(Batched(cast(each, (x if weight is None else weight).dtype)) for each in affine),
    )
    return tuple(each if wants else None for each, wants in zip(results, wanted, strict=True))


def _without_elements(x: Operand, size: int, samples: int, groups: int) -> tuple[Batched, ...]:
    lanes = lanes_first(x, size)
    mean = lanes.new_zeros(size, samples, groups)
    return Batched(lanes.clone()), Batched(mean), Batched(mean.clone())


@sized_rule(aten.native_group_norm_backward)
def batch_group_norm_backward(
    op: OpOverload,
    size: int,
    grad: Operand,
    x: Operand,
    mean: Operand,
    rstd: Operand,
    weight: Operand | None,
    *rest: Any,
) -> Any:
    samples, channels, area, groups, wanted = rest
    count = size * samples
    if samples * channels == 0:
        shapes = (x.shape, [channels], [channels])
        return tuple(
            torch.zeros(shape, dtype=x.dtype, device=x.device) if wants else None
            for shape, wants in zip(shapes, wanted, strict=True)
        )
    if isinstance(count, torch.SymInt):
        return _group_norm_backward_of_samples(size, grad, x, mean, rstd, weight, *rest)
    if weight is None and any(wanted[1:]):
        weight = torch.ones(channels, dtype=x.dtype, device=x.device)
    grad_input, *affine = op(
        *(_as_one_sample(each, size, count * channels, area) for each in (grad, x)),
        *(_as_one_sample(each, size, count * groups) for each in (mean, rstd)),
        _for_each_sample(weight, size, samples),
        *(1, count * channels, area, count * groups, wanted),
    )
    return (
        laid_out_like(Batched(grad_input.view(size, *x.shape)), x) if wanted[0] else None,
        *map_tensors(lambda each: Batched(each.view(size, samples, channels).sum(1)), affine),
    )


@sized_rule(aten.native_layer_norm, *available("_fused_rms_norm"))
def batch_layer_norm(op: OpOverload, size: int, x: Operand, shape: list[int], *rest: Any) -> Any:
    """Batch layer norm, whose `affine` is a weight and a bias, and RMS norm, which has no bias."""
    *affine, eps = rest
    rank = rank_of(x)
    if len(shape) > rank or any(p is not None and list(p.shape) != list(shape) for p in affine):
        reject(op, f"an input that ends in {tuple(shape)} and parameters of that shape", x, affine)
    if not any_batched(*affine):
        return map_tensors(Batched, op(lanes_first(x, size), shape, *affine, eps))

    inputs = x.at(0) if isinstance(x, Batched) else x
    for parameter in affine:
        if parameter is not None:
            inputs = cast(inputs, torch.promote_types(inputs.dtype, parameter.dtype))
    result, *statistics = op(inputs, shape, *[None] * len(affine), eps)
    for parameter, apply in zip(affine, (operator.mul, operator.add), strict=False):
        if parameter is not None:
            result = apply(result, aligned(parameter, rank))
    if isinstance(x, Batched):
        statistics = [Batched(each) for each in statistics]
    return Batched(cast(result, x.dtype).contiguous()), *statistics


def _normalized(x: Tensor, rstd: Tensor, dims: list[int], centered: bool) -> Tensor:
    """Normalise `x` again, such that derivatives of every order are right.

    The saved statistics are constants to autograd, and `eps` is not saved. So `rstd` supplies the
    value, and a factor that equals one supplies its dependence on `x`.
    """
    if centered:
        x = x - x.mean(dims, keepdim=True)
    rstd = rstd.detach()
    scaled = x * rstd
    power = (scaled * scaled).mean(dims, keepdim=True)
    return scaled * (power - power.detach() + 1).rsqrt()


@sized_rule(aten.native_layer_norm_backward, *available("_fused_rms_norm_backward"))
def batch_layer_norm_backward(
    op: OpOverload, size: int, grad: Operand, x: Operand, shape: list[int], *rest: Any
) -> Any:
    *saved, wanted = rest
    half = len(saved) // 2  # A mean and a bias are both there, or neither is.
    statistics = [lanes_first(each, size).contiguous() for each in saved[:half]]
    affine = saved[half:]
    grads, inputs = lanes_first(grad, size), lanes_first(x, size)
    rank, dtype = rank_of(x), statistics[0].dtype
    results: list[Batched | None] = [None] * len(wanted)

    if wanted[0]:
        only_input = [True] + [False] * half
        if isinstance(affine[0], Batched):
            scaled = cast(grads, dtype) * aligned(affine[0], rank)
            found = op(scaled, cast(inputs, dtype), shape, *statistics, *[None] * half, only_input)
        else:
            found = op(
                grads, inputs, shape, *statistics, affine[0], *[None] * (half - 1), only_input
            )
        results[0] = Batched(cast(found[0], x.dtype))

    rows = range(1, rank + 1 - len(shape))
    if wanted[1]:
        exact = cast(inputs, wide_dtype(dtype))
        normalized = _normalized(exact, statistics[-1], list(range(-len(shape), 0)), half == 2)
        results[1] = Batched(cast(summed(grads * normalized, rows), affine[0].dtype))
    if half == 2 and wanted[2]:
        results[2] = Batched(summed(cast(grads, affine[1].dtype), rows))
    return tuple(results)


def _sum_except(x: Tensor, dim: int) -> Tensor:
    others = [each for each in range(x.ndim) if each != dim % x.ndim]
    return x.sum(others, keepdim=True) if others else x


@batching_decomposition(aten._weight_norm_interface)
def weight_norm(direction: Tensor, gain: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    exact = widened(direction)
    norm = _sum_except(exact * exact, dim).sqrt()
    weight = exact * (gain.reshape(norm.shape) / norm)
    return weight.to(direction.dtype), norm.reshape(gain.shape)


@batching_decomposition(aten._weight_norm_interface_backward)
def weight_norm_backward(
    grad: Tensor, direction: Tensor, gain: Tensor, norm: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    along = _sum_except(grad.to(norm.dtype) * direction, dim)
    norm = norm.reshape(along.shape)
    grad_direction = (grad - direction * (along / (norm * norm))) * (
        gain.reshape(norm.shape) / norm
    )
    return grad_direction.to(direction.dtype), (along / norm).reshape(gain.shape).to(gain.dtype)
