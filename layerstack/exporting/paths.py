"""The way that a call takes through the user's own Python code."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from layerstack.core.frames import with_tracer
from layerstack.errors import LIBRARY_FOLDERS

T = TypeVar("T")
_INSTALLED = (*LIBRARY_FOLDERS, *(sysconfig.get_path(p) + os.sep for p in ("stdlib", "purelib")))


def is_own_file(file: str) -> bool:
    """Whether a source file is the user's own, and belongs to no installed library."""
    return not file.startswith(_INSTALLED) and "site-packages" not in file


class Path:
    """For each instruction that ran, those that came next."""

    def __init__(self) -> None:
        self._next: defaultdict[tuple[CodeType, int], set[int]] = defaultdict(set)

    def follow(self, fn: Callable[[], T]) -> T:
        sys._getframe().f_trace_opcodes = True  # Python 3.12 traces opcodes only if asked first.
        return with_tracer(self._enter, fn)

    def _enter(self, frame: FrameType, event: str, arg: Any) -> Any:
        if not is_own_file(frame.f_code.co_filename):
            return None
        last = -1

        def step(frame: FrameType, event: str, arg: Any) -> Any:
            nonlocal last
            if event == "opcode":
                self._next[frame.f_code, last].add(frame.f_lasti)
                last = frame.f_lasti
            return step

        frame.f_trace = step  # From Python 3.13 on, the next line acts only if this is set.
        frame.f_trace_opcodes = True
        return step

    def leaves(self, other: Path) -> bool:
        """Whether this call, at a branch that both reached, went a way that the other never did."""
        shared = (place for place in self._next if place in other._next and place[1] >= 0)
        return any(not self._next[place] <= other._next[place] for place in shared)
