"""The Python state that a function can reach: its variables, attributes and items.

A file holds none of it, so `export` looks at what a call changes there.
"""

from __future__ import annotations

import functools
import gc
import itertools
import operator
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor, nn

from layerstack.core.frames import is_known_module
from layerstack.core.sameness import SCALARS, is_same
from layerstack.errors import LIBRARY_FOLDERS
from layerstack.exporting.names import MAX_OBJECTS, global_names
from layerstack.exporting.paths import is_own_file
from layerstack.ordinary.substitution import own_table

MAX_ITEMS = 4096
_MISSING = object()
_OPAQUE = (*SCALARS, Tensor, types.CodeType, types.FrameType)
# Python's own modules whose objects hold a program's data. A logger or a lock holds none.
_HOLDERS = ("builtins", "types", "collections", "functools", "itertools", "argparse", "_thread")


class Place(NamedTuple):
    """A variable, an attribute or an item, and what it held when it was found."""

    name: str
    value: Any
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    # Such items move when the list grows or shrinks, so they cannot be put back one by one.
    is_in_list: bool

    def changed(self) -> bool:
        now = self.read()
        are_scalars = isinstance(now, SCALARS) and isinstance(self.value, SCALARS)
        return not is_same(now, self.value) if are_scalars else now is not self.value


class State:
    """What can be reached from `fn` now. Of a module's globals, only those that the code names."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.places: list[Place] = []
        # The globals and attributes that the code on the way names.
        self.names: set[str] = set()
        self._objects: dict[int, Any] = {}
        self._lengths: dict[int, int] = {}
        self._pending: deque[Any] = deque([fn])
        while self._pending and len(self._objects) < MAX_OBJECTS:
            value = own_table(self._pending.popleft())
            if not issubclass(type(value), _OPAQUE) and id(value) not in self._objects:
                self._objects[id(value)] = value
                self._visit(value)

    def objects(self, kinds: Any) -> list[Any]:
        return [value for value in self._objects.values() if issubclass(type(value), kinds)]

    def has_grown(self, table: Any) -> bool:
        """Whether this is a dict or a set that has gained keys."""
        return id(table) in self._lengths and len(table) > self._lengths[id(table)]

    def put_back(self) -> None:
        """Undo the assignments since the state was found, and take new attributes off modules."""
        for place in self.places:
            if not place.is_in_list and place.value is not _MISSING and place.changed():
                place.write(place.value)
        for module in self.objects(nn.Module):
            namespace = vars(module)
            for name in list(namespace)[self._lengths.get(id(namespace), len(namespace)) :]:
                del namespace[name]

    def _visit(self, value: Any) -> None:
        kind = type(value)
        package = _package_of(kind)
        if kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, types.ModuleType):
            if is_own_file(vars(value).get("__file__") or LIBRARY_FOLDERS[0]):
                self._add_entries(vars(value), self.names & vars(value).keys())
        elif issubclass(kind, type):
            self._pending += value.__bases__
            if not is_known_module(_package_of(value)):
                for name in list(vars(value)):
                    self._add(str(name), vars(value).get, functools.partial(setattr, value), name)
        elif kind is ContextVar:
            self._add(value.name, value.get, lambda _, new: value.set(new), _MISSING)
        elif package == "layerstack":
            self._pass_through(value)
        elif package in _HOLDERS or package not in sys.stdlib_module_names:
            self._visit_object(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if code.co_filename.startswith(LIBRARY_FOLDERS[0]):
            self._pass_through(function.__closure__)
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add(name, _contents, lambda c, new: setattr(c, "cell_contents", new), cell)
        names = set(global_names(code))
        if not code.co_filename.startswith(LIBRARY_FOLDERS):
            self.names |= names
        if is_own_file(code.co_filename):
            self._add_entries(function.__globals__, names & function.__globals__.keys())
            self._pending += (function.__defaults__, function.__kwdefaults__, vars(function))
            self._pending += map(sys.modules.get, names)  # Those that it may import.

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        self._pending.append(kind)
        # The base class's methods are used, since those of a subclass may load entries or raise.
        if issubclass(kind, dict):
            self._lengths[id(value)] = dict.__len__(value)
            self._add_entries(value, list(itertools.islice(dict.keys(value), MAX_ITEMS)))
        elif kind in (list, deque):
            read, write = functools.partial(_item, value), value.__setitem__
            for index in range(min(len(value), MAX_ITEMS)):
                self._add(f"item {index} of a list", read, write, index, is_in_list=True)
        else:
            self._pending += gc.get_referents(value)[:MAX_ITEMS]
            if kind is set:
                self._lengths[id(value)] = len(value)
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            self._pending.appendleft(getattr(value, "__dict__", None))
        for cls in kind.__mro__:
            for name in vars(cls).get("__slots__", ()):
                if isinstance(vars(cls).get(name), types.MemberDescriptorType):
                    write = functools.partial(object.__setattr__, value)
                    self._add(name, lambda name: getattr(value, name, _MISSING), write, name)

    def _pass_through(self, start: Any) -> None:
        """Find the user's functions in an object of layerstack's, whose own state is no matter."""
        inside, seen = [start], set[int]()
        while inside and len(seen) < MAX_ITEMS:
            value = inside.pop()
            is_ours = _package_of(type(value)) == "layerstack"
            if is_ours and hasattr(value, "__wrapped__"):
                self._pending.append(value.__wrapped__)
            elif is_ours or type(value) in (tuple, list, dict, types.CellType):
                inside += () if id(value) in seen else gc.get_referents(value)
                seen.add(id(value))
            elif callable(value):
                self._pending.append(value)

    def _add_entries(self, table: dict[Any, Any], keys: Iterable[Any]) -> None:
        write = functools.partial(operator.setitem, table)
        for key in keys:
            name = "a tensor's entry" if isinstance(key, Tensor) else str(key)
            self._add(name, lambda key: dict.get(table, key, _MISSING), write, key)

    def _add(self, name: str, read: Any, write: Any, key: Any, is_in_list: bool = False) -> None:
        read, write = functools.partial(read, key), functools.partial(write, key)
        self.places.append(Place(name, read(), read, write, is_in_list))
        self._pending.append(self.places[-1].value)


def _package_of(cls: type) -> str:
    return str(getattr(cls, "__module__", "builtins")).partition(".")[0]


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _item(items: Any, index: int) -> Any:
    return items[index] if index < len(items) else _MISSING
