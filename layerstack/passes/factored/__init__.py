"""Factored outer products: what only reduces a large product is computed from its factors.

A per-sample weight gradient is such a product, so this gives ghost clipping, the diagonal Fisher
and the structured NTK. The pass knows nothing of those. It reads calls as sums of products for as
long as the factors are smaller than the result (`reading`), writes out another way to compute each
result that is used (`contraction`), and keeps those that cost less (`choice`).
"""

from __future__ import annotations

from torch.fx import Graph, Node

from layerstack.graphs.graph import Memory
from layerstack.passes.factored.choice import Choice
from layerstack.passes.factored.reading import Reading, read
from layerstack.passes.factored.values import Lazy, is_compact
from layerstack.passes.rewriting import Sweep


def factor_products(graph: Graph) -> None:
    memory, nodes = Memory(graph), list(graph.nodes)
    readings: dict[Node, Reading] = {}
    compact: dict[Node, Lazy] = {}
    for node in nodes:
        if (reading := read(node, compact, memory)) is not None:
            readings[node] = reading
            if memory.is_stable(node) and not reading.is_root and is_compact(reading.value):
                compact[node] = reading.value
    if replacements := Choice(nodes, readings).replacements():
        sweep = Sweep(graph)
        for node in sweep:
            if node in replacements:
                sweep.replace(node, replacements[node])
