"""Tensors made inside a vmap from shared values only, such as `torch.zeros(3)`.

NOTE [Promotion]
In a loop each example would have made its own, so a mapped value may be written into one. They stay
plain tensors, since most are never written, and a weak table notes where each came from. The first
such write *promotes* the base: it gets a batched stand-in, and from then on every op on it or on a
view of it, however old, goes to the stand-in with the views replayed.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, tensors_in
from layerstack.core.stack import run_on, with_grad_modes
from layerstack.core.wrapper import innermost, refuse_promoted
from layerstack.interpreters.batching.batched_tensor import (
    BatchedTensor,
    batch,
    with_separate_lanes,
)
from layerstack.rules.batched import Batched


class Base:
    """Memory that was allocated under the layer."""

    __slots__ = ("aliases", "stand_in", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Callable[[], Tensor | None] = weakref.ref(tensor)
        self.stand_in: BatchedTensor | None = None
        # The keys in the table of the tensors that share it.
        self.aliases: set[int] = set()


@dataclass(slots=True)
class View:
    """How a view was taken. `source` keeps the base alive for as long as it can be promoted."""

    source: Tensor
    of: Base | View
    base: Base
    op: Op
    rest: Args
    kwargs: Kwargs
    output: int | None
    # Kept, since a view can have autograd state of its own: a detached one, its history.
    stand_in: BatchedTensor | None = None


class FreshTensors:
    """The table of one vmap. See NOTE [Promotion]."""

    def __init__(self) -> None:
        self._origins: dict[int, tuple[Base | View, weakref.ref[Tensor]]] = {}
        # Views of outside tensors: each lane would have its own, though not the memory.
        self._outside_views: weakref.WeakValueDictionary[int, Tensor] | None = None
        # An address here can be reused only by memory that is younger, and so fresh too.
        self._storages: set[int] = set()
        self.any_promoted = False
        # The outside leaves into whose `.grad` a backward pass has summed the lanes.
        self.summed_leaves: dict[int, Tensor] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        if id(tensor) in self._origins:
            return True
        # A Parameter is made from its data with no op, so only its memory tells where it is from.
        if type(tensor) is nn.Parameter and _storage_of(tensor) in self._storages:
            self._note(tensor, Base(tensor))
            return True
        return False

    def is_local(self, tensor: Tensor) -> bool:
        """Whether each lane of a loop would have made this tensor, as an object, for itself."""
        return tensor in self or id(tensor) in (self._outside_views or ())

    def note_results(self, op: Op, args: Args, kwargs: Kwargs, results: Any) -> None:
        """Note the results of an op that are the same in all lanes."""
        many = not isinstance(results, Tensor)
        if not op.is_view:
            self.note_new(tensors_in(results) if many else (results,))
        elif args[0] in self:
            of = self._origins[id(args[0])][0]
            for i, view in enumerate(results if many else (results,)):
                step = (op, args[1:], kwargs, i if many else None)
                self._note(view, View(args[0], of, _base(of), *step))
        else:
            if self._outside_views is None:
                self._outside_views = weakref.WeakValueDictionary()
            for view in results if many else (results,):
                self._outside_views[id(view)] = view

    def note_new(self, tensors: Iterable[Tensor]) -> None:
        """Note tensors that have memory of their own, and are the same in all lanes."""
        for tensor in tensors:
            if id(tensor) not in self._origins:
                self._note(tensor, Base(tensor))
                if type(tensor) is Tensor:
                    self._storages.add(_storage_of(tensor))

    def note_copy(self, view: Tensor, copy: Tensor) -> None:
        """Note that another object takes the place of a view, as the result of `.data` does."""
        if id(view) in self._origins:
            self._note(copy, self._origins[id(view)][0])
        elif self._outside_views is not None and id(view) in self._outside_views:
            self._outside_views[id(copy)] = copy

    def note_reshape(self, op: Op, args: Args, kwargs: Kwargs, before: Tensor) -> None:
        """Note that a tensor has become, in place, a view of `before`, an alias of its old self."""
        of = self._origins[id(args[0])][0]
        if isinstance(of, Base):
            of.tensor = lambda: before
        self._note(args[0], View(before, of, _base(of), op, args[1:], kwargs, None))

    def _note(self, tensor: Tensor, origin: Base | View) -> None:
        forget = functools.partial(_forget, weakref.ref(self), id(tensor))
        self._origins[id(tensor)] = origin, weakref.ref(tensor, forget)
        _base(origin).aliases.add(id(tensor))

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
        for key in list(base.aliases):
            if (entry := self._origins.get(key)) and _base(entry[0]) is base:
                _mark_promoted(layer, entry[1]())

    def separate(self, layer: Interpreter, tensor: Tensor, batch_size: int) -> Tensor:
        """Give a local tensor a stand-in, which can carry autograd state for each lane."""
        if tensor not in self:
            lanes = under(layer.below, lambda: Batched(tensor.expand(batch_size, *tensor.shape)))
            base = Base(tensor)
            base.stand_in, self.any_promoted = batch(lanes, layer.token), True
            self._note(tensor, base)
            _mark_promoted(layer, tensor)
        elif _base(self._origins[id(tensor)][0]).stand_in is None:
            self.promote(layer, tensor, batch_size)
        return self.current(layer, tensor)

    def give_away(self, tensor: Tensor) -> None:
        """Note that an outside tensor has taken over this one's memory."""
        self._storages.discard(_storage_of(innermost(tensor)))

    def current(self, layer: Interpreter, tensor: Tensor) -> Tensor:
        """Return the stand-in for a tensor whose base was promoted, or else the tensor."""
        origin = self._origins.get(id(tensor), (None,))[0]
        if origin is None or _base(origin).stand_in is None:
            return tensor
        views = []
        while isinstance(origin, View) and origin.stand_in is None:
            views.append(origin)
            origin = origin.of
        result: Any = origin.stand_in
        for view in reversed(views):
            call = functools.partial(
                layer.handlers.process, layer, view.op, (result, *view.rest), view.kwargs
            )
            result = with_grad_modes(True, True, call)
            result = view.stand_in = result if view.output is None else result[view.output]
        stand_in: Tensor = result
        return stand_in


def _base(origin: Base | View) -> Base:
    return origin if isinstance(origin, Base) else origin.base


def _storage_of(tensor: Tensor) -> int:
    with private.no_torch_function():
        return private.storage_id(tensor)


def _mark_promoted(layer: Interpreter, alias: Tensor | None) -> None:
    if alias is not None:
        vars(alias)["vmap_seats"] = layer.token.seats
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
        return format(self.detach() if self.vmap_seats else repr(self), spec)

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)


class PromotedParameter(Promoted, nn.Parameter):
    pass


_PROMOTED_CLASSES: dict[type, type[Tensor]] = {Tensor: Promoted, nn.Parameter: PromotedParameter}
