"""Sharing torch's one forward-AD level, which is global to the process, between all jvps."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from layerstack import private
from layerstack.core.interpreter import HANDLERS, install
from layerstack.core.keys import AUTOGRAD
from layerstack.core.ops import tensors_in
from layerstack.core.wrapper import innermost
from layerstack.errors import TransformError

T = TypeVar("T")
_lock = threading.RLock()
_users: set[object] = set()
# Whether the last jvp to finish must close the level.
_is_ours = False


def with_dual_level(fn: Callable[[], T]) -> T:
    """Call `fn` while a level is open."""
    global _is_ours
    user = object()
    if not HANDLERS:
        install()  # From here on, a thread that leaves the level goes through `exit_when_unused`.
    try:
        with _lock:
            _users.add(user)
            if private.dual_level() < 0:
                _is_ours = True
                private.open_dual_level()
        result = fn()
        if private.dual_level() < 0:
            raise TransformError(
                "jvp has lost its tangents.",
                "PyTorch has one forward-AD level for all threads, and it was closed meanwhile.",
                "Open and close it by `with forward_ad.dual_level():`, which waits for a jvp.",
            )
        return result
    finally:
        try:
            _leave(user)
        except BaseException:  # An interrupt must not leave the level open.
            _leave(user)
            raise


def exit_when_unused(exit_level: Callable[..., None], **options: Any) -> None:
    """Closing the level deletes every tangent, so leave that to the jvps which still use it."""
    global _is_ours
    with _lock:
        if _users:
            _is_ours = True
        else:
            exit_level(**options)


def _leave(user: object) -> None:
    global _is_ours
    with _lock:
        _users.discard(user)
        if _is_ours and not _users:
            private.close_dual_level()
            _is_ours = False


def floor_has_tangents(operands: Any) -> bool:
    """Tell whether ordinary forward AD, outside all transforms, has a tangent for any tensor."""
    level = private.dual_level()
    if level < 0:
        return False
    keys = private.included_keys(), private.excluded_keys() - AUTOGRAD
    with private.no_torch_function(), private.force_keys(*keys), private.no_dispatch():
        plain = map(innermost, tensors_in(operands))
        dense = (x for x in plain if x.layout is torch.strided and not x.is_inference())
        return any(
            private.is_functorch_wrapper(x) or private.unpack_dual(x, level)[1] is not None
            for x in dense
        )
