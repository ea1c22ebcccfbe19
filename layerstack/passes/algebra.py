"""Zero tangents, identity bases and the other operands that leave an op nothing to do.

A derivative formula multiplies by ones and adds zeros freely. A zero is dropped only there, and
only if it is structural (see `core.structural`). Any other keeps `0 * inf` a NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from layerstack.core.ops import Args, Op
from layerstack.graphs.graph import is_tensor, meta_of, op_in, operands
from layerstack.passes.builder import Builder
from layerstack.passes.constants import fold, is_structural
from layerstack.passes.layouts import all_row_major, broadcast_shape, contiguous
from layerstack.passes.rewriting import Sweep, calls, is_uniform
from layerstack.passes.sizes import is_static
from layerstack.rules.op_algebra import linear_groups

aten = torch.ops.aten
_NUMBERS = (bool, int, float, complex)
_WITH_TENSOR = {
    aten.add.Scalar: aten.add.Tensor,
    aten.sub.Scalar: aten.sub.Tensor,
    aten.mul.Scalar: aten.mul.Tensor,
    aten.div.Scalar: aten.div.Tensor,
}
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}


def simplify_algebra(graph: Graph) -> None:
    spell_with_tensors(graph)
    Sweep(graph).apply(_simplified)


def spell_with_tensors(graph: Graph) -> None:
    """Have arithmetic with a number use the overload that other passes look for."""
    for with_number, with_tensor in _WITH_TENSOR.items():
        for node in graph.find_nodes(op="call_function", target=with_number):
            node.target = with_tensor


def _simplified(sweep: Sweep, build: Builder, node: Node) -> Node | None:
    op = op_in(node)
    assert op is not None
    if folded := fold(build, node):
        return folded[node]
    if op.is_view and (fill := fill_of(node.args[0])) is not None and is_uniform(node):
        node.meta["fill"] = None if meta_of(node).lazy or meta_of(node).dtype.is_complex else fill
    if not meta_of(node).numel or not is_uniform(node) or meta_of(node).dtype is torch.bool:
        return None
    if op.is_pure and _is_derivative(node) and _is_linear_in_zeros(op, node.args):
        zeros = _filled(build, node, 0)
        if zeros is not None:
            zeros.meta["structural"] = True
        return zeros
    rule = _RULES.get(node.target)
    named = operands(node) if rule else {}
    better = rule(build, node, *(named[name] for name in op.parameters)) if rule else None
    if better is not None and sweep.is_differentiable and not _is_new(better, build):
        return None  # Autograd would save memory that the caller may go on to write.
    return better


def _is_linear_in_zeros(op: Op, args: Args) -> bool:
    groups = linear_groups(op)
    return any(all(i < len(args) and _is_absent(args[i]) for i in group) for group in groups)


def _is_absent(value: Any) -> bool:
    """Whether an operand is a zero that stands for "no dependence"."""
    return is_tensor(value) and is_structural(value) and fill_of(value) == 0


def _is_new(node: Node, build: Builder) -> bool:
    op = op_in(node)
    return node.op == "get_attr" or (node is build.anchor.prev and not (op and op.is_view))


def fill_of(value: Any) -> Any:
    """Return the number that every element of an operand is, if there is one. It must be stable."""
    if not is_tensor(value):
        return value if isinstance(value, _NUMBERS) else None
    if "fill" not in value.meta:
        value.meta["fill"] = _find_fill(value)
    return value.meta["fill"]


def _find_fill(node: Node) -> Any:
    if node.op == "get_attr":
        constant = node.meta["constant"]
        if constant.is_meta or not constant.numel():
            return None
        first = constant[(0,) * constant.ndim]
        return first.item() if (constant == first).all() else None
    op = op_in(node)
    if op is not None and op.name in ("full", "full_like", "new_full"):
        if not is_static(operands(node)["fill_value"]):
            return None
        return torch.full(
            (), operands(node)["fill_value"], dtype=meta_of(node).dtype, device="cpu"
        ).item()
    return _FILLS.get(op.name) if op else None


def _filled(build: Builder, node: Node, fill: int) -> Node | None:
    result = meta_of(node)
    if result.requires_grad:  # Its operands are owed a gradient, if only of zeros.
        return None
    options = {"dtype": result.dtype, "device": result.device}
    return build.known(contiguous(result), aten.full.default, result.shape, fill, **options)


def _as_result(build: Builder, node: Node, operand: Any) -> Node | None:
    """Return an operand, broadcast to the shape of the result."""
    return build.expand(operand, meta_of(node).shape) if isinstance(operand, Node) else None


def _rewritten(build: Builder, node: Node, overload: Any, *args: Any) -> Node | None:
    """Return another pointwise call, if it has the shape and the layout of this one."""
    if broadcast_shape(*args) != meta_of(node).shape:
        return None
    same_layout = all(meta_of(a).steps == meta_of(node).steps for a in args if is_tensor(a))
    if not same_layout and not all_row_major(node):
        return None
    return build.known(meta_of(node), overload, *args)


def _is_derivative(node: Node) -> bool:
    return bool(node.meta.get("derivative"))


def _negated(value: Any) -> Node | None:
    """Return `x` if `value` is `-x`, and `x` is laid out alike and keeps its value."""
    if not calls(value, aten.neg.default) or not value.meta.get("pure"):
        return None
    source: Node = value.args[0]
    return source if meta_of(source).steps == meta_of(value).steps else None


def _product(build: Builder, node: Node, x: Any, y: Any) -> Node | None:
    for factor, other in ((x, y), (y, x)):
        fill = fill_of(factor)
        if fill is None or meta_of(node).dtype.is_complex or not is_tensor(other):
            continue
        if fill == 0:  # A fill does not tell the sign of a zero.
            continue
        if fill == 1:
            return _as_result(build, node, other)
        if (positive := _negated(other)) is not None:
            return _rewritten(build, node, aten.mul.Tensor, positive, -fill)
        if fill == -1:
            return _rewritten(build, node, aten.neg.default, other)
        if is_tensor(factor):
            return _rewritten(build, node, aten.mul.Tensor, other, fill)
    return None


def _quotient(build: Builder, node: Node, x: Any, y: Any) -> Node | None:
    return _as_result(build, node, x) if fill_of(y) == 1 else None


def _sum(sign: int) -> Callable[..., Node | None]:
    """The rule for `x + sign * y`."""
    opposite = aten.sub.Tensor if sign > 0 else aten.add.Tensor

    def rule(build: Builder, node: Node, x: Any, y: Any, alpha: Any) -> Node | None:
        if alpha != 1:
            return None
        if _is_derivative(node):  # Elsewhere, adding zero must turn -0.0 into 0.0.
            if _is_absent(y):
                return _as_result(build, node, x)
            if _is_absent(x) and is_tensor(y):
                negative = aten.neg.default
                return (
                    _as_result(build, node, y) if sign > 0 else _rewritten(build, node, negative, y)
                )
        if (positive := _negated(y)) is not None:
            return _rewritten(build, node, opposite, x, positive)
        if sign > 0 and (positive := _negated(x)) is not None:
            return _rewritten(build, node, opposite, y, positive) if is_tensor(y) else None
        return None

    return rule


def _negation(build: Builder, node: Node, x: Node) -> Node | None:
    node.meta["pure"] = True
    return _negated(x)


def _power(build: Builder, node: Node, x: Node, exponent: Any) -> Node | None:
    if exponent == 2 and calls(x, aten.abs.default) and x.meta.get("pure"):
        return _rewritten(build, node, node.target, x.args[0], exponent)
    return x if exponent == 1 else _filled(build, node, 1) if exponent == 0 else None


def _magnitude(build: Builder, node: Node, x: Node) -> None:
    # A square can do without it, but for autograd: the second derivatives at zero differ.
    node.meta["pure"] = not meta_of(node).requires_grad and meta_of(x).steps == meta_of(node).steps


def _copy(build: Builder, node: Node, x: Node, *options: Any) -> Node | None:
    return None if operands(node).get("pin_memory") else x


def _matrix_product(build: Builder, node: Node, x: Node, y: Node) -> Node | None:
    if not _is_derivative(node):
        return None
    other = y if _is_identity(x) else x if _is_identity(y) else None
    if other is None:
        return None
    return build.known(
        meta_of(node), aten.clone.default, other, memory_format=torch.contiguous_format
    )


def _is_identity(node: Node) -> bool:
    shape = meta_of(node).shape
    if shape[-1] != shape[-2] or not is_structural(node):
        return False
    if node.op != "get_attr":
        return calls(node, aten.eye.default, aten.eye.m)
    value = node.meta["constant"]
    identity = torch.eye(shape[-1], dtype=value.dtype, device=value.device)
    return not value.is_meta and bool((value == identity).all())


def _total(build: Builder, node: Node, x: Node, *options: Any) -> Node | None:
    """A sum over dims of size 1, as a broadcast operand's gradient often is."""
    if meta_of(x).numel != meta_of(node).numel:
        return None
    return build.reshape(x, meta_of(node).shape)


# Each takes the call's arguments, in the order of its schema.
_RULES: dict[Any, Callable[..., Node | None]] = {
    aten.mul.Tensor: _product,
    aten.div.Tensor: _quotient,
    aten.add.Tensor: _sum(+1),
    aten.sub.Tensor: _sum(-1),
    aten.neg.default: _negation,
    aten.abs.default: _magnitude,
    aten.pow.Tensor_Scalar: _power,
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.mm.default: _matrix_product,
    aten.bmm.default: _matrix_product,
    aten.sum.dim_IntList: _total,
}
