"""`jit`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar, overload

import torch
from torch.fx import GraphModule
from typing_extensions import ParamSpec

from layerstack import passes, private
from layerstack.core.interpreter import install
from layerstack.core.mode_stack import find_mode
from layerstack.core.requests import THREAD, hint_of
from layerstack.core.spelling import describe
from layerstack.errors import ArgumentTypeError, UnsupportedError
from layerstack.graphs.guarded import Cause
from layerstack.tracing import inductor
from layerstack.tracing.executable import Lowering, in_plain_state
from layerstack.tracing.graph_module import module_of
from layerstack.tracing.owner import Owner
from layerstack.tracing.pure import Traces
from layerstack.tracing.segments.session import Session
from layerstack.tracing.segments.state import function_modes
from layerstack.tracing.trace import trace
from layerstack.transforms import trees
from layerstack.transforms.arguments import check_choice

P = ParamSpec("P")
R = TypeVar("R")
Backend = Literal["replay", "inductor"]

_LOWERINGS: dict[str, Lowering] = {"replay": passes.tune_for_replay, "inductor": inductor.lower}


class Jitted(Generic[P, R]):
    """A jitted function. Pickles name this class, and give it these arguments."""

    def __init__(self, fn: Callable[P, R], backend: Backend, pure: bool = False) -> None:
        install()  # So that the first call pays only for its own work.
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._backend = fn, backend
        name = getattr(fn, "__qualname__", type(fn).__name__)
        self._owner = Owner(name, hint_of(fn), _LOWERINGS[backend], backend == "inductor")
        self._traces = Traces(fn, self._owner) if pure else None
        self._needs_compiler = backend == "inductor"

    @private.uncompiled
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        outer = THREAD.listener
        if outer is not None:
            assert isinstance(outer, Session)
            is_alike = self._traces is None and outer.owner.lower is self._owner.lower
            if is_alike or private.mode_count():
                return self._fn(*args, **kwargs)
            return outer.apart(lambda: self(*args, **kwargs))
        if self._needs_compiler:
            self._check_compiler((args, kwargs))
        if self._traces is None:
            if private.mode_count():
                return self._fn(*args, **kwargs)
            return Session(self._owner).run(self._fn, args, kwargs)
        if _is_watched():
            return self._fn(*args, **kwargs)
        result: R = self._traces.call(args, kwargs)
        return result

    def graph(self, /, *args: P.args, **kwargs: P.kwargs) -> GraphModule:
        """Trace the function on these arguments, and return the simplified graph.

        Writes to tensors and draws from generators are taken back.
        """
        if isinstance(outer := THREAD.listener, Session) and not private.mode_count():
            return outer.apart(lambda: self.graph(*args, **kwargs))
        if _is_watched():
            raise UnsupportedError(
                "jit cannot make a graph here.",
                "A transform or another tracer is running, and its tensors have no plain values.",
                "Ask for the graph of the outermost function: jit(vmap(f)).graph(x).",
            )
        recording = trace(self._fn, args, kwargs, undo=True)[1]
        if isinstance(recording, Cause):
            raise UnsupportedError(
                f"jit cannot make a graph of {self._owner.name}.",
                f"A graph could not repeat the call, since {recording.reason}.",
                "Move that out of the function.",
                recording.line,
            )
        in_plain_state(lambda: passes.simplify(recording.graph, recording.differentiable))
        return module_of(recording, args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._fn, self._backend, self._traces is not None)

    def __repr__(self) -> str:
        promise = ", pure=True" if self._traces else ""
        return f"jit({self._owner.name}, backend={self._backend!r}{promise})"

    def _check_compiler(self, arguments: Any) -> None:
        tensors = [x for x in trees.flatten(arguments)[0] if isinstance(x, torch.Tensor)]
        inductor.check_compiler(tensors, 'jit cannot use backend="inductor".', 'backend="replay"')
        self._needs_compiler = False


class _Method:
    """A jitted method, bound to its object."""

    def __init__(self, jitted: Jitted[..., Any], instance: Any) -> None:
        functools.update_wrapper(self, jitted, updated=())
        self.__wrapped__ = types.MethodType(jitted, instance)
        self._jitted, self._instance = jitted, instance

    def graph(self, /, *args: Any, **kwargs: Any) -> GraphModule:
        instance = self._instance
        module = self._jitted.graph(instance, *args, **kwargs)
        module.register_forward_pre_hook(lambda _, args: (instance, *args), prepend=True)
        return module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def check_promise(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """If `fn` was jitted with `pure=True`, raise unless its trace is what it does now."""
    if isinstance(fn, _Method):
        fn, args = fn._jitted, (fn._instance, *args)
    if isinstance(fn, Jitted) and fn._traces is not None and not _is_watched():
        fn._traces.check(args, kwargs)


def _is_watched() -> bool:
    """Whether something must see the function itself, op by op."""
    if torch.compiler.is_compiling():
        return True
    if private.mode_count() and (find_mode() or private.proxy_mode() or private.fake_mode()):
        return True
    if private.function_mode_count() and function_modes():
        return True
    return (
        private.dual_level() >= 0
        or private.are_functorch_transforms_active()
        or private.any_saved_tensors_hooks() is not None
    )


@overload
def jit(fn: Callable[P, R], backend: Backend = "replay", *, pure: bool = False) -> Jitted[P, R]: ...
@overload
def jit(
    *, backend: Backend = "replay", pure: bool = False
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(fn: Any = None, backend: Backend = "replay", *, pure: bool = False) -> Any:
    """Return a function that gives what `fn` gives, and runs graphs in place of its transforms.

    The Python of `fn` runs on every call. `"replay"` calls a graph's ops from generated Python, and
    `"inductor"` compiles them. `pure=True` promises that `fn` depends only on its arguments and the
    values of the tensors that it captures, so that its Python can be skipped too.
    """
    check_choice("jit", "backend", backend, tuple(_LOWERINGS))
    if fn is None:
        return lambda fn: jit(fn, backend, pure=pure)
    if not callable(fn):
        raise ArgumentTypeError(
            "jit cannot use its first argument.",
            f"It is {describe(fn)}, not a function.",
            'Write jit(f), or @jit(backend="inductor") above a function.',
        )
    return Jitted(fn, backend, pure)
