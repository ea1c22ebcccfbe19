"""Indexing at mapped positions: `x[i]`, `x[i : i + 3]`, `select` and `narrow`.

Torch would read each position with `item()`. Here it stays a tensor, and the view is a pick.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from layerstack.core.modes import Rewrites
from layerstack.core.ops import MASK_DTYPES, tensors_in
from layerstack.core.ragged import Dim, Ragged
from layerstack.interpreters.vmap.queries import is_mapped, is_mapped_number
from layerstack.ordinary.constructors import assemble
from layerstack.ordinary.picks import pick, with_view_strides
from layerstack.ordinary.ragged.indexing import indexed, may_be_uneven, without_masks
from layerstack.ordinary.ragged.padding import (
    NoRule,
    capacity,
    dim_for,
    dims_of,
    drop_dead_wrappers,
    is_one,
    ragged,
    require,
)
from layerstack.ordinary.ragged.shapes import at_position, bounds, window
from layerstack.rules.batched import wrap_dim

aten = torch.ops.aten
_ALL = slice(None)
# Stands for a place whose size may differ between lanes. See NOTE [Ragged tensors].
_UNEVEN: Literal["uneven"] = "uneven"


class Place(NamedTuple):
    """Where an index points: at `source[indices]`, with its first dims moved to `window_dims`.

    `rest` holds the advanced indices, which apply to that. `strides` are those of a loop's view.
    """

    source: Tensor
    indices: list[Tensor]
    window_dims: list[int]
    rest: tuple[Any, ...] | None
    strides: list[int]

    def view(self) -> Tensor:
        return with_view_strides(self.arrange(pick(self.source, self.indices)), self.strides)

    def arrange(self, gathered: Tensor) -> Tensor:
        leading = list(range(len(self.window_dims)))
        if leading == self.window_dims:
            return gathered
        return gathered.movedim(leading, self.window_dims)


def _get(func: Any, x: Tensor, index: Any) -> Any:
    if type(x) is not Ragged and (type(index) is int or not _needs_rewriting(index)):
        return func(x, index)
    items = _items_of(index)
    place = _UNEVEN if any(map(_is_mapped_mask, items)) else _locate(x, items)
    if place is _UNEVEN:
        with contextlib.suppress(NoRule):
            view, indices = _ragged_view(x, items)
            return indexed(view, indices) if indices else view
    if not isinstance(place, Place):
        return func(x, items)
    if place.rest is None:
        return place.view()
    return place.arrange(aten.index.Tensor(place.source, place.indices))[place.rest]


def _set(func: Any, x: Tensor, index: Any, value: Any) -> Any:
    if Ragged not in (type(x), type(value)) and not _needs_rewriting(index):
        return func(x, index, value)
    items = _items_of(index)
    if type(x) is not Ragged and _fills_a_range(items, value):
        items = tuple(_as_mask(x, items, k) for k in range(len(items)))
    for k, item in enumerate(items):
        if is_mapped_number(item) and item.dtype in MASK_DTYPES:
            # Torch would read it. It selects from a new dim of size 1, as a 1-d mask does.
            if any(other is ... for other in items[:k]):
                x = x.unsqueeze(-1 - sum(map(_dims_taken, items[k:])))
            else:
                x = x.unsqueeze(sum(map(_dims_taken, items[:k])))
            items = (*items[:k], item.unsqueeze(0), *items[k + 1 :])
    place = _UNEVEN if type(value) is Ragged else _locate(x, items)
    if place is _UNEVEN:
        with contextlib.suppress(NoRule):
            return _set_ragged(*_ragged_view(x, items), value)
    if not isinstance(place, Place):
        return func(x, items, value)
    gathered = aten.index.Tensor(place.source, place.indices)
    func(place.arrange(gathered), place.rest or ..., value)
    aten.index_put_.default(place.source, place.indices, gathered)
    return None


def _needs_rewriting(index: Any) -> bool:
    for item in index if isinstance(index, tuple) else (index,):
        if type(item) is slice:
            if _is_window(item):
                return True
        elif type(item) is list or type(item) is tuple:
            if next(tensors_in(item), None) is not None:
                return True
        elif isinstance(item, Tensor) and is_mapped(item) and not _is_list_of_positions(item):
            return True
    return False


def _is_list_of_positions(item: Tensor) -> bool:
    return type(item) is not Ragged and item.dtype not in MASK_DTYPES and item.ndim > 0


def _is_mapped_mask(item: Any) -> bool:
    return may_be_uneven(item) and item.dtype in MASK_DTYPES


def _ragged_view(x: Tensor, items: tuple[Any, ...]) -> tuple[Tensor, list[Tensor | None]]:
    """Apply the basic indices one by one, and list the advanced ones for `aten.index`.

    Torch's own indexing would ask for the sizes.
    """
    spare = x.ndim - sum(map(_dims_taken, items))
    require(spare >= 0 and sum(item is ... for item in items) < 2)
    drop_dead_wrappers((x, *items))
    view, dim, covered = x, 0, 0
    indices: list[Tensor | None] = []
    for given in items:
        item: Any = (
            given if isinstance(given, Tensor) or _is_basic(given) else torch.as_tensor(given)
        )
        if item is None or item is ...:
            view = view if item is ... else view.unsqueeze(dim)
            dim += spare if item is ... else 1
        elif _is_window(item):
            view = window(view, dim, *_bounds(item, dims_of(view)[dim], x.device))
            dim += 1
        elif type(item) is slice:
            if item != _ALL:
                ends = [None if end is None else int(end) for end in (item.start, item.stop)]
                view = aten.slice.Tensor(view, dim, *ends, 1 if item.step is None else item.step)
            dim += 1
        elif _is_position(item) and is_mapped(item):
            view = at_position(view, dim, _as_index(item, x.device))
        elif type(item) is int or _is_position(item):
            view = view.select(dim, int(item))
        else:
            if not item.ndim:  # A truth selects from a new dim of size 1.
                view, item = view.unsqueeze(dim), item[None]
            indices += [*[None] * (dim - covered), item]
            covered = dim = dim + _dims_taken(item)
    return aten.alias.default(x) if view is x and not indices else view, indices


def _set_ragged(view: Tensor, indices: list[Tensor | None], value: Any) -> None:
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=view.dtype, device=view.device)
    if indices:
        aten.index_put_.default(view, without_masks(view, indices), value)
        return
    while value.ndim > view.ndim and is_one(dims_of(value)[0]):
        value = value.squeeze(0)
    view.copy_(value)


def _is_window(item: Any) -> bool:
    return type(item) is slice and (
        (isinstance(item.start, Tensor) and is_mapped_number(item.start))
        or (isinstance(item.stop, Tensor) and is_mapped_number(item.stop))
    )


def _is_position(item: Any) -> bool:
    if not isinstance(item, Tensor) or item.ndim or item.dtype in MASK_DTYPES:
        return False
    return not (item.is_floating_point() or item.is_complex())


def _items_of(index: Any) -> tuple[Any, ...]:
    """Give an index as a tuple, with a tensor in the place of each list of positions or truths."""
    items = index if _is_tuple(index) else (index,)
    return tuple(_as_tensor(x) if isinstance(x, list | tuple | range) else x for x in items)


def _is_tuple(index: Any) -> bool:
    """Torch takes a short list for a tuple too, unless it holds only numbers."""
    if not isinstance(index, list):
        return isinstance(index, tuple)
    return len(index) < 32 and any(
        item is None or item is ... or type(item) is slice or hasattr(item, "__len__")
        for item in index
    )


def _as_tensor(items: Sequence[Any]) -> Tensor:
    tensor = assemble(torch.tensor, items)
    return tensor.long() if tensor.is_floating_point() else tensor  # As that of an empty list is.


def _dims_taken(item: Any) -> int:
    if item is None or item is ... or isinstance(item, bool):
        return 0
    if isinstance(item, int | slice | torch.SymInt):
        return 1
    tensor = item if isinstance(item, Tensor) else torch.as_tensor(item)
    return tensor.ndim if tensor.dtype in MASK_DTYPES else 1


def _dim_of(items: tuple[Any, ...], k: int) -> int:
    """Return the first dim that item `k` indexes, counted from the end if it follows `...`."""
    if any(item is ... for item in items[:k]):
        return -sum(map(_dims_taken, items[k:]))
    return sum(map(_dims_taken, items[:k]))


def _locate(x: Tensor, items: tuple[Any, ...]) -> Place | Literal["uneven"] | None:
    """Apply the basic indices, and gather the mapped ones. Return None if there are none."""
    if Ragged in map(type, (x, *items)):
        return _UNEVEN
    spare = x.ndim - sum(map(_dims_taken, items))
    basic: list[Any] = []
    rest: list[Any] = []
    mapped: dict[int, Any] = {}
    dim, is_advanced = 0, False
    for item in items:
        count = max(spare, 0) if item is ... else _dims_taken(item)
        if _is_window(item) or (_is_position(item) and is_mapped(item)):
            mapped[dim], count = item, 1
            basic.append(_ALL)
            rest += [_ALL] * _is_window(item)
        elif type(item) in (int, torch.SymInt) or _is_position(item):
            count = 0
            basic.append(item)
        elif item is None or item is ... or type(item) is slice:
            count += item is None
            basic.append(item)
            rest += [_ALL] * count
        else:
            is_advanced = True
            basic += [_ALL] * count
            rest.append(item)
        dim += count
    if not mapped:
        return None
    view = x[tuple(basic)]
    positions = {d: _positions(item, view.shape[d], x.device) for d, item in mapped.items()}
    if Ragged in map(type, positions.values()):
        return _UNEVEN
    steps = {d: int(item.step or 1) for d, item in mapped.items() if type(item) is slice}
    return _place(view, positions, steps, tuple(rest) if is_advanced else None)


def _place(
    x: Tensor,
    positions: dict[int, Tensor],
    steps: dict[int, int],
    rest: tuple[Any, ...] | None = None,
) -> Place:
    """`positions` gives some dims of `x` a 0-d index, which drops the dim, or a 1-d one."""
    windows = [dim for dim, index in positions.items() if index.ndim]
    indices = [
        index[(..., *[None] * sum(dim < other for other in windows))] if index.ndim else index
        for dim, index in positions.items()
    ]
    leading = list(range(len(positions)))
    source = x if list(positions) == leading else x.movedim(list(positions), leading)
    dropped = [dim for dim in positions if dim not in windows]
    strides = [s * steps.get(d, 1) for d, s in enumerate(x.stride()) if d not in dropped]
    return Place(source, indices, [w - sum(d < w for d in dropped) for w in windows], rest, strides)


def _positions(item: Any, size: int, device: torch.device) -> Tensor:
    if type(item) is not slice:
        return _as_index(item, device)
    start, stop, step = _bounds(item, size, device)
    length = dim_for(((stop - start + (step - 1)) // step).clamp(min=0), size)
    return ragged(
        torch.arange(0, capacity(length) * step, step, device=device).add(start), [length]
    )


def _as_index(position: Tensor, device: torch.device) -> Tensor:
    # A copy, since the user may go on to write `i += 1`.
    return position.to(device, torch.long, copy=True)


def _bounds(given: slice, dim: Dim, device: torch.device) -> tuple[Tensor, Tensor, int]:
    if any(isinstance(end, Tensor) and not _is_position(end) for end in (given.start, given.stop)):
        raise TypeError("only integer tensors of a single element can be converted to an index")
    return bounds(given, dim, device)


def _fills_a_range(items: tuple[Any, ...], value: Any) -> bool:
    """Whether this is like `x[:, n:] = 0`, where the lanes need not agree on the length."""
    is_number = isinstance(value, int | float | complex) or getattr(value, "ndim", 1) == 0
    others = [item for item in items if not _is_window(item)]
    return is_number and len(others) == len(items) - 1 and all(map(_is_basic, others))


def _is_basic(item: Any) -> bool:
    return item is ... or item is None or type(item) in (int, slice) or _is_position(item)


def _as_mask(x: Tensor, items: tuple[Any, ...], k: int) -> Any:
    if not _is_window(items[k]):
        return items[k]
    size = x.shape[_dim_of(items, k)]
    start, stop, step = _bounds(items[k], size, x.device)
    places = torch.arange(size, device=x.device)
    return (places >= start) & (places < stop) & ((places - start) % step == 0)


def _at_mapped_position(name: str, locate: Callable[..., Any]) -> Callable[..., Any]:
    """Rewrite a call `(input, dim, <name>, ...)` that takes a view at one position."""

    def rewrite(func: Any, *args: Any, **kwargs: Any) -> Any:
        position = args[2] if len(args) > 2 else kwargs.get(name)
        if not (is_mapped_number(position) and _is_position(position)):
            return func(*args, **kwargs)
        place = locate(*args, **kwargs)
        return place.view()

    return rewrite


def _select(input: Tensor, dim: int, index: Tensor) -> Place:
    return _place(input, {wrap_dim("select", dim, input.ndim): _as_index(index, input.device)}, {})


def _narrow(input: Tensor, dim: int, start: Tensor, length: int) -> Place:
    dim, start = wrap_dim("narrow", dim, input.ndim), _as_index(start, input.device)
    size = input.shape[dim]
    if length == 0:  # No element is read, so nothing else would check the start.
        aten.index.Tensor(torch.zeros(size + 1, device=input.device), [start.abs()])
    # A start before the beginning must stay out of range.
    start = torch.where((start < 0) & (start >= -size), start + size, start)
    return _place(input, {dim: start + torch.arange(int(length), device=input.device)}, {})


REWRITES: Rewrites = {
    Tensor.__getitem__: _get,
    Tensor.__setitem__: _set,
    **dict.fromkeys((Tensor.select, torch.select), _at_mapped_position("index", _select)),
    **dict.fromkeys((Tensor.narrow, torch.narrow), _at_mapped_position("start", _narrow)),
}
