"""Draws in which the lanes share their noise, and each applies its own parameters to it.

Every tensor argument has its lanes first. The noise is what the CPU kernel draws for one example,
so there each lane gets what it would get alone from the same seed.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from layerstack.core.shape_dtype import widened
from layerstack.errors import TransformError

aten = torch.ops.aten


def _require(holds: Tensor, message: str) -> None:
    """Check the parameters as the kernel would, with no value read into Python."""
    aten._assert_async.msg(holds.all(), message)


def _probabilities(x: Tensor, name: str) -> Tensor:
    if not x.is_floating_point():
        raise TransformError(
            f"{name} cannot draw from a tensor of {x.dtype}.",
            "It takes only floating-point probabilities.",
            "Convert them with .float().",
        )
    return widened(x.detach())


def coins(p: Tensor, shape: Sequence[int], generator: Generator | None = None) -> Tensor:
    """Return booleans of `shape` in each lane."""
    p = _probabilities(p, "bernoulli")
    _require((p >= 0) & (p <= 1), "bernoulli expects probabilities between 0 and 1")
    return torch.rand(shape, generator=generator, dtype=p.dtype, device=p.device) < p


def normal(mean: Tensor | float, std: Tensor | float, generator: Generator | None = None) -> Tensor:
    """As from the kernel, the sample is a constant to every derivative."""
    mean, std = (x.detach() if isinstance(x, Tensor) else x for x in (mean, std))
    like = mean if isinstance(mean, Tensor) else std
    assert isinstance(like, Tensor)
    _require(torch.as_tensor(std) >= 0, "normal expects all elements of std >= 0.0")
    unit = torch.randn(like.shape[1:], generator=generator, dtype=like.dtype, device=like.device)
    return (unit * std + mean).to(like.dtype)


def categories(
    weights: Tensor, count: int, replacement: bool, generator: Generator | None = None
) -> Tensor:
    """Return `count` indices into the last dim of `weights`."""
    weights = _probabilities(weights, "multinomial")
    if count < 1 or (count > weights.shape[-1] and not replacement):
        raise TransformError(
            f"multinomial cannot draw {count} samples from {weights.shape[-1]} categories.",
            "It draws at least one, and without replacement at most one for each category.",
            "Change num_samples, or pass replacement=True.",
        )
    is_valid = (weights.isfinite() & (weights >= 0)).all(-1) & (weights > 0).any(-1)
    _require(is_valid, "multinomial expects finite weights, none negative and not all 0")
    shape, dtype, device = weights.shape[1:], weights.dtype, weights.device
    if count == 1 or not replacement:
        # A race: each category arrives after a time whose rate is its weight.
        times = torch.empty(shape, dtype=dtype, device=device).exponential_(generator=generator)
        return (weights / times).topk(count).indices
    dtype = torch.float64 if device.type == "cpu" else dtype
    points = torch.rand((*shape[:-1], count), generator=generator, dtype=dtype, device=device)
    bounds = weights.cumsum(-1, dtype=dtype)
    points = points.expand(weights.shape[0], *points.shape).contiguous()
    return torch.searchsorted((bounds / bounds[..., -1:]).contiguous(), points, right=True)
