"""Setting a context variable for the length of one call."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")
V = TypeVar("V")


def with_value(variable: ContextVar[V], value: V, fn: Callable[..., T], /, *args: Any) -> T:
    """Call `fn` in a copy of the context, so that an exception leaves nothing to reset."""
    context = copy_context()
    context.run(variable.set, value)
    return context.run(fn, *args)
