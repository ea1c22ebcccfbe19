"""`set_replay`: whether transforms may replay with no `jit`. See NOTE [Plain calls]."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from layerstack.errors import ArgumentError, ArgumentTypeError

F = TypeVar("F", bound=Callable[..., Any])
_SETTING = os.environ.get("LAYERSTACK_REPLAY") or "1"
if _SETTING not in ("0", "1", "always"):
    raise ArgumentError(
        f"layerstack cannot use LAYERSTACK_REPLAY={_SETTING}.",
        "It is none of 0, 1 and always.",
        "Set it to 0 to switch replay off, or unset it.",
    )


class _Switch(threading.local):
    """The class holds the process's choice, which a block overrides for its own thread."""

    is_on = _SETTING != "0"
    # For tests: replay as early as possible, whatever it costs.
    is_eager = _SETTING == "always"


SWITCH = _Switch()


class set_replay:
    """Choose whether a transform that keeps being called is replayed, with no `jit`.

    Called as a function, it holds for the whole process. As a context manager or a decorator, it
    holds for that code, in its own thread. Results are the same either way, and `jit` ignores it.
    """

    def __init__(self, enabled: bool) -> None:
        if not isinstance(enabled, bool):
            raise ArgumentTypeError(
                f"set_replay cannot use {enabled!r}.", "It is not a bool.", "Pass True or False."
            )
        # Inside a block, the thread's own choice is the one to change.
        self._scope: Any = SWITCH if "is_on" in vars(SWITCH) else _Switch
        self._enabled, self._before = enabled, self._scope.is_on
        self._outer: list[bool | None] = []
        self._scope.is_on = enabled

    def __enter__(self) -> None:
        self._take_back()
        self._outer.append(vars(SWITCH).get("is_on"))
        SWITCH.is_on = self._enabled

    def __exit__(self, *error: object) -> None:
        if (outer := self._outer.pop()) is None:
            del SWITCH.is_on
        else:
            SWITCH.is_on = outer

    def __call__(self, fn: F) -> F:
        self._take_back()

        @functools.wraps(fn)
        def switched(*args: Any, **kwargs: Any) -> Any:
            with set_replay(self._enabled):
                return fn(*args, **kwargs)

        return cast(F, switched)

    def _take_back(self) -> None:
        if self._scope is not None:
            self._scope.is_on, self._scope = self._before, None
