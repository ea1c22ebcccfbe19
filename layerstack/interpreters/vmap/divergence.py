"""What to do when lanes disagree, and one run of the code cannot serve them all.

There are two ways on. Stop the run with `Unwind`, and start one for each `group_by_outcome`. Or
run each path on all lanes: `mask_lanes` before it, and `merge` after it.

NOTE [Donors]
The results of lanes that should not take a path are thrown away. That alone is not enough: on
their values the code may raise, and a NaN survives being multiplied by a zero cotangent. So those
lanes never see their own values, but a detached copy from a *donor*, a lane that does take it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from layerstack.core.sameness import is_same
from layerstack.errors import DivergenceError


class Unwind(BaseException):
    """Stops a run, and goes to `target`, which began it. No `except Exception` stops it."""

    def __init__(self, target: object) -> None:
        self.target = target


def group_by_outcome(outcomes: Iterable[object]) -> list[list[int]]:
    """List the lanes that got each outcome. By `repr`, NaN equals NaN and -0.0 is not 0.0."""
    groups: dict[str, list[int]] = {}
    for lane, outcome in enumerate(outcomes):
        groups.setdefault(repr(outcome), []).append(lane)
    return list(groups.values())


def donor_of(mask: Tensor) -> Tensor:
    """Return the index of a lane in which `mask` is true. See NOTE [Donors]."""
    return mask.byte().argmax(0, keepdim=True)


def donated(donor: Tensor, value: Tensor, dim: int = 0) -> Tensor:
    """Return the donor's part of a tensor whose lanes lie along `dim`."""
    return value.index_select(dim, donor.to(value.device)).squeeze(dim)


def mask_lanes(mask: Tensor, x: Tensor, substitute: Tensor) -> Tensor:
    """Keep `x` where `mask` is true. That is 0-d inside the vmap, and 1-d beneath it."""
    mask = mask.to(x.device)
    return torch.where(mask[(..., *[None] * (x.ndim - 1))] if mask.ndim else mask, x, substitute)


def merge(mask: Tensor, if_true: Sequence[Any], if_false: Sequence[Any]) -> list[Any]:
    """Give each lane the results of its own path. Python numbers that differ become tensors."""

    def one(a: Any, b: Any) -> Any:
        if isinstance(a, Tensor):
            return a if a is b else mask_lanes(mask, a, b)
        if isinstance(b, Tensor):
            return torch.where(mask.to(b.device), a, b)
        if is_same(a, b):
            return a
        if not all(isinstance(x, Number) or hasattr(x, "dtype") for x in (a, b)):
            raise DivergenceError(
                "vmap cannot give each example the result of its own path.",
                f"One path gives {a!r} and another {b!r}, which no tensor can hold.",
                "Return tensors, numbers, or the same Python value from every path.",
            )
        # The default dtype would round a float that goes on to meet the other results.
        is_wide = float in (type(a), type(b)) and any(map(_is_double, if_true))
        return torch.where(mask, mask.new_full((), a, dtype=torch.float64) if is_wide else a, b)

    return [one(a, b) for a, b in zip(if_true, if_false, strict=True)]


def _is_double(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.float64, torch.complex128)
