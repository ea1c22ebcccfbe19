"""The Python state that a function can reach, and a quick test that none of it has changed.

The search starts from the function and its non-tensor arguments. It follows closures, containers,
modules, and those globals and attributes that the code on the way names.
"""

from __future__ import annotations

import dis
import functools
import os
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Generator, Tensor, nn

from layerstack.core import private
from layerstack.errors import LIBRARY_FOLDERS
from layerstack.tracing.keys import SCALARS, frozen, is_array
from layerstack.tracing.tensors import is_plain

MAX_OBJECTS = 50_000
MAX_ITEMS = 256
MAX_ARRAY_BYTES = 1 << 16
_MISSING = object()
_INSTALLED = (*LIBRARY_FOLDERS, *(sysconfig.get_path(p) + os.sep for p in ("stdlib", "purelib")))


class Slot(NamedTuple):
    """A place in the program's state, and what it held."""

    name: str
    read: Callable[[], Any]
    value: Any

    def changed(self) -> bool:
        now = self.read()
        if now is self.value:
            return False
        return not isinstance(now, SCALARS) or frozen(now) != frozen(self.value)


class Surroundings:
    """One search."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.slots: list[Slot] = []
        self.generators: list[Generator] = []
        self.modules: list[nn.Module] = []
        self.arrays: list[tuple[Any, Any]] = []
        # What the user's code names, and what any code does.
        self.own_names: set[str] = set()
        self._names: set[str] = {"forward", "__call__", "__wrapped__", "training"}
        self._seen: dict[int, Any] = {}
        self._pending: deque[Any] = deque()
        # The entries of namespaces, which matter only once some code names them.
        self._unnamed: dict[str, list[Mapping[str, Any]]] = {}
        self.search(roots)

    def search(self, roots: Iterable[Any]) -> None:
        self._pending.extend(roots)
        while self._pending and len(self._seen) < MAX_OBJECTS:
            value = self._pending.popleft()
            if not isinstance(value, (*SCALARS, Tensor)) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)

    def forget(self) -> None:
        """Let go of all that was found, the tensors above all."""
        for held in (self.slots, self.modules, self._seen, self._pending, self._unnamed):
            held.clear()

    def _visit(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._pending += (value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            self._pending += (value.func, value.args, value.keywords)
        elif isinstance(value, property):
            self._pending.append(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            self._pending.append(value.__func__)
        elif isinstance(value, Generator):
            self.generators.append(value)
        elif isinstance(value, tuple):
            self._pending += value[:MAX_ITEMS]
        elif isinstance(value, list | dict | deque):
            self._visit_container(value)
        elif is_array(value):
            if (
                hasattr(value, "ctypes") and value.nbytes <= MAX_ARRAY_BYTES
            ):  # Scalars cannot change.
                self.arrays.append((value, frozen(value)))
        elif isinstance(value, types.ModuleType):
            if not (vars(value).get("__file__") or _INSTALLED[0]).startswith(_INSTALLED):
                self._visit_namespace(vars(value))
        elif isinstance(value, type):
            self._visit_class(value)
        else:
            self._visit_object(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        own = not code.co_filename.startswith(_INSTALLED)
        names = _names_in(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            read = functools.partial(_contents, cell)
            self._pending.append(read())
            if not code.co_filename.startswith(LIBRARY_FOLDERS):
                self.slots.append(Slot(name, read, read()))
        if own:
            self.own_names |= names
            self._pending += (function.__defaults__, function.__kwdefaults__)
            for name in _globals_in(code) & function.__globals__.keys():
                self._add_entry(function.__globals__, name)
        if (
            own
            or function.__name__ == "forward"
            or not code.co_filename.startswith(LIBRARY_FOLDERS)
        ):
            for name in names - self._names:
                self._names.add(name)
                for namespace in self._unnamed.pop(name, ()):
                    self._add_entry(namespace, name)

    def _visit_class(self, cls: type) -> None:
        if cls.__module__.partition(".")[0] in ("torch", "builtins", "abc", "typing", "enum"):
            self._pending.append(vars(cls).get("forward"))
        else:
            self._visit_namespace(vars(cls))
            self._pending += cls.__bases__

    def _visit_object(self, value: Any) -> None:
        self._pending.append(type(value))
        if type(value).__module__.startswith("layerstack.") and not hasattr(value, "__wrapped__"):
            return
        namespace = getattr(value, "__dict__", None)
        if isinstance(value, nn.Module):
            self.modules.append(value)
            self._pending += (vars(value).get(name) for name in private.MODULE_TABLES)
        if isinstance(namespace, dict):
            self._visit_namespace(namespace)
        for name in getattr(type(value), "__slots__", ()):
            if isinstance(vars(type(value)).get(name), types.MemberDescriptorType):
                self._add(name, functools.partial(getattr, value, name, _MISSING))

    def _visit_container(self, items: list[Any] | dict[Any, Any] | deque[Any]) -> None:
        self.slots.append(
            Slot(f"the length of a {type(items).__name__}", items.__len__, len(items))
        )
        if isinstance(items, dict):
            for key in list(items)[: 16 * MAX_ITEMS]:
                if len(items) <= MAX_ITEMS or isinstance(items[key], Tensor | nn.Module):
                    self._add_entry(items, key)
        elif len(items) <= MAX_ITEMS:
            for index in range(len(items)):
                self._add(f"item {index} of a list", functools.partial(_item, items, index))

    def _visit_namespace(self, namespace: Mapping[str, Any]) -> None:
        for name in list(namespace):
            if name in self._names:
                self._add_entry(namespace, name)
            else:
                self._unnamed.setdefault(name, []).append(namespace)

    def _add_entry(self, mapping: Mapping[Any, Any], key: Any) -> None:
        self._add(str(key), functools.partial(mapping.get, key, _MISSING))

    def _add(self, name: str, read: Callable[[], Any]) -> None:
        self.slots.append(Slot(name, read, read()))
        self._pending.append(self.slots[-1].value)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _item(items: Any, index: int) -> Any:
    return items[index] if index < len(items) else _MISSING


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """List the globals and attributes that some code may read, `getattr(x, "name")` included."""
    names = {*code.co_names, *(c for c in code.co_consts if isinstance(c, str))}
    inner = (_names_in(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return frozenset(names.union(*inner))


@functools.lru_cache(maxsize=1024)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    names = {step.argval for step in dis.get_instructions(code) if step.opname in loads}
    inner = (_globals_in(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return frozenset(names.union(*inner))


class Watched:
    """The slots that a trace depends on. It keeps no tensor alive."""

    def __init__(self, found: Surroundings, captured: Collection[int]) -> None:
        # What the function changed itself, such as a count of its calls, cannot be a condition.
        slots = [
            _by_shape(slot) if _is_tensor(slot) and id(slot.value) not in captured else slot
            for slot in found.slots
            if not slot.changed() and (not _is_tensor(slot) or is_plain(slot.value))
        ]
        self._reads = [slot.read for slot in slots]
        self._ids = [id(slot.value) for slot in slots]
        self._slots = [slot._replace(value=None) if _is_tensor(slot) else slot for slot in slots]
        self._arrays = found.arrays

    def change(self) -> str | None:
        """Name something that is no longer as it was. The captured tensors must be alive."""
        if [id(read()) for read in self._reads] != self._ids:
            for slot, was in zip(self._slots, self._ids, strict=True):
                if id(slot.read()) != was and (id(slot.value) != was or slot.changed()):
                    return slot.name
        for array, contents in self._arrays:
            if frozen(array) != contents:
                return "a NumPy array"
        return None


def _by_shape(slot: Slot) -> Slot:
    """Watch a tensor that no op took, of which Python can have read only the metadata."""
    read, was = slot.read, (slot.value.size(), slot.value.dtype, slot.value.device)

    def is_alike() -> bool:
        now = read()
        return isinstance(now, Tensor) and (now.size(), now.dtype, now.device) == was

    return Slot(slot.name, is_alike, True)


def _is_tensor(slot: Slot) -> bool:
    return isinstance(slot.value, Tensor)
