"""The two places in which the layers remember things about a tensor: on it, or in a table.

`Notes` go on a tensor and live as long as it does. An `AliasTable` belongs to one layer, and leaves
the tensor as it is, so it suits plain tensors, which may be returned or pickled.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

if TYPE_CHECKING:
    from layerstack.core.wrapper import Wrapper

T = TypeVar("T")


class Notes:
    """All that the layers write on a tensor."""

    # A vmap's copy of this tensor's base, which has one lane for each example. NOTE [Promotion].
    stand_in: Wrapper | None = None
    # The tied copies that must live as long as this tensor does. See NOTE [Ties].
    tied_copies: tuple[Tensor, ...] = ()
    # For the copy that `y[i]` is with a mapped `i`: the strides that a real view would have.
    view_strides: Sequence[int] | None = None
    # For a base under Grad or Jvp, its views, which `replayed_views` checks before a write.
    views: list[weakref.ref[Tensor]] | None = None
    reshaped_views: Sequence[weakref.ref[Tensor]] = ()
    untied: tuple[weakref.ref[Tensor], ...] = ()
    # For the wrapper of an outside tensor: whether the function switched its `requires_grad` off,
    # and whether a backward pass has left it a `.grad` whose graph could not be kept.
    was_frozen = lost_graph = False
    # For an alias that a Function's `forward` gets: its own `requires_grad` is the one to read.
    is_function_input = False
    # The token of the vmap that checks its hooks for gradients that are summed over the lanes.
    guarded_for: object = None
    # For the mark of a ragged dim: its views with trailing dims, by layer and by their number.
    columns: dict[tuple[object, int], Tensor] | None = None


NO_NOTES = Notes()
# The storages that `.data` has reached under a layer, so that autograd may not count their writes.
UNCOUNTED: weakref.WeakSet[Any] = weakref.WeakSet()


def notes_of(tensor: object) -> Notes:
    """Return a tensor's notes, to read."""
    return getattr(tensor, "layerstack_notes", NO_NOTES)


def annotate(tensor: Tensor) -> Notes:
    """Return a tensor's notes, to write."""
    if (notes := notes_of(tensor)) is NO_NOTES:
        notes = vars(tensor)["layerstack_notes"] = Notes()
    return notes


def is_promoted(tensor: object) -> bool:
    """Whether a running vmap has a stand-in for this tensor, which may be a lower layer's."""
    stand_in = notes_of(tensor).stand_in
    return stand_in is not None and bool(stand_in.token.seats)


class AliasTable(dict[int, T]):
    """Says, by `id`, where tensors or storages came from. An entry goes when its owner does."""

    def __init__(self) -> None:
        self.owners: dict[int, weakref.ref[Any]] = {}

    def note(self, owner: object, entry: T) -> None:
        forget = functools.partial(_forget, weakref.ref(self), id(owner))
        self.owners[id(owner)], self[id(owner)] = weakref.ref(owner, forget), entry

    def pairs(self) -> list[tuple[Any, T]]:
        """List the owners and their entries, oldest first."""
        owners = [owner() for owner in list(self.owners.values())]
        return [(owner, self[id(owner)]) for owner in owners if id(owner) in self]


def _forget(table: weakref.ref[AliasTable[T]], key: int, _: object) -> None:
    if (alive := table()) is not None:
        alive.owners.pop(key, None)
        alive.pop(key, None)
