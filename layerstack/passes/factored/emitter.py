"""Adding calls to a graph without running them: most are only priced, and then dropped."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import Node

from layerstack.graphs.graph import Builder, TensorMeta, info
from layerstack.passes.factored.sizes import divides
from layerstack.passes.rewriting import (
    broadcast_shape,
    contiguous,
    is_contiguous,
    is_row_major,
    permuted,
)

aten = torch.ops.aten


class Emitter:
    """Adds calls just before `anchor`, each only once."""

    def __init__(self, anchor: Node) -> None:
        self.build = Builder(anchor)
        self._made: dict[Hashable, Node] = {}

    def _add(self, result: TensorMeta, overload: Any, *args: Any, **kwargs: Any) -> Node:
        key = overload, args, *kwargs.items()
        if key not in self._made:
            self._made[key] = self.build.known(result, overload, *args, **kwargs)
        return self._made[key]

    def has_made(self, node: Node) -> bool:
        return node in self._made.values()

    def call(self, shape: Sequence[int], overload: Any, *args: Any, **kwargs: Any) -> Node:
        """Add a call with a contiguous result, of its first tensor's dtype unless one is given."""
        operands = [x for arg in args for x in (arg if isinstance(arg, tuple) else [arg])]
        tensors = [info(x) for x in operands if isinstance(x, Node)]
        dtype = kwargs.get("dtype", tensors[0].dtype)
        tracked = dtype.is_floating_point and any(tensor.requires_grad for tensor in tensors)
        result = tensors[0]._replace(shape=tuple(shape), dtype=dtype, requires_grad=tracked)
        return self._add(contiguous(result), overload, *args, **kwargs)

    def pointwise(self, overload: Any, *args: Any, **kwargs: Any) -> Node:
        args = tuple(map(self._row_major, args))
        return self.call(broadcast_shape(*args), overload, *args, **kwargs)

    def compare(self, overload: Any, *args: Any) -> Node:
        node = self.pointwise(overload, *args)
        node.meta["info"] = info(node)._replace(dtype=torch.bool, requires_grad=False)
        return node

    def _row_major(self, x: Any) -> Any:
        """The result of a pointwise call on such operands is contiguous."""
        return self.copy(x) if isinstance(x, Node) and not is_row_major(info(x)) else x

    def copy(self, x: Node) -> Node:
        layout = torch.contiguous_format
        return self.call(info(x).shape, aten.clone.default, x, memory_format=layout)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        if info(x).dtype is dtype:
            return x
        layout = torch.contiguous_format
        return self.call(info(x).shape, aten._to_copy.default, x, dtype=dtype, memory_format=layout)

    def detach(self, x: Node) -> Node:
        if not info(x).requires_grad:
            return x
        return self._add(info(x)._replace(requires_grad=False), aten.detach.default, x)

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        was, shape = info(x), tuple(shape)
        if was.shape == shape:
            return x
        if is_contiguous(was) or not was.numel:
            stride = contiguous(was._replace(shape=shape)).stride
        elif (found := _view_strides(was, shape)) is not None:
            stride = found
        else:
            return self.reshape(self.copy(x), shape)
        return self._add(was._replace(shape=shape, stride=stride), aten.view.default, x, shape)

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        if list(order) == sorted(order):
            return x
        return self._add(permuted(info(x), order), aten.permute.default, x, (*order,))

    def expand(self, x: Node, shape: Sequence[int]) -> Node:
        """Broadcast a tensor that has as many dims as `shape`."""
        was, shape = info(x), tuple(shape)
        if was.shape == shape:
            return x
        dims = zip(was.shape, shape, was.stride, strict=True)
        stride = tuple(step if old == new else 0 for old, new, step in dims)
        return self._add(was._replace(shape=shape, stride=stride), aten.expand.default, x, shape)

    def narrow(self, x: Node, dim: int, start: int, end: int, step: int = 1) -> Node:
        was, length = info(x), end - start if step == 1 else len(range(start, end, step))
        if length == was.shape[dim]:
            return x
        result = _with_dim(was, dim, length, step)
        result = result._replace(offset=was.offset + start * was.stride[dim])
        return self._add(result, aten.slice.Tensor, x, dim, start, end, step)

    def unfold(self, x: Node, dim: int, span: int, step: int) -> Node:
        was = info(x)
        result = _with_dim(was, dim, (was.shape[dim] - span) // step + 1, step)
        shape, stride = (*result.shape, span), (*result.stride, was.stride[dim])
        result = result._replace(shape=shape, stride=stride)
        return self._add(result, aten.unfold.default, x, dim, span, step)


def _with_dim(tensor: TensorMeta, dim: int, length: int, step: int) -> TensorMeta:
    """Describe a view that has `length` of the elements along a dim, `step` apart."""
    shape, stride = list(tensor.shape), list(tensor.stride)
    shape[dim], stride[dim] = length, stride[dim] * step
    return tensor._replace(shape=tuple(shape), stride=tuple(stride))


def _view_strides(tensor: TensorMeta, shape: tuple[int, ...]) -> tuple[int, ...] | None:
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
