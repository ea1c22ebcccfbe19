"""Large embedding gradients on the CPU, spelled so that they can be given recycled memory.

Such a gradient is nearly all zeros, so its cost is that of getting the memory. The fused kernel
always allocates, where `index_add` can write into a block that is mapped already.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from layerstack.core.allocation import MIN_BYTES
from layerstack.graphs.graph import meta_of, operands
from layerstack.passes.builder import Builder
from layerstack.passes.rewriting import Sweep, calls

aten = torch.ops.aten


def scatter_embedding_gradients(graph: Graph) -> None:
    if graph.find_nodes(op="call_function", target=aten.embedding_dense_backward.default):
        Sweep(graph).apply(_scattered, aten.embedding_dense_backward.default)


def _scattered(sweep: Sweep, build: Builder, node: Node) -> Node | None:
    if not calls(node, aten.embedding_dense_backward.default) or sweep.is_differentiable:
        return None
    named, table = operands(node), meta_of(node)
    is_large = table.numel * table.dtype.itemsize >= MIN_BYTES
    if not is_large or table.device.type != "cpu" or named["scale_grad_by_freq"]:
        return None
    count = meta_of(named["indices"]).numel
    tokens = build.reshape(named["indices"], [count])
    rows = build.reshape(named["grad_output"], [count, table.shape[1]])
    if named["padding_idx"] >= 0:
        padding = build.compare(
            aten.eq.Scalar, build.reshape(tokens, [count, 1]), named["padding_idx"]
        )
        rows = build.pointwise(aten.masked_fill.Scalar, rows, padding, 0)
    zero = torch.zeros((), dtype=table.dtype, device=table.device)
    blank = build.expand(build.constant(zero), table.shape)
    return build.call(table.shape, aten.index_add.default, blank, 0, tokens, rows)
