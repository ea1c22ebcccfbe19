"""Ragged rules for selecting, gathering and scattering.

The padding of an index points at position 0 to read, or to add a zero. For any other write it
points at a spare position past the end, which is then cut off.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import MASK_DTYPES, Op, op_of, tensors_in
from layerstack.core.ragged import Dim, Ragged, count_of
from layerstack.interpreters.vmap.queries import has_lanes, is_mapped, on_all_lanes
from layerstack.ordinary.ragged.padding import (
    anywhere,
    as_zeroed,
    broadcast,
    capacity,
    dim_of_counts,
    dims_of,
    fill,
    filled,
    fitted,
    guard,
    guarded,
    is_one,
    is_uneven,
    is_zeroed,
    padded_of,
    place_of,
    ragged,
    require,
    rule,
    same,
    spread_places,
)
from layerstack.ordinary.ragged.shapes import checked

aten = torch.ops.aten
Indices = Sequence[Tensor | None]


def may_be_uneven(x: Any) -> bool:
    """Whether the lanes may differ in how many elements of `x` are true."""
    return type(x) is Ragged or (is_mapped(x) and x.layout is torch.strided and has_lanes())


def positions(x: Tensor) -> list[Tensor]:
    """From user code, give for each dim the positions of the elements that are not zero."""
    mask = filled(x, x.dims, 0) if type(x) is Ragged else x
    shape, total = mask.shape, math.prod(mask.shape)

    def search(lanes: Tensor) -> tuple[Dim, list[Tensor]]:
        """Send each position to the slot of its turn. Those of false elements go to slot 0."""
        flat = lanes.bool().flatten(-len(shape))
        dim = dim_of_counts(flat.sum(-1), total)
        size = dim.shape[-1] if isinstance(dim, Tensor) else dim
        places = torch.arange(total, device=flat.device).expand(flat.shape)
        slots = places.new_zeros(*flat.shape[:-1], 1 + size)
        rest, columns = slots.scatter(-1, flat.cumsum(-1) * flat, places)[..., 1:], []
        for n in reversed(shape[1:]):
            before = rest.div(max(n, 1), rounding_mode="trunc")
            columns.append(rest - before * n)
            rest = before
        return dim, [rest, *reversed(columns)]

    dim, columns = on_all_lanes(mask, search)
    return [as_zeroed(ragged(column, [dim])) for column in columns]


def nonzero(x: Tensor) -> Tensor:
    return torch.stack(positions(x), 1) if x.ndim else positions(x[None])[0].unsqueeze(1)[:, :0]


rule(aten.nonzero.default)(lambda op, x: nonzero(x))


def without_masks(x: Tensor, indices: Indices) -> list[Tensor | None]:
    """Replace each mask by the positions of its true elements, one index for each of its dims."""
    result: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in MASK_DTYPES:
            result.append(index)
            continue
        covered = dims_of(x)[len(result) : len(result) + index.ndim]
        require(len(covered) == index.ndim > 0)
        for pair in zip(covered, dims_of(index), strict=True):
            same(*pair)
        result += positions(index)
    return result


def _to_read(index: Tensor, dims: list[Dim], source: Dim, wraps: bool) -> Tensor:
    """Unwrap an index that has been joined with `dims`, and points into the dim `source`."""
    if is_uneven(source):
        index = checked(index, source, capacity(source), wraps)
    return filled(index, dims, 0)


def _to_write(index: Tensor, dims: list[Dim], target: Dim, wraps: bool) -> Tensor:
    spare = capacity(target)
    return fill(checked(fitted(index, dims), target, spare + 1, wraps), dims, spare)


def _with_spare(op: Op, x: Tensor, padded: Tensor, place: int, write: Callable[..., Any]) -> Tensor:
    """Call `write` on a copy of the target that is one longer. It gets the op's pure form too."""
    size = padded.shape[place]
    longer = aten.constant_pad_nd(padded, [0, 0] * (x.ndim - 1 - place) + [0, 1])
    result = write((op.functional or op).overload, longer).narrow(place, 0, size)
    return padded.copy_(result) if op.writes else result.clone()


class _Selection:
    """The dims of `x[indices]`, among which are those of the indices, `joined`."""

    def __init__(self, x: Tensor, indices: Indices) -> None:
        self.indices, self.source = without_masks(x, indices), dims_of(x)
        given = self.given = {i: index for i, index in enumerate(self.indices) if index is not None}
        require(given and len(self.indices) <= x.ndim)
        self.joined = broadcast(*map(dims_of, given.values()))
        # The dims of adjacent indices stay in place. Those of separated ones move to the front.
        start = min(given) if max(given) - min(given) == len(given) - 1 else 0
        others = [dim for i, dim in enumerate(self.source) if i not in given]
        self.dims = [*others[:start], *self.joined, *others[start:]]

    def to_read(self) -> list[Tensor | None]:
        pairs = zip(self.indices, self.source, strict=False)
        return [None if i is None else _to_read(i, self.joined, dim, True) for i, dim in pairs]


def indexed(x: Tensor, indices: Indices) -> Tensor:
    """From user code, give `x[indices]`."""
    chosen = _Selection(x, indices)
    safe, (place, *others) = chosen.to_read(), chosen.given
    is_found = any(i.dtype in MASK_DTYPES or is_zeroed(i) for i in tensors_in(indices))
    if is_found and not others:  # `positions` gives none that is negative, so a quicker op will do.
        return guarded(padded_of(x).index_select(place, *tensors_in(safe)), chosen.dims)
    return guarded(aten.index.Tensor(padded_of(x), safe), chosen.dims)


rule(aten.index.Tensor)(lambda op, x, indices: indexed(x, indices))


@rule(aten.index_put.default, aten.index_put_.default)
def index_put(op: Op, x: Tensor, indices: Indices, values: Tensor, adds: bool = False) -> Tensor:
    chosen = _Selection(x, indices)
    while values.ndim > len(chosen.dims) and is_one(dims_of(values)[0]):
        values = values.squeeze(0)
    require(values.ndim <= len(chosen.dims))
    dims, target, safe = chosen.dims, padded_of(x), chosen.to_read()
    for own, wanted in zip(reversed(dims_of(values)), reversed(dims), strict=False):
        if not is_one(own):
            same(own, wanted)
    source, spread = _resized(values, dims).to(x.device), spread_places(values, dims)
    if adds:
        source = source if is_zeroed(values) and not spread else fill(source, dims, 0)
        return ragged(op.overload(target, safe, source, True), chosen.source)
    source = guard(source, dims, spread)
    place, first = next(iter(chosen.given.items()))
    safe[place] = _to_write(first, chosen.joined, chosen.source[place], True)
    result = _with_spare(op, x, target, place, lambda put, longer: put(longer, safe, source))
    return ragged(result, chosen.source)


def _resized(x: Tensor, dims: Sequence[Dim]) -> Tensor:
    """Like `fitted`, but it adds padding too, to suit a target that cannot be cut."""
    padded = fitted(x, dims)
    pairs = zip(reversed(dims_of(x)), reversed(dims), strict=False)
    lacks = [max(capacity(new) - capacity(own), 0) if is_uneven(own) else 0 for own, new in pairs]
    return (
        aten.constant_pad_nd(padded, [n for k in lacks for n in (0, k)]) if any(lacks) else padded
    )


@rule(aten.index_select.default)
def index_select(op: Op, x: Tensor, dim: int, index: Tensor) -> Tensor:
    require(index.ndim == 1)
    place, dims = place_of(dim, x), dims_of(x)
    safe = _to_read(index, dims_of(index), dims[place], False)
    (dims[place],) = dims_of(index)
    return guarded(op.overload(padded_of(x), place, safe), dims)


def _dims_with_index(x: Tensor, place: int, index: Tensor) -> list[Dim]:
    """Give the dims of the index of a `gather` or `scatter` along one dim of `x`."""
    require(index.ndim == x.ndim)
    dims = dims_of(index)
    for i, own in enumerate(dims_of(x)):
        if i != place and (is_uneven(own) or is_uneven(dims[i])):
            dims[i] = same(dims[i], own)
    return dims


@rule(aten.gather.default)
def gather(op: Op, x: Tensor, dim: int, index: Tensor, **_: bool) -> Tensor:
    place = place_of(dim, x)
    dims = _dims_with_index(x, place, index)
    result = op.overload(padded_of(x), place, _to_read(index, dims, dims_of(x)[place], False))
    return guarded(result, dims)


@rule(
    *(aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_, aten.scatter_reduce),
    *(aten.scatter_reduce_, aten.index_add, aten.index_add_, aten.index_copy, aten.index_copy_),
    *(aten.index_reduce, aten.index_reduce_),
)
def scatter(
    op: Op, x: Tensor, dim: int, index: Tensor, source: Any, *args: Any, **kwargs: Any
) -> Any:
    place, target, own = place_of(dim, x), padded_of(x), dims_of(x)
    if op.name.startswith("index"):
        require(index.ndim == 1)
        joined = dims_of(index)
        dims = [*own[:place], *joined, *own[place + 1 :]]
    else:
        dims = joined = _dims_with_index(x, place, index)
    needs_filling = not is_zeroed(source)
    if isinstance(source, Tensor):
        require(source.ndim == len(dims))
        for one, other in zip(dims_of(source), dims, strict=True):
            if is_uneven(one) or is_uneven(other):
                same(one, other)
        source = _resized(source, dims)
    if "_add" in op.name:
        safe = _to_read(index, joined, own[place], False)
        source = fill(source, dims, 0, [place]) if needs_filling else source
        return ragged(op.overload(target, place, safe, source, *args, **kwargs), own)
    safe = _to_write(index, joined, own[place], False)

    def write(pure: Any, longer: Tensor) -> Any:
        return pure(longer, place, safe, source, *args, **kwargs)

    return ragged(_with_spare(op, x, target, place, write), own)


@rule(aten.index_fill, aten.index_fill_)
def index_fill(op: Op, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    require(index.ndim == 1 and getattr(value, "ndim", 0) == 0)
    put = op_of(aten.index_put_.default if op.writes else aten.index_put.default)
    value = value.to(x.dtype) if isinstance(value, Tensor) else torch.full((), value, dtype=x.dtype)
    return index_put(put, x, [*[None] * place_of(dim, x), index], value)


def selected(x: Tensor, mask: Tensor) -> Tensor:
    require(mask.dtype is torch.bool)
    x, mask = torch.broadcast_tensors(torch.atleast_1d(x), mask)
    return indexed(x, [mask])


rule(aten.masked_select.default)(lambda op, x, mask: selected(x, mask))


@rule(aten.masked_scatter.default, aten.masked_scatter_.default)
def masked_scatter(op: Op, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    require(type(x) is not Ragged and type(mask) is not Ragged)
    flat = source.flatten()
    wanted = torch.broadcast_tensors(x, mask)[1].sum()
    require(not anywhere(wanted > count_of(dims_of(flat)[0])))  # The padding would be taken.
    result: Tensor = op.overload(x, mask, padded_of(flat))
    return result
