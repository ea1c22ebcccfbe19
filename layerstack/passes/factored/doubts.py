"""Telling, while a graph runs, whether a result from factors may have lost its digits.

NOTE [Doubts]
A norm that is too small breaks the bound of DP-SGD, and multiplying out a square has two dangers
that squaring the product has not. The squares of the factors may overflow or vanish, and terms that
cancel lose twice the digits. Both are rare, and both show in the small tensors that the contraction
makes anyway. So it runs in the program's own precision, and a `Fallback` looks at those tensors. If
it has a doubt, the result is computed again: in float64, or else as the program wrote it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# How far above the smallest normal number a sum of rounded-off products is still right.
_HEADROOM = 1 << 10
# The scales of a term that leave the tests below true.
SCALES = 1e-12, 1e6


class Evidence(NamedTuple):
    """What a contraction shows of one sum. In a graph each tensor is a node."""

    total: Any
    # The sum of the magnitudes of its terms, if they can cancel.
    spread: Any
    # Whether each element must be right, and not only those near the largest.
    is_norm: bool
    # For each term, the partial products that were multiplied again, and what by.
    partials: Sequence[Sequence[Any]]
    factors: Sequence[Any]


def is_doubtful(evidence: Evidence, read: Callable[[Tensor], Any]) -> Any:
    """With `Tensor.item` for `read`, this gives a bool. With no reading, it gives a tensor."""
    total, spread, is_norm, partials, _ = evidence
    limits, norm = torch.finfo(total.dtype), torch.linalg.vector_norm
    sizes = [[read(norm(x)) for x in term] for term in partials]
    # The most by which an error in one partial product has been multiplied.
    gain = sum(math.prod(1 + size for size in term) for term in sizes)
    is_sound = gain < limits.max / SCALES[1]
    if spread is not None:
        kept, whole = (total, spread) if is_norm else (norm(total), norm(spread))
        # A third of the digits may go. An infinite spread gives NaN, which fails.
        is_sound &= read((torch.sub(kept, whole, alpha=limits.eps ** (1 / 3)) >= 0).all())
        is_sound &= not _rounds_products(total)
    if is_norm:
        is_large = read((total >= gain * _HEADROOM * limits.tiny).all())
    else:
        is_large = math.prod(size > 0 for term in sizes for size in term) > 0
    if is_large is not True:  # It may be an exact zero, as for a sample that is masked out.
        is_large |= _cannot_underflow(evidence, read)
    return (is_sound & is_large) == 0


def _cannot_underflow(evidence: Evidence, read: Callable[[Tensor], Any]) -> Any:
    tiny = torch.finfo(evidence.total.dtype).tiny
    floors = [(x, tiny**0.5) for x in evidence.factors]
    floors += [(x, tiny ** (1 / len(term))) for term in evidence.partials for x in term]
    return math.prod(read(((x == 0) | (x.abs() >= floor)).all()) for x, floor in floors) > 0


def _rounds_products(total: Tensor) -> bool:
    """Whether the user has let matrix products on the CPU round float32 to something narrower."""
    setting = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return total.dtype is torch.float32 and total.is_cpu and setting not in ("none", "ieee")
