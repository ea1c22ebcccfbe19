"""Finding the quickest way to call an op from Python.

`torch.add` and `Tensor.view` parse their arguments several times faster than `torch.ops` does, but
they choose the overload themselves. So each is tried once, and used only if it makes the very call.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from layerstack import private
from layerstack.core import keys
from layerstack.core.ops import Args, Kwargs, Op, map_leaves, op_of
from layerstack.core.sameness import frozen
from layerstack.core.shape_dtype import SYMBOLIC
from layerstack.graphs.graph import is_tensor, meta_of
from layerstack.graphs.symbols import example_of

_found: dict[Hashable, Callable[..., Any]] = {}
# What a binding passes for an option that was left out.
_IMPLIED = {"layout": torch.strided, "pin_memory": False}


class _Caught(BaseException):
    """Carries the first op that a binding called."""


class _Catch(private.LeanDispatchMode):
    def __init__(self) -> None:
        pass

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> NoReturn:
        raise _Caught(func, args, kwargs or {})


def binding_for(op: Op, args: Args, kwargs: Kwargs) -> Callable[..., Any]:
    """Return a function that calls `op` when given these arguments, with tensors for nodes."""
    key = op, _kinds(args), tuple(kwargs), _kinds(list(kwargs.values()))
    if key not in _found:
        tables = private.BINDING_TABLES if op.is_builtin and not _returns_sizes(op) else ()
        candidates = filter(callable, (getattr(table, op.name, None) for table in tables))
        exact = (fn for fn in candidates if _makes_call(fn, op, args, kwargs))
        _found[key] = next(exact, private.boxed_call(op.overload))
    return _found[key]


def _returns_sizes(op: Op) -> bool:
    """Whether an op returns ints, as attention kernels do. A binding would make them tensors."""
    return any(str(result.type) == "int" for result in private.schema_of(op.overload).returns)


def _kinds(values: Sequence[Any]) -> Hashable:
    """All that a binding looks at to choose an overload."""

    def kind(value: Any) -> object:
        if is_tensor(value):
            return meta_of(value).dtype, bool(meta_of(value).shape)
        if isinstance(value, list | tuple):
            return min(len(value), 2), frozenset(map(kind, value))
        return type(value)

    return tuple(map(kind, values))


def _makes_call(fn: Callable[..., Any], op: Op, args: Args, kwargs: Kwargs) -> bool:
    def probe(node: Node) -> Tensor:
        return meta_of(node).tiny(torch.device("cpu"))

    def same(got: Any, wanted: Any) -> bool:
        if isinstance(got, list | tuple) and isinstance(wanted, list | tuple):
            return len(got) == len(wanted) and all(map(same, got, wanted))
        if isinstance(got, Tensor) or isinstance(wanted, Tensor):
            return got is wanted
        return frozen(got) == frozen(wanted)

    values, options = map_leaves(SYMBOLIC, example_of, map_leaves(Node, probe, (args, kwargs)))
    try:
        with private.force_keys(*keys.SavedKeys.of_thread().front):
            private.push_mode(_Catch())
            try:
                fn(*values, **options)
            finally:
                private.pop_mode(None)
    except _Caught as caught:
        called, got_args, got_kwargs = caught.args
        if op_of(called) is not op:
            return False
        got, wanted = op.bind(got_args, got_kwargs), op.bind(values, options)
        return all(
            same(got[name], value) or (value is None and got[name] is _IMPLIED.get(name))
            for name, value in wanted.items()
        )
    except (TypeError, RuntimeError, IndexError, ValueError):
        pass
    return False
