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
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from layerstack.core import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, tensors_in
from layerstack.core.stack import with_grad_modes
from layerstack.errors import EscapedTensorError
from layerstack.interpreters.batched_tensor import BatchedTensor, batch, with_separate_lanes
from layerstack.rules.batched import Batched


class Base:
    """Memory that was allocated under the layer."""

    __slots__ = ("stand_in", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Callable[[], Tensor | None] = weakref.ref(tensor)
        self.stand_in: BatchedTensor | None = None


class View(NamedTuple):
    """How a view was taken. `source` keeps the base alive for as long as it can be promoted."""

    source: Tensor
    of: Base | View
    base: Base
    op: Op
    rest: Args
    kwargs: Kwargs
    output: int | None


class FreshTensors:
    """The table of one vmap. See NOTE [Promotion]."""

    def __init__(self) -> None:
        self._origins: dict[int, tuple[Base | View, weakref.ref[Tensor]]] = {}
        self.any_promoted = False

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._origins

    def note_results(self, op: Op, args: Args, kwargs: Kwargs, results: Any) -> None:
        """Note the results of an op that are the same in all lanes."""
        many = not isinstance(results, Tensor)
        if not op.is_view:
            for result in tensors_in(results) if many else (results,):
                if result not in self:
                    self._note(result, Base(result))
        elif args[0] in self:
            of = self._origins[id(args[0])][0]
            for i, view in enumerate(results if many else (results,)):
                step = (op, args[1:], kwargs, i if many else None)
                self._note(view, View(args[0], of, _base(of), *step))

    def note_reshape(self, op: Op, args: Args, kwargs: Kwargs, before: Tensor) -> None:
        """Note that a tensor has become, in place, a view of `before`, an alias of its old self."""
        of = self._origins[id(args[0])][0]
        if isinstance(of, Base):
            of.tensor = lambda: before
        self._note(args[0], View(before, of, _base(of), op, args[1:], kwargs, None))

    def _note(self, tensor: Tensor, origin: Base | View) -> None:
        forget = functools.partial(_forget, weakref.ref(self), id(tensor))
        self._origins[id(tensor)] = origin, weakref.ref(tensor, forget)

    def promote(self, layer: Interpreter, tensor: Tensor, batch_size: int) -> None:
        base = _base(self._origins[id(tensor)][0])
        shared = base.tensor()
        assert shared is not None

        def copy_for_each_lane() -> Batched:
            return with_separate_lanes(Batched(shared.expand(batch_size, *shared.shape)))

        # The copy must keep the tensor's history even if the write comes under no_grad.
        lanes = with_grad_modes(True, True, lambda: under(layer.below, copy_for_each_lane))
        base.stand_in, self.any_promoted = batch(lanes, layer.token), True
        for origin, reference in list(self._origins.values()):
            alias = reference()
            if _base(origin) is base and type(alias) is Tensor:
                vars(alias)["seats"] = layer.token.seats
                alias.__class__ = Promoted

    def current(self, layer: Interpreter, tensor: Tensor) -> Tensor:
        """Return the stand-in for a tensor whose base was promoted, or else the tensor."""
        origin = self._origins.get(id(tensor), (None,))[0]
        stand_in = None if origin is None else _base(origin).stand_in
        if stand_in is None:
            return tensor
        views = []
        while isinstance(origin, View):
            views.append(origin)
            origin = origin.of

        def replay() -> Any:
            result: Any = stand_in
            for view in reversed(views):
                result = layer.handlers.process(layer, view.op, (result, *view.rest), view.kwargs)
                result = result if view.output is None else result[view.output]
            return result

        return with_grad_modes(True, True, replay) if views else stand_in


def _base(origin: Base | View) -> Base:
    return origin if isinstance(origin, Base) else origin.base


def _forget(table: weakref.ref[FreshTensors], key: int, _: object) -> None:
    if (fresh := table()) is not None:
        fresh._origins.pop(key, None)


class Promoted(Tensor):
    """A plain tensor whose own memory went out of date when it was promoted."""

    seats: set[Interpreter]

    @property
    def __torch_function__(self) -> Any:  # type: ignore[override]
        return private.DISABLED_TORCH_FUNCTION if self.seats else _refuse_escaped

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        with private.no_torch_function():
            return f"vmap[written by each example](size={tuple(self.shape)})"


def _refuse_escaped(func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    raise EscapedTensorError(
        f"{getattr(func, '__name__', func)} cannot use this tensor.",
        "It was made inside a vmap that has ended, and each example wrote its own values into it.",
        "Return it from the mapped function instead of storing it.",
    )
