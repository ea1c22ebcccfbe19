"""Refusing the one mix of views and writes that autograd gets wrong for wrappers.

After a write, autograd connects each view of a tensor subclass to its base again by repeating the
view ops. That goes wrong once `t_` or its kin has changed the shape of either.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from layerstack.core.ops import Op, tensors_in
from layerstack.core.private_function import base_of
from layerstack.errors import UnsupportedError


def note_views(source: Tensor, views: Any) -> None:
    noted = _notes(source).setdefault("views", [])
    noted += map(weakref.ref, (views,) if isinstance(views, Tensor) else tensors_in(views))


def check_write(op: Op, target: Tensor) -> None:
    if op.name == "detach_":  # Tagged as a reshape, though it changes neither shape nor values.
        return
    notes, is_view = _notes(target), base_of(target) is not None
    affected = notes.get("reshaped_views", [])
    if op.is_inplace_view and not is_view:
        affected = notes.get("views", [])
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
        notes["reshaped_views"] = [*affected, weakref.ref(target)]


def _notes(tensor: Tensor) -> dict[str, Any]:
    base = base_of(tensor)
    return vars(tensor if base is None else base)
