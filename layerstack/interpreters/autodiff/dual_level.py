"""Sharing torch's one forward-AD level, which is global to the process, between all jvps."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from torch.autograd import forward_ad

from layerstack import private

T = TypeVar("T")
_lock = threading.RLock()
_users: set[object] = set()
_opened_here = False


def with_dual_level(fn: Callable[[], T]) -> T:
    """Call `fn` while a level is open. The last jvp to finish closes it."""
    global _opened_here
    user = object()
    try:
        with _lock:
            _users.add(user)
            if private.dual_level() < 0:
                _opened_here = True
                forward_ad.enter_dual_level()
        return fn()
    finally:
        try:
            _leave(user)
        except BaseException:  # An interrupt must not leave the level open.
            _leave(user)
            raise


def _leave(user: object) -> None:
    global _opened_here
    with _lock:
        _users.discard(user)
        if _opened_here and not _users:
            private.close_dual_level()
            _opened_here = False
