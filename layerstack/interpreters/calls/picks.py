"""Views at a position that differs between lanes, such as `y[i]` with a mapped `i`.

NOTE [Picks]
No strides describe such a view, so it is gathered into a copy: a *pick*. From the first one on,
the layer on top watches writes. A write to a pick is scattered back into its source, and a write to
a source is gathered again into its live picks. Both are ordinary ops, so every layer sees them and
derivatives come out as for a real view.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter, OpHandler
from layerstack.core.mode_stack import find_mode
from layerstack.core.modes import REWRITES, under
from layerstack.core.ops import Args, Kwargs, Op, tensors_in
from layerstack.interpreters.calls.mapped import memory_of

aten = torch.ops.aten


class Pick(NamedTuple):
    """`copy` stands for the view `source[indices]`, for as long as the user holds it or a view."""

    copy: weakref.ref[Tensor]
    source: Tensor
    # None if the view is all of `source`, in another shape.
    indices: Sequence[Tensor] | None


def pick(source: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """From user code, gather along the leading dims of `source`, with the meaning of a view."""
    return _tied(aten.index.Tensor(source, indices), source, indices)


def _tied(copy: Tensor, source: Tensor, indices: Sequence[Tensor] | None) -> Tensor:
    found = find_mode()
    if found is not None:
        mode: Any = found[1]
        layer = mode.layer
        picks = layer.handlers.process
        if not isinstance(picks, Picks):
            picks = Picks(picks)
            layer.handlers = dataclasses.replace(layer.handlers, process=picks)
        if mode.handler is picks.process:
            mode.handler = picks
        picks.add(copy, source, indices)
    return copy


def with_view_strides(picked: Tensor, strides: Sequence[int]) -> Tensor:
    """Note the strides that a real view would have, on which `reshape` and its kin decide."""
    vars(picked)["view_strides"] = strides
    return picked


def _view_or_copy(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Have a write to the result reach the source just if it would from a loop's view."""
    strides = getattr(args[0], "view_strides", None) if args else None
    if strides is None:
        return func(*args, **kwargs)
    x, result = args[0], func(*args, **kwargs)
    shape, wanted = x.shape, result.shape
    if len(strides) != len(shape) or any(type(n) is not int for n in (*shape, *strides, *wanted)):
        return result
    with private.no_torch_function(), private.no_dispatch():
        view = torch.empty_strided(shape, strides, device="meta")
        made = view.reshape(wanted) if func in _RESHAPES else func(view, *args[1:], **kwargs)
        is_view, strides = private.storage_id(made) == private.storage_id(view), made.stride()
    if memory_of(result) == memory_of(x):
        return with_view_strides(result, strides) if is_view else result.clone()
    return with_view_strides(_tied(result, x, None), strides) if is_view else result


_RESHAPES = (Tensor.reshape, Tensor.reshape_as, torch.reshape, Tensor.flatten, torch.flatten)
REWRITES.update(
    dict.fromkeys((*_RESHAPES, Tensor.contiguous, Tensor.ravel, torch.ravel), _view_or_copy)
)


class Picks:
    """A layer's `process`, which also keeps picks and their sources equal. See NOTE [Picks]."""

    def __init__(self, process: OpHandler) -> None:
        self.process = process
        self._picks: dict[int, Pick] = {}
        self._is_busy = False

    def add(self, copy: Tensor, source: Tensor, indices: Sequence[Tensor] | None) -> None:
        key, owner = id(copy), weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := owner()) is not None:
                alive._picks.pop(key, None)

        self._picks[key] = Pick(weakref.ref(copy, forget), source, indices)

    def __call__(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if not self._picks or self._is_busy or op.is_pure:
            return self.process(layer, op, args, kwargs)
        if op.writes and not op.is_inplace_view:
            return self._write(layer, op, args, kwargs)
        results = self.process(layer, op, args, kwargs)
        if op.is_view and not op.is_composite:
            copy = args[0] if id(args[0]) in self._picks else getattr(args[0], "viewed_pick", None)
            for view in tensors_in(results) if copy is not None else ():
                vars(view)["viewed_pick"] = copy  # A write through the view will need it.
        return results

    def _write(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        try:
            self._is_busy = True
            results = self.process(layer, op, args, kwargs)
            with private.no_torch_function():
                under(layer, self._spread, op.written(args, kwargs))
            return results
        finally:
            self._is_busy = False

    def _spread(self, written: Sequence[Tensor]) -> None:
        live = [(p.copy(), p.source, p.indices) for p in list(self._picks.values())]
        changed = {memory_of(tensor) for tensor in written}
        others = []
        for copy, source, indices in reversed(live):  # A pick is younger than its source.
            if copy is not None and memory_of(copy) in changed:
                if indices is None:
                    source.copy_(copy.reshape(source.shape))
                else:
                    aten.index_put_.default(source, indices, copy)
                changed.add(memory_of(source))
            elif copy is not None:
                others.append((copy, source, indices))
        for copy, source, indices in reversed(others):
            if memory_of(source) in changed:
                copy.copy_(
                    source.reshape(copy.shape)
                    if indices is None
                    else aten.index.Tensor(source, indices)
                )
                changed.add(memory_of(copy))
