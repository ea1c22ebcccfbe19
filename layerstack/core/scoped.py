"""Setting a context variable for the length of one call."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
V = TypeVar("V")


def with_value(variable: ContextVar[V], value: V, fn: Callable[..., T], /, *args: Any) -> T:
    """Call `fn` with the variable set. A copy of the context would lose what user code sets."""
    before = variable.get()
    token = variable.set(before)  # Taken first, so that an interrupt here changes nothing.
    try:
        variable.set(value)
        return fn(*args)
    finally:
        try:
            variable.reset(token)
        except BaseException:  # As in `swap_mode`.
            variable.set(before)
            raise
