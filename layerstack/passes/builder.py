"""Adding calls to a graph. None is run: the builder works out each result's `TensorMeta`."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from layerstack.core.ops import op_of
from layerstack.core.shape_dtype import TensorMeta
from layerstack.graphs.graph import add_call, add_constant, line_of, meta_of
from layerstack.passes.layouts import (
    broadcast_shape,
    contiguous,
    is_contiguous,
    is_row_major,
    view_strides,
    with_dim,
)

aten = torch.ops.aten


class Builder:
    """Adds calls that each return one tensor, just before `anchor` and with the anchor's line."""

    def __init__(self, anchor: Node) -> None:
        self.anchor, self.graph = anchor, anchor.graph
        self._made: dict[Hashable, Node] = {}

    def known(self, result: TensorMeta, overload: Any, *args: Any, **kwargs: Any) -> Node:
        """Add a call whose result's `TensorMeta` the caller knows."""
        with self.graph.inserting_before(self.anchor):
            node = add_call(self.graph, overload, args, kwargs, line_of(self.anchor))
        op, inherited = op_of(overload), self.anchor.meta.keys() & {"derivative", "modules"}
        node.meta.update({key: self.anchor.meta[key] for key in inherited}, tensor=result)
        if op.is_view or any(op.returned_parameters):
            node.meta["aliases"] = 0
        return node

    def first(self, result: TensorMeta, overload: Any, *args: Any) -> Node:
        """Add a call with several results, and return the first."""
        with self.graph.inserting_before(self.anchor):
            call = add_call(self.graph, overload, args, None, line_of(self.anchor))
            part = add_call(self.graph, operator.getitem, (call, 0), None, line_of(self.anchor))
        part.meta["tensor"] = result
        return part

    def constant(self, value: Tensor) -> Node:
        with self.graph.inserting_before(self.anchor):
            return add_constant(self.graph, value, line_of(self.anchor))

    def _add(self, result: TensorMeta, overload: Any, *args: Any, **kwargs: Any) -> Node:
        """Add a call, unless this builder has already added the same one."""
        key = overload, args, *kwargs.items()
        if key not in self._made:
            self._made[key] = self.known(result, overload, *args, **kwargs)
        return self._made[key]

    def has_made(self, node: Node) -> bool:
        return node in self._made.values()

    def call(self, shape: Sequence[int], overload: Any, *args: Any, **kwargs: Any) -> Node:
        """Add a call with a contiguous result, of its first tensor's dtype unless one is given."""
        operands = [x for arg in args for x in (arg if isinstance(arg, tuple) else [arg])]
        tensors = [meta_of(x) for x in operands if isinstance(x, Node)]
        dtype = kwargs.get("dtype", tensors[0].dtype)
        tracked = dtype.is_floating_point and any(tensor.requires_grad for tensor in tensors)
        result = tensors[0]._replace(shape=tuple(shape), dtype=dtype, requires_grad=tracked)
        return self._add(contiguous(result), overload, *args, **kwargs)

    def pointwise(self, overload: Any, *args: Any, **kwargs: Any) -> Node:
        args = tuple(map(self._row_major, args))
        return self.call(broadcast_shape(*args), overload, *args, **kwargs)

    def count(self, size: int, like: Node) -> Node:
        """Add the numbers below `size`, with the dtype and the device of another tensor."""
        result = contiguous(meta_of(like)._replace(shape=(size,)))
        return self._add(
            result, aten.arange.default, size, dtype=result.dtype, device=result.device
        )

    def compare(self, overload: Any, *args: Any) -> Node:
        node = self.pointwise(overload, *args)
        node.meta["tensor"] = meta_of(node)._replace(dtype=torch.bool, requires_grad=False)
        return node

    def _row_major(self, x: Any) -> Any:
        """The result of a pointwise call on such operands is contiguous."""
        return self.copy(x) if isinstance(x, Node) and not is_row_major(meta_of(x)) else x

    def copy(self, x: Node) -> Node:
        layout = torch.contiguous_format
        return self.call(meta_of(x).shape, aten.clone.default, x, memory_format=layout)

    def copy_as(self, x: Node, wanted: TensorMeta) -> Node:
        """Copy a tensor to new memory with the strides of `wanted`, less any gaps."""
        dims = range(len(wanted.shape))
        order = sorted(dims, key=wanted.stride.__getitem__, reverse=True)
        if 0 in wanted.steps:
            return self.copy(x)
        return self.permute(self.copy(self.permute(x, order)), [order.index(dim) for dim in dims])

    def strided_copy(self, x: Node, wanted: TensorMeta) -> Node:
        """Copy a tensor to new memory with just the strides of `wanted`."""
        blank = self.known(wanted, aten.new_empty_strided.default, x, wanted.shape, wanted.stride)
        return self.known(wanted, aten.copy_.default, blank, x)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        if meta_of(x).dtype is dtype:
            return x
        layout = torch.contiguous_format
        return self.call(
            meta_of(x).shape, aten._to_copy.default, x, dtype=dtype, memory_format=layout
        )

    def detach(self, x: Node) -> Node:
        if not meta_of(x).requires_grad:
            return x
        return self._add(meta_of(x)._replace(requires_grad=False), aten.detach.default, x)

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        was, shape = meta_of(x), tuple(shape)
        if was.shape == shape:
            return x
        if is_contiguous(was) or not was.numel:
            stride = contiguous(was._replace(shape=shape)).stride
        elif (found := view_strides(was, shape)) is not None:
            stride = found
        else:
            return self.reshape(self.copy(x), shape)
        return self._add(was._replace(shape=shape, stride=stride), aten.view.default, x, shape)

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        if list(order) == sorted(order):
            return x
        was = meta_of(x)
        shape, stride = tuple(was.shape[d] for d in order), tuple(was.stride[d] for d in order)
        result = was._replace(shape=shape, stride=stride)
        if len(order) == 2:  # It is quicker to call.
            return self._add(result, aten.t.default, x)
        return self._add(result, aten.permute.default, x, (*order,))

    def expand(self, x: Node, shape: Sequence[int]) -> Node:
        was, shape = meta_of(x), tuple(shape)
        if was.shape == shape:
            return x
        added = len(shape) - len(was.shape)
        dims = zip(was.shape, shape[added:], was.stride, strict=True)
        stride = (0,) * added + tuple(step if old == new else 0 for old, new, step in dims)
        return self._add(was._replace(shape=shape, stride=stride), aten.expand.default, x, shape)

    def narrow(self, x: Node, dim: int, start: int, end: int, step: int = 1) -> Node:
        was, length = meta_of(x), end - start if step == 1 else len(range(start, end, step))
        if length == was.shape[dim]:
            return x
        result = with_dim(was, dim, length, step)
        result = result._replace(offset=was.offset + start * was.stride[dim])
        return self._add(result, aten.slice.Tensor, x, dim, start, end, step)

    def unfold(self, x: Node, dim: int, span: int, step: int) -> Node:
        was = meta_of(x)
        result = with_dim(was, dim, (was.shape[dim] - span) // step + 1, step)
        shape, stride = (*result.shape, span), (*result.stride, was.stride[dim])
        result = result._replace(shape=shape, stride=stride)
        return self._add(result, aten.unfold.default, x, dim, span, step)
