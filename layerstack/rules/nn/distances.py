"""Distances between all pairs of rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import map_leaves
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, lanes_first, rank_of
from layerstack.rules.dims import require_rank
from layerstack.rules.nn.folding import sized_rule
from layerstack.rules.operands import aligned
from layerstack.rules.registry import batching_decomposition

aten = torch.ops.aten

# The mode of `cdist` that subtracts rows, as `pdist` does. Matrix products would lose digits.
_BY_DIFFERENCES = 2


@sized_rule(aten._cdist_forward, aten._cdist_backward, aten._euclidean_dist)
def batch_cdist(op: OpOverload, size: int, *args: Any) -> Batched:
    """The kernels broadcast over leading dims, of which the lanes are one more."""
    ranks = [rank_of(x) for x in args if isinstance(x, Batched | Tensor)]
    require_rank(op, min(ranks), 2)

    def spread(x: Batched | Tensor) -> Tensor:
        return aligned(Batched(lanes_first(x, size)), max(ranks)).contiguous()

    return Batched(op(*map_leaves((Batched, Tensor), spread, args)))


def _pairs(x: Tensor) -> Tensor:
    """Return where the pairs that `pdist` lists lie in the flattened matrix of all pairs."""
    rows, columns = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return torch.add(columns, rows, alpha=len(x))


@batching_decomposition(aten._pdist_forward)
def pdist(x: Tensor, p: float) -> Any:
    return aten._cdist_forward(x, x, p, _BY_DIFFERENCES).flatten().index_select(0, _pairs(x))


@batching_decomposition(aten._pdist_backward)
def pdist_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Any:
    pairs = _pairs(x)

    def symmetric(listed: Tensor) -> Tensor:
        upper = listed.new_zeros(len(x) ** 2).index_add(0, pairs, listed).view(len(x), len(x))
        return upper + upper.mT

    return aten._cdist_backward(symmetric(grad), x, x, p, symmetric(distances))
