"""A layer that changes nothing, and hears of each op at its own level and at all those above.

Layers that are seated above it get handlers that report, so the others pay nothing for it.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.autograd.graph import Node

from layerstack.core.interpreter import CustomInterpreterMeta, Handlers, Interpreter
from layerstack.core.ops import Args, Kwargs, Op
from layerstack.core.stack import current_stack, seat, top
from layerstack.errors import SourceLine, user_line
from layerstack.private import current_autograd_node

T = TypeVar("T")


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """One op, as it reaches one layer."""

    # An overload from `torch.ops`, or the class of an `autograd.Function`.
    op: Any
    args: Args
    kwargs: Kwargs
    layer: Interpreter
    # The step that this one is part of, or None if the program or autograd called the op.
    parent: Step | None
    line: SourceLine | None
    # The autograd node that is running, if the op belongs to a backward pass.
    node: Any


# Called before a step. What it returns is called with the step's results.
Watcher = Callable[[Step], Callable[[Any], None] | None]


class Watch(threading.local):
    """One run under a watcher, which is called as handlers are. It does not hear its own ops."""

    def __init__(self, watcher: Watcher, outer_node: Node | None) -> None:
        self._watcher, self._outer_node = watcher, outer_node
        self._current: Step | None = None
        self._is_muted = False

    def reporting(self, handlers: Handlers) -> Handlers:
        def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
            return self.step(
                layer, op.overload, args, kwargs, lambda: handlers.process(layer, op, args, kwargs)
            )

        unwatched = handlers.unwatched or handlers
        return dataclasses.replace(handlers, process=process, unwatched=unwatched)

    def step(
        self, layer: Interpreter, op: Any, args: Args, kwargs: Kwargs, run: Callable[[], T]
    ) -> T:
        if self._is_muted:
            return run()
        parent, node = self._current, current_autograd_node()
        node = None if node is self._outer_node else node
        step = Step(op, args, kwargs, layer, parent, parent.line if parent else user_line(), node)
        after = self._muted(layer, self._watcher, step)
        try:
            self._current = step
            results = run()
        finally:
            self._current = parent
        if after is not None:
            self._muted(layer, after, results)
        return results

    def _muted(self, layer: Interpreter, fn: Callable[[Any], T], argument: Any) -> T:
        try:
            self._is_muted = True
            if top() is None:
                return fn(argument)
            return layer.run_as_handler(fn, argument)  # A Function's step comes from user code.
        finally:
            self._is_muted = False


def run_watched(name: str, watcher: Watcher, fn: Callable[[], T]) -> T:
    """Call `fn` above a layer that tells `watcher` of each step."""
    watch = Watch(watcher, current_autograd_node())
    layer = Interpreter.custom(CustomInterpreterMeta(name), new_state=lambda: watch)
    layer = layer.with_handlers(process=watch.reporting(layer.handlers).process)

    def body(layer: Interpreter) -> T:
        outer = layer.watch
        layer.watch = watch.reporting if outer is None else lambda h: watch.reporting(outer(h))
        return fn()

    return seat(layer, body)


def as_step(op: Any, args: Args, kwargs: Kwargs, run: Callable[[], T]) -> T:
    """From user code, call `run` as a step that no layer's handlers would report."""
    stack = current_stack()
    for layer in stack:
        if isinstance(watch := layer.token.state, Watch):
            run = functools.partial(watch.step, stack[-1], op, args, kwargs, run)
    return run()
