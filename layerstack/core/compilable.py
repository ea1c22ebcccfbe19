"""Where the library's functions meet Dynamo. See NOTE [Under torch.compile]."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from layerstack import private
from layerstack.core.compiled_calls import Entry, in_graph

F = TypeVar("F", bound=Callable[..., Any])


def compilable(fn: F, traced: Callable[..., Any], program: Hashable = None, like: Any = None) -> F:
    """Have Dynamo trace `traced` in place of `fn`, which runs uncompiled if that breaks the graph.

    If a `program` is named, `torch.compile` can start at the result. That has the name of `like`.
    """

    @private.only_inlined
    def either(*args: Any, **kwargs: Any) -> Any:
        return (traced if is_dynamo_compiling() else fn)(*args, **kwargs)

    def frame(*args: Any, **kwargs: Any) -> Any:
        return either(*args, **kwargs)

    made: Any = either
    if program is not None:
        # Dynamo imports the module of each function that has other globals than the first, and that
        # fails for code that was run with `exec`.
        scope = getattr(like, "__globals__", globals())
        made = FunctionType(_copy_of(frame.__code__, program), scope, closure=frame.__closure__)
    if type(like) is not FunctionType:
        return cast(F, functools.update_wrapper(made, fn if like is None else like, updated=()))
    # This takes a fifth of the time: a program builds its transforms on every call.
    made.__name__, made.__qualname__, made.__doc__ = like.__name__, like.__qualname__, like.__doc__
    made.__module__, made.__wrapped__ = like.__module__, like
    return cast(F, made)


@functools.lru_cache(maxsize=1024)
def _copy_of(code: CodeType, program: Hashable) -> CodeType:
    """Dynamo keeps a few graphs for each code object, so each program needs its own."""
    return code.replace()


def compilable_maker(transform: F, entry: Entry, first: str) -> F:
    """Make a transform such as `vmap` compilable. Its function is the parameter named `first`."""

    def traced(*given: Any, **named: Any) -> Any:
        func = given[0] if given else named.pop(first)
        return lambda *args, **kwargs: _call(entry, (func,), (given[1:], named), (args, kwargs))

    return compilable(transform, traced)


@private.only_inlined
def _call(entry: Entry, *call: Any) -> Any:
    """A transformed function that was made in a graph may be called after that has ended."""
    return in_graph(entry, *call) if is_dynamo_compiling() else entry(*call)


def compilable_transformed(transformed: F, entry: Entry, func: Any, options: Any) -> F:
    """Make what such a transform returns compilable, and give it the name of `func`."""

    def traced(*args: Any, **kwargs: Any) -> Any:
        return in_graph(entry, (func,), options, (args, kwargs))

    program = id(entry), id(getattr(func, "__code__", type(func)))
    return compilable(transformed, traced, program, func)
