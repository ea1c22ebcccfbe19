"""Watching Python code run, and telling the user's frames from those of libraries."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from layerstack.errors import SourceLine, is_users

T = TypeVar("T")


def with_tracer(tracer: Callable[..., Any] | None, fn: Callable[[], T]) -> T:
    """Run `fn` with `tracer` in the place of any debugger, as for `sys.settrace`."""
    debugger = sys.gettrace()
    try:
        sys.settrace(tracer)
        return fn()
    finally:
        sys.settrace(debugger)


def with_profiler(on_event: Callable[[FrameType, str, Any], None], fn: Callable[[], T]) -> T:
    """Run `fn` with `on_event` in the place of any profiler, as for `sys.setprofile`."""
    before = sys.getprofile()
    try:
        sys.setprofile(on_event)
        return fn()
    finally:
        if sys.getprofile() is on_event:  # The function may have started a profiler.
            sys.setprofile(before)


def extension_called(event: str, function: Any) -> str | None:
    """Name the module, if a profiler's event calls native code that is not Python's or torch's."""
    if event != "c_call":
        return None
    module: str = function.__module__ or type(function.__self__).__module__
    return None if is_known_module(module) else module


def is_known_module(name: str) -> bool:
    """Whether a module belongs to torch, to layerstack or to Python itself."""
    package = name.partition(".")[0]
    is_pythons = package in sys.stdlib_module_names or package.startswith("namedtuple_")
    return is_pythons or package in ("torch", "layerstack")


def user_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """List the user's frames that an error has passed, each with its line, outermost first."""
    passed = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in passed if is_users(frame.f_code.co_filename)]


def line_in(error: BaseException) -> SourceLine | None:
    """Return the innermost line of the user's that an error has passed."""
    for frame, line in user_frames(error)[-1:]:
        return SourceLine(frame.f_code.co_filename, line, frame.f_code.co_name)
    return None
