"""Constant folding: what depends on no input is computed once, while tracing."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from layerstack.core.ops import map_leaves
from layerstack.tracing.graph import Builder, Memory, info, op_in, results_of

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
    memory = Memory(graph)
    for node in graph.nodes:
        fold(node, memory)


def fold(node: Node, memory: Memory) -> bool:
    """Replace the results of one call by constants, if they are."""
    op = op_in(node)
    if op is None:
        return False
    sources = node.all_input_nodes
    if node.target in SHAPE_READERS:
        if not memory.is_stable(node) or info(sources[0]).numel > MAX_ELEMENTS:
            return False
    elif any(source.op != "get_attr" for source in sources) or not memory.is_pure(node):
        return False
    results = list(results_of(node))
    if not results or (not op.is_view and any(info(r).numel > MAX_ELEMENTS for r in results)):
        return False
    args, kwargs = map_leaves(Node, _value, (node.args, node.kwargs))
    value = op.call(*args, **kwargs)
    build = Builder(node)
    for result in results:
        result.replace_all_uses_with(build.constant(_part(value, result, node)))
    return True


def _value(node: Node) -> Tensor:
    value: Tensor = node.meta["constant"] if node.op == "get_attr" else info(node).example()
    return value


def _part(value: Any, result: Node, call: Node) -> Any:
    if result is call:
        return value
    assert result.target is operator.getitem
    source: Any = result.args[0]
    return _part(value, source, call)[result.args[1]]
