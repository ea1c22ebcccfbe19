"""A second thread that holds the library's frames. The two threads never run at once.

A transform calls the user's function, so its frames must lie beneath the user's. When a replay
misses inside a transform, the user's frames exist already, and the transform's go here instead.
"""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch

from layerstack import private
from layerstack.errors import NOTED, SourceLine, TransformError, user_line
from layerstack.tracing.segments import settings
from layerstack.tracing.segments.settings import Settings
from layerstack.tracing.segments.state import carried


class Outcome(NamedTuple):
    """How a call has ended, and the state that it has left its thread in."""

    value: Any
    error: BaseException | None
    # With no grad mode, the thread that gets it keeps its own state.
    grad_mode: bool | None = None
    settings: Settings | None = None
    line: SourceLine | None = None

    @staticmethod
    def of(fn: Callable[[], Any]) -> Outcome:
        try:
            return Outcome.here(fn(), None)
        except BaseException as error:
            return Outcome.here(None, error)

    @staticmethod
    def here(value: Any, error: BaseException | None) -> Outcome:
        return Outcome(value, error, torch.is_grad_enabled(), settings.current(), user_line())

    def result(self) -> Any:
        if self.grad_mode is not None:
            private.set_grad_enabled(self.grad_mode)
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            del self  # The traceback refers to this frame, which would be a cycle.


class Abandoned(BaseException):
    """Unwinds the helper thread."""


class Helper:
    """Runs `job(helper)`. That calls `reply` or `ask` to give the user's thread a turn."""

    def __init__(self, job: Callable[[Helper], Outcome]) -> None:
        self._to_helper: SimpleQueue[Outcome | None] = SimpleQueue()
        self._to_user: SimpleQueue[Any] = SimpleQueue()
        self.is_abandoned = False
        self._process, self._has_ended = os.getpid(), False
        run = contextvars.copy_context().run
        self._thread = threading.Thread(
            target=run, args=(self._run, job), name=private.HELPER_THREAD, daemon=True
        )

    def _run(self, job: Callable[[Helper], Outcome]) -> None:
        outcome = Outcome.of(lambda: job(self))
        self._has_ended = True
        self._to_user.put((outcome if outcome.error else outcome.value, None))

    # In the user's thread

    def resume(self, outcome: Outcome | None) -> Any:
        """Start the job, or end the callback that it waits for. Return what it replies."""
        if self.is_abandoned or os.getpid() != self._process:
            if outcome is not None and outcome.error is not None:
                return outcome.result()
            raise TransformError(
                "jit cannot end this transform.",
                "It was interrupted, or the process has forked, while the function ran.",
                "Let the interrupt leave the transform, and fork outside it.",
            )
        try:
            self._thread.start() if outcome is None else self._to_helper.put(outcome)
            while not isinstance(message := self._to_user.get(), tuple):
                self._to_helper.put(message())
            if self._has_ended:
                self._thread.join()
        except BaseException:
            self.abandon()
            raise
        reply, NOTED.refusals = message[0], NOTED.refusals if message[1] is None else message[1]
        try:
            return reply.result()
        finally:
            del message, reply, outcome

    def abandon(self) -> None:
        """Unwind the job, and wait until its thread has gone."""
        self.is_abandoned = True
        self._to_helper.put(None)
        if self._thread.is_alive():
            self._thread.join()

    # In the helper thread

    def reply(self, outcome: Outcome) -> Any:
        """Let `resume` return, and give the result of the callback that is running there."""
        self._to_user.put((outcome, NOTED.refusals))
        del outcome
        return self._wait()

    def ask(self, fn: Callable[[], Any]) -> Any:
        """Have the user's thread run `fn`, since their code may depend on its thread."""
        if threading.current_thread() is not self._thread:  # A later backward pass.
            return fn()
        self._to_user.put(carried(lambda: Outcome.of(fn)))
        return self._wait()

    def asking(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Return `fn`, to be run by `ask`."""
        return lambda *args, **kwargs: self.ask(lambda: fn(*args, **kwargs))

    def _wait(self) -> Any:
        outcome = None if self.is_abandoned else self._to_helper.get()
        if outcome is None:
            raise Abandoned
        settings.apply(outcome.settings or {})
        NOTED.line = outcome.line
        try:
            return outcome.result()
        finally:
            del outcome
