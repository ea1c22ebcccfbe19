"""What is known of a tensor without its memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class ShapeDtype(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> ShapeDtype:
        return ShapeDtype(tensor.shape, tensor.dtype, tensor.device)

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the places in storage from a tensor's first element to its last."""
    if any(n == 0 for n in shape):
        return 0
    return 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=False))


def span_of(x: Tensor) -> tuple[int, int] | None:
    """Give the bytes of its storage that a tensor fills, unless it leaves gaps."""
    if x.layout is not torch.strided or x.numel() != extent(x.shape, x.stride()):
        return None
    start: Any = x.storage_offset()
    return start * x.itemsize, (start + x.numel()) * x.itemsize


def spans_cross(x: Tensor, y: Tensor) -> bool:
    """Whether two views of one storage share a part. Like torch, it skips those with gaps."""
    ours, theirs = span_of(x), span_of(y)
    if ours is None or theirs is None or ours == theirs:
        return False
    return max(ours[0], theirs[0]) < min(ours[1], theirs[1])


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """Take half precision to single, in which torch's kernels compute and add up."""
    return torch.promote_types(dtype, torch.float32)


def widened(x: Tensor) -> Tensor:
    return x.to(wide_dtype(x.dtype))
