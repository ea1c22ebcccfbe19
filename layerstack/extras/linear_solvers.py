"""Solving A x = b for a vector, where `matvec(v)` gives A v."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

import layerstack

Matvec = Callable[[Tensor], Tensor]


def patternless(like: Tensor) -> Tensor:
    """Return a fixed vector within [-1, 1] that no usual matrix treats specially."""
    steps = torch.arange(like.numel(), dtype=torch.float32, device=like.device)
    return (steps * steps * 0.7).cos().to(like.dtype)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def dense(matrix: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return x, and whether A is singular."""
    x, info = torch.linalg.solve_ex(_widened(matrix), _widened(b))
    return x.to(b.dtype), info != 0


def matrix_free(matvec: Matvec, b: Tensor) -> Tensor:
    """Run van der Vorst's BiCGSTAB, which needs no symmetry. The caller must check the result."""
    goal, scale = torch.finfo(b.dtype).eps ** 0.75, b.abs().max()
    start = _ratio(_widened(b), scale)
    shadow = patternless(start)

    def times(v: Tensor) -> Tensor:
        return _widened(matvec(v.to(b.dtype)))

    def goes_on(turns: Tensor, x: Tensor, residual: Tensor, direction: Tensor) -> Tensor:
        return residual.abs().max().gt(goal) & (turns < 4 * len(b))

    def turn(turns: Tensor, x: Tensor, residual: Tensor, direction: Tensor) -> tuple[Tensor, ...]:
        pushed = times(direction)
        overlap = shadow @ pushed
        step = _ratio(shadow @ residual, overlap)
        halfway = residual - step * pushed
        smoothed = times(halfway)
        weight = _ratio(smoothed @ halfway, smoothed @ smoothed)
        x, residual = x + step * direction + weight * halfway, halfway - weight * smoothed
        kept = _ratio(shadow @ residual, overlap * weight)
        return turns + 1, x, residual, residual + kept * (direction - weight * pushed)

    carry = torch.zeros((), dtype=torch.int64, device=b.device), torch.zeros_like(start)
    x: Tensor = layerstack.while_loop(goes_on, turn, (*carry, start, start))[1]
    return (x * scale).to(b.dtype)


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    """Dividing by zero gives zero, which restarts the iteration."""
    return torch.where(b == 0, 0, a / b)
