"""Repeating the steps of a replay in a live run, so that the layers can take over from it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from layerstack.core.generators import saved_state
from layerstack.core.requests import THREAD, Call
from layerstack.errors import NOTED, TransformError
from layerstack.tracing.segments import settings
from layerstack.tracing.segments.calls import KINDS
from layerstack.tracing.segments.helper import Abandoned, Helper, Outcome
from layerstack.tracing.segments.live import Live
from layerstack.tracing.segments.replaying import Replay
from layerstack.tracing.segments.spelling import (
    CONTAINER,
    NUMBER,
    Code,
    Passengers,
    build,
    names_in,
)
from layerstack.tracing.segments.state import NO_MODES, Switches
from layerstack.tracing.segments.steps import RETURN, Callback, Step


class _Anything:
    """Stands for an object that a finished transform only handed on, and compared at most."""

    def __ne__(self, other: object) -> bool:
        return False


class CatchUp:
    """Plays the user's part from the steps alone, in the helper thread.

    If they end inside transforms, it waits in the innermost callback for the user's real result.
    """

    def __init__(self, replay: Replay, live: Live, held: tuple[str, ...]) -> None:
        self._live, self._steps, self._position = live, replay.at.path(), 0
        self._numbers, self._states, self._loans = replay.numbers, replay.states, replay.loans
        self._settings = settings.current()
        # The real tensors and closures by name. In the end only those of `held` are left.
        self.values: dict[str, Any] = dict(live.names.inputs)
        self._last_uses: dict[str, int | None] = {}
        starts = []
        for i, step in enumerate(self._steps):
            self._last_uses.update(dict.fromkeys([*step.made, *names_in(step.key)], i))
            starts += [step] if step.key[0] is not RETURN else []
            starts = starts if type(step.reply) is Callback else starts[:-1]
        self._last_uses.update(dict.fromkeys(held))
        self._open_calls: dict[Step, tuple[Call | None, Passengers]] = dict(
            zip(starts, replay.open_calls, strict=False)
        )
        self._lasting = replay.lasting
        self._restorers: list[Callable[[], Any]] = []
        self._is_live = False

    def __call__(self, helper: Helper) -> Outcome:
        self._helper, THREAD.is_busy = helper, True
        # In a segment that is not spoiled, a backward pass reaches user code only by callbacks.
        THREAD.relay = lambda fn: helper.ask(fn) if self._live.spoiled else fn()
        try:
            self._rewind()
            while not self._is_live and self._has_next():
                if (outcome := self._request()) is not None:
                    return outcome
        finally:
            self._restore()
            self._is_live = True
        return Outcome.here(None, None)

    def _rewind(self) -> None:
        """Put what the steps depend on as it was when they began."""
        THREAD.repeats_unseen = True
        self._restorers.append(functools.partial(settings.apply, self._settings))
        if self._loans is not None:
            self._restorers.append(functools.partial(Switches.here().run, self._loans.put_back()))
        first = {g: state for states in reversed(self._states.values()) for g, state in states}
        for generator, state in first.items():
            self._restorers.append(saved_state(generator))
            generator.set_state(state)

    def _restore(self) -> None:
        THREAD.repeats_unseen = False
        while self._restorers:
            NO_MODES.run(self._restorers.pop())

    def _has_next(self) -> bool:
        return self._position < len(self._steps)

    def _next(self) -> Step:
        """Get ready for the next step's request."""
        if self._helper.is_abandoned:
            raise Abandoned
        step = self._steps[self._position]
        self._position += 1
        settings.apply(step.settings)
        for generator, state in self._states.get(step, ()):
            generator.set_state(state)
        NOTED.line = step.line
        self._live.repeating = step, self._numbers.get(step, step.numbers)
        return step

    def _request(self) -> Outcome | None:
        """Repeat a call. If user code is still inside it, return how it ends."""
        step = self._next()
        func, _, options, *codes = step.key
        if func not in KINDS:
            return self._exchange(step, func, len(options) - 1, *codes)
        assert self._live.repeating is not None
        numbers = self._live.repeating[1]
        *args, kwargs = (build(c, self.values, lambda n: numbers[n[1]]) for c in (*codes, options))
        self._release(step)
        call = functools.partial(self._live.op, KINDS[func], func, args, kwargs or {}, None)
        self._keep(step.switches.run(call))
        return None

    def _exchange(
        self, step: Step, entry: Any, count: int, options: Code, arguments: Code, lasts: bool
    ) -> Outcome | None:
        users, passengers = self._open_calls.get(step) or (None, Passengers())
        users = self._lasting.get(step.length) or users
        # The containers that are built here, by id, each with the user's own.
        twins: dict[int, tuple[Any, Any]] = {}

        passenger = functools.partial(self._passenger, passengers, twins)

        def own(x: Any) -> Any:
            return twins[id(x)][1] if id(x) in twins else x

        def callback(position: int, /, *args: Any, **kwargs: Any) -> Any:
            if not self._is_live:
                self._keep(None)
                del args, kwargs
                return self._callback(passenger)
            assert users is not None
            named = {name: own(x) for name, x in kwargs.items()}
            return self._helper.ask(lambda: users.functions[position](*map(own, args), **named))

        functions = tuple(functools.partial(callback, i) for i in range(count))
        options, arguments = (build(c, self.values, passenger) for c in (options, arguments))
        call = Call(entry, functions, options, arguments, lasts)
        del options, arguments
        self._release(step)
        run = functools.partial(self._live.exchange, call, passengers, None)
        outcome = step.switches.run(lambda: Outcome.of(run))
        if self._is_live:
            return outcome
        self._keep(outcome.result())
        return None

    def _passenger(self, passengers: Passengers, twins: dict[int, Any], code: Code) -> Any:
        assert code[0] is not NUMBER
        while code[1] >= len(passengers.objects):
            passengers.objects.append(_Anything())
        value = original = passengers.objects[code[1]]
        if code[0] is CONTAINER:
            value = build(code[2], self.values, lambda c: self._passenger(passengers, twins, c))
            twins[id(value)] = value, original
        passengers.positions[id(value)] = code[1]
        return value

    def _callback(self, passenger: Callable[[Code], Any]) -> Any:
        while self._has_next():
            if self._steps[self._position].key[0] is RETURN:
                step = self._next()
                result = build(step.key[3], self.values, passenger)
                self._release(step)
                return result
            if (outcome := self._request()) is not None:
                return self._helper.reply(outcome)
        self._restore()
        self._is_live = True
        return self._helper.reply(Outcome.here(None, None))

    def _release(self, step: Step) -> None:
        """Let go of what no later step uses, so that this takes no more memory than the layers."""
        for name in names_in(step.key):
            if self._last_uses[name] == self._position - 1:
                self.values.pop(name, None)

    def _keep(self, reply: Any) -> None:
        """Take the values of the latest reply, which the argument keeps alive until now."""
        old, live = self._steps[self._position - 1], self._live
        if live.spoiled or live.steps[-1].made.keys() != old.made.keys():
            raise TransformError(
                "jit cannot repeat a call that it has put off.",
                f"This time {live.spoiled.reason if live.spoiled else 'it has other results'}.",
                "Call the function without jit, and please report this.",
            )
        for name in old.made:
            if self._last_uses[name] != self._position - 1:
                self.values[name] = live.made[name]
