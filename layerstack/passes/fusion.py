"""Fewer and cheaper calls, for when each op is a call from Python."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Graph, Node

from layerstack.core.shape_dtype import TensorMeta
from layerstack.graphs.graph import is_tensor, meta_of, op_in
from layerstack.passes.builder import Builder
from layerstack.passes.layouts import LARGE, all_row_major, is_contiguous, is_row_major
from layerstack.passes.rewriting import Sweep, calls, is_uniform

aten = torch.ops.aten
# Narrower types compute with a Python number in more precision than a tensor of theirs holds.
_WIDE = (torch.float32, torch.float64)
_WITH_TERM: dict[Any, Any] = {
    aten.mm.default: aten.addmm.default,
    aten.bmm.default: aten.baddbmm.default,
}
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def fuse_sums(graph: Graph) -> None:
    """Compute `x + -y`, `x + c * y`, `x + y * z` and `x + y @ z` in one call each."""
    # A fused sum is rounded in another way, which a wider result would show.
    results = {
        meta_of(node).dtype for node in filter(is_tensor, graph.output_node().all_input_nodes)
    }
    dtypes = _WIDE[1:] if results & {torch.float64, torch.complex128} else _WIDE
    rule = functools.partial(_fused, dtypes)
    Sweep(graph).apply(rule, aten.pow.Tensor_Scalar, aten.add.Tensor, aten.sub.Tensor)


def _fused(dtypes: Any, sweep: Sweep, build: Builder, node: Node) -> Node | None:
    if meta_of(node).dtype not in dtypes or node.kwargs or not is_uniform(node):
        return None
    if calls(node, aten.pow.Tensor_Scalar) and node.args[1] == 2 and not sweep.is_differentiable:
        return build.known(meta_of(node), aten.mul.Tensor, node.args[0], node.args[0])
    if not calls(node, aten.add.Tensor, aten.sub.Tensor):
        return None
    x, y = node.args
    sign = 1 if node.target is aten.add.Tensor else -1
    for base, term in ((x, y), (y, x))[: 2 if sign > 0 else 1]:
        if is_tensor(base) and _can_inline(sweep, term, node):
            fuse = _with_product if calls(term, aten.mul.Tensor) else _with_matrix_product
            fuse = _with_negative if calls(term, aten.neg.default) else fuse
            if (fused := fuse(sweep, build, node, base, term, sign)) is not None:
                return fused
    return None


def _can_inline(sweep: Sweep, term: Any, node: Node) -> bool:
    """A term that broadcasts would be computed once for each element of the sum."""
    return (
        is_tensor(term)
        and meta_of(term).shape == meta_of(node).shape
        and _is_used_once(sweep, term)
    )


def _is_used_once(sweep: Sweep, node: Node) -> bool:
    uses = sum(bool(user.users) or user.op == "output" for user in node.users)
    return uses == 1 and op_in(node) is not None and sweep.memory.is_pure(node)


def _with_negative(
    sweep: Sweep, build: Builder, node: Node, base: Any, term: Any, sign: int
) -> Node | None:
    if not all_row_major(node) or not is_row_major(meta_of(term.args[0])):
        return None
    return build.known(
        meta_of(node), aten.sub.Tensor if sign > 0 else aten.add.Tensor, base, *term.args
    )


def _with_product(
    sweep: Sweep, build: Builder, node: Node, base: Any, term: Any, sign: int
) -> Node | None:
    result, (left, right) = meta_of(node), term.args
    if not is_tensor(left) or not is_uniform(term) or not all_row_major(node):
        return None
    if not all(is_row_major(meta_of(factor)) for factor in term.all_input_nodes):
        return None
    if not is_tensor(right):
        return build.known(
            result, aten.add.Tensor, base, left, alpha=right if sign > 0 else -1.0 * right
        )
    options = {} if sign > 0 else {"value": sign}
    return build.known(result, aten.addcmul.default, base, left, right, **options)


def _with_matrix_product(
    sweep: Sweep, build: Builder, node: Node, base: Any, term: Any, sign: int
) -> Node | None:
    """A large sum may be transposed, and so may its term: the kernel takes either order."""
    result = meta_of(node)

    def flipped(x: Node) -> Node:
        dims = range(len(result.shape))
        return build.permute(x, [*dims[:-2], dims[-1], dims[-2]])

    is_large = result.numel >= LARGE and len(result.shape) > 1
    is_flipped = is_large and _is_transposed(term) and _is_used_once(sweep, term.args[0])
    product = term.args[0] if is_flipped else term
    if product.target not in _WITH_TERM or not is_uniform(product):
        return None
    by_columns = is_large and _is_by_columns(result)
    if not by_columns and not is_contiguous(result):
        return None
    left, right = product.args
    if is_flipped != by_columns:
        left, right = flipped(right), flipped(left)
    base = flipped(build.expand(base, result.shape)) if by_columns else base
    shape = meta_of(base).shape if by_columns else result.shape
    options = {} if sign > 0 else {"alpha": sign}
    total = build.call(shape, _WITH_TERM[product.target], base, left, right, **options)
    return flipped(total) if by_columns else total


def _is_transposed(node: Node) -> bool:
    """Whether a node swaps the last two dims of a contiguous tensor."""
    is_view = calls(node, aten.t.default, aten.transpose.int, aten.permute.default)
    return is_view and _is_by_columns(meta_of(node))


def _is_by_columns(tensor: TensorMeta) -> bool:
    def swapped(values: tuple[int, ...]) -> tuple[int, ...]:
        return (*values[:-2], values[-1], values[-2])

    other = tensor._replace(shape=swapped(tensor.shape), stride=swapped(tensor.stride))
    return min(tensor.shape) > 1 and is_contiguous(other)


def box_numbers(graph: Graph) -> None:
    """Turn Python numbers into tensors once, which torch would do, and then cast, on each call."""
    boxes: dict[Any, Node] = {}
    for node in graph.nodes:
        if calls(node, aten.rsub.Scalar) and len(node.args) == 2 and is_uniform(node):
            node.target, node.args = aten.sub.Tensor, node.args[::-1]
        if not calls(node, *_ARITHMETIC) or not is_uniform(node):
            continue
        dtype, device = meta_of(node).dtype, meta_of(node).device
        for i, number in enumerate(node.args):
            if type(number) in (int, float) and dtype in _WIDE and device.type == "cpu":
                key = repr(number), dtype
                if key not in boxes:
                    value = torch.tensor(number, dtype=torch.float64, device=device).to(dtype)
                    boxes[key] = Builder(node).constant(value)
                node.update_arg(i, boxes[key])
