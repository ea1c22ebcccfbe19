"""Making the results share memory, after the passes, just as they did before them."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from layerstack.graphs.graph import Memory, TensorMeta, meta_of, outputs_of
from layerstack.passes.builder import Builder
from layerstack.passes.layouts import contiguous

aten = torch.ops.aten


class Results:
    """Notes the results of a graph before the passes, to `restore` them afterwards.

    A result that was new memory must stay so: not an input's, a constant's or another result's.
    """

    def __init__(self, graph: Graph) -> None:
        memory = Memory(graph)
        self._graph = graph
        self._tracked = {n for n in graph.find_nodes(op="placeholder") if meta_of(n).requires_grad}
        self._before = [(node, memory.root(node), meta_of(node)) for node in outputs_of(graph)]

    def restore(self) -> None:
        graph, memory = self._graph, Memory(self._graph)
        build = Builder(graph.output_node())
        owners: dict[Node, Node] = {}
        restored: dict[Node, Node] = {}
        objects: set[Node] = set()
        for node, (was, old_root, wanted) in zip(outputs_of(graph), self._before, strict=True):
            if was in restored:
                continue
            root = memory.root(node)
            if old_root.op != "placeholder" and (
                root.op != "call_function"
                or owners.setdefault(root, old_root) is not old_root
                or meta_of(node).steps != wanted.steps
            ):
                node = copy_as(build, node, wanted)
            elif root in self._tracked and not wanted.requires_grad:
                node = build.known(wanted, aten.detach.default, node)
            elif node in objects or (node.op == "placeholder" and node is not was):
                node = build.known(wanted, aten.alias.default, node)
            objects.add(node)
            restored[was] = node
        graph.output_node().args = (tuple(restored[was] for was, _, _ in self._before),)


def copy_as(build: Builder, node: Node, wanted: TensorMeta) -> Node:
    """Copy a tensor to new memory with the strides of `wanted`, less any gaps."""
    shape = wanted.shape
    order = sorted(range(len(shape)), key=wanted.stride.__getitem__, reverse=True)
    if order == sorted(order) or 0 in wanted.steps:
        return _contiguous_copy(build, node)
    copy = _contiguous_copy(build, build.permute(node, order))
    return build.permute(copy, [order.index(dim) for dim in range(len(shape))])


def _contiguous_copy(build: Builder, node: Node) -> Node:
    result = contiguous(meta_of(node))
    options = (
        {} if result.steps == meta_of(node).steps else {"memory_format": torch.contiguous_format}
    )
    return build.known(result, aten.clone.default, node, **options)
