"""Reducing large tensors as soon as they are there, so that they need not wait in memory.

A program gets all its per-sample gradients, and only then takes their norms. In that order every
layer's gradient, or its factors, would be alive at once.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable

from torch.fx import Graph, Node

from layerstack.graphs.graph import Memory, has_effect, is_tensor, meta_of
from layerstack.passes.factored.fallback import Fallback
from layerstack.passes.layouts import LARGE
from layerstack.passes.sizes import in_example

# A call reduces a tensor if its result is this many times smaller.
_SHRINKS = 4


def reduce_early(graph: Graph) -> None:
    """Move each run of calls that ends in a reduction up to its operands, if it frees them."""
    memory, nodes = Memory(graph), list(graph.nodes)
    last_readers = {memory.root(source): node for node in nodes for source in node.all_input_nodes}
    # For each node, the last call before it that nothing may pass.
    barriers, barrier = dict[Node, Node](), nodes[0]
    for node in nodes:
        barriers[node] = barrier
        if _is_fixed(node):
            barrier = node

    def size(node: Node) -> float:
        return in_example(meta_of(node).numel) if is_tensor(node) else 0

    while nodes:
        last = nodes.pop()
        if "aliases" in last.meta and not isinstance(last.target, Fallback):
            continue
        largest = max(map(size, last.all_input_nodes), default=0)
        if largest < LARGE or not 0 < _SHRINKS * size(last) <= largest or not _moves(last, memory):
            continue
        run = {last: None}
        while nodes and _moves(nodes[-1], memory) and nodes[-1].users.keys() <= run.keys():
            run[nodes.pop()] = None
        given = {source for node in run for source in node.all_input_nodes if source not in run}
        roots = {root for root in map(memory.root, given) if root.op == "call_function"}
        freed = sum(size(root) for root in roots if last_readers[root] in run)
        if freed > size(last):
            _move_after(max([*given, barriers[last]]), list(run))


def peak_bytes(graph: Graph, kept: Iterable[Node] = ()) -> int:
    """Count the most memory that a graph's results take at once. Its sizes must be numbers.

    A result that is `kept`, or that nothing reads, stays until the end.
    """
    memory, nodes = Memory(graph), [node for node in graph.nodes if "aliases" not in node.meta]
    last_readers = {memory.root(source): node for node in nodes for source in node.all_input_nodes}
    staying, freed = set(map(memory.root, kept)), Counter[Node]()
    peak = taken = 0
    for node in nodes:
        if node.op == "call_function" and is_tensor(node):
            size = meta_of(node).numel * meta_of(node).dtype.itemsize
            taken += size
            if node in last_readers and node not in staying:
                freed[last_readers[node]] += size
        peak, taken = max(peak, taken), taken - freed[node]
    return peak


def _is_fixed(node: Node) -> bool:
    if node.op in ("placeholder", "output") or "number" in node.meta:
        return True
    return has_effect(node) and not isinstance(node.target, Fallback)


def _moves(node: Node, memory: Memory) -> bool:
    return not _is_fixed(node) and all(map(memory.is_stable, (node, *node.all_input_nodes)))


def _move_after(place: Node, last_first: list[Node]) -> None:
    while place.next.target is operator.getitem:  # A call's results stay together.
        place = place.next
    for node in last_first if place.next is not last_first[-1] else ():
        place.append(node)
