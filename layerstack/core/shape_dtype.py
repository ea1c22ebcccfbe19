"""What is known of a tensor without its memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

SYMBOLIC: Any = (torch.SymInt, torch.SymFloat, torch.SymBool)


class ShapeDtype(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> ShapeDtype:
        return ShapeDtype(tensor.shape, tensor.dtype, tensor.device)

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


class TensorMeta(NamedTuple):
    """All that is known of a tensor but its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    # For a view of an input, a later call may have another one.
    offset: int
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False
    is_conj: bool = False
    is_neg: bool = False
    # If so, its strides are all 0, and only opaque calls take it.
    is_sparse: bool = False

    @staticmethod
    def of(tensor: Tensor) -> TensorMeta:
        shape, kind = tuple(tensor.shape), (tensor.dtype, tensor.device, tensor.requires_grad)
        if tensor.layout is not torch.strided:
            return TensorMeta(shape, (0,) * len(shape), 0, *kind, is_sparse=True)
        offset = cast(int, tensor.storage_offset())
        return TensorMeta(shape, tensor.stride(), offset, *kind, tensor.is_conj(), tensor.is_neg())

    @property
    def lazy(self) -> bool:
        """Whether it is conjugated or negated lazily."""
        return self.is_conj or self.is_neg

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_differentiable(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides that matter: those of the dims with several elements."""
        return _steps(self.shape, self.stride)

    def in_own_memory(self) -> TensorMeta:
        """Describe a new tensor with the same strides."""
        return self._replace(offset=0, is_conj=False, is_neg=False)

    def tiny(self, device: torch.device | None = None) -> Tensor:
        """Make a one with as many dims, which is all that the choice of an overload looks at."""
        return torch.ones([1] * len(self.shape), dtype=self.dtype, device=device or self.device)

    def example(self) -> Tensor:
        """Make a tensor of this geometry, filled with zeros."""
        size = self.offset + extent(self.shape, self.stride)
        memory = torch.zeros(size, dtype=self.dtype, device=self.device)
        return memory.as_strided(self.shape, self.stride, self.offset)


@functools.lru_cache(maxsize=1024)
def _steps(shape: tuple[int, ...], stride: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(step for size, step in zip(shape, stride, strict=True) if size > 1)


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


def copy_over(target: Tensor, source: Tensor) -> None:
    """As `copy_`, which refuses an expanded target. The source must repeat as the target does."""
    for dim, stride in enumerate(target.stride()):
        if not stride and target.numel():
            target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
    target.copy_(source)


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """Take half precision to single, in which torch's kernels compute and add up."""
    return torch.promote_types(dtype, torch.float32)


def widened(x: Tensor) -> Tensor:
    return x.to(wide_dtype(x.dtype))
