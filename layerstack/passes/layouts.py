"""Shapes and strides, worked out without making a tensor."""

from __future__ import annotations

import functools
import operator
from typing import Any

from torch.fx import Node

from layerstack.core.shape_dtype import TensorMeta
from layerstack.graphs.graph import is_tensor, meta_of
from layerstack.passes.sizes import divides

# From this many elements on, a pass over memory costs more than a few calls from Python.
LARGE = 1 << 14


@functools.lru_cache(maxsize=1024)
def is_row_major(tensor: TensorMeta) -> bool:
    """Whether the dims lie in memory in their own order, gaps and broadcasting aside."""
    steps = [step for step in tensor.steps if step]
    return all(map(operator.gt, steps, steps[1:]))


def all_row_major(node: Node) -> bool:
    """Whether a pointwise call has a contiguous result for any operands that are row major."""
    sources = node.all_input_nodes
    return is_contiguous(meta_of(node)) and all(
        is_tensor(n) and is_row_major(meta_of(n)) for n in sources
    )


@functools.lru_cache(maxsize=1024)
def is_contiguous(tensor: TensorMeta) -> bool:
    return tensor.steps == contiguous(tensor).steps


def has_two_formats(tensor: TensorMeta) -> bool:
    """With one channel or one pixel, only the strides of size-1 dims tell the memory format."""
    return len(tensor.shape) in (4, 5) and (tensor.shape[1] == 1 or max(tensor.shape[2:]) == 1)


def contiguous(tensor: TensorMeta) -> TensorMeta:
    """Describe a new contiguous tensor of the same shape and kind."""
    stride, step = [], 1
    for size in reversed(tensor.shape):
        stride.append(step)
        step *= max(size, 1)
    return tensor._replace(stride=tuple(reversed(stride)), offset=0, is_conj=False, is_neg=False)


def broadcast_shape(*operands: Any) -> tuple[int, ...]:
    """Return the shape of a pointwise result. Torch's own function imports the compiler."""
    shapes = [meta_of(operand).shape for operand in operands if is_tensor(operand)]
    rank = max(map(len, shapes), default=0)
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(0 if 0 in sizes else max(sizes) for sizes in zip(*padded, strict=True))


def with_dim(tensor: TensorMeta, dim: int, length: int, step: int) -> TensorMeta:
    """Describe a view that has `length` of the elements along a dim, `step` apart."""
    shape, stride = list(tensor.shape), list(tensor.stride)
    shape[dim], stride[dim] = length, stride[dim] * step
    return tensor._replace(shape=tuple(shape), stride=tuple(stride))


def view_strides(tensor: TensorMeta, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the strides of a view of another shape, if there is such a view."""
    # The count and the step of each run of evenly spaced elements, innermost last.
    runs: list[tuple[int, int]] = []
    for size, step in zip(tensor.shape, tensor.stride, strict=True):
        if size != 1:
            outer = runs.pop()[0] if runs and runs[-1][1] == size * step else 1
            runs.append((outer * size, step))
    strides, (count, step) = [], runs.pop()
    for size in reversed(shape):
        if count == 1 and size != 1:
            count, step = runs.pop()
        if not divides(size, count):
            return None
        strides.append(step)
        count, step = count // size, step * size
    return tuple(reversed(strides))
