"""Ragged rules for views and for joining tensors.

A view of the padded tensor will do if its padding is padding of the source too. Any other is a
pick, which is tied to its source. See NOTE [Ties].
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import Op, is_differentiable
from layerstack.core.ragged import Dim, Ragged, count_of
from layerstack.interpreters.ties import Tie
from layerstack.ordinary.picks import pick, pick_laid_out
from layerstack.ordinary.ragged.padding import (
    anywhere,
    broadcast,
    capacity,
    dim_for,
    dims_of,
    fitted,
    is_uneven,
    padded_of,
    padding,
    place_of,
    ragged,
    require,
    rule,
    same,
    spread_places,
)
from layerstack.ordinary.ragged.reductions import Call, along_rule

aten = torch.ops.aten


def _picked(padded: Tensor, place: int, positions: Tensor, dim: Dim | None = None) -> Tensor:
    """View the elements at `positions` along one dim. The padding of `dim` shows none of them."""
    source = padded.movedim(place, 0)
    return pick(source, [positions], dim if isinstance(dim, Tensor) else None).movedim(0, place)


def checked(index: Tensor, dim: Dim, beyond: int, wraps: bool = True) -> Tensor:
    """Count negative positions from each lane's own end, and put those out of range `beyond`."""
    count = count_of(dim)
    if wraps:
        index = torch.where(index < 0, index + count, index)
    return index.masked_fill((index < 0) | (index >= count), beyond)


def at_position(x: Tensor, place: int, position: Tensor) -> Tensor:
    """`select`, at a position that may differ between lanes."""
    dims = dims_of(x)
    dim = dims.pop(place)
    source = padded_of(x).movedim(place, 0)
    tie = Tie(source, [checked(position, dim, capacity(dim))])
    return ragged(pick_laid_out(tie, source.stride()[1:]), dims)


def window(x: Tensor, place: int, start: Tensor, stop: Tensor, step: int) -> Tensor:
    """Slice between bounds that may differ between lanes, and lie within each one's size."""
    dims = dims_of(x)
    size = capacity(dims[place])
    dim = dims[place] = dim_for(
        ((stop - start + (step - 1)) // step).clamp(min=0), -(size // -step)
    )
    steps = torch.arange(0, capacity(dim) * step, step, device=x.device)
    positions = (start + steps).clamp(max=size - 1)
    source = padded_of(x).movedim(place, 0)
    own, *others = source.stride()
    # The slice leaves gaps between the rows that it cuts, even if the padded one does not.
    strides = [own * step, *(s * 2 if s > own else s for s in others)]
    tie = Tie(source, [positions], dim if isinstance(dim, Tensor) else None)
    return ragged(pick_laid_out(tie, strides).movedim(0, place), dims)


def bounds(given: slice, dim: Dim, device: torch.device) -> tuple[Tensor, Tensor, int]:
    """Give a slice's start and stop as positions within the size, and its step."""
    size = count_of(dim)

    def bound(value: Any, default: Dim) -> Tensor:
        end = torch.as_tensor(default if value is None else value, device=device).long()
        end = torch.where(end < 0, end + size, end)
        return end.clamp(min=0).minimum(size) if isinstance(size, Tensor) else end.clamp(0, size)

    step = 1 if given.step is None else int(given.step)
    if step <= 0:
        raise ValueError("step must be greater than zero")
    return bound(given.start, 0), bound(given.stop, size), step


@along_rule(aten.select.int)
def _select(call: Call) -> Tensor:
    position = torch.full((), call.named["index"], device=call.x.device)
    return at_position(call.x, call.places[0], position)


@along_rule(aten.slice.Tensor)
def _slice(call: Call) -> Tensor:
    x, place = call.x, call.places[0]
    given = slice(call.named["start"], call.named["end"], call.named["step"])
    return window(x, place, *bounds(given, x.dims[place], x.device))


@rule(aten.unsqueeze.default)
def unsqueeze(op: Op, x: Ragged, dim: int) -> Tensor:
    padded, place = x.padded.unsqueeze(dim), dim % (x.ndim + 1)
    return Ragged(padded, (*x.dims[:place], 1, *x.dims[place:]))


@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(op: Op, x: Ragged, given: Any = None) -> Tensor:
    given = range(x.ndim) if given is None else [given] if isinstance(given, int) else given
    dropped = []
    for place in (place_of(dim, x) for dim in given):
        if isinstance(count := count_of(x.dims[place]), Tensor):
            require(not anywhere(count == 1))  # That lane would have another rank.
        elif count == 1:
            dropped.append(place)
    return Ragged(x.padded.squeeze(dropped), [d for i, d in enumerate(x.dims) if i not in dropped])


@rule(aten.permute.default, aten.transpose.int, aten.t.default)
def permute(op: Op, x: Ragged, *args: Any) -> Tensor:
    padded, dims = op.overload(x.padded, *args), list(x.dims)
    if op.name == "permute":
        return Ragged(padded, [dims[place] for place in args[0]])
    one, other = args or (0, -1)
    dims[one], dims[other] = dims[other], dims[one]
    return Ragged(padded, dims)


def _expanded(x: Tensor, dims: list[Dim]) -> Tensor:
    require(x.ndim <= len(dims))
    padded = fitted(x, dims)[(None,) * (len(dims) - x.ndim)]
    for place in spread_places(x, dims) if is_differentiable(x) else ():
        zeros = torch.zeros(capacity(dims[place]), dtype=torch.int64, device=x.device)
        padded = _picked(padded, place, zeros, dims[place])
    return ragged(padded.expand([*map(capacity, dims)]), dims)


@rule(aten.expand.default, aten.broadcast_to.default)
def expand(op: Op, x: Ragged, sizes: list[int], **_: bool) -> Tensor:
    require(len(sizes) >= x.ndim)
    dims = [*[1] * (len(sizes) - x.ndim), *x.dims]
    require(all(size == -1 for size, dim in zip(sizes, dims, strict=True) if is_uneven(dim)))
    return ragged(x.padded.expand(sizes), dims)


@rule(aten.expand_as)
def expand_as(op: Op, x: Tensor, other: Tensor) -> Tensor:
    dims = broadcast(dims_of(x), dims_of(other))
    require(len(dims) == other.ndim and not spread_places(other, dims))
    require(fitted(other, dims).shape == tuple(map(capacity, dims)))
    return _expanded(x, dims)


@rule(aten.broadcast_tensors)
def broadcast_tensors(op: Op, tensors: list[Tensor]) -> list[Tensor]:
    dims = broadcast(*map(dims_of, tensors))
    return [_expanded(x, dims) for x in tensors]


def _compacted(padded: Tensor, dims: list[Dim], place: int, marks: Tensor, is_view: bool) -> Tensor:
    """Move to the end of one dim the padding, which `marks` shows to be scattered along it."""
    dim = dims[place] = dim_for((~marks).sum(), len(marks))
    order = marks.byte().argsort(stable=True)[: capacity(dim)]
    moved = _picked(padded, place, order) if is_view else padded.index_select(place, order)
    return ragged(moved, dims)


def _merged(x: Ragged, start: int, end: int, reshape: Any) -> Tensor:
    """Make one dim of those from `start` to `end`."""
    joined, sizes = x.dims[start : end + 1], x.padded.shape
    padded = reshape(
        x.padded, [*sizes[:start], math.prod(sizes[start : end + 1]), *sizes[end + 1 :]]
    )
    dims: list[Dim] = [*x.dims[:start], 1, *x.dims[end + 1 :]]
    if (marks := padding(joined)) is None:
        return ragged(padded, dims)
    last = max(i for i, dim in enumerate(joined) if is_uneven(dim))
    width = math.prod(sizes[start + last + 1 : end + 1])
    is_in_order = width and not any(is_uneven(dim) or dim != 1 for dim in joined[:last])
    if is_in_order and width == 1:
        dims[start] = joined[last]
        return ragged(padded, dims)
    marks = dims[start] = marks.expand(sizes[start : end + 1]).flatten()
    return ragged(padded, dims) if is_in_order else _compacted(padded, dims, start, marks, True)


@rule(aten.flatten.using_ints, aten.ravel)
def flatten(op: Op, x: Ragged, start: int = 0, end: int = -1) -> Tensor:
    start, end = place_of(start, x), place_of(end, x)
    require(start <= end)
    return x if start == end else _merged(x, start, end, aten.reshape.default)


@rule(aten.view.default, aten.reshape.default)
def reshape(op: Op, x: Ragged, sizes: list[int]) -> Tensor:
    """The uneven size is the one given as -1, and the dims before it hold the same elements."""
    require(sizes.count(-1) == 1 and 0 not in sizes)
    place = sizes.index(-1)
    lead, tail = math.prod(sizes[:place]), math.prod(sizes[place + 1 :])
    first = next(i for i, dim in enumerate(x.dims) if is_uneven(dim))
    starts = [i for i in range(first + 1) if math.prod(x.padded.shape[:i]) == lead]
    require(starts)
    start, end = starts[-1], x.ndim - 1
    width = 1
    while end > start and not is_uneven(x.dims[end]) and x.dims[end] and width != tail:
        if tail % (width * capacity(x.dims[end])):
            break
        width, end = width * capacity(x.dims[end]), end - 1  # This dim stays within the tail.
    merged = _merged(x, start, end, op.overload)
    dim, group = dims_of(merged)[start], tail // width
    if isinstance(dim, Tensor) and group > 1:
        require(len(dim) % group == 0 and not anywhere(torch.as_tensor(count_of(dim)) % group != 0))
        dim = dim[::group]
    dims: list[Dim] = [*sizes[:place], dim, *sizes[place + 1 :]]
    return ragged(op.overload(padded_of(merged), sizes), dims)


@rule(aten.view_as, aten.reshape_as)
def reshape_as(op: Op, x: Tensor, other: Tensor) -> Tensor:
    wanted = dims_of(other)
    require(type(x) is Ragged and sum(map(is_uneven, wanted)) == 1)
    sizes = [-1 if isinstance(dim, Tensor) else dim for dim in wanted]
    result = x.view(sizes) if op.name == "view_as" else x.reshape(sizes)
    same(dims_of(result)[sizes.index(-1)], wanted[sizes.index(-1)])
    return result


@rule(aten.stack.default)
def stack(op: Op, tensors: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@rule(aten.cat.default)
def cat(op: Op, tensors: list[Tensor], dim: int = 0) -> Tensor:
    require(len({x.ndim for x in tensors}) == 1)
    place, columns = place_of(dim, tensors[0]), list(zip(*map(dims_of, tensors), strict=True))
    dims = [1 if i == place else functools.reduce(same, each) for i, each in enumerate(columns)]
    pairs = zip(tensors, columns[place], strict=True)
    padded = torch.cat([fitted(x, [*dims[:place], d, *dims[place + 1 :]]) for x, d in pairs], place)
    if not any(map(is_uneven, columns[place])):
        return ragged(padded, dims)
    marks = [
        d if isinstance(d, Tensor) else torch.zeros(d, dtype=torch.bool, device=padded.device)
        for d in columns[place]
    ]
    return _compacted(padded, dims, place, torch.cat(marks), False)
