"""Which of the integers that come from data stay symbols, and which are held to the example's.

A *count* is the length of a mask's result, or an integer that Python reads from a tensor. Each is
a symbol at first. Where Python turns out to need its value, as `range` or an `if` does, the
function is recorded again with the counts of that line pinned.

Python's `int` must return a plain number, so `int(index.max())` would need the value too. For the
next recording, the module that called it gets an `int` of its own, which lets a symbol through.
"""

from __future__ import annotations

import contextlib
import linecache
import re
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.frames import user_frames
from layerstack.errors import SourceLine

# After this many recordings, every count is pinned.
_MAX_ATTEMPTS = 8


class Counts:
    def __init__(self) -> None:
        # The line that gave each symbol of the latest recording.
        self.lines: dict[object, SourceLine | None] = {}
        self._pinned: set[SourceLine | None] = set()
        self._modules: dict[int, dict[str, Any]] = {}
        self._attempts_left = _MAX_ATTEMPTS

    def is_pinned(self, line: SourceLine | None) -> bool:
        return self._attempts_left <= 0 or line in self._pinned

    def pin_all(self) -> bool:
        """Return whether that leaves fewer symbols than the latest recording had."""
        had_symbols = not all(map(self.is_pinned, self.lines.values()))
        self._attempts_left = 0
        return had_symbols

    def learn_from(self, error: BaseException) -> bool:
        """Get ready to record again after an error. Return False if that cannot help."""
        cause, symbols = private.needed_values(error)
        lines = {self.lines[symbol] for symbol in symbols if symbol in self.lines} - self._pinned
        if cause is None or not lines or self._attempts_left <= 1:
            return self.pin_all()
        self._attempts_left -= 1
        for frame, _ in user_frames(cause)[-1:]:
            if id(frame.f_globals) not in self._modules and _may_have_own_int(frame):
                self._modules[id(frame.f_globals)] = frame.f_globals
                return True
        self._pinned |= lines
        return True

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self.lines = {}
        modules = list(self._modules.values()) if self._attempts_left > 0 else []
        own_int = _Integers("int", (), {"thread": threading.get_ident()})
        try:
            for module in modules:
                module["int"] = own_int
            yield
        finally:
            for module in modules:
                module.pop("int", None)


def _may_have_own_int(frame: FrameType) -> bool:
    """Only a test of identity could tell it from the real one."""
    source = linecache.getlines(frame.f_code.co_filename, frame.f_globals)
    may_call = "int" in frame.f_code.co_names and "int" not in frame.f_globals
    return may_call and not re.search(r"\bis (not )?int\b", "".join(source))


class _Integers(type):
    """The class of an `int` that keeps symbols in one thread, and is otherwise the real one."""

    thread: int

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != cls.thread or len(args) != 1 or kwargs:
            return int(*args, **kwargs)
        (x,) = args
        if isinstance(x, Tensor) and x.numel() == 1 and not x.is_complex():
            x = (x.detach().long() if x.is_floating_point() else x).item()
        return torch.sym_int(x)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, int)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is int

    def __hash__(cls) -> int:
        return hash(int)

    def __getattr__(cls, name: str) -> Any:
        return getattr(int, name)
