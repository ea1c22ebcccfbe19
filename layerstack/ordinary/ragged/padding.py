"""The vocabulary of the ragged rules: dims, lining them up, and filling the padding."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.aliases import annotate
from layerstack.core.ops import Op, each_tensor, is_differentiable
from layerstack.core.ragged import Dim, Ragged, count_of
from layerstack.core.stack import current_stack, top
from layerstack.core.wrapper import without_dead_wrappers
from layerstack.interpreters.vmap.queries import on_all_lanes
from layerstack.rules.registry import R, each_op

aten = torch.ops.aten
# Each is called as `rule(op, *args, **kwargs)`, from user code, if some operand is ragged.
RULES: dict[Op, Callable[..., Any]] = {}
# Under a trace, a dim is padded to this or to one of its doubles, so that few graphs are needed.
_LEAST_TRACED = 32
# Counts the writes to ragged tensors. Any of them may have reached another's padding, by a view.
WRITES = [0]


class NoRule(Exception):
    """Leaves a call to the loop. A rule raises it before any side effect."""


def rule(*ops: Any) -> Callable[[R], R]:
    def decorate(function: R) -> R:
        RULES.update(dict.fromkeys(each_op(*ops), function))
        return function

    return decorate


def require(condition: object) -> None:
    if not condition:
        raise NoRule


def anywhere(condition: Tensor) -> bool:
    """Whether some element is true in some lane of the running vmaps."""
    return bool(on_all_lanes(condition, lambda lanes: bool(lanes.any())))


def drop_dead_wrappers(operands: Iterable[Any]) -> None:
    """A ragged tensor that was made in an inner transform may be used after it."""
    for x in operands:
        if type(x) is Ragged:
            x.padded = without_dead_wrappers(x.padded)
            x.dims = tuple(each_tensor(without_dead_wrappers, x.dims))


# Dims


def is_uneven(dim: Dim) -> bool:
    return isinstance(dim, Tensor)


def is_one(dim: Dim) -> bool:
    return not isinstance(dim, Tensor) and dim == 1


def capacity(dim: Dim) -> int:
    return dim.shape[0] if isinstance(dim, Tensor) else dim


def dims_of(x: Tensor) -> list[Dim]:
    return list(x.dims if type(x) is Ragged else x.shape)


def padded_of(x: Tensor) -> Tensor:
    return x.padded if type(x) is Ragged else x


def place_of(dim: int, x: Tensor) -> int:
    """Make a dim non-negative. If it is out of range, the loop raises torch's own error."""
    require(-x.ndim <= dim < x.ndim)
    return dim % x.ndim


def ragged(padded: Tensor, dims: Sequence[Dim]) -> Tensor:
    """Pair a tensor with its uneven dims, if it has any. The other sizes are its own."""
    if not any(map(is_uneven, dims)):
        return padded
    pairs = zip(dims, padded.shape, strict=True)
    return Ragged(padded, [dim if is_uneven(dim) else size for dim, size in pairs])


def dim_of_counts(counts: Tensor, limit: int) -> Dim:
    """Outside the vmaps, make the dim of lanes that have `counts` elements, at most `limit`."""
    if counts.numel() == 0:  # With no lane to tell the size, Python may not read it.
        return counts.new_zeros(*counts.shape, limit, dtype=torch.bool) if limit else 0
    least, most = counts.aminmax()
    is_exported = private.is_making_fx()  # That graph has to serve every count.
    if not (is_exported or any(layer.traits.traces for layer in current_stack())):
        if int(least) == (size := int(most)):
            return size
    elif least == most:
        return int(most)
    else:
        size = limit if is_exported else _LEAST_TRACED
        while size < limit and most > size:
            size *= 2
    return torch.arange(min(size, limit), device=counts.device) >= counts.unsqueeze(-1)


def dim_for(count: Tensor, limit: int) -> Dim:
    """Make a dim of `count` elements, a mapped number that is at most `limit`."""
    dim: Dim = on_all_lanes(count, lambda counts: dim_of_counts(counts, limit))
    return dim


def same(one: Dim, other: Dim) -> Dim:
    """Join two dims that must be equal in each lane. The one with less padding stands for both."""
    if one is other:
        return one
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        require(not is_uneven(one) and not is_uneven(other) and one == other)
        return one
    require(one.device == other.device)
    if capacity(one) == capacity(other):
        require(not anywhere(one != other))
        return one
    require(not anywhere(torch.as_tensor(count_of(one) != count_of(other))))
    return min(one, other, key=capacity)


def broadcast(*shapes: Sequence[Dim]) -> list[Dim]:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    wide = ([dim for dim in column if not is_one(dim)] or [1] for column in columns)
    return [functools.reduce(same, column) for column in wide][::-1]


# Padding


def _column(mark: Tensor, ones: int) -> Tensor:
    """Give a mark trailing dims. Most ops need the same, so it is kept for each layer."""
    if not ones:
        return mark
    layer: Any = top()
    notes, key = annotate(mark), (layer.token, ones)
    kept = notes.columns = notes.columns or {}
    if key not in kept:
        # Nothing writes a mark, so autograd need not know of the view.
        kept[key] = aten._unsafe_view.default(mark, [capacity(mark), *[1] * ones])
    return kept[key]


def padding(dims: Sequence[Dim], places: Iterable[int] | None = None) -> Tensor | None:
    """Mark the padding along some of `dims`, or all. The result broadcasts to the padded shape."""
    found = None
    for place in range(len(dims)) if places is None else places:
        if isinstance(mark := dims[place], Tensor):
            mark = _column(mark, len(dims) - 1 - place)
            found = mark if found is None else found | mark
    return found


def fill(padded: Tensor, dims: Sequence[Dim], value: Any, places: Any = None) -> Tensor:
    """Put `value` in the padding, broadcasting `padded` along those dims if need be."""
    marks = padding(dims, places)
    return padded if marks is None else padded.masked_fill(_on(padded.device, marks), value)


def _on(device: torch.device, marks: Tensor) -> Tensor:
    return marks if marks.device == device else marks.to(device)


def guard(padded: Tensor, dims: Sequence[Dim], places: Any = None) -> Tensor:
    """Keep the cotangent of the padding from going further back."""
    return fill(padded, dims, 0, places) if is_differentiable(padded) else padded


def guarded(padded: Tensor, dims: Sequence[Dim]) -> Tensor:
    """Make a result into whose padding real elements have gone."""
    return as_zeroed(ragged(guard(padded, dims), dims), is_differentiable(padded))


def as_zeroed(x: Tensor, is_so: bool = True) -> Tensor:
    """Note that the padding is zero, and so are its derivatives, which saves filling it."""
    if is_so and type(x) is Ragged:
        x.zeroed_at = WRITES[0]
    return x


def is_zeroed(x: Any) -> bool:
    return type(x) is Ragged and x.zeroed_at == WRITES[0]


def fitted(x: Tensor, dims: Sequence[Dim]) -> Tensor:
    """Unwrap an operand that has been joined with the last of `dims`, and cut it to their size."""
    if type(x) is not Ragged:
        return x
    padded = x.padded
    for place in range(-x.ndim, 0):
        own, joined = x.dims[place], dims[place]
        if own is not joined and is_uneven(own) and capacity(own) > capacity(joined):
            padded = padded.narrow(place, 0, capacity(joined))
    return padded


def filled(x: Tensor, dims: Sequence[Dim], value: Any) -> Tensor:
    """Like `fitted`, with `value` in all the padding that the operand itself has."""
    if value == 0 and is_zeroed(x):
        return fitted(x, dims)
    pairs = zip(dims_of(x), dims[len(dims) - x.ndim :], strict=True)
    return fill(fitted(x, dims), [new if is_uneven(own) else 1 for own, new in pairs], value)


def spread_places(x: Tensor, dims: Sequence[Dim]) -> list[int]:
    """List the uneven ones among `dims` along which an operand is broadcast."""
    own = [*[1] * (len(dims) - x.ndim), *dims_of(x)]
    return [i for i, dim in enumerate(dims) if is_uneven(dim) and not is_uneven(own[i])]
