"""Fewer and cheaper calls, for when each op is a call from Python."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from layerstack.graphs.graph import is_tensor, meta_of
from layerstack.passes.builder import Builder
from layerstack.passes.layouts import all_row_major, is_row_major
from layerstack.passes.rewriting import Sweep, calls, is_uniform

aten = torch.ops.aten
# Narrower types compute with a Python number in more precision than a tensor of theirs holds.
_WIDE = (torch.float32, torch.float64)
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def fuse_sums(graph: Graph) -> None:
    """Compute `x + c * y`, `x + y * z` and `x + y @ z` in one call each."""
    Sweep(graph).apply(_fused)


def _fused(sweep: Sweep, build: Builder, node: Node) -> Node | None:
    if meta_of(node).dtype not in _WIDE or node.kwargs or not is_uniform(node):
        return None
    if calls(node, aten.pow.Tensor_Scalar) and node.args[1] == 2 and not sweep.is_differentiable:
        return build.known(meta_of(node), aten.mul.Tensor, node.args[0], node.args[0])
    if not calls(node, aten.add.Tensor, aten.sub.Tensor) or not all_row_major(node):
        return None
    x, y = node.args
    sign = 1 if node.target is aten.add.Tensor else -1
    for base, term in ((x, y), (y, x))[: 2 if sign > 0 else 1]:
        if is_tensor(base) and _can_inline(sweep, term):
            fused = _with_term(build, node, base, term, sign)
            if fused is not None:
                return fused
    return None


def _can_inline(sweep: Sweep, term: Any) -> bool:
    return (
        calls(term, aten.mul.Tensor, aten.mm.default)
        and sum(bool(user.users) or user.op == "output" for user in term.users) == 1
        and sweep.memory.is_pure(term)
        and is_uniform(term)
    )


def _with_term(build: Builder, node: Node, base: Any, term: Any, sign: int) -> Node | None:
    result, (left, right) = meta_of(node), term.args
    if term.target is aten.mm.default:
        if meta_of(term).shape != result.shape or sign < 0:
            return None
        return build.known(result, aten.addmm.default, base, left, right)
    # A factor that broadcasts would be multiplied once for each element of the sum.
    if meta_of(term).shape != result.shape or not is_tensor(left):
        return None
    if not all(is_row_major(meta_of(factor)) for factor in term.all_input_nodes):
        return None
    if not is_tensor(right):
        return build.known(result, aten.add.Tensor, base, left, alpha=sign * right)
    options = {} if sign > 0 else {"value": sign}
    return build.known(result, aten.addcmul.default, base, left, right, **options)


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
