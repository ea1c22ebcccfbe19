"""Constant folding: what depends on no input is computed once, while tracing."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from layerstack.core.ops import map_leaves
from layerstack.graphs.graph import meta_of, op_in, results_of
from layerstack.passes.builder import Builder
from layerstack.passes.rewriting import Sweep
from layerstack.passes.sizes import has_static_arguments, is_static
from layerstack.rules.op_algebra import linear_groups

aten = torch.ops.aten
# A trace keeps its constants for good, so large ones are made afresh on each call.
MAX_ELEMENTS = 1 << 16
# These take only the shape, dtype and device of their first operand.
SHAPE_READERS = frozenset(
    (
        *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default),
        *(aten.new_zeros.default, aten.new_ones.default, aten.new_full.default),
    )
)


def fold_constants(graph: Graph) -> None:
    sweep = Sweep(graph)
    for node in sweep:
        if not _has_constant_operands(node) and node.target not in SHAPE_READERS:
            continue
        reads_shape = node.target in SHAPE_READERS and sweep.memory.is_stable(node)
        if op_in(node) and (reads_shape or sweep.memory.is_pure(node)):
            for result, constant in fold(Builder(node), node).items():
                sweep.replace(result, constant)


def fold(build: Builder, node: Node) -> dict[Node, Node]:
    """Return a constant for each result of a pure call, if it depends on no input."""
    op, sources = op_in(node), node.all_input_nodes
    assert op is not None
    is_one = node.target is aten.pow.Tensor_Scalar and node.args[1] == 0  # Even for NaN.
    if node.target in SHAPE_READERS or (is_one and not meta_of(node).requires_grad):
        if meta_of(sources[0]).numel > MAX_ELEMENTS or not is_static(meta_of(sources[0])):
            return {}
    elif not _has_constant_operands(node):
        return {}
    results = list(results_of(node))
    if not has_static_arguments(node) or not all(is_static(meta_of(r)) for r in results):
        return {}
    if not results or (not op.is_view and any(meta_of(r).numel > MAX_ELEMENTS for r in results)):
        return {}
    args, kwargs = map_leaves(Node, _value, (node.args, node.kwargs))
    value = op.call(*args, **kwargs)
    constants = {result: build.constant(_part(value, result, node)) for result in results}
    for constant in constants.values():
        constant.meta["structural"] = is_structural(node)
    return constants


def is_structural(node: Node) -> bool:
    """Whether a tensor is a zero tangent or a Jacobian's basis, or only rearranges one."""
    while not node.meta.get("structural"):
        if len(node.all_input_nodes) != 1 or not _rearranges(node):
            return False
        node = node.all_input_nodes[0]
    return True


def _rearranges(node: Node) -> bool:
    op = op_in(node)
    if op is None:
        return node.target is operator.getitem
    return op.is_view or (linear_groups(op) == ((0,),) and op.name != "div")


def _has_constant_operands(node: Node) -> bool:
    return all(source.op == "get_attr" for source in node.all_input_nodes)


def _value(node: Node) -> Tensor:
    value: Tensor = node.meta["constant"] if node.op == "get_attr" else meta_of(node).example()
    return value


def _part(value: Any, result: Node, call: Node) -> Any:
    if result is call:
        return value
    assert result.target is operator.getitem
    source: Any = result.args[0]
    return _part(value, source, call)[result.args[1]]
