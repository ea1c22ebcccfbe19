"""Reading a call as an operation on lazy values."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from layerstack.core.shape_dtype import wide_dtype
from layerstack.graphs.graph import Memory, call_of, is_tensor, meta_of, op_in, operands
from layerstack.passes.builder import Builder
from layerstack.passes.factored import gradients, values
from layerstack.passes.factored.terms import Unfactorable
from layerstack.passes.factored.values import Lazy, filled, is_smaller
from layerstack.passes.rewriting import calls
from layerstack.passes.sizes import UnknownSize, is_static

aten = torch.ops.aten
# Products with fewer elements cost less than the calls that would stand in for them.
MIN_ELEMENTS = 1 << 12
_REAL = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Reading:
    """One call's value in terms of factors."""

    value: Lazy

    def __init__(self, node: Node, compact: Mapping[Node, Lazy], memory: Memory) -> None:
        self.node, self.shape, self.build = node, meta_of(node).shape, Builder(node)
        # The operands that `value` does without, since it has their factors.
        self.opened: dict[Node, None] = {}
        # Whether the call gives the square root of `value`.
        self.is_root = False
        self._compact, self._memory = compact, memory
        self._snapshots: dict[Node, Node] = {}

    def tensor(self, operand: Node) -> Node:
        """Return an operand as it is now, whatever is written to it later."""
        if self._memory.is_stable(operand):
            return operand
        if operand not in self._snapshots:
            self._snapshots[operand] = self.build.copy(operand)
        return self._snapshots[operand]

    def lazy(self, operand: Any) -> Lazy:
        if not isinstance(operand, Node):
            return filled(operand)
        dtype = meta_of(self.node).dtype
        if (
            torch.promote_types(meta_of(operand).dtype, dtype) is not dtype
            and meta_of(operand).shape
        ):
            raise Unfactorable  # The call rounds its operand.
        if operand not in self._compact:
            return values.whole(self.tensor(operand))
        self.opened[operand] = None
        return self._compact[operand]


def read(node: Node, compact: Mapping[Node, Lazy], memory: Memory) -> Reading | None:
    """Read a call that starts a large product, or that takes one of the `compact` values."""
    call = call_of(node)
    rule = _RULES.get(call.target)
    if rule is None or not is_tensor(node) or not _is_supported(node, call):
        return None
    if not any(source in compact for source in call.all_input_nodes) and not _expands(node, call):
        return None
    op, reading = op_in(call), Reading(node, compact, memory)
    assert op is not None
    named = operands(call)
    try:
        reading.value = rule(reading, *(named[name] for name in op.parameters))
    except (Unfactorable, UnknownSize):
        return None
    return reading


def _is_supported(node: Node, call: Node) -> bool:
    result = meta_of(node)
    if result.dtype not in _REAL or not all(map(is_tensor, call.all_input_nodes)):
        return False
    return all(
        0 not in tensor.shape
        and tensor.device == result.device
        and not (tensor.lazy or tensor.dtype.is_complex)
        for tensor in (result, *map(meta_of, call.all_input_nodes))
    )


def _expands(node: Node, call: Node) -> bool:
    if meta_of(node).numel < MIN_ELEMENTS or not calls(call, *_SOURCES):
        return False
    if call.target is aten.convolution_backward.default:  # Its weight is only a shape.
        wanted = list(operands(call)["output_mask"])
        return wanted == [False, True, False] and node.args == (call, 1)
    return is_smaller(call.all_input_nodes, meta_of(node).numel)


# Moving elements


def _reshaped(r: Reading, x: Node, *options: Any) -> Lazy:
    return values.reshape(r.lazy(x), r.shape)


def _detached(r: Reading, x: Node) -> Lazy:
    return values.map_factors(r.lazy(x), r.build.detach)


def _permuted(r: Reading, x: Node, order: list[int]) -> Lazy:
    rank = len(r.shape)
    return values.einsum(r.build, [dim % rank for dim in order], (r.lazy(x), range(rank)))


def _transposed(r: Reading, x: Node, first: int = 0, second: int = -1) -> Lazy:
    order = list(range(len(r.shape)))
    order[first], order[second] = order[second], order[first]
    return _permuted(r, x, order)


def _sliced(r: Reading, x: Node, dim: int, start: int | None, end: int | None, step: int) -> Lazy:
    if step != 1:
        raise Unfactorable
    if r.shape == meta_of(x).shape:
        return r.lazy(x)
    dim %= len(r.shape)
    start, end, _ = slice(start, end).indices(meta_of(x).shape[dim])
    return values.narrow(r.build, r.lazy(x), dim, start, end)


def _selected(r: Reading, x: Node, dim: int, index: int) -> Lazy:
    shape = meta_of(x).shape
    if not is_static(index):
        raise Unfactorable
    dim, index = dim % len(shape), index if index >= 0 else index + shape[dim]
    return values.reshape(values.narrow(r.build, r.lazy(x), dim, index, index + 1), r.shape)


def _expanded(r: Reading, x: Node, *options: Any) -> Lazy:
    return _spread(r, r.lazy(x))


def _spread(r: Reading, value: Lazy, scale: float = 1) -> Lazy:
    """Scale a value, and broadcast it to the shape of the result."""
    if scale == 1 and value.shape == r.shape:
        return value
    return values.product(r.build, value, filled(scale, r.shape))


def _joined(r: Reading, parts: list[Node], dim: int) -> Lazy:
    lazy = [r.lazy(part) for part in parts]
    if len(lazy) == 1:
        return lazy[0]
    if any(values.depth(part) >= values.MAX_DEPTH for part in lazy):
        raise Unfactorable
    return values.join(lazy, dim % len(r.shape))


# Arithmetic


def _product(r: Reading, x: Any, y: Any) -> Lazy:
    return values.product(r.build, r.lazy(x), r.lazy(y))


def _quotient(r: Reading, x: Any, y: Any) -> Lazy:
    if not isinstance(y, Node):
        if y == 0:
            raise Unfactorable
        return _product(r, x, 1 / y)
    if meta_of(y).numel == meta_of(r.node).numel:
        raise Unfactorable
    divisor = r.build.cast(r.tensor(y), wide_dtype(meta_of(r.node).dtype))
    inverse = r.build.pointwise(aten.reciprocal.default, divisor)
    return values.product(r.build, r.lazy(x), values.whole(inverse))


def _power(r: Reading, x: Node, exponent: Any) -> Lazy:
    if exponent != 2:
        raise Unfactorable
    return _product(r, x, x)


def _sum(sign: int) -> Callable[..., Lazy]:
    def rule(r: Reading, x: Any, y: Any, alpha: Any) -> Lazy:
        return values.add(r.build, _spread(r, r.lazy(x)), _spread(r, r.lazy(y), sign * alpha))

    return rule


def _matmul(r: Reading, x: Node, y: Node) -> Lazy:
    ranks = len(meta_of(x).shape), len(meta_of(y).shape)
    rows, columns = ["row"][: ranks[0] - 1], ["column"][: ranks[1] - 1]
    left, right, stack = (range(2 - rank, 0) for rank in (*ranks, max(ranks)))
    return values.einsum(
        r.build,
        [*stack, *rows, *columns],
        (r.lazy(x), [*left, *rows, "inner"]),
        (r.lazy(y), [*right, "inner", *columns]),
    )


def _linear(r: Reading, x: Node, weight: Node, bias: Node | None) -> Lazy:
    stack, outputs = range(len(meta_of(x).shape) - 1), ["output"][: len(meta_of(weight).shape) - 1]
    factors = (r.lazy(x), [*stack, "input"]), (r.lazy(weight), [*outputs, "input"])
    product = values.einsum(r.build, [*stack, *outputs], *factors)
    return product if bias is None else values.add(r.build, product, _spread(r, r.lazy(bias)))


def _added_matmul(r: Reading, term: Node, x: Node, y: Node, beta: Any, alpha: Any) -> Lazy:
    if beta == 0 or alpha == 0:  # The kernels do not read what they scale by zero.
        raise Unfactorable
    return values.add(r.build, _spread(r, r.lazy(term), beta), _spread(r, _matmul(r, x, y), alpha))


# Reductions


def _reduced(r: Reading, dims: list[int] | None, *factors: Lazy) -> Lazy:
    every = range(len(factors[0].shape))
    summed = {dim % len(every) for dim in dims} if dims else every
    kept = [dim for dim in every if dim not in summed]
    return values.reshape(values.einsum(r.build, kept, *((f, every) for f in factors)), r.shape)


def _total(r: Reading, x: Node, *options: Any) -> Lazy:
    return _reduced(r, operands(r.node).get("dim"), r.lazy(x))


def _mean(r: Reading, x: Node, *options: Any) -> Lazy:
    return _spread(r, _total(r, x), math.prod(r.shape) / meta_of(x).numel)


def _norm(r: Reading, x: Node, order: Any, dims: list[int] | None, *options: Any) -> Lazy:
    if order != 2:
        raise Unfactorable
    r.is_root = True
    return _reduced(r, dims, r.lazy(x), r.lazy(x))


# Fused gradients


def _embedding(r: Reading, grad: Node, tokens: Node, *options: Any) -> Lazy:
    return gradients.embedding_gradient(r.build, r.tensor(grad), r.tensor(tokens), *options)


def _convolution(r: Reading, grad: Node, x: Node, *rest: Any) -> Lazy:
    call = r.node.all_input_nodes[0]
    if not _expands(r.node, call):
        raise Unfactorable
    options = operands(call)
    return gradients.convolution_gradient(r.build, r.shape, r.tensor(grad), r.tensor(x), options)


# Each takes the call's arguments, in the order of its schema. These can start a product.
_SOURCES: dict[Any, Callable[..., Lazy]] = {
    aten.mul.Tensor: _product,
    **dict.fromkeys((aten.mm.default, aten.bmm.default, aten.matmul.default), _matmul),
    aten.embedding_dense_backward.default: _embedding,
    aten.convolution_backward.default: _convolution,
}
_RULES: dict[Any, Callable[..., Lazy]] = {
    **_SOURCES,
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default, aten.alias.default), _reshaped),
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), _reshaped),
    **dict.fromkeys((aten.unsqueeze.default, aten.clone.default, aten._to_copy.default), _reshaped),
    **dict.fromkeys((aten.t.default, aten.transpose.int), _transposed),
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), _total),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), _mean),
    **dict.fromkeys((aten.mv.default, aten.dot.default), _matmul),
    **dict.fromkeys((aten.addmm.default, aten.addmv.default, aten.baddbmm.default), _added_matmul),
    aten.detach.default: _detached,
    aten.permute.default: _permuted,
    aten.slice.Tensor: _sliced,
    aten.select.int: _selected,
    aten.expand.default: _expanded,
    aten.cat.default: _joined,
    aten.neg.default: lambda r, x: _product(r, x, -1),
    aten.div.Tensor: _quotient,
    aten.pow.Tensor_Scalar: _power,
    aten.add.Tensor: _sum(+1),
    aten.sub.Tensor: _sum(-1),
    aten.linear.default: _linear,
    aten.linalg_vector_norm.default: _norm,
}
