"""The pure ops that functionalize emits for writes and views, and PyTorch cannot differentiate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import Args, Op
from layerstack.core.shape_dtype import extent
from layerstack.rules.derivatives.registry import (
    ANY,
    DERIVATIONS,
    decomposition,
    register_derivation,
)
from layerstack.rules.registry import Rule
from layerstack.rules.views import view_then_copy

aten = torch.ops.aten
Ints = Sequence[int]


def _places(size: Ints, stride: Ints, offset: Any, device: torch.device) -> Tensor:
    """List where in storage the elements of a view lie."""
    places = torch.full((), offset, device=device)
    for count, step in zip(size, stride, strict=True):
        places = places.unsqueeze(-1) + torch.arange(count, device=device) * step
    return places.flatten()


@decomposition(aten.as_strided_scatter.default)
def scatter_window(
    x: Tensor, source: Tensor, size: Ints, stride: Ints, offset: int | None = None
) -> Tensor:
    """`as_strided_scatter`, whose own backward gives `x` the gradient of the overwritten part."""
    own = x.shape, x.stride(), x.storage_offset()
    window = size, stride, own[2] if offset is None else offset
    room = max(start + max(extent(counts, steps), 1) for counts, steps, start in (own, window))
    storage = x.new_zeros(room).scatter(0, _places(*own, x.device), x.flatten())
    return storage.scatter(0, _places(*window, x.device), source.flatten()).as_strided(*own)


@decomposition(aten.copy.default)
def copied(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """`copy`, which has no derivative."""
    source = aten.expand_copy(source.to(target.device, target.dtype), target.shape)
    return source if target.is_contiguous() else _by_parts(torch.slice_scatter, target, source)


def _by_parts(scatter: Any, target: Tensor, source: Tensor, *place: Any) -> Tensor:
    """Scatter in real numbers, the only ones for which these ops have derivatives."""
    if not target.is_complex():
        result: Tensor = scatter(target, source, *place)
        return result
    source = source.to(target.dtype)
    parts = (scatter(part(target), part(source), *place) for part in (torch.real, torch.imag))
    return torch.complex(*parts)


@decomposition(aten.rrelu_with_noise_functional)
def random_slopes(
    x: Tensor, noise: Tensor, lower: float, upper: float, training: bool, generator: Any
) -> tuple[Tensor, Tensor]:
    """Its own backward reads the slopes from `noise` as it was before they were drawn."""
    settings = lower, upper, training, generator
    _, slopes = aten.rrelu_with_noise_functional(x.detach(), noise.detach(), *settings)
    return x * slopes if training else aten.leaky_relu(x, (lower + upper) / 2), slopes


# Its forward formula takes a view that a strided tangent does not have.
register_derivation(view_then_copy, aten.view_copy.default, reverse=ANY)


def differentiable_form(op: Op, args: Args) -> Rule | None:
    """Say how to compute a pure form so that ordinary autograd too can differentiate it."""
    if op.name in ("as_strided_scatter", "rrelu_with_noise_functional"):
        return DERIVATIONS[op].decomposition
    if op.name in ("select_scatter", "slice_scatter", "diagonal_scatter"):
        return _by_parts if args[0].is_complex() else None
    if op.name == "zero":
        return (lambda op, x: torch.fill(x, 0)) if args[0].is_complex() else None
    if torch.Tag.view_copy not in op.overload.tags:
        return None
    is_complex = args[0].is_complex() or op.name == "view_as_complex_copy"
    return view_then_copy if is_complex or op.name == "detach_copy" else None
