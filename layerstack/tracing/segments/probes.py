"""Asking a kernel whether it takes some dtypes, which fake tensors often do not know."""

from __future__ import annotations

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
from layerstack.graphs.symbols import example_of

_USUAL = (torch.float32, torch.float64)
# An op whose ints are among these takes operands of any size.
_NO_SIZES = frozenset(("dim", "dims", "reduction", "ignore_index", "correction", "alpha", "beta"))
# Any other is tried at its real size, up to this many elements.
_MAX_ELEMENTS = 1 << 24
_known: dict[Any, bool] = {}


def refuses_dtypes(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Try the kernel on made-up operands, once for each mix of dtypes. No mode may be on."""
    if op.is_view or op.is_inplace_view or op.is_random or op.takes_only_shape:
        return False
    if not (tensors := operands_of(op, args, kwargs)):
        return False
    kinds = {tensors[0].dtype, *(x.dtype for x in tensors if is_differentiable(x))}
    is_usual = len(kinds) == 1 and tensors[0].dtype in _USUAL
    if "backward" in op.name or (is_usual and not op.is_pointwise):
        return False
    # A number may not fit a narrow dtype, and an int has no negative powers.
    numbers = [] if is_usual else leaves_in(int | float, (args, kwargs))
    ranges = [(n < 0, int(min(abs(n), 2**64)).bit_length() if n == n else -1) for n in numbers]
    key = op, *((x.dtype, x.device, not x.ndim) for x in tensors), *map(type, args)
    key += tuple(ranges) if op.is_pointwise or "fill" in op.name else ()
    if key not in _known:
        named = map_leaves(SYMBOLIC, example_of, op.bind(args, kwargs))
        ints = (n for name, x in named.items() if name not in _NO_SIZES for n in leaves_in(int, x))
        may_shrink = op.is_pointwise or all(isinstance(n, bool) for n in ints)
        if not may_shrink and sum(example_of(x.numel()) for x in tensors) > _MAX_ELEMENTS:
            return False

        def fails(in_float32: bool) -> bool:
            def made_up(x: Tensor) -> Tensor:
                shape = [min(n, 2) if may_shrink else n for n in map(example_of, x.shape)]
                dtype = torch.float32 if in_float32 and x.dtype in kinds else x.dtype
                fill = int(op.is_pointwise or x.is_floating_point())
                return torch.full(shape, fill, dtype=dtype, device=x.device)

            values, options = op.unbind(map_tensors(made_up, named))
            try:
                without_warnings(lambda: op.overload(*values, **options))
            except Exception:
                return True
            return False

        # If it fails in float32 too, then the made-up values are to blame.
        _known[key] = fails(False) and (op.is_pointwise or not fails(True))
    return _known[key]
