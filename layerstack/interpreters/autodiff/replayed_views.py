"""Refusing the mixes of views and writes that autograd gets wrong for wrappers.

After a write, autograd connects each view of a tensor subclass to its base again by repeating the
view ops. That goes wrong once `t_` or its kin has changed the shape of either. A view
that a Function returns has no op to repeat, so its tangent is not tied to that of its source.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from layerstack.core.aliases import Notes, annotate
from layerstack.core.ops import Op, tensors_in
from layerstack.errors import UnsupportedError
from layerstack.private import base_of


def note_views(source: Tensor, views: Any) -> None:
    notes = _notes(source)
    notes.views = notes.views or []
    notes.views += map(weakref.ref, (views,) if isinstance(views, Tensor) else tensors_in(views))


def note_untied(source: Tensor, view: Tensor) -> None:
    """Note that two tensors share memory, though their tangents do not."""
    for one, other in ((source, view), (view, source)):
        _notes(one).untied += (weakref.ref(_base_or_self(other)),)


def check_write(op: Op, target: Tensor, is_constant: bool) -> None:
    if op.name == "detach_":  # Tagged as a reshape, though it changes neither shape nor values.
        return
    notes, is_view = _notes(target), base_of(target) is not None
    if not op.is_inplace_view and any(other() is not None for other in notes.untied):
        raise UnsupportedError(
            f"jvp cannot run {op} here.",
            "An autograd.Function returned a view of its input, and both are in use. Writing one "
            "would leave the tangent of the other out of date.",
            "Write a clone, or have the Function return one.",
        )
    affected = notes.reshaped_views
    if op.is_inplace_view and not is_view:
        affected = notes.views or ()
        if is_constant:  # Autograd has nothing to connect, until a write.
            notes.reshaped_views = list(affected)
            return
    for reference in affected:
        view = reference()
        is_reshaped_again = view is target and op.is_inplace_view
        if view is not None and base_of(view) is not None and not is_reshaped_again:
            raise UnsupportedError(
                f"{op} cannot be differentiated here.",
                "The tensor and a view of it are both in use, and one of them is reshaped in "
                "place, after which autograd cannot tell how they overlap.",
                "Reshape out of place: y = y.t() or y = y.unsqueeze(0), for y.t_() and the like.",
            )
    if op.is_inplace_view and is_view:
        notes.reshaped_views = [*affected, weakref.ref(target)]


def _notes(tensor: Tensor) -> Notes:
    return annotate(_base_or_self(tensor))


def _base_or_self(tensor: Tensor) -> Tensor:
    base = base_of(tensor)
    return tensor if base is None else base
