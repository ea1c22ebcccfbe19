"""Taking autograd out of a graph none of whose results requires grad."""

from __future__ import annotations

import torch
from torch.fx import Graph

from layerstack.graphs.graph import is_tensor, meta_of
from layerstack.graphs.tensors import set_requires_grad


def forget_autograd(graph: Graph) -> None:
    for node in graph.nodes:
        if is_tensor(node) and meta_of(node).requires_grad:
            node.meta["tensor"] = meta_of(node)._replace(requires_grad=False)
        if node.target is set_requires_grad:
            node.target = torch.ops.aten.alias.default
            node.meta.update(writes=False, foreign=False)
