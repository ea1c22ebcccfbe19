"""Asking a kernel whether it takes some dtypes and shapes, which fake tensors often do not know."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import (
    Args,
    Kwargs,
    Op,
    is_differentiable,
    leaves_in,
    map_leaves,
    map_tensors,
    operands_of,
)
from layerstack.core.requests import without_warnings
from layerstack.graphs.graph import SYMBOLIC
from layerstack.graphs.hollow import SAME_EVERYWHERE
from layerstack.graphs.symbols import example_of

_USUAL = (torch.float32, torch.float64)
# An op whose ints are among these takes operands of any size.
_NO_SIZES = frozenset(("dim", "dims", "reduction", "ignore_index", "correction", "alpha", "beta"))
# Any other is tried at its real size, up to this many elements.
_MAX_ELEMENTS = 1 << 24
_MAX_OPERANDS = 8
_known: dict[Any, bool] = {}


def is_refused(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Try the kernel on made-up operands, once for each kind of call. No mode may be on."""
    if op.is_view or op.is_inplace_view or op.is_random or op.takes_only_shape:
        return False
    if "backward" in op.name or not (tensors := operands_of(op, args, kwargs)):
        return False
    return _refuses_dtypes(op, args, kwargs, tensors) or _refuses_shapes(op, args, kwargs, tensors)


def _refuses_dtypes(op: Op, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> bool:
    kinds = {tensors[0].dtype, *(x.dtype for x in tensors if is_differentiable(x))}
    is_usual = len(kinds) == 1 and tensors[0].dtype in _USUAL
    if is_usual and not op.is_pointwise:
        return False
    # A number may not fit a narrow dtype, and an int has no negative powers.
    numbers = [] if is_usual else leaves_in(int | float, (args, kwargs))
    ranges = [(n < 0, int(min(abs(n), 2**64)).bit_length() if n == n else -1) for n in numbers]
    key = op, *((x.dtype, x.device, not x.ndim) for x in tensors), *map(type, args)
    key += tuple(ranges) if op.is_pointwise or "fill" in op.name else ()
    if key not in _known:
        named = map_leaves(SYMBOLIC, example_of, op.bind(args, kwargs))
        may_shrink = op.is_pointwise or _takes_no_sizes(named)
        if not may_shrink and sum(example_of(x.numel()) for x in tensors) > _MAX_ELEMENTS:
            return False
        size = functools.partial(min, 2) if may_shrink else int
        # If it fails in float32 too, then the made-up values are to blame.
        _known[key] = _fails(op, named, size) and (
            op.is_pointwise or not _fails(op, named, size, kinds)
        )
    return _known[key]


def _refuses_shapes(op: Op, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> bool:
    """The made-up operands are small, and keep which of their sizes are equal and which larger."""
    if op.is_pointwise or op.name in SAME_EVERYWHERE or len(tensors) > _MAX_OPERANDS:
        return False
    named = map_leaves(SYMBOLIC, example_of, op.bind(args, kwargs))
    shapes = [tuple(map(example_of, x.shape)) for x in tensors]
    # An index into nothing, or a made-up pivot, would stop an accelerator.
    is_unsafe = any(0 in shape for shape in shapes) or any("pivots" in name for name in named)
    if is_unsafe or not _takes_no_sizes(named):
        return False
    small = {n: i for i, n in enumerate(sorted({1}.union(*shapes)), 1)}
    key = op, *leaves_in(int | str, named), *((x.dtype, x.device) for x in tensors)
    key += tuple(tuple(map(small.get, shape)) for shape in shapes)
    if key not in _known:
        _known[key] = _fails(op, named, small.__getitem__)
    # The kernel may only have wanted a multiple of some size.
    return _known[key] and (sum(map(math.prod, shapes)) > _MAX_ELEMENTS or _fails(op, named, int))


def _takes_no_sizes(named: Kwargs) -> bool:
    ints = (n for name, x in named.items() if name not in _NO_SIZES for n in leaves_in(int, x))
    return all(isinstance(n, bool) for n in ints)


def _fails(
    op: Op, named: Kwargs, size: Callable[[int], int], in_float32: Collection[torch.dtype] = ()
) -> bool:
    def made_up(x: Tensor) -> Tensor:
        shape = [size(example_of(n)) for n in x.shape]
        dtype = torch.float32 if x.dtype in in_float32 else x.dtype
        fill = int(op.is_pointwise or x.is_floating_point())
        return torch.full(shape, fill, dtype=dtype, device=x.device)

    values, options = op.unbind(map_tensors(made_up, named))
    try:
        without_warnings(lambda: op.overload(*values, **options))
    except Exception:
        return True
    return False
