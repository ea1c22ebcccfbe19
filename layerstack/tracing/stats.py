"""`replay_stats`: whether the calls of jitted functions replay, and if not, why."""

from __future__ import annotations

import os
import threading
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from layerstack.errors import SourceLine
from layerstack.graphs.guarded import Cause

MAX_REASONS = 256


class Reason(NamedTuple):
    """A cause of misses, with their number."""

    reason: str
    line: SourceLine | None
    count: int  # type: ignore[assignment]


@dataclass(frozen=True)
class ReplayStats:
    """Counts of segments, since the process began."""

    replays: int
    misses: int
    compiles: int
    # The most frequent first.
    reasons: tuple[Reason, ...]

    def __str__(self) -> str:
        rows = [f"{self.replays} replays, {self.misses} misses, {self.compiles} compiles"]
        for reason, line, count in self.reasons:
            rows.append(f"{count:8}  {reason}" + (f"  ({line.file}:{line.line})" if line else ""))
        return "\n".join(rows)


_OTHERS = Cause("older causes", None)
_lock = threading.RLock()
_totals: Counter[str] = Counter()
_causes: Counter[Cause] = Counter()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))


def replay_stats() -> ReplayStats:
    """Return how often, in all threads, `jit` ran a graph or had to run the layers, and why."""
    with _lock:
        reasons = tuple(Reason(*cause, count) for cause, count in _causes.most_common())
        return ReplayStats(_totals["replays"], _causes.total(), _totals["compiles"], reasons)


def count(event: str) -> None:
    """Count one of the "replays" or "compiles"."""
    with _lock:
        _totals[event] += 1


def count_miss(cause: Cause) -> None:
    with _lock:
        _causes[cause] = _causes.pop(cause, 0) + 1  # The latest goes last.
        if len(_causes) > MAX_REASONS:
            oldest = next(each for each in _causes if each is not _OTHERS)
            _causes[_OTHERS] += _causes.pop(oldest)
