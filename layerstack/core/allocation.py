"""Memory for results that are far larger than their operands, such as per-sample gradients.

On the CPU most of the time of such an op goes to faulting in its pages, 4 KiB at a time. Linux
hands out 2 MiB ones on request, which torch's allocator does not make.
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack import private

_HUGE_PAGE = 2 << 20
MIN_BYTES = 2 * _HUGE_PAGE


@functools.cache
def _madvise() -> Any:
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def large_result(shape_of: Callable[[], Sequence[int]], *operands: Tensor) -> Tensor | None:
    """Return an `out=` tensor in huge pages, or None if that would not help or not be allowed."""
    like = operands[0]
    if private.mode_count() or any(type(x) is not Tensor or not x.is_cpu for x in operands):
        return None
    shape = shape_of()  # Read last: under a tracer that could add an op or a guard.
    if math.prod(shape) * like.itemsize < MIN_BYTES or _madvise() is None or _is_observed(operands):
        return None
    return in_huge_pages(like.new_empty(shape))


def in_huge_pages(blank: Tensor) -> Tensor:
    """Ask for huge pages for a new tensor of at least `MIN_BYTES`."""
    if (advise := _madvise()) is not None:
        start = blank.data_ptr()
        skipped = -start % _HUGE_PAGE
        advise(
            start + skipped, (blank.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE
        )
    return blank


def _is_observed(operands: Sequence[Tensor]) -> bool:
    """Whether autograd follows the op. It then cannot take `out=`, which has no derivative."""
    recorded = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    return recorded or private.dual_level() >= 0 or private.are_functorch_transforms_active()
