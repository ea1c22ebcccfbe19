"""Setting a context variable for the length of one call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
V = TypeVar("V")
# The library's own variables, with their defaults.
_OURS: dict[ContextVar[Any], Any] = {}


def variable(name: str, default: V) -> ContextVar[V]:
    made = ContextVar(name, default=default)
    _OURS[made] = default
    return made


def with_values_of(context: Context, fn: Callable[[], T]) -> T:
    """Call `fn` with the library's variables as they are in `context`. The user's are left."""
    for each, default in [*_OURS.items()]:
        if (value := context.get(each, default)) is not each.get():
            fn = functools.partial(with_value, each, value, fn)
    return fn()


def with_value(scoped: ContextVar[V], value: V, fn: Callable[..., T], /, *args: Any) -> T:
    """Call `fn` with the variable set. A copy of the context would lose what user code sets."""
    before = scoped.get()
    token = scoped.set(before)  # Taken first, so that an interrupt here changes nothing.
    try:
        scoped.set(value)
        return fn(*args)
    finally:
        try:
            scoped.reset(token)
        except BaseException:  # As in `swap_mode`.
            scoped.set(before)
            raise
