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
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, tensors_in
from layerstack.core.shape_dtype import extent
from layerstack.core.stack import run_on, with_grad_modes
from layerstack.core.wrapper import Wrapper, formatted, innermost, refuse_promoted
from layerstack.errors import UnsupportedError
from layerstack.interpreters.vmap.batched_tensor import BatchedTensor, batch, with_separate_lanes
from layerstack.rules.batched import Batched

aten = torch.ops.aten
_OUTSIDE = "a tensor from outside the function"


class Base:
    """Memory that was allocated under the layer."""

    __slots__ = ("aliases", "other_owner", "stand_in", "start", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Callable[[], Tensor | None] = weakref.ref(tensor)
        self.stand_in: BatchedTensor | None = None
        # Where the tensor starts in its storage, once a stand-in is laid out just as it is.
        self.start: int | None = None
        # The keys in the table of the tensors that share it.
        self.aliases: set[int] = set()
        # Names what else shows this memory, and would miss a write to the stand-in.
        self.other_owner: str | None = None


@dataclass(slots=True)
class View:
    """How a view was taken. `source` keeps the base alive for as long as it can be promoted."""

    source: Tensor | None
    of: Base | View
    base: Base
    # From inside a handler, takes the view of a stand-in.
    take: Callable[[Interpreter, Any], Any]
    # Kept, since a view can have autograd state of its own: a detached one, its history.
    stand_in: BatchedTensor | None = None


def _replay(
    op: Op, rest: Args, kwargs: Kwargs, output: int | None, layer: Interpreter, source: Tensor
) -> Any:
    result = layer.handlers.process(layer, op, (source, *rest), kwargs)
    return result if output is None else result[output]


def _window(base: Base, alias: weakref.ref[Tensor], layer: Interpreter, whole: Tensor) -> Any:
    """Take the part of a base's stand-in that `alias` shows of the base's storage."""
    like: Any = alias()
    with private.no_torch_function():
        start = -1 if base.start is None else like.storage_offset() - base.start
        end = start + extent(like.shape, like.stride())
        if start < 0 or end > whole.numel() or like.dtype is not whole.dtype:
            raise UnsupportedError(
                "vmap cannot follow a write into this tensor.",
                "It was given another tensor's storage, with another dtype or extent, and each "
                "example has written its own values there.",
                "Take it from that tensor with view, as_strided or indexing.",
            )
        geometry = like.shape, like.stride(), whole.storage_offset() + start
    window = under(layer, aten.as_strided.default, whole, *geometry)
    return _with_history_of(like, layer, window)


def _same_values(alias: weakref.ref[Tensor], layer: Interpreter, source: Tensor) -> Any:
    like: Any = alias()
    return _with_history_of(like, layer, under(layer, aten.alias.default, source))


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
        self._origins: dict[int, tuple[Base | View, weakref.ref[Tensor]]] = {}
        # Views of outside tensors: each lane would have its own, though not the memory.
        self._outside_views: weakref.WeakValueDictionary[int, Tensor] | None = None
        # The bases of plain tensors, by storage.
        self._bases: weakref.WeakKeyDictionary[object, Base] = weakref.WeakKeyDictionary()
        self.any_promoted = False
        self._seats: set[Interpreter] = set()
        # The outside leaves into whose `.grad` a backward pass has summed the lanes.
        self.summed_leaves: dict[int, Tensor] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        if id(tensor) in self._origins:
            return True
        base = self._base_by_storage(tensor)
        if base is None or base.other_owner is _OUTSIDE:
            return False
        source = base.tensor()
        if source is None and base.stand_in is None:  # As with `nn.Parameter(torch.empty(3))`.
            base.tensor = weakref.ref(tensor)
            self._note(tensor, base)
        else:
            take = functools.partial(_window, base, weakref.ref(tensor))
            self._note(tensor, View(source, base, base, take))
        return True

    def _base_by_storage(self, tensor: Tensor) -> Base | None:
        storage = _storage_of(tensor)
        return None if storage is None else self._bases.get(storage)

    def made_memory_of(self, tensor: Tensor) -> bool:
        """Whether a tensor's memory was allocated under the layer, whoever has it now."""
        return tensor in self or self._base_by_storage(innermost(tensor)) is not None

    def other_owner(self, tensor: Tensor) -> str | None:
        """Name what else shows a fresh tensor's memory, and has no room for each lane's values."""
        return _base(self._origins[id(tensor)][0]).other_owner

    def is_local(self, tensor: Tensor) -> bool:
        """Whether each lane of a loop would have made this tensor, as an object, for itself."""
        return tensor in self or id(tensor) in (self._outside_views or ())

    def note_results(self, op: Op, args: Args, kwargs: Kwargs, results: Any) -> None:
        """Note the results of an op that are the same in all lanes."""
        many = not isinstance(results, Tensor)
        if not op.is_view:
            self.note_new(tensors_in(results) if many else (results,))
            if op.name == "lift_fresh" and _is_foreign(results):
                _base(self._origins[id(results)][0]).other_owner = "a NumPy array or a buffer"
        elif args[0] in self:
            of = self._origins[id(args[0])][0]
            for i, view in enumerate(results if many else (results,)):
                take = functools.partial(_replay, op, args[1:], kwargs, i if many else None)
                self._note(view, View(args[0], of, _base(of), take))
        else:
            for view in results if many else (results,):
                self._note_outside_view(view)

    def _note_outside_view(self, view: Tensor) -> None:
        if self._outside_views is None:
            self._outside_views = weakref.WeakValueDictionary()
        self._outside_views[id(view)] = view

    def note_new(self, tensors: Iterable[Tensor]) -> None:
        """Note tensors that have memory of their own, and are the same in all lanes."""
        for tensor in tensors:
            if id(tensor) not in self._origins:
                self._note(tensor, base := Base(tensor))
                if (storage := _storage_of(tensor)) is not None:
                    self._bases[storage] = base

    def note_reshape(self, op: Op, args: Args, kwargs: Kwargs, before: Tensor) -> None:
        """Note that a tensor has become, in place, a view of `before`, an alias of its old self."""
        of = self._hand_over(args[0], before)
        take = functools.partial(_replay, op, args[1:], kwargs, None)
        self._note(args[0], View(before, of, _base(of), take))

    def note_new_data(self, tensor: Tensor, before: Tensor, data: Tensor | None) -> None:
        """Note that a shared tensor, of which `before` is an alias, has taken `data`'s memory.

        With no `data`, the tensor's storage tells whose it is.
        """
        if not self.is_local(tensor):
            if data is not None and data in self:
                _base(self._origins[id(data)][0]).other_owner = _OUTSIDE
            return
        if tensor in self:
            _base(self._hand_over(tensor, before)).aliases.discard(id(tensor))
            del self._origins[id(tensor)]
        self._note_outside_view(tensor)
        if data is not None and data in self:
            of = self._origins[id(data)][0]
            take = functools.partial(_same_values, weakref.ref(tensor))
            self._note(tensor, View(data, of, _base(of), take))

    def set_stand_in(self, tensor: Tensor, stand_in: BatchedTensor) -> None:
        """Give a local tensor a stand-in that its older views do not follow."""
        base = Base(tensor)
        base.stand_in, self.any_promoted, self._seats = stand_in, True, stand_in.token.seats
        self._note(tensor, base)

    def _hand_over(self, tensor: Tensor, before: Tensor) -> Base | View:
        """Have `before` take the place of a tensor that is about to show something else."""
        origin = self._origins[id(tensor)][0]
        if isinstance(origin, Base):
            # The older views keep `tensor` alive, so that is what must keep `before` for them.
            vars(tensor)["former_selves"] = [*_still_viewed(tensor), (before, origin)]
            origin.tensor = weakref.ref(before)
        return origin

    def _note(self, tensor: Tensor, origin: Base | View) -> None:
        forget = functools.partial(_forget, weakref.ref(self), id(tensor))
        self._origins[id(tensor)] = origin, weakref.ref(tensor, forget)
        _base(origin).aliases.add(id(tensor))
        if _base(origin).stand_in is not None:
            _mark_promoted(self._seats, tensor)

    def promote(self, layer: Interpreter, tensor: Tensor, batch_size: int) -> None:
        base = _base(self._origins[id(tensor)][0])
        shared = base.tensor()
        assert shared is not None

        def copy_for_each_lane() -> Batched:
            lanes = with_separate_lanes(Batched(shared.expand(batch_size, *shared.shape)))
            if shared.requires_grad and shared.is_leaf:
                return Batched(run_on(layer.below, lambda: lanes.value.detach().requires_grad_()))
            return lanes

        # The copy must keep the tensor's history even if the write comes under no_grad.
        lanes = with_grad_modes(True, True, lambda: under(layer.below, copy_for_each_lane))
        base.stand_in, self.any_promoted = batch(lanes, layer.token), True
        self._seats = layer.token.seats
        with private.no_torch_function():
            if _steps(base.stand_in) == _steps(shared):
                base.start = int(shared.storage_offset())
        for key in list(base.aliases):
            if (entry := self._origins.get(key)) and _base(entry[0]) is base:
                _mark_promoted(self._seats, entry[1]())

    def separate(self, layer: Interpreter, tensor: Tensor, batch_size: int) -> Tensor:
        """Give a local tensor a stand-in, which can carry autograd state for each lane."""
        if tensor not in self:
            lanes = under(layer.below, lambda: Batched(tensor.expand(batch_size, *tensor.shape)))
            self.set_stand_in(tensor, batch(lanes, layer.token))
        elif _base(self._origins[id(tensor)][0]).stand_in is None:
            self.promote(layer, tensor, batch_size)
        return self.current(layer, tensor)

    def current(self, layer: Interpreter, tensor: Tensor) -> Tensor:
        """Return the stand-in for a tensor whose base was promoted, or else the tensor."""
        if tensor not in self or _base(origin := self._origins[id(tensor)][0]).stand_in is None:
            return tensor
        views = []
        while isinstance(origin, View) and origin.stand_in is None:
            views.append(origin)
            origin = origin.of
        result: Any = origin.stand_in
        for view in reversed(views):
            take = functools.partial(view.take, layer, result)
            result = view.stand_in = with_grad_modes(True, True, take)
        stand_in: Tensor = result
        return stand_in


def _base(origin: Base | View) -> Base:
    return origin if isinstance(origin, Base) else origin.base


def _still_viewed(tensor: Tensor) -> list[tuple[Tensor, Base]]:
    return [(before, base) for before, base in getattr(tensor, "former_selves", ()) if base.aliases]


def _storage_of(tensor: Tensor) -> object | None:
    if isinstance(tensor, Wrapper):
        return None
    with private.no_torch_function():
        return tensor.untyped_storage() if private.has_storage(tensor) else None


def _is_foreign(tensor: Tensor) -> bool:
    with private.no_torch_function():
        return private.is_foreign(innermost(tensor))


def _steps(tensor: Tensor) -> list[int]:
    return [step for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]


def _mark_promoted(seats: set[Interpreter], alias: Tensor | None) -> None:
    if alias is not None:
        vars(alias)["vmap_seats"] = seats
        alias.__class__ = _PROMOTED_CLASSES.get(type(alias), type(alias))


def is_promoted(tensor: Tensor) -> bool:
    """Whether a running vmap has a stand-in for this tensor, plain or a lower layer's."""
    return bool(getattr(tensor, "vmap_seats", None))


def _forget(table: weakref.ref[FreshTensors], key: int, _: object) -> None:
    if (fresh := table()) is not None and (entry := fresh._origins.pop(key, None)):
        _base(entry[0]).aliases.discard(key)


class Promoted(Tensor):
    """A plain tensor whose own memory went out of date when it was promoted."""

    vmap_seats: set[Interpreter]

    @property
    def __torch_function__(self) -> Any:
        return private.DISABLED_TORCH_FUNCTION if self.vmap_seats else refuse_promoted

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.vmap_seats:
            return repr(self.detach())
        with private.no_torch_function():
            return f"vmap[written by each example](size={tuple(self.shape)})"

    def __format__(self, spec: str) -> str:
        return formatted(self, spec) if self.vmap_seats else format(repr(self), spec)

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)


class PromotedParameter(Promoted, nn.Parameter):
    pass


_PROMOTED_CLASSES: dict[type, type[Tensor]] = {Tensor: Promoted, nn.Parameter: PromotedParameter}
