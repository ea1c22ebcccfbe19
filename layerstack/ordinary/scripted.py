"""Scripted and traced code, run one op at a time.

After a few calls TorchScript replaces a function by fused kernels and subgraphs that it
differentiates itself. Those detach their inputs or read their memory, so the layers lose track.
It keeps that plan even once optimisation is switched off, so a transform runs its own copy of the
graph, and the original stays as fast as it was.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from layerstack import private

_COPY = "layerstack_copy"


def run_unoptimized(call: Callable[..., Any], code: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `call`, which is how torch calls a `ScriptFunction` or a `ScriptMethod`."""
    if _COPY in vars(code) and vars(code)[_COPY] is None:
        with private.no_torch_function(), private.optimized_execution(False):
            return call(code, *args, **kwargs)
    given = (code.owner, *args) if isinstance(code, torch.ScriptMethod) else args
    positional = _by_position(code.schema.arguments, given, kwargs)
    if positional is None:  # Torch says what is wrong with the arguments.
        return call(code, *args, **kwargs)
    if _COPY not in vars(code):
        vars(code)[_COPY] = _copy_of(code)
    copy = vars(code)[_COPY]
    return call(code, *args, **kwargs) if copy is None else copy(*positional)


def _copy_of(code: Any) -> Any:
    """Return a function with the same graph, and with those that it calls copied into it."""
    try:
        graph = code.inlined_graph
    except RuntimeError:  # A method of a C++ class has no graph, and so no plan.
        return None
    copy = private.function_from_graph(code.name, graph)
    vars(copy)[_COPY] = None
    return copy


def _by_position(parameters: Any, args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    """A graph knows neither names nor defaults. Return None if the arguments do not fit."""
    rest = parameters[len(args) :]
    is_complete = all(each.name in kwargs or each.has_default_value() for each in rest)
    if len(args) > len(parameters) or not is_complete or kwargs.keys() - {p.name for p in rest}:
        return None
    return [*args, *(kwargs.get(each.name, each.default_value) for each in rest)]
