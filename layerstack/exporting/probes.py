"""Telling whether a call depends on a Python value that it changes.

A count of calls steers nothing, but a count of warm-up steps does. To tell them apart, the function
runs once with a *probe* in the value's place. Arithmetic on a probe gives a probe, so a number can
update itself, and a dict or a set can take entries. Any other use is a read.
"""

from __future__ import annotations

import builtins
import math
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

from layerstack.core.sameness import SCALARS
from layerstack.exporting.state import Place, State

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_READS = {
    operator: ("eq", "ne", "lt", "le", "gt", "ge", "neg", "index", "getitem", "contains"),
    builtins: ("bool", "int", "float", "abs", "round", "hash", "len", "iter", "repr", "format"),
    math: ("floor", "ceil", "trunc"),
}


class _Probe:
    def __init__(self, value: Any, on_read: Callable[[], None]) -> None:
        self._value, self._on_read = value, on_read

    def __setitem__(self, key: Any, item: Any) -> None:
        self._value[key] = item

    def __getattr__(self, name: str) -> Any:
        if name != "add":
            self._on_read()
        return getattr(self._value, name)


def _plain(value: Any) -> Any:
    return value._value if type(value) is _Probe else value


def _reading(fn: Callable[..., Any]) -> Callable[..., Any]:
    def method(probe: _Probe, *others: Any) -> Any:
        probe._on_read()
        return fn(probe._value, *map(_plain, others))

    return method


def _computing(fn: Callable[..., Any], order: int) -> Callable[..., Any]:
    def method(probe: _Probe, other: Any) -> Any:
        result = fn(*(probe._value, _plain(other))[::order])
        if isinstance(result, SCALARS):
            return _Probe(result, probe._on_read)
        probe._on_read()
        return result

    return method


for _module, _names in _READS.items():
    for _name in _names:
        setattr(_Probe, f"__{_name}__", _reading(getattr(_module, _name)))
for _name in _ARITHMETIC:
    setattr(_Probe, f"__{_name}__", _computing(getattr(operator, f"__{_name}__"), 1))
    setattr(_Probe, f"__r{_name}__", _computing(getattr(operator, f"__{_name}__"), -1))


def first_read(fn: Any, places: Sequence[Place], run: Callable[[], Any]) -> str | None:
    """Name one of these places of `fn` whose value `run` reads."""
    read: list[str] = []
    thread = threading.get_ident()

    def on_read(name: str) -> Callable[[], None]:
        return lambda: read.append(name) if threading.get_ident() == thread else None

    try:
        for place in places:
            place.write(_Probe(_plain(place.read()), on_read(place.name)))
        run()
        return next(iter(read), None)
    except Exception:  # It ran on the values, so it has given a probe to code that takes none.
        return read[0] if read else places[0].name
    finally:
        # The function may have copied a probe to another place.
        for place in (*places, *State(fn).places):
            if type(place.read()) is _Probe:
                place.write(_plain(place.read()))
