"""Histograms, written for one example as a bin number for each element and a `scatter_add`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.private import OpOverload
from layerstack.rules.operands import reject
from layerstack.rules.registry import register_decomposition

aten = torch.ops.aten


def _tally(bins: Tensor, inside: Tensor, weights: Tensor, size: int) -> Tensor:
    """Add up `weights` by bin, leaving out the elements that are not `inside` any."""
    bins, weights = bins.masked_fill(~inside, 0), weights.masked_fill(~inside, 0)
    return weights.new_zeros(size).scatter_add(0, bins, weights)


def _span(x: Tensor, given: Sequence[Any], margin: float) -> tuple[Tensor, Tensor]:
    """Return the range to bin: as given or else that of `x`, widened by `margin` if empty."""
    if given:
        low, high = (torch.full((), end, dtype=x.dtype, device=x.device) for end in given)
    else:
        low, high = x.aminmax()
    aten._assert_async(
        low.isfinite() & high.isfinite() & (low <= high),
        "The range of a histogram must be finite, and its max must not be less than its min",
    )
    empty = low == high
    return low.where(~empty, low - margin), high.where(~empty, high + margin)


def bincount(op: OpOverload, x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    if x.ndim != 1 or x.is_floating_point() or x.is_complex() or minlength < 0:
        reject(op, "a vector of integers, and a minlength of at least 0", x)
    if weights is not None and weights.shape != x.shape:
        reject(op, "one weight for each element", x, weights)
    x = x.long()
    if x.numel() == 0:
        return x.new_zeros(minlength)
    if weights is None:
        weights = torch.ones_like(x)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    size = int((x.max() + 1).clamp(min=minlength))
    return weights.new_zeros(size).scatter_add(0, x, weights)


def histc(op: OpOverload, x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    if bins <= 0:
        reject(op, "at least one bin", x)
    x = x.flatten()
    low, high = _span(x, () if low == high and x.numel() else (low, high), margin=1)
    places = ((x - low) * bins / (high - low)).long().clamp(max=bins - 1)
    return _tally(places, (x >= low) & (x <= high), torch.ones_like(places), bins).to(x.dtype)


def _linspace(low: Tensor, high: Tensor, bins: int) -> Tensor:
    """Count from the nearer end, as `torch.linspace` does, so that both ends are exact."""
    steps = torch.arange(bins + 1, dtype=low.dtype, device=low.device)
    width = (high - low) / bins
    upwards, downwards = low.addcmul(width, steps), high.addcmul(width, steps - bins)
    return torch.where(steps < (bins + 1) // 2, upwards, downwards)


def _coordinates(op: OpOverload, points: Tensor, count: int) -> tuple[Tensor, ...]:
    if points.ndim < 2 or points.shape[-1] != count or not points.is_floating_point():
        reject(op, f"floating-point points with {count} coordinates along the last dim", points)
    return points.flatten(0, -2).unbind(1)


def bin_edges(op: OpOverload, points: Tensor, bins: list[int], **options: Any) -> list[Tensor]:
    ranges = options.get("range") or (() if points.numel() else (0, 1) * len(bins))
    if min(bins) <= 0 or len(ranges) not in (0, 2 * len(bins)):
        reject(op, "at least one bin, and a range with two ends, for each coordinate", points)
    return [
        _linspace(*_span(x, ranges[2 * i : 2 * i + 2], margin=0.5), bins[i])
        for i, x in enumerate(_coordinates(op, points, len(bins)))
    ]


def from_edges(op: OpOverload, points: Tensor, edges: list[Tensor], **options: Any) -> Tensor:
    if any(edge.ndim != 1 or edge.shape[0] < 2 for edge in edges):
        reject(op, "bin edges as vectors of at least two elements", edges)
    coordinates, sizes = _coordinates(op, points, len(edges)), [e.shape[0] - 1 for e in edges]
    weights = options.get("weight")
    if weights is not None and weights.shape != points.shape[:-1]:
        reject(op, "one weight for each point", points, weights)
    weights = torch.ones_like(coordinates[0]) if weights is None else weights.flatten()
    cells = torch.zeros_like(weights, dtype=torch.int64)
    inside = torch.ones_like(weights, dtype=torch.bool)
    for x, edge, size in zip(coordinates, edges, sizes, strict=True):
        cells = cells * size + torch.bucketize(x.contiguous(), edge[1:-1].contiguous(), right=True)
        inside = inside & (x >= edge[0]) & (x <= edge[-1])
    counts = _tally(cells, inside, weights, math.prod(sizes)).view(sizes)
    if options.get("density"):
        counts = counts / counts.sum()
        for dim, edge in enumerate(edges):
            counts = counts / edge.diff().view(-1, *(1,) * (len(edges) - dim - 1))
    return counts


def from_bin_counts(op: OpOverload, points: Tensor, bins: list[int], **options: Any) -> Tensor:
    return from_edges(op, points, bin_edges(op, points, bins, **options), **options)


def histogram(op: OpOverload, x: Tensor, bins: Any = 100, **options: Any) -> tuple[Tensor, Tensor]:
    points = x.flatten().unsqueeze(1)
    if options.get("weight") is not None:
        options["weight"] = options["weight"].flatten()
    edges = [bins.clone()] if isinstance(bins, Tensor) else bin_edges(op, points, [bins], **options)
    return from_edges(op, points, edges, **options), edges[0]


register_decomposition(bincount, aten.bincount)
register_decomposition(histc, aten.histc)
register_decomposition(histogram, aten.histogram)
register_decomposition(bin_edges, aten._histogramdd_bin_edges)
register_decomposition(from_edges, aten._histogramdd_from_bin_tensors)
register_decomposition(from_bin_counts, aten._histogramdd_from_bin_cts)
