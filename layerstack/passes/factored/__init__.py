"""Factored outer products: what only reduces a large product is computed from its factors.

A per-sample weight gradient is such a product, so this gives ghost clipping, the diagonal Fisher
and the structured NTK. The pass knows nothing of those. It reads calls as sums of products for as
long as the factors are smaller than the result (`reading`), writes out another way to compute each
result that is used (`contraction`), and keeps those that cost less (`choice`).
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from layerstack.graphs.graph import Memory, meta_of
from layerstack.passes.dead_code import remove_dead_code
from layerstack.passes.factored.choice import Choice
from layerstack.passes.factored.fallback import Fallback, Fallbacks
from layerstack.passes.factored.reading import Reading, read
from layerstack.passes.factored.values import Lazy, is_compact
from layerstack.passes.rewriting import Sweep


def factor_products(graph: Graph, may_fall_back: Callable[[Node], bool] = lambda _: True) -> None:
    """A result that may not have a fallback takes float64 to be safe, or is left as it is."""
    memory, nodes = Memory(graph), list(graph.nodes)
    readings: dict[Node, Reading] = {}
    compact: dict[Node, Lazy] = {}
    for node in nodes:
        if (reading := read(node, compact, memory)) is not None:
            readings[node] = reading
            if memory.is_stable(node) and not reading.is_root and is_compact(reading.value):
                compact[node] = reading.value
    fallbacks = Fallbacks(readings, _factor_safely)
    choice = Choice(nodes, readings, lambda node: fallbacks if may_fall_back(node) else None)
    if replacements := choice.replacements():
        sweep = Sweep(graph)
        for node in sweep:
            new = replacements.get(node)
            if new is not None and sweep.replace(node, new) and isinstance(new.target, Fallback):
                new.meta["has_effect"] = True  # So that no pass takes it for a view.


def has_nothing_wider(node: Node) -> bool:
    return meta_of(node).dtype is torch.float64 or meta_of(node).device.type == "mps"


def _factor_safely(graph: Graph) -> None:
    factor_products(graph, lambda _: False)
    remove_dead_code(graph)
