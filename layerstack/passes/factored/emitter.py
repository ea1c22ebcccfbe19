"""Adding calls to a graph without running them: most are only priced, and then dropped."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import Node

from layerstack.graphs.graph import Builder, TensorMeta, info
from layerstack.passes.rewriting import broadcast_shape, contiguous, is_contiguous, is_row_major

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
        if is_contiguous(was):
            stride = contiguous(was._replace(shape=shape)).stride
        elif (found := _view_strides(was, shape)) is not None:
            stride = found
        else:
            return self.reshape(self.copy(x), shape)
        return self._add(was._replace(shape=shape, stride=stride), aten.view.default, x, shape)

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        if list(order) == sorted(order):
            return x
        was = info(x)
        shape, stride = tuple(was.shape[d] for d in order), tuple(was.stride[d] for d in order)
        return self._add(
            was._replace(shape=shape, stride=stride), aten.permute.default, x, (*order,)
        )

    def expand(self, x: Node, shape: Sequence[int]) -> Node:
        return x if info(x).shape == tuple(shape) else self.build(aten.expand.default, x, shape)

    def narrow(self, x: Node, dim: int, start: int, end: int, step: int = 1) -> Node:
        if math.ceil((end - start) / step) == info(x).shape[dim]:
            return x
        return self.build(aten.slice.Tensor, x, dim, start, end, step)


def _view_strides(tensor: TensorMeta, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    try:
        return tensor.example("meta").view(shape).stride()
    except RuntimeError:
        return None
