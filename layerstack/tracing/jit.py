"""`jit`: the cache of traces, and the choice between replaying, recording and just calling."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, Generic, Literal, TypeVar, overload

import torch
from torch import Tensor
from torch.fx import GraphModule
from typing_extensions import ParamSpec

from layerstack import passes, private
from layerstack.core.frames import user_frames
from layerstack.core.interpreter import install
from layerstack.core.mode_stack import find_mode
from layerstack.core.spelling import describe
from layerstack.errors import (
    ArgumentTypeError,
    RetraceWarning,
    SourceLine,
    UnsupportedError,
    warn,
)
from layerstack.graphs import cache_keys
from layerstack.graphs.guarded import Refusal
from layerstack.graphs.guards import GuardFailed
from layerstack.graphs.tensors import is_plain
from layerstack.tracing import inductor
from layerstack.tracing.compiled import Compiled, Lowering, in_plain_state
from layerstack.tracing.graph_module import module_of
from layerstack.tracing.trace import Trace, trace
from layerstack.transforms.arguments import check_choice

P = ParamSpec("P")
R = TypeVar("R")
Backend = Literal["replay", "inductor"]

MAX_TRACES = 64
# Retracing is constant once there are this many traces, and one call in four makes another.
MANY_TRACES = 8
# A first call often stores something that later ones only read, so a refusal is not final.
MAX_REFUSALS = 3
_LOWERINGS: dict[str, Lowering] = {"replay": passes.tune_for_replay, "inductor": inductor.lower}


class Jitted(Generic[P, R]):
    """A function with its traces."""

    def __init__(self, fn: Callable[P, R], backend: Backend) -> None:
        install()  # So that the first call pays only for its own trace.
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._backend = fn, backend
        self._entries: dict[Hashable, tuple[Compiled, ...]] = {}
        self._refusals: dict[Hashable, int] = {}
        self._latest: tuple[Any, Compiled] | None = None
        self._running: Compiled | None = None
        self._calls = self._traces = 0
        self._has_warned = False

    @private.uncompiled
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if _is_inside_transform():
            return self._fn(*args, **kwargs)
        key, tensors = cache_keys.key_of(args, kwargs)
        self._calls += 1
        result: R
        path: list[str] = []
        reason = None
        for entry in self._entries.get(key, ()):
            if path and entry.outcomes[: len(path)] != path:
                continue
            inputs = entry.inputs_for(tensors)
            if inputs is None:
                continue
            entry.last_used = self._calls
            if entry is not self._running:
                self._switch_to(entry)
            try:
                result = entry(inputs)
                return result
            except GuardFailed as failure:
                path = [*entry.outcomes[: failure.position], failure.outcome]
                line = entry.trace.outcomes[failure.position][1]
                reason = f"Python reads a value that keeps changing at\n{line}"
            except Exception as error:
                return self._recover(entry, error, args, kwargs)
        return self._record(key, tensors, reason, args, kwargs)

    def graph(self, /, *args: P.args, **kwargs: P.kwargs) -> GraphModule:
        """Trace the function on these arguments, and return the simplified graph.

        Writes to tensors and draws from generators are taken back.
        """
        if _is_inside_transform():
            raise UnsupportedError(
                "jit cannot make a graph here.",
                "A transform or another tracer is running, and its tensors have no plain values.",
                "Ask for the graph of the outermost function: jit(vmap(f)).graph(x).",
            )
        recording = trace(self._fn, args, kwargs, undo=True)[1]
        if isinstance(recording, Refusal):
            raise UnsupportedError(
                f"jit cannot make a graph of {self._name}.",
                f"A graph could not repeat the call, since {recording.reason}.",
                "Move that out of the function.",
                recording.line,
            )
        in_plain_state(lambda: passes.simplify(recording.graph, recording.differentiable))
        return module_of(recording, args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._fn, self._backend)

    def __repr__(self) -> str:
        return f"jit({self._name}, backend={self._backend!r})"

    @property
    def _name(self) -> str:
        return getattr(self._fn, "__qualname__", type(self._fn).__name__)

    def _switch_to(self, entry: Compiled) -> None:
        """Only the trace that ran last may hold on to memory."""
        before, self._running = self._running, entry
        if before is not None:
            before.free_memory()

    def _record(
        self, key: Any, tensors: list[Tensor], reason: str | None, args: Any, kwargs: Any
    ) -> R:
        refusals = self._refusals.get(key, 0)
        # Try again ever more rarely: when the count is a power of two.
        if refusals >= MAX_REFUSALS and refusals & (refusals - 1):
            self._refusals[key] += 1
            return self._fn(*args, **kwargs)
        if not all(map(is_plain, tensors)):
            self._note_refusal(key, Refusal("an argument is sparse, nested or a subclass", None))
            return self._fn(*args, **kwargs)
        if self._backend == "inductor":
            inductor.check_compiler(
                tensors, 'jit cannot use backend="inductor".', 'backend="replay"'
            )
        reason = reason or self._why_not_latest(key, tensors)
        fits = private.tensor_guard(tensors)
        result, recording = trace(self._fn, args, kwargs)
        if isinstance(recording, Trace):
            inputs: list[Any] = tensors + [reference() for reference in recording.captured]
            self._keep(key, Compiled(recording, inputs, fits, _LOWERINGS[self._backend]))
            if self._traces >= MANY_TRACES and 4 * self._traces > self._calls:
                self._warn(f"jit keeps tracing {self._name} again, most recently because {reason}")
        else:
            self._note_refusal(key, recording)
        return result  # type: ignore[no-any-return]

    def _keep(self, key: Hashable, entry: Compiled) -> None:
        """The table is replaced, not changed, since other threads may be reading it."""
        entry.last_used = self._calls
        kept = [(k, e) for k, entries in self._entries.items() for e in entries if e.is_alive()]
        kept.sort(key=lambda pair: -pair[1].last_used)
        table: dict[Hashable, tuple[Compiled, ...]] = {key: (entry,)}
        for k, e in kept[: MAX_TRACES - 1]:
            table[k] = (*table.get(k, ()), e)
        self._entries, self._latest = table, (key, entry)
        self._traces += 1
        self._refusals.pop(key, None)

    def _drop(self, entry: Compiled, error: Exception, line: SourceLine | None) -> None:
        """Forget a trace that raised where the function does not, since it may do so every time."""
        table = self._entries.items()
        self._entries = {k: tuple(e for e in entries if e is not entry) for k, entries in table}
        self._latest = None
        summary, place = str(error).partition("\n")[0], f"\n{line}" if line else ""
        warn(
            f"jit dropped a trace of {self._name} and ran the function itself, which succeeded. "
            f"The replay raised {type(error).__name__}: {summary}{place}",
            RetraceWarning,
        )

    def _why_not_latest(self, key: Any, tensors: list[Tensor]) -> str | None:
        if self._latest is None:
            return None
        old, entry = self._latest
        return entry.why_not(tensors) if old == key else cache_keys.difference(old, key)

    def _note_refusal(self, key: Hashable, refusal: Refusal) -> None:
        if len(self._refusals) >= MAX_TRACES:
            self._refusals = {}
        count = self._refusals[key] = self._refusals.get(key, 0) + 1
        if count >= MAX_REFUSALS:
            place = f"\n{refusal.line}" if refusal.line else ""
            self._warn(f"jit runs {self._name} as plain Python, because {refusal.reason}{place}")

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message, RetraceWarning)

    def _recover(self, entry: Compiled, error: Exception, args: Any, kwargs: Any) -> R:
        """Deal with an op that failed in a replay. The function itself may catch the error."""
        line = entry.program.line_at(error.__traceback__)
        if not entry.has_effects:
            try:
                result = self._fn(*args, **kwargs)
            except Exception as again:
                if type(again) is not type(error) or self._backend == "inductor":
                    error, line = again, _line_in(again) or line
            else:
                self._drop(entry, error, line)
                return result
        if line is not None and len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]}\n\n{line}",)
        raise error


class _Method:
    """A jitted method, bound to its object."""

    def __init__(self, jitted: Jitted[..., Any], instance: Any) -> None:
        self.__wrapped__ = types.MethodType(jitted, instance)
        self._jitted, self._instance = jitted, instance

    def graph(self, /, *args: Any, **kwargs: Any) -> GraphModule:
        instance = self._instance
        module = self._jitted.graph(instance, *args, **kwargs)
        module.register_forward_pre_hook(lambda _, args: (instance, *args), prepend=True)
        return module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def _line_in(error: Exception) -> SourceLine | None:
    """Return the innermost line of the user's that an error has passed."""
    for frame, line in user_frames(error)[-1:]:
        return SourceLine(frame.f_code.co_filename, line, frame.f_code.co_name)
    return None


def _is_inside_transform() -> bool:
    """Whether something is watching that must see the function itself, op by op."""
    if torch.compiler.is_compiling():
        return True
    if private.mode_count() and (find_mode() or private.proxy_mode() or private.fake_mode()):
        return True
    if private.function_mode_count() and None in cache_keys.default_devices():
        return True
    return (
        private.dual_level() >= 0
        or private.are_functorch_transforms_active()
        or private.has_saved_tensors_hooks()
    )


@overload
def jit(fn: Callable[P, R], backend: Backend = "replay") -> Jitted[P, R]: ...
@overload
def jit(*, backend: Backend = "replay") -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(fn: Any = None, backend: Backend = "replay") -> Any:
    """Return a function that records the ops of `fn` once, and from then on runs only those.

    `"replay"` calls them from generated Python; `"inductor"` compiles them. The function is traced
    again whenever the recording might not hold. `jit(fn).graph(*args)` returns the graph.
    """
    check_choice("jit", "backend", backend, tuple(_LOWERINGS))
    if fn is None:
        return lambda fn: jit(fn, backend)
    if not callable(fn):
        raise ArgumentTypeError(
            "jit cannot use its first argument.",
            f"It is {describe(fn)}, not a function.",
            'Write jit(f), or @jit(backend="inductor") above a function.',
        )
    return Jitted(fn, backend)
