"""`watch`: hearing of each op of a function, and naming one in a message."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from layerstack.core.stack import run_on
from layerstack.interpreters.watch import Step, Watcher, run_watched
from layerstack.transforms.arguments import Function, named_after


def watch(func: Function, watcher: Watcher, name: str = "watch") -> Function:
    """Return a version of `func` that calls `watcher(step)` before each op, at each layer in it.

    If the watcher returns a function, that is called with the op's results. Both can compute with
    the step's tensors, and neither hears of those ops.
    """

    def from_handler(step: Step) -> Callable[[Any], None] | None:
        after = run_on(step.layer, lambda: watcher(step))
        return None if after is None else lambda ys: run_on(step.layer, lambda: after(ys))

    @named_after(func)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return run_watched(name, from_handler, lambda: func(*args, **kwargs))

    return watched


def name_of(op: object) -> str:
    return op.__name__ if isinstance(op, type) else str(op).removesuffix(".default")


def in_lane(lane: tuple[int, ...]) -> str:
    return f" in lane {lane[0] if len(lane) == 1 else lane}" if lane else ""
