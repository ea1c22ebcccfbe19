"""The pure forms of writes, which functionalize emits and PyTorch cannot differentiate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.private import OpOverload
from layerstack.rules.derivatives.registry import decomposition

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
    room = 1 + max(
        start + sum(max(count - 1, 0) * step for count, step in zip(counts, steps, strict=True))
        for counts, steps, start in (own, window)
    )
    storage = x.new_zeros(room).scatter(0, _places(*own, x.device), x.flatten())
    return storage.scatter(0, _places(*window, x.device), source.flatten()).as_strided(*own)


def scatter_parts(op: OpOverload, x: Tensor, source: Tensor, *args: Any) -> Tensor:
    """`slice_scatter` and its kin on complex numbers, which their derivatives refuse."""
    source = source.to(x.dtype)
    return torch.complex(op(x.real, source.real, *args), op(x.imag, source.imag, *args))


@decomposition(aten.copy.default)
def copied(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """`copy`, which has no derivative."""
    source = aten.expand_copy(source.to(target.device, target.dtype), target.shape)
    if target.is_contiguous():
        return source
    if source.is_complex():
        return scatter_parts(aten.slice_scatter.default, target, source)
    return torch.slice_scatter(target, source)
