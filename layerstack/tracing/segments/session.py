"""One call of a jitted function: hearing its requests, and answering them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from layerstack import private
from layerstack.core.frames import line_in
from layerstack.core.interpreter import Interpreter, install
from layerstack.core.mode_stack import drop_function_mode, with_function_mode
from layerstack.core.modes import Front
from layerstack.core.ops import Args, Kwargs, op_of
from layerstack.core.placeholder import (
    SETTLERS,
    Placeholder,
    call_on_real_tensors,
    with_real_tensors,
)
from layerstack.core.requests import THREAD, Call, hint_of
from layerstack.core.stack import PYTHON_API
from layerstack.core.user_patches import unpatched
from layerstack.core.wrapper import formatted
from layerstack.errors import NOTED, UnsupportedError, user_line
from layerstack.graphs.guarded import Cause
from layerstack.interpreters.autodiff.dual_level import with_dual_level
from layerstack.ordinary.function_shell import Sparing
from layerstack.tracing import stats
from layerstack.tracing.owner import Owner
from layerstack.tracing.segments.calls import (
    KINDS,
    OUTER_BREAKS,
    Kind,
    assigns_own_data,
    kind_of,
    name_of,
)
from layerstack.tracing.segments.course import Course
from layerstack.tracing.segments.exact import STAGING
from layerstack.tracing.segments.helper import Outcome
from layerstack.tracing.segments.keys import key_of_call, key_of_op, key_of_return
from layerstack.tracing.segments.live import Live
from layerstack.tracing.segments.replaying import Replay
from layerstack.tracing.segments.spelling import Break, Names, Passengers, build
from layerstack.tracing.segments.state import NO_MODES, Modes, function_modes, why_unusual
from layerstack.tracing.segments.steps import Callback, Key, Step

T = TypeVar("T")
_OP, _ARITHMETIC, _QUERY = Kind.OP, Kind.ARITHMETIC, Kind.QUERY
_DIRECT, _READ, _BREAK = Kind.DIRECT, Kind.READ, Kind.BREAK
_PLAIN = (Tensor, nn.Parameter)
# The first arguments with which a direct call needs no mode and no subclass.
_PLAIN_KINDS = frozenset((*_PLAIN, bool, str))
_REPLAYED_KINDS = _PLAIN_KINDS | {Placeholder}
_FORMAT = Tensor.__format__
# The site of a segment that begins at an op.
_OPS = 0


class Gate(Front):
    """Stands in a callback for the layers' mode, to notice whatever goes round the session."""

    def __init__(self, session: Session) -> None:
        self._session, self.handler = session, None

    @property
    def layer(self) -> Interpreter:  # type: ignore[override]
        course = self._session.course
        course.interrupt("it looks at the stack, or runs a transform that cannot be replayed")
        assert course.live is not None
        layer: Interpreter = course.live.callbacks[-1].modes.dispatch[-1].layer
        return layer

    @private.uncompiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func.namespace == "profiler":
            return func(*args, **(kwargs or {}))
        if isinstance(self.handler, Sparing) and self.handler.skips(op_of(func), args):
            return self.handler.skip()
        self._session.interrupt(f"code that jit cannot hear calls {func}")
        return super().__torch_dispatch__(func, types, *with_real_tensors((args, kwargs)))


class Session(TorchFunctionMode):
    """Until the first transform it hears nothing, so that plain code runs at full speed."""

    is_hearing = False
    course: Course

    def __init__(self, owner: Owner) -> None:
        self.owner = owner

    def run(self, fn: Callable[..., T], args: Args, kwargs: Kwargs) -> T:
        was_busy = THREAD.is_busy
        try:
            THREAD.listener, THREAD.is_busy, self._arguments = self, True, (args, kwargs)
            self._outer_modes = private.function_mode_count()
            if self.owner.compiles_plain_code and not why_unusual(NO_MODES, 0):
                self._hear()
            return fn(*args, **kwargs)
        except RuntimeError as error:
            if (
                self.is_hearing
                and self.course.replay
                and private.TorchMessage.NO_POINTER.is_in(error)
            ):
                raise UnsupportedError(
                    "Native code cannot read a tensor that jit has not computed yet.",
                    "It has asked for the memory with no call that jit could hear.",
                    "Call it from an autograd.Function or a custom op, or outside the function.",
                    line_in(error),
                ) from error
            raise
        except BaseException as error:
            private.put_back_lifted_modes(error)
            raise
        finally:
            THREAD.listener, THREAD.is_busy = None, was_busy
            if self.is_hearing:
                try:
                    self._leave()
                except KeyboardInterrupt:  # What the function has stored must still get its value.
                    self._leave()
                    raise

    def _hear(self) -> None:
        if not self.is_hearing:
            install()
            self._heard = Modes([Gate(self)], [PYTHON_API, self], (), self)
            self.course, self.is_hearing = Course(self.owner, self._heard, self._arguments), True
            SETTLERS.add(self.course.settle_for)
        private.push_function_mode(self)

    def _leave(self) -> None:
        drop_function_mode(self)
        if self.is_hearing:
            course = self.course
            try:
                with course.lock:
                    course.unwind(0)
                    course.end()
            except Exception:
                course.close(is_sound=False)
                raise
            course.close(is_sound=True)
            self.is_hearing = False
            del self.course, self._heard  # They refer to this object, which would be a cycle.

    def interrupt(self, reason: str) -> None:
        if self.is_hearing:
            self.course.interrupt(reason)

    def apart(self, fn: Callable[[], T]) -> T:
        """Between transforms, end the segment and run a jitted function of another kind."""
        self.interrupt("it calls another jitted function")
        return self._suspended(fn)

    def _suspended(self, fn: Callable[[], T]) -> T:
        """Between transforms, run `fn` as though there were no `jit`."""
        modes = Modes.here()
        if self not in modes.function or modes.saved_tensors:
            return _muted(fn)
        others = [mode for mode in modes.function if mode is not self]
        return modes._replace(function=others, listener=None).run(fn)

    # Torch's calls

    @private.uncompiled
    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        course, kind = self.course, KINDS.get(func)
        if kind is _ARITHMETIC or kind is _OP or kind is _QUERY:
            with course.lock:
                if (replay := course.replay) is not None:
                    try:
                        key = key_of_op(replay.names, kind, func, args, kwargs)
                        if step := replay.take(key) or self._miss(key):
                            reply, spares = step.reply, replay.spares
                            return (
                                spares[reply] if type(reply) is str else build(reply, spares, None)
                            )
                    except Break as reason:
                        course.interrupt(str(reason))
        elif kind is None:
            kind = kind_of(func := unpatched(func))
        return self._answer(kind, func, args, kwargs)

    def _miss(self, key: Key) -> Step | None:
        course = self.course
        return course.miss(key) if course.depth or name_of(key[0]) not in OUTER_BREAKS else None

    def _answer(self, kind: Kind, func: Any, args: Args, kwargs: Kwargs | None) -> Any:
        """Serve any call. A replay's known ops, which are nearly all, have not come this far."""
        course = self.course
        if kind is _DIRECT:
            if args and type(args[0]) in (_PLAIN_KINDS if course.live else _REPLAYED_KINDS):
                with private.no_torch_function():
                    return func(*args, **kwargs) if kwargs else func(*args)
            return call_on_real_tensors(func, args, kwargs or {})
        if kind is _BREAK and course.depth and assigns_own_data(func, args):
            return None
        if func is _FORMAT and course.depth and _is_number(args[0]):
            # A layer's tensor formats itself by other calls, and a replay must make the same.
            return with_function_mode(self, lambda: formatted(*args))
        if not (course.replay or course.live or course.depth or course.begins_at_ops):
            return _muted(lambda: func(*args, **kwargs) if kwargs else func(*args))
        with course.lock:
            found = self._look_up(kind, func, args, kwargs)
            if type(found) is Step and (replay := course.replay) is not None:
                if found.is_read:
                    return replay.read(func, args, kwargs)
                return build(found.reply, replay.spares, None)
        if type(found) is tuple and course.live is not None:
            return self._run_live(course.live, found, kind, func, args, kwargs or {})
        if course.depth and not (course.live and course.live.spoiled):  # It reads an input.
            return course.unheard(lambda: func(*args, **(kwargs or {})))
        call = functools.partial(call_on_real_tensors, func, args, kwargs or {})
        result = course.live.observed(call) if course.depth and course.live else _muted(call)
        return course.as_known(result) if kind is _BREAK else result

    def _look_up(self, kind: Kind, func: Any, args: Args, kwargs: Kwargs | None) -> Any:
        course = self.course
        segment = course.replay or course.live
        if segment is None and not (course.begins_at_ops and kind in (Kind.OP, Kind.ARITHMETIC)):
            return None
        if kind is _READ and segment is not None and _is_from_outside(args[0], segment.names):
            steps = [segment.at] if isinstance(segment, Replay) else segment.steps[-1:]
            if course.depth and any(step.defers_writes for step in steps):
                course.interrupt("it reads a tensor that functionalize may have written")
            return None  # No other write to it is ever put off.
        if kind is _BREAK or (not course.depth and name_of(func) in OUTER_BREAKS):
            return course.interrupt(f"it uses {name_of(func)}")
        site = _OPS if segment is None else None
        return course.look_up(lambda names: key_of_op(names, kind, func, args, kwargs), site)

    def _run_live(
        self, live: Live, key: Key, kind: Kind, func: Any, args: Args, kwargs: Kwargs
    ) -> Any:
        def call(*values: Any, **options: Any) -> Any:
            return live.op(kind, func, values, options, key)

        try:
            result = call_on_real_tensors(call, args, kwargs)
            if live.spoiled and not self.course.depth:
                live.keep_until(key)
            return result
        finally:
            if live.spoiled and not self.course.depth:
                self.course.interrupt(live.spoiled.reason)

    # The library's calls

    @private.uncompiled
    def exchange(self, call: Call) -> Any:
        is_checked = False
        if not self.is_hearing or not (self.course.depth or self in function_modes()):
            self.interrupt("torch has put its modes back")
            if not call.functions:
                return _muted(lambda: _make(call))
            # A `with torch.device` that has begun in the function would end by popping this mode.
            is_in_block = private.function_mode_count() > self._outer_modes
            if reason := why_unusual(NO_MODES, 0) or (is_in_block and "it sets the default device"):
                stats.count_miss(Cause(reason, user_line()))
                return _muted(lambda: _make(call))
            self._hear()
            is_checked = True
        course, passengers = self.course, Passengers()
        if self.owner.is_exact and call.entry.__name__ in STAGING:
            course.interrupt(f"it uses {call.entry.__name__}")

        def spell(names: Names) -> Key:
            passengers.names = names
            return key_of_call(passengers, call, self.owner.hint)

        depth, refusals = course.depth, NOTED.refusals
        site = hint_of(call.functions[0]) if call.functions and not depth else None
        try:
            with course.lock:
                found = course.look_up(spell, site, is_checked, passengers)
                course.depth += found is not None
                if (replay := course.replay) is not None and type(found) is Step:
                    replay.open(call, passengers)
                    reply = replay.reply_in_call()
            if found is None:
                if site is not None:
                    stats.count_miss(course.cause)
                return _make(call) if depth else self._suspended(lambda: _make(call))
            if replay is None:
                assert course.live is not None and type(found) is tuple
                if call.lasts and course.helper is not None:  # It may run the backward pass.
                    call = call._replace(functions=tuple(map(course.helper.asking, call.functions)))
                return course.live.exchange(call, passengers, found)
            while type(found) is Step and type(found.reply) is Callback:
                found, reply = self._call_back(replay, found.reply, call, reply)
            assert type(found) is Step or course.helper is not None
            return reply if type(found) is Step else course.helper.resume(reply)  # type: ignore[union-attr]
        except BaseException:
            course.unwind(depth)
            raise
        finally:
            reply = None  # It may hold an exception, whose traceback refers to this frame.
            with course.lock:
                course.depth = depth
                if not depth:
                    NOTED.refusals = refusals
                    if course.live is not None and course.live.spoiled:
                        course.end()

    def _call_back(self, replay: Replay, callback: Callback, call: Call, arguments: Any) -> Any:
        """Call a function in the state that the layers would, so that they can take over in it.

        Return the next step with its reply, or else None with the outcome for the layers.
        """
        course, later = self.course, replay.lasting.get(callback.maker)
        function = (later or call).functions[callback.position]

        def run() -> Any:
            try:
                result = function(*arguments[0], **arguments[1])
            except BaseException as error:
                course.interrupt(f"{type(error).__name__} leaves a transformed function")
                return None, Outcome.here(None, error)
            with course.lock:
                try:
                    if course.replay is replay:
                        passengers = None if later else replay.open_calls[-1][1]
                        key = key_of_return(replay.names, passengers, result)
                        if (step := replay.take(key) or course.miss(key)) is not None:
                            return step, replay.reply_in_call()
                except Break as reason:
                    course.interrupt(str(reason))
            return None, Outcome.here(result, None)

        with_level = (lambda: with_dual_level(run)) if callback.needs_dual_level else run
        if course.depth > 1:
            return callback.switches.run(with_level)
        return callback.switches.run(self._heard.run_in_guard, with_level)


def _make(call: Call) -> Any:
    return call.entry(call.functions, with_real_tensors(call.options), call.arguments)


def _muted(fn: Callable[[], T]) -> T:
    """Run `fn` so that the transforms in it, those of a hook for one, begin no segment."""
    listener = THREAD.listener
    try:
        THREAD.listener = None
        return fn()
    finally:
        THREAD.listener = listener


def _is_from_outside(tensor: Tensor, names: Names) -> bool:
    return type(tensor) in _PLAIN and names.ids.get(id(tensor), "i").startswith("i")


def _is_number(tensor: Tensor) -> bool:
    """Whether torch formats a tensor as the number in it."""
    with private.no_torch_function():
        return type(tensor) in (Tensor, Placeholder) and not tensor.ndim
