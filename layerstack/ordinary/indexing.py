"""Indexing at mapped positions: `x[i]`, `x[i : i + 3]`, `select` and `narrow`.

Torch would read each position with `item()`. Here it stays a tensor, and the view is a pick.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack.core.modes import Rewrites
from layerstack.core.ops import tensors_in
from layerstack.interpreters.vmap.queries import is_mapped, is_mapped_number
from layerstack.ordinary.constructors import assemble
from layerstack.ordinary.picks import pick, with_view_strides
from layerstack.rules.batched import wrap_dim

aten = torch.ops.aten
_ALL = slice(None)
_MASKS = (torch.bool, torch.uint8)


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
    if type(index) is int or not _needs_rewriting(index):
        return func(x, index)
    items = _items_of(index)
    place = _locate(x, items)
    if place is None:
        return func(x, items)
    if place.rest is None:
        return place.view()
    return place.arrange(aten.index.Tensor(place.source, place.indices))[place.rest]


def _set(func: Any, x: Tensor, index: Any, value: Any) -> Any:
    if not _needs_rewriting(index):
        return func(x, index, value)
    items = _items_of(index)
    if _fills_a_range(items, value):
        items = tuple(_as_mask(x, items, k) for k in range(len(items)))
    for k, item in enumerate(items):
        if is_mapped_number(item) and item.dtype in _MASKS:
            # Torch would read it. It selects from a new dim of size 1, as a 1-d mask does.
            if any(other is ... for other in items[:k]):
                x = x.unsqueeze(-1 - sum(map(_dims_taken, items[k:])))
            else:
                x = x.unsqueeze(sum(map(_dims_taken, items[:k])))
            items = (*items[:k], item.unsqueeze(0), *items[k + 1 :])
    place = _locate(x, items)
    if place is None:
        return func(x, items, value)
    gathered = aten.index.Tensor(place.source, place.indices)
    func(place.arrange(gathered), place.rest or ..., value)
    aten.index_put_.default(place.source, place.indices, gathered)
    return None


def _needs_rewriting(index: Any) -> bool:
    for item in index if type(index) is tuple else (index,):
        if type(item) is slice:
            if _is_window(item):
                return True
        elif type(item) is list or type(item) is tuple:
            if next(tensors_in(item), None) is not None:
                return True
        elif is_mapped_number(item):
            return True
    return False


def _is_window(item: Any) -> bool:
    return type(item) is slice and (
        (isinstance(item.start, Tensor) and is_mapped_number(item.start))
        or (isinstance(item.stop, Tensor) and is_mapped_number(item.stop))
    )


def _is_position(item: Any) -> bool:
    if not isinstance(item, Tensor) or item.ndim or item.dtype in _MASKS:
        return False
    return not (item.is_floating_point() or item.is_complex())


def _items_of(index: Any) -> tuple[Any, ...]:
    # Torch takes a short list that holds tensors for a tuple.
    is_tuple = type(index) is tuple or (type(index) is list and len(index) < 32)
    return tuple(
        assemble(torch.tensor, item) if isinstance(item, list | tuple) else item
        for item in (index if is_tuple else (index,))
    )


def _dims_taken(item: Any) -> int:
    if item is None or item is ... or isinstance(item, bool):
        return 0
    if isinstance(item, int | slice | torch.SymInt):
        return 1
    tensor = torch.as_tensor(item)
    return tensor.ndim if tensor.dtype in _MASKS else 1


def _dim_of(items: tuple[Any, ...], k: int) -> int:
    """Return the first dim that item `k` indexes, counted from the end if it follows `...`."""
    if any(item is ... for item in items[:k]):
        return -sum(map(_dims_taken, items[k:]))
    return sum(map(_dims_taken, items[:k]))


def _locate(x: Tensor, items: tuple[Any, ...]) -> Place | None:
    """Apply the basic indices, and gather the mapped ones. Return None if there are none."""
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
    # Only the length has to be the same in all lanes.
    length = int(((stop - start + (step - 1)) // step).clamp(min=0))
    return torch.arange(0, length * step, step, device=device).add(start)


def _as_index(position: Tensor, device: torch.device) -> Tensor:
    # A copy, since the user may go on to write `i += 1`.
    return position.to(device, torch.long, copy=True)


def _bounds(window: slice, size: int, device: torch.device) -> tuple[Any, Any, int]:
    def bound(given: Any, default: int) -> Any:
        if isinstance(given, Tensor) and not _is_position(given):
            raise TypeError("only integer tensors of a single element can be converted to an index")
        given = torch.as_tensor(default if given is None else given, device=device).long()
        return torch.where(given < 0, given + size, given).clamp(0, size)

    step = 1 if window.step is None else int(window.step)
    if step <= 0:
        raise ValueError("step must be greater than zero")
    return bound(window.start, 0), bound(window.stop, size), step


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
