"""How the library's own functions reach a running `jit`. See NOTE [Requests and replies].

A function that is marked here can be replayed. Any other that needs the layers or a tensor's value
interrupts the `jit`, which then gives it the real ones.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from layerstack import private
from layerstack.core.compilable import compilable, compilable_maker, compilable_transformed
from layerstack.core.compiled_calls import Entry, in_graph
from layerstack.core.replay_switch import SWITCH

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
# On a transformed function: its id, and the first three fields of its `Call`.
_PARTS = "layerstack_parts"
# The options, by position and by name, of a transform that was given only its function.
NO_OPTIONS: tuple[Any, Any] = (), {}


class Call(NamedTuple):
    """A call of the library's, to be made as `entry(functions, options, arguments)`."""

    entry: Callable[[Any, Any, Any], Any]
    # The user's functions, which it may call back.
    functions: tuple[Any, ...]
    # What it may act on. Of `arguments` it reads the tensors, and only hands on the rest.
    options: Any
    arguments: Any
    # Whether it may call them after it has returned too, as a backward pass does.
    lasts: bool = False


class Listener(Protocol):
    """The running call of a jitted function."""

    # Whether it hears torch's calls, which it does from the first transform on.
    is_hearing: bool

    def exchange(self, call: Call) -> Any: ...

    def interrupt(self, reason: str) -> None: ...


class _Thread(threading.local):
    # None outside `jit`, and while the library works on a request.
    listener: Listener | None = None
    # Whether a jitted function or a transform is running, so that no call is an outermost one.
    is_busy = False
    # While the library works on a request, it is told why the reply may not be reused.
    on_unrepeatable: Callable[[str], None] | None = None
    # The warnings that the request has shown. If it is repeated unseen, they are not shown again.
    warnings: list[Any] | None = None
    repeats_unseen = False
    # In a helper thread: runs a function in the thread that is being helped.
    relay: Callable[[Callable[[], Any]], Any] | None = None


THREAD = _Thread()
# Grows whenever the library comes to reply differently, as it does to a newly registered rule.
REVISION = [0]


class Outermost:
    """Makes a call with no `jit`, or has the layers make it. See NOTE [Plain calls]."""

    # `install` replaces it.
    call: Callable[[Call, Any, Callable[[], Any]], Any] = staticmethod(lambda _, __, run: run())


def _may_replay() -> bool:
    return not THREAD.is_busy and SWITCH.is_on and not private.mode_count()


def hint_of(function: Any) -> int:
    """Tell most functions apart, so that their steps part at once. No reply depends on it."""
    if type(function) is FunctionType and not function.__dict__:
        return id(function.__code__)
    for _ in range(8):
        if (inner := getattr(function, "__dict__", {}).get("__wrapped__")) is None:
            break
        function = inner
    return id(getattr(function, "__code__", type(function)))


def is_hearing() -> bool:
    return (listener := THREAD.listener) is not None and listener.is_hearing


@private.uncompiled
def interrupt(reason: str) -> None:
    """Have a running `jit` compute what it has put off, since what follows cannot be replayed."""
    if THREAD.listener is not None:
        THREAD.listener.interrupt(reason)


def note_unrepeatable(reason: str) -> None:
    """From inside a request, tell a running `jit` that the reply may not be reused."""
    if THREAD.on_unrepeatable is not None:
        THREAD.on_unrepeatable(reason)


def without_warnings(fn: Callable[[], T]) -> T:
    """From inside a request, run an op that is no part of the user's program."""
    before = THREAD.warnings, THREAD.repeats_unseen
    try:
        THREAD.warnings, THREAD.repeats_unseen = None, True
        return fn()
    finally:
        THREAD.warnings, THREAD.repeats_unseen = before


def in_users_thread(fn: Callable[[], T]) -> T:
    """Run library code that may call the user's, such as a backward pass with its hooks."""
    return fn() if THREAD.relay is None else cast(T, THREAD.relay(fn))


def replayable(make: F) -> F:
    """Let `jit` replay the transform `make(func, ...)`, which returns a transformed function.

    This promises that the transform's own Python, its handlers included, has no effects, and
    depends only on its options and on the tensors of the call. `func` still runs on every call.
    """
    first, *others = inspect.signature(make).parameters.values()
    needs_options = any(each.default is each.empty for each in others)

    def entry(functions: Any, options: Any, arguments: Any) -> Any:
        return make(*functions, *options[0], **options[1])(*arguments[0], **arguments[1])

    @functools.wraps(make)
    def transform(*given: Any, **named: Any) -> Any:
        # With no options there is nothing to check, and a replay has no use for the function.
        if len(given) == 1 and not (named or needs_options) and callable(func := given[0]):
            made, options = None, NO_OPTIONS
        else:
            made = make(*given, **named)
            if hasattr(made, "makes_requests"):  # Its Python has effects, and calls what replays.
                return made
            func, options = given[0] if given else named.pop(first.name), (given[1:], named)
        whole = _as_one_call(entry, (func,), options)

        def on_layers(args: Any, kwargs: Any) -> Any:
            nonlocal made
            if made is None:
                made = make(func)
            return made(*args, **kwargs)

        def transformed(*args: Any, **kwargs: Any) -> Any:
            if (listener := THREAD.listener) is not None:
                return listener.exchange(Call(*whole, (args, kwargs)))
            if not _may_replay():
                return on_layers(args, kwargs)
            call = Call(*whole, (args, kwargs))
            return Outermost.call(call, args, lambda: on_layers(args, kwargs))

        result = compilable_transformed(transformed, entry, func, options)
        result.__dict__[_PARTS] = id(result), whole
        return result

    entry.__name__ = make.__name__
    return cast(F, compilable_maker(transform, entry, first.name))


def _as_one_call(entry: Entry, functions: Any, options: Any) -> tuple[Entry, Any, Any]:
    """Make one request of `vmap(grad(f))`, since no code of the user's runs between the two."""
    func = functions[0]
    # `functools.wraps` copies the attribute to a wrapper, which is the user's.
    parts = func.__dict__.get(_PARTS) if type(func) is FunctionType else None
    if parts is None or parts[0] != id(func):
        return entry, functions, options
    inner, functions, inner_options = parts[1]
    return _around(entry, inner), functions, (options, inner_options)


@functools.lru_cache(maxsize=1024)
def _around(outer: Entry, inner: Entry) -> Entry:
    def entry(functions: Any, options: Any, arguments: Any) -> Any:
        @functools.wraps(functions[0], updated=())
        def transformed(*args: Any, **kwargs: Any) -> Any:
            return inner(functions, options[1], (args, kwargs))

        return outer((transformed,), options[0], arguments)

    entry.__name__ = outer.__name__
    return entry


def request(*callbacks: str, replays_alone: bool = False) -> Callable[[F], F]:
    """Mark a function that takes the user's functions in the parameters named `callbacks`.

    With `replays_alone` it may be replayed with no `jit`, as a `replayable` transform may.
    """

    def decorate(fn: F) -> F:
        signature = inspect.signature(fn)
        start = list(signature.parameters).index(callbacks[0]) if callbacks else 0
        end = start + len(callbacks)

        def entry(functions: Any, options: Any, arguments: Any) -> Any:
            before, after, kwargs = options
            return fn(*before, *functions, *after, **kwargs)

        def parts(args: Any, kwargs: Any) -> tuple[Any, Any, None]:
            if len(args) < end:
                bound = signature.bind(*args, **kwargs)
                args, kwargs = bound.args, bound.kwargs
            return args[start:end], (args[:start], args[end:], kwargs), None

        @functools.wraps(fn)
        def requested(*args: Any, **kwargs: Any) -> Any:
            listener = THREAD.listener
            if listener is None and not (replays_alone and len(args) > end and _may_replay()):
                return fn(*args, **kwargs)
            functions, options, _ = parts(args, kwargs)
            whole = entry, functions, options
            call = Call(*(_as_one_call(*whole) if replays_alone else whole), None)
            if listener is not None:
                return listener.exchange(call)
            return Outermost.call(call, args[end], lambda: fn(*args, **kwargs))

        entry.__name__ = fn.__name__
        return cast(F, compilable(requested, lambda *a, **k: in_graph(entry, *parts(a, k))))

    return decorate


class Closure:
    """A function that the library returns, such as the pull-back of `vjp`."""

    __slots__ = ("__dict__", "__weakref__", "fn")

    def __init__(self, fn: Callable[..., Any] | None) -> None:
        # None for as long as `jit` has not run the transform that makes it.
        self.fn = fn

    @request()
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        assert self.fn is not None
        return self.fn(*args, **kwargs)
