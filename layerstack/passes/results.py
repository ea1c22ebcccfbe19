"""Keeping apart the results that memory or autograd could tell apart.

A caller may write one result and read another, or ask for the gradient of one by another. So while
the passes run, each result and the memory that it lies in are hidden behind a call of `_pin`. No
pass can merge such a call with another, or let a later op go round it.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx import Graph, Node

from layerstack.core.shape_dtype import TensorMeta, extent
from layerstack.graphs.graph import Memory, add_call, alias_chain, line_of, meta_of, outputs_of
from layerstack.passes.builder import Builder
from layerstack.passes.rewriting import redirect
from layerstack.passes.sizes import is_static

aten = torch.ops.aten


def _pin(tensor: Tensor) -> Tensor:
    return tensor


class Results:
    """Pins the results of a graph before the passes, to `restore` them afterwards."""

    def __init__(self, graph: Graph, tracked: Iterable[Node], differentiable: bool) -> None:
        """`tracked` are the inputs that require grad, even if no result does."""
        self._graph, self._tracked, self._is_differentiable = graph, set(tracked), differentiable
        owners = _owners(graph, differentiable)
        pinned, pins = {*outputs_of(graph), *owners}, dict[Node, Node]()
        takers = {user for node in pinned for user in node.users}
        for node in [node for node in graph.nodes if node in pinned or node in takers]:
            redirect(node, pins)
            if node in pinned and node.op != "placeholder":
                with graph.inserting_after(node):
                    pin = pins[node] = add_call(graph, _pin, (node,), None, line_of(node))
                pin.meta.update({k: node.meta[k] for k in node.meta.keys() & {"tensor", "modules"}})
                if node not in owners:
                    pin.meta["aliases"] = 0
        self._pinned = {pin: node for node, pin in pins.items()}

    def restore(self) -> None:
        """Replace each pin by its operand, or by an alias or a copy if that is not its own."""
        graph, memory = self._graph, Memory(self._graph)
        restored: dict[Node, Node] = {}
        # The roots and the objects that some result has taken for itself.
        roots: set[Node] = set()
        objects: set[Node] = set()
        outputs = set(outputs_of(graph))
        for pin in self._pinned:
            node, build, wanted = pin.all_input_nodes[0], Builder(pin), meta_of(pin)
            root = memory.root(node)
            if "aliases" not in pin.meta:
                if root in roots or not self._may_keep_memory(pin, memory):
                    node = _copy(build, node, wanted)
                else:
                    roots.add(root)
            elif root in self._tracked and not wanted.requires_grad:
                node = build.known(wanted, aten.detach.default, node)
            elif node in objects or node.op == "placeholder" or self._is_shared(node):
                node = build.known(wanted, aten.alias.default, node)
            restored[pin] = restored.get(node, node)
            if pin in outputs:
                objects.update((pin, node))
        for node in {user: None for pin in restored for user in pin.users}:
            redirect(node, restored)
        for pin in reversed(restored):
            graph.erase_node(pin)

    def _is_shared(self, node: Node) -> bool:
        """Whether gradients could reach a node by another way than through its pin."""
        return self._is_differentiable and len(node.users) > 1

    def _may_keep_memory(self, pin: Node, memory: Memory) -> bool:
        """Whether a pin's operand fills a block of memory that the result can have."""
        chain = alias_chain(pin.all_input_nodes[0])
        root = chain[-1]
        if root.op != "call_function" or root.target is _pin:
            return False
        if root is not self._pinned[pin] and meta_of(root).numel != meta_of(pin).numel:
            return False
        if self._is_differentiable and any(n.target is operator.getitem for n in chain[:-1]):
            return False  # Autograd refuses a write to one of several views.
        # Other ops may share it only if they are done with it before anything writes it.
        is_private = all(len(node.users) == 1 for node in chain)
        is_stable = memory.is_stable(pin) and memory.is_stable(root)
        return is_private or (is_stable and not self._is_differentiable)


def _owners(graph: Graph, differentiable: bool) -> set[Node]:
    """Return a node for each block of memory that the results lie in.

    That is its root, or else its only result if that fills it, which leaves the passes more to do.
    """
    memory, sharers = Memory(graph), collections.defaultdict(set)
    for node in outputs_of(graph):
        sharers[memory.root(node)].add(node)

    def owner(root: Node) -> Node:
        result, *others = sharers[root]
        if others or differentiable or root.op == "placeholder" or not memory.is_stable(root):
            return root
        tensor = meta_of(result)
        fills = tensor.numel == meta_of(root).numel and _is_dense(tensor) and not tensor.lazy
        return result if fills and tensor.dtype is meta_of(root).dtype else root

    return set(map(owner, sharers))


def _is_dense(tensor: TensorMeta) -> bool:
    return 0 not in tensor.steps and extent(tensor.shape, tensor.stride) == tensor.numel


def _copy(build: Builder, node: Node, wanted: TensorMeta) -> Node:
    """Copy a tensor that has the strides of `wanted`, and keep any gaps: its views rely on them."""
    span = extent(wanted.shape, wanted.stride)
    if span == wanted.numel or (span < wanted.numel and (is_static(wanted) or 0 in wanted.steps)):
        return build.known(wanted.in_own_memory(), aten.clone.default, node)
    return build.strided_copy(node, wanted)
