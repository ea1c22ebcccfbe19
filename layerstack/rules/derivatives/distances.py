"""Distances between rows. Between equal rows, every derivative is taken to be 0."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.rules.derivatives.registry import Pullback, decomposition, formula

aten = torch.ops.aten


def _length(differences: Tensor, p: float) -> Tensor:
    equal = (differences == 0).all(-1)
    safe = differences.masked_fill(equal.unsqueeze(-1), 1)
    lengths = (safe * safe).sum(-1).sqrt() if p == 2 else torch.linalg.vector_norm(safe, p, -1)
    return lengths.masked_fill(equal, 0)


@formula(aten._cdist_forward, reverse=1)
def cdist(x1: Tensor, x2: Tensor, p: float, **_: Any) -> Tensor:
    return _length(x1.unsqueeze(-2) - x2.unsqueeze(-3), p)


@decomposition(aten._cdist_backward)
def cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, distances: Tensor) -> Pullback:
    broadcast = x1.expand(*grad.shape[:-2], -1, -1)
    return Pullback(lambda x: cdist(x, x2, p), [broadcast], grad)


@formula(aten._euclidean_dist, reverse=1)
def euclidean_distances(x1: Tensor, x2: Tensor) -> Tensor:
    """By a matrix product, as the kernel does, which spares the memory of all the differences."""
    squares = (x1 * x1).sum(-1).unsqueeze(-1) + (x2 * x2).sum(-1).unsqueeze(-2) - 2 * x1 @ x2.mT
    equal = squares <= 0
    return squares.masked_fill(equal, 1).sqrt().masked_fill(equal, 0)


@formula(aten._pdist_forward, reverse=1)
def pdist(self: Tensor, p: float) -> Tensor:
    first, second = torch.triu_indices(len(self), len(self), 1, device=self.device)
    return _length(self.index_select(0, first) - self.index_select(0, second), p)


@decomposition(aten._pdist_backward)
def pdist_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Pullback:
    return Pullback(lambda x: pdist(x, p), [x], grad)
