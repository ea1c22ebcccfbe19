"""Tensors made inside a vmap from shared values only, such as `torch.zeros(3)`.

NOTE [Promotion]
In a loop each example would have made its own, so a mapped value may be written into one. They stay
plain tensors, since most are never written, and a weak table notes where each came from. The first
such write *promotes* the base: it gets a batched stand-in, and from then on every op on it or on a
view of it, however old, goes to the stand-in with the views replayed. An alias that no op
made, such as a Parameter, is recognised by its storage and becomes a window on the stand-in.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from layerstack import private
from layerstack.core.aliases import AliasTable, annotate, is_promoted, notes_of
from layerstack.core.interpreter import Interpreter, VmapInterpreterMeta
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, tensors_in
from layerstack.core.shape_dtype import extent
from layerstack.core.stack import run_on, with_grad_modes
from layerstack.core.wrapper import (
    Wrapper,
    copy_of,
    formatted,
    innermost,
    refuse_promoted,
    storage_of,
)
from layerstack.errors import UnsupportedError
from layerstack.interpreters.vmap.batched_tensor import BatchedTensor, batch, with_separate_lanes
from layerstack.rules.batched import Batched, lanes_first

aten = torch.ops.aten
_OUTSIDE = "a tensor from outside the function"


class Base:
    """Memory that was allocated under the layer."""

    stand_in: BatchedTensor | None = None
    # Where the tensor starts in its storage, once a stand-in is laid out just as it is.
    start: int | None = None
    # Names what else shows this memory, and would miss a write to the stand-in.
    other_owner: str | None = None

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Callable[[], Any] = weakref.ref(tensor)

    @property
    def base(self) -> Base:
        return self

    @functools.cached_property
    def views(self) -> weakref.WeakSet[View]:
        return weakref.WeakSet()


class View:
    """How an alias was taken. `source` keeps the base alive for as long as it can be promoted."""

    # Made once and kept, since a view can have its own autograd state, as a detached one does.
    stand_in: BatchedTensor | None = None

    def __init__(self, tensor: Tensor, source: Tensor | None, of: Base | View, take: Take) -> None:
        self.tensor: Callable[[], Any] = weakref.ref(tensor)
        self.source, self.of, self.take = source, of, take
        self.base: Base = of.base
        self.base.views.add(self)


# From inside a handler, takes a view again, from the stand-in of its source.
Take = Callable[[View, Interpreter, Tensor], Any]


def _replay(op: Op, args: Args, kwargs: Kwargs, output: int | None = None) -> Take:
    rest = args[1:]

    def take(view: View, layer: Interpreter, source: Tensor) -> Any:
        result = layer.handlers.process(layer, op, (source, *rest), kwargs)
        return result if output is None else result[output]

    return take


def _window(view: View, layer: Interpreter, whole: Tensor) -> Any:
    """Take the part of a base's stand-in that an alias shows of the base's storage."""
    like = view.tensor()
    with private.no_torch_function():
        start = -1 if view.base.start is None else like.storage_offset() - view.base.start
        end = start + extent(like.shape, like.stride())
        if start < 0 or end > whole.numel() or like.dtype is not whole.dtype:
            raise UnsupportedError(
                "vmap cannot follow a write into this tensor.",
                "It was given another tensor's storage, with another dtype or extent, and each "
                "example has written its own values there.",
                "Take it from that tensor with view, as_strided or indexing.",
            )
        geometry = like.shape, like.stride(), whole.storage_offset() + start
    return _with_history_of(like, layer, under(layer, aten.as_strided.default, whole, *geometry))


def _same_values(view: View, layer: Interpreter, source: Tensor) -> Any:
    return _with_history_of(view.tensor(), layer, under(layer, aten.alias.default, source))


def _with_history_of(like: Tensor, layer: Interpreter, view: BatchedTensor) -> BatchedTensor:
    """Give the stand-in of an alias that no op made the autograd state that the alias has."""
    with private.no_torch_function():
        is_view, is_leaf = private.base_of(like) is not None, like.is_leaf
        requires_grad = like.requires_grad
    if is_view and not (requires_grad and is_leaf):
        return view
    if not is_leaf:
        raise UnsupportedError(
            "vmap cannot follow a write into this tensor.",
            "It has a history of its own, but another tensor's memory, where each example has "
            "written its own values.",
            "Assign a clone to .data, or use copy_.",
        )

    def leaf() -> Tensor:
        return view.value.detach().requires_grad_(requires_grad)

    return view.like(run_on(layer.below, leaf))


class FreshTensors:
    """The table of one vmap. See NOTE [Promotion]."""

    def __init__(self) -> None:
        self._origins = AliasTable[Base | View]()
        self._bases_by_storage = AliasTable[Base]()
        # Views of outside tensors: each lane would have its own, though not the memory.
        self._outside_views = AliasTable[None]()
        self.any_promoted = False

    def __contains__(self, tensor: Tensor) -> bool:
        if id(tensor) in self._origins:
            return True
        is_plain = not isinstance(tensor, Wrapper)
        base = self._bases_by_storage.get(id(storage_of(tensor))) if is_plain else None
        if base is None or base.other_owner is _OUTSIDE:
            return False
        source = base.tensor()
        if source is None and base.stand_in is None:  # As with `nn.Parameter(torch.empty(3))`.
            base.tensor = weakref.ref(tensor)
            self._note(base)
        else:
            self._note(View(tensor, source, base, _window))
        return True

    def made_memory_of(self, tensor: Tensor) -> bool:
        """Whether a tensor's memory was allocated under the layer, whoever has it now."""
        return tensor in self or id(storage_of(tensor)) in self._bases_by_storage

    def base_of(self, tensor: Tensor) -> Base:
        return self._origins[id(tensor)].base

    def is_local(self, tensor: Tensor) -> bool:
        """Whether each lane of a loop would have made this tensor, as an object, for itself."""
        return tensor in self or id(tensor) in self._outside_views

    def note_results(self, op: Op, args: Args, kwargs: Kwargs, results: Any) -> None:
        """Note the results of an op that are the same in all lanes."""
        many = not isinstance(results, Tensor)
        if not op.is_view:
            self.note_new(tensors_in(results) if many else (results,))
            if op.name == "lift_fresh" and _is_foreign(results):
                self.base_of(results).other_owner = "a NumPy array or a buffer"
            return
        for i, view in enumerate(results if many else (results,)):
            if args[0] in self:
                take = _replay(op, args, kwargs, i if many else None)
                self._note(View(view, args[0], self._origins[id(args[0])], take))
            else:
                self._outside_views.note(view, None)

    def note_new(self, tensors: Iterable[Tensor]) -> None:
        """Note tensors that have memory of their own, and are the same in all lanes."""
        for tensor in tensors:
            if id(tensor) not in self._origins:
                self._origins.note(tensor, base := Base(tensor))
                if not isinstance(tensor, Wrapper) and (storage := storage_of(tensor)) is not None:
                    self._bases_by_storage.note(storage, base)

    def note_reshape(self, op: Op, args: Args, kwargs: Kwargs, before: Tensor) -> None:
        """Note that a tensor has become, in place, a view of `before`, an alias of its old self."""
        of = self._hand_over(args[0], before)
        self._note(View(args[0], before, of, _replay(op, args, kwargs)))

    def note_new_data(self, tensor: Tensor, before: Tensor, data: Tensor | None) -> None:
        """Note that a shared tensor, of which `before` is an alias, has taken `data`'s memory.

        With no `data`, the tensor's storage tells whose it is.
        """
        if not self.is_local(tensor):
            if data is not None and data in self:
                self.base_of(data).other_owner = _OUTSIDE
            return
        if tensor in self:
            self._hand_over(tensor, before)
        self._outside_views.note(tensor, None)
        if data is not None and data in self:
            self._note(View(tensor, data, self._origins[id(data)], _same_values))

    def set_stand_in(self, tensor: Tensor, stand_in: BatchedTensor) -> None:
        """Give a local tensor a stand-in that its older views do not follow."""
        base = Base(tensor)
        base.stand_in, self.any_promoted = stand_in, True
        self._note(base)

    def _hand_over(self, tensor: Tensor, before: Tensor) -> Base | View:
        """A tensor is about to get another shape or memory: move its older views to `before`."""
        origin = self._origins.pop(id(tensor))
        origin.tensor = weakref.ref(before)
        for view in origin.base.views:
            if view.source is tensor:
                view.source = before
        return origin

    def _note(self, origin: Base | View) -> None:
        tensor, stand_in = origin.tensor(), origin.base.stand_in
        self._origins.note(tensor, origin)
        # Of two vmaps that have promoted a tensor, the inner one gets its ops.
        if stand_in is not None and _level(stand_in) >= _level(notes_of(tensor).stand_in):
            annotate(tensor).stand_in = stand_in
            tensor.__class__ = _PROMOTED_CLASSES.get(type(tensor), type(tensor))

    def promote(self, layer: Interpreter, tensor: Tensor) -> None:
        base = self.base_of(tensor)
        shared = base.tensor()

        def copy_for_each_lane() -> Batched:
            lanes = with_separate_lanes(_expanded(layer, shared))
            if shared.requires_grad and shared.is_leaf:
                return Batched(run_on(layer.below, lambda: lanes.value.detach().requires_grad_()))
            return lanes

        # The copy must keep the tensor's history even if the write comes under no_grad.
        lanes = with_grad_modes(True, True, lambda: under(layer.below, copy_for_each_lane))
        base.stand_in, self.any_promoted = batch(lanes, layer.token), True
        with private.no_torch_function():
            if _steps(base.stand_in) == _steps(shared):
                base.start = int(shared.storage_offset())
        origins: list[Base | View] = [base, *base.views]
        for origin in origins:
            if origin is self._origins.get(id(origin.tensor())):
                self._note(origin)

    def separate(self, layer: Interpreter, tensor: Tensor) -> Tensor:
        """Give a local tensor a stand-in, which can carry autograd state for each lane."""
        if tensor not in self:
            lanes = under(layer.below, _expanded, layer, tensor)
            self.set_stand_in(tensor, batch(lanes, layer.token))
        elif self.base_of(tensor).stand_in is None:
            self.promote(layer, tensor)
        return self.current(layer, tensor)

    def current(self, layer: Interpreter, tensor: Tensor) -> Tensor:
        """Return the stand-in for a tensor whose base was promoted, or else the tensor."""
        if tensor not in self or self.base_of(tensor).stand_in is None:
            return tensor
        origin, views = self._origins[id(tensor)], []
        while isinstance(origin, View) and origin.stand_in is None:
            views.append(origin)
            origin = origin.of
        result: Any = origin.stand_in
        for view in reversed(views):
            take = functools.partial(view.take, view, layer, result)
            result = view.stand_in = with_grad_modes(True, True, take)
        stand_in: Tensor = result
        return stand_in


def _expanded(layer: Interpreter, tensor: Tensor) -> Batched:
    assert isinstance(layer.meta, VmapInterpreterMeta)
    return Batched(lanes_first(tensor, layer.meta.batch_size))


def _level(stand_in: Wrapper | None) -> int:
    return 0 if stand_in is None else max((seat.level for seat in stand_in.token.seats), default=0)


def _is_foreign(tensor: Tensor) -> bool:
    with private.no_torch_function():
        return private.is_foreign(innermost(tensor))


def _steps(tensor: Tensor) -> list[int]:
    return [step for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]


class Promoted(Tensor):
    """A plain tensor whose own memory went out of date when it was promoted."""

    @property
    def __torch_function__(self) -> Any:
        return private.DISABLED_TORCH_FUNCTION if is_promoted(self) else refuse_promoted

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if is_promoted(self):
            return repr(self.detach())
        with private.no_torch_function():
            return f"vmap[written by each example](size={tuple(self.shape)})"

    def __format__(self, spec: str) -> str:
        return formatted(self, spec) if is_promoted(self) else format(repr(self), spec)

    def __copy__(self) -> Tensor:
        return copy_of(self)


class PromotedParameter(Promoted, nn.Parameter):
    pass


_PROMOTED_CLASSES: dict[type, type[Tensor]] = {Tensor: Promoted, nn.Parameter: PromotedParameter}
