"""Finding the calls that a kernel would refuse, and fake tensors would not."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import (
    MASK_DTYPES,
    Args,
    Kwargs,
    Op,
    is_differentiable,
    leaves_in,
    map_leaves,
    map_tensors,
    operands_of,
    tensors_in,
)
from layerstack.core.requests import without_warnings
from layerstack.core.shape_dtype import SYMBOLIC, span_of, spans_cross
from layerstack.graphs.hollow import SAME_EVERYWHERE
from layerstack.graphs.symbols import example_of

_NUMBERS = (int, float, torch.SymInt)
_USUAL = (torch.float32, torch.float64)
# An op whose ints are among these takes operands of any size.
_NO_SIZES = frozenset(("dim", "dims", "reduction", "ignore_index", "correction", "alpha", "beta"))
# Any other is tried at its real size, up to this many elements.
_MAX_ELEMENTS = 1 << 24
_MAX_OPERANDS = 8
# Fake tensors check these as their kernels do, which would be slow to try.
_TRUSTED = SAME_EVERYWHERE | {"convolution", "native_layer_norm", "embedding"}
# Operands whose values must suit the others' shapes, as those of a mask must.
_NOT_MADE_UP = re.compile("pivots|lengths|offsets|repeats|sizes")
_MAX_KNOWN = 4096
_known: dict[Any, bool] = {}
# The numbers that a narrow dtype holds.
_RANGES: dict[torch.dtype, Any] = {
    **{dtype: torch.finfo(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32)},
    **{dtype: torch.iinfo(dtype) for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32)},
}


def is_refused(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Most kernels are tried on made-up operands, once for each kind of call. No mode may be on."""
    if op.is_view or op.is_inplace_view:
        return False
    tensors = operands_of(op, args, kwargs)
    if op.writes and any(_overlaps(x, tensors) for x in op.written(args, kwargs)):
        return True
    if op.is_random or "backward" in op.name:
        return False
    if op.takes_only_shape or not tensors:
        return not all(_fits(example_of(n), dtype) for n, dtype in _values(op, args, kwargs))
    if len(_known) > _MAX_KNOWN:
        _known.clear()
    return _refuses_dtypes(op, args, kwargs, tensors) or _refuses_shapes(op, args, kwargs, tensors)


def bound_symbols(op: Op, args: Args, kwargs: Kwargs) -> None:
    """Fix the symbols at whose other values a call could be refused, or could not be factored."""
    for number, dtype in _values(op, args, kwargs):
        if type(number) is torch.SymInt and dtype.itemsize < 8 and not _fits(number, dtype):
            int(number)  # To compare a symbol, or to read it, is to assume the outcome.
    if op.name == "convolution":
        for size in leaves_in(torch.SymInt, (args[1].shape[2:], args[3:6])):
            int(size)


def _values(op: Op, args: Args, kwargs: Kwargs) -> list[tuple[Any, torch.dtype]]:
    """Pair each number that a call computes with and each dtype that it may be given."""
    named = op.bind(args, kwargs)
    numbers = [named[name] for name in op.value_parameters if type(named[name]) in _NUMBERS]
    dtypes = [named["dtype"]] if named.get("dtype") else [x.dtype for x in tensors_in(args)]
    return list(itertools.product(numbers, dtypes))


def _fits(number: Any, dtype: torch.dtype) -> bool:
    if dtype not in _RANGES or (type(number) is float and not math.isfinite(number)):
        return True
    least, most = _RANGES[dtype].min, _RANGES[dtype].max
    return (
        bool(int(least) <= number <= int(most)) if most < 2**63 or type(number) is float else True
    )


def _overlaps(target: Tensor, operands: list[Tensor]) -> bool:
    """Whether a kernel may refuse a write, as the result would depend on its order."""
    pairs = zip(target.shape, target.stride(), strict=True)
    if any(example_of(size) > 1 and not example_of(step) for size, step in pairs):
        return True
    storage = target.untyped_storage()
    sharers = (x for x in operands if x is not target and x.untyped_storage() is storage)
    return any(spans_cross(target, x) or _is_rearranged(target, x) for x in sharers)


def _is_rearranged(x: Tensor, y: Tensor) -> bool:
    return span_of(x) is not None and span_of(x) == span_of(y) and x.stride() != y.stride()


def _refuses_dtypes(op: Op, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> bool:
    takes_no_index = op.name in SAME_EVERYWHERE
    kinds = {
        tensors[0].dtype,
        *(x.dtype for x in tensors if takes_no_index or is_differentiable(x)),
    }
    is_usual = len(kinds) == 1 and tensors[0].dtype in _USUAL
    heeds_numbers = op.is_pointwise or "fill" in op.name
    if is_usual and not heeds_numbers:
        return False
    key = op, *((x.dtype, x.device, not x.ndim) for x in tensors), *map(type, args)
    if heeds_numbers:  # One may not fit a narrow dtype, and an int has no negative powers.
        numbers = (n for n in leaves_in(_NUMBERS, (args, kwargs)) if type(n) is not bool)
        for n in map(example_of, numbers):
            key += (repr(n < 0 if all(_fits(n, dtype) for dtype in kinds) else n),)
    if (found := _known.get(key)) is None:
        named = map_leaves(SYMBOLIC, example_of, op.bind(args, kwargs))
        may_shrink = op.is_pointwise or _takes_no_sizes(named)
        if not may_shrink and sum(example_of(x.numel()) for x in tensors) > _MAX_ELEMENTS:
            return False
        size = functools.partial(min, 2) if may_shrink else int
        # If it fails in float32 too, then the made-up values are to blame.
        found = _known[key] = _fails(op, named, size) and (
            op.is_pointwise or is_usual or not _fails(op, named, size, kinds)
        )
    return found


def _refuses_shapes(op: Op, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> bool:
    if op.is_pointwise or op.name in _TRUSTED or len(tensors) > _MAX_OPERANDS:
        return False
    named = map_leaves(SYMBOLIC, example_of, op.bind(args, kwargs))
    shapes = [tuple(map(example_of, x.shape)) for x in tensors]
    # An index into nothing would stop an accelerator.
    may_stop = any(0 in shape for shape in shapes) and not all(x.is_cpu for x in tensors)
    has_mask = any(
        x.dtype in MASK_DTYPES for x in tensors_in([named.get("mask"), named.get("indices")])
    )
    if may_stop or has_mask or any(map(_NOT_MADE_UP.search, op.tensor_parameters)):
        return False

    def fails(size: Callable[[int], int]) -> bool:
        key = op, *leaves_in(int | str, named), *((x.dtype, x.device) for x in tensors)
        key += tuple(tuple(map(size, shape)) for shape in shapes)
        if (found := _known.get(key)) is None:
            found = _known[key] = _fails(op, named, size)
        return found

    is_small = sum(map(math.prod, shapes)) <= _MAX_ELEMENTS
    if not _takes_no_sizes(named):
        return is_small and fails(int)
    # These sizes keep which are equal and which larger, but a kernel may want a multiple too.
    order = sorted({0, 1}.union(*shapes))
    return fails(order.index) and (not is_small or fails(int))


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
