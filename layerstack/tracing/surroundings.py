"""The Python state that a function can reach, and a quick test that none of it has changed.

The search starts from the function and its non-tensor arguments. It follows closures, containers,
modules, and those globals and attributes that the code on the way names.
"""

from __future__ import annotations

import functools
import itertools
import operator
import os
import sys
import sysconfig
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Set, Sized
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

import torch
from torch import Generator, Tensor, nn
from torch.autograd import Function

from layerstack import private
from layerstack.errors import LIBRARY_FOLDERS
from layerstack.graphs.cache_keys import SCALARS, frozen, is_array
from layerstack.graphs.tensors import is_plain
from layerstack.ordinary.substitution import own_table, same_substitutes
from layerstack.tracing.bytecode import names_given_to, names_in, names_read
from layerstack.transforms.custom import Transform
from layerstack.transforms.custom_layer import Definition

MAX_OBJECTS = 50_000
MAX_ITEMS = 256
MAX_ARRAY_BYTES = 1 << 16
_MISSING = object()
_INSTALLED = (*LIBRARY_FOLDERS, *(sysconfig.get_path(p) + os.sep for p in ("stdlib", "purelib")))
_INERT = ("builtins", "abc", "typing", "enum")
_METHODS = (types.FunctionType, staticmethod, classmethod)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_NOT_OPERATORS = (*_CONSTRUCTORS, "__repr__", "__str__", "__setstate__", "__init_subclass__")
# Code that names one of these may read any attribute of an object.
_READ_ALL, _ALL = ("vars", "__dict__", "asdict", "astuple"), "every attribute"
# A namespace, a name in it, and whether the program may rebind that.
_Entry = tuple[Mapping[str, Any], str, bool]


class Slot(NamedTuple):
    """A place in the program's state, and what it held."""

    name: str
    read: Callable[[], Any]
    value: Any
    # The container, if the value is its length.
    sized: Sized | None = None
    # Whether the value only tells that something else is as it was.
    is_test: bool = False
    # The list or dict of which the value is an item.
    within: Any = None
    # Stores another value in the place, if that is simple.
    write: Callable[[Any], None] | None = None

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
        # The ids of what dicts and sets are keyed by. A tensor is, by itself or by its id.
        self.keys: set[int] = set()
        # What the user's code names, and what any code does.
        self.own_names: set[str] = set()
        self._names: set[str] = {"forward", "__call__", "__wrapped__", "training"}
        self._own_code: list[types.CodeType] = []
        self._installed_code: list[types.CodeType] = []
        # The dicts, the sets and the namespaces of objects, each with the length that it had.
        self._tables: list[tuple[Collection[Any], int]] = []
        self._seen: dict[int, Any] = {}
        self._pending: deque[Any] = deque()
        self._classes: set[int] = set()
        self._entries: set[tuple[int, int]] = set()
        # The entries of namespaces, which matter only once some code names them.
        self._unnamed: dict[str, list[_Entry]] = {}
        self.search(roots)

    def search(self, roots: Iterable[Any]) -> None:
        self._pending.extend(roots)
        while self._pending and len(self._seen) < MAX_OBJECTS:
            value = self._pending.popleft()
            if isinstance(value, str):  # It may be given to `getattr`.
                self._name({value})
            elif not isinstance(value, (*SCALARS, Tensor)) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)

    def changed_state(self) -> str | None:
        """Name something that the function has changed, and that its next call may depend on.

        A count of calls, or a log that grows, steers nothing unless the code also reads it.
        """
        read = {name for code in self._own_code for name in names_read(code)}
        read_values = {id(slot.value) for slot in self.slots if slot.name in read}

        def is_item_read(container: Any, key: Any = None) -> bool:
            if isinstance(key, str) and key in self.own_names:
                return key in read
            return id(container) in read_values

        for slot in self.slots:
            if slot.changed():
                was, now = slot.value, slot.read()
                if slot.sized is not None:
                    is_log = isinstance(slot.sized, list | deque)
                    steers = now < was or (is_log and is_item_read(slot.sized))
                elif isinstance(now, Tensor | bool) or isinstance(was, bool):
                    steers = not slot.is_test
                elif slot.within is not None:
                    steers = was is None or is_item_read(slot.within, slot.name)
                elif isinstance(was, int | float) and slot.name not in self.own_names:
                    # A library steps it, as a scheduler does its epoch.
                    steers = any(slot.name in names_read(code) for code in self._installed_code)
                else:
                    steers = was is None or slot.name in read
                if steers:
                    return slot.name
        for table, size in self._tables:
            # A set has no order that would tell its new items.
            keys = _stored_keys(table) if isinstance(table, dict) else table
            for key in itertools.islice(keys, size, None):
                if is_item_read(table, key if isinstance(table, dict) else None):
                    return key if isinstance(key, str) else f"the keys of a {type(table).__name__}"
        return None

    def objects(self) -> Iterable[Any]:
        return self._seen.values()

    def mentions(self, name: str) -> bool:
        return name in self._names

    def put_back(self) -> None:
        """Undo the assignments to variables, attributes and entries since the search."""
        for slot in self.slots:
            if slot.write is not None and slot.value is not _MISSING and slot.changed():
                slot.write(slot.value)
        namespaces = {id(vars(module)) for module in self.modules}
        for table, size in self._tables:
            if id(table) in namespaces and isinstance(table, dict):
                for name in list(table)[size:]:
                    del table[name]

    def watch_holders(self, tensors: Collection[int]) -> None:
        """Watch the attributes that hold the tensors with these ids, whatever code read them."""
        for entries in self._unnamed.values():
            for namespace, name, _ in entries:
                if id(namespace.get(name)) in tensors:
                    self._add_entry(namespace, name)

    def forget(self) -> None:
        """Let go of all that was found, the tensors above all."""
        for held in (self.slots, self.modules, self._seen, self._pending, self._unnamed):
            held.clear()
        self._tables.clear()

    def _visit(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._pending += (value.__func__, value.__self__)
        elif isinstance(value, types.BuiltinMethodType):
            self._pending.append(value.__self__)
        elif isinstance(value, functools.partial):
            self._pending += (value.func, value.args, value.keywords)
        elif isinstance(value, property):
            self._pending.append(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            self._pending.append(value.__func__)
        elif type(value) is weakref.ref:
            self._pending.append(value())
        elif isinstance(value, ContextVar):
            self._add(value.name, functools.partial(value.get, _MISSING))
        elif isinstance(value, Transform):
            self._pending += vars(value).values()
        elif isinstance(value, Definition):
            self._add("a fallback", functools.partial(getattr, value, "fallback"))
            for table in (value.handlers, value.decompositions):
                self._add_test(f"the handlers of {value.name}", _same_items(table.values()))
                self._pending += table.values()
        elif isinstance(value, Generator):
            self.generators.append(value)
        elif isinstance(value, tuple | list | dict | deque | set | frozenset | bytearray):
            self._visit_container(value)
            if type(value).__module__ not in ("builtins", "collections"):
                self._visit_object(value)
        elif is_array(value):
            is_scalar = not hasattr(value, "ctypes")
            if not is_scalar and value.nbytes <= MAX_ARRAY_BYTES:
                self.arrays.append((value, frozen(value)))
        elif isinstance(value, types.ModuleType):
            if not (vars(value).get("__file__") or _INSTALLED[0]).startswith(_INSTALLED):
                self._visit_namespace(vars(value), vars(value))
        elif isinstance(value, type):
            self._visit_class(value)
            makers = (vars(cls).get(name) for cls in value.__mro__ for name in _CONSTRUCTORS)
            self._pending += filter(_is_own, makers)
        else:
            self._visit_object(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        names = names_in(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            read = functools.partial(_contents, cell)
            self._pending.append(read())
            if not code.co_filename.startswith(LIBRARY_FOLDERS):
                self.slots.append(
                    Slot(
                        name, read, read(), write=functools.partial(setattr, cell, "cell_contents")
                    )
                )
        if _is_own(function):
            self.own_names |= {*names, *code.co_freevars}
            self._own_code.append(code)
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, name) is not None:
                    self._add(function.__name__, functools.partial(getattr, function, name))
            for name in (
                names_given_to(code, "LOAD_GLOBAL", "LOAD_NAME") & function.__globals__.keys()
            ):
                self._add_entry(function.__globals__, name)
            self._pending += map(sys.modules.get, names_given_to(code, "IMPORT_NAME"))
            self._visit_namespace(vars(function), vars(function))
            if not names.isdisjoint(_READ_ALL):
                self._name({_ALL})
        if not code.co_filename.startswith(LIBRARY_FOLDERS[0]):
            self._name(names)
            if not _is_own(function):
                self._installed_code.append(code)

    def _name(self, names: Set[str]) -> None:
        for name in names - self._names:
            self._names.add(name)
            for entry in self._unnamed.pop(name, ()):
                self._follow(entry)

    def _visit_class(self, cls: type) -> None:
        for each in cls.__mro__:
            package = each.__module__.partition(".")[0]
            if package in _INERT or each in (nn.Module, Function) or id(each) in self._classes:
                continue
            self._classes.add(id(each))
            names = [name for name in vars(each) if not _is_special(name) or name == "__call__"]
            self._visit_namespace(vars(each), names, can_change=package != "torch")
            if package != "torch":  # Python and autograd call these, though no code names them.
                is_function = issubclass(each, Function)
                for name, method in vars(each).items():
                    is_operator = _is_special(name) and name not in _NOT_OPERATORS
                    if (is_operator or is_function) and isinstance(method, _METHODS):
                        self._pending.append(method)

    def _visit_object(self, value: Any) -> None:
        cls = type(value)
        self._visit_class(cls)
        if cls.__module__.startswith("layerstack.") and not hasattr(value, "__wrapped__"):
            return
        namespace = getattr(value, "__dict__", None)
        is_module = isinstance(value, nn.Module)
        if is_module:
            if not self.modules:
                hooks = _global_hooks()
                self._add_test("the global module hooks", lambda: _global_hooks() == hooks)
            self.modules.append(value)
            self._add("the class of a module", functools.partial(type, value))
            tables = (*private.MODULE_TABLES, *private.MODULE_BACKWARD_HOOKS)
            self._pending += (own_table(vars(value).get(name)) for name in tables)
        if isinstance(namespace, dict):
            # A new attribute may hide the class's, or end a `getattr`'s default.
            self._add_length(f"the attributes of a {cls.__name__}", namespace)
            self._tables.append((namespace, len(namespace)))
            names = [name for name in namespace if not (is_module and name in _bookkeeping())]
            self._visit_namespace(namespace, names, is_instance=True)
            if isinstance(value, torch.library.CustomOpDef):  # type: ignore[attr-defined]
                self._pending += (v for v in namespace.values() if isinstance(v, _METHODS))
        for each in cls.__mro__:
            for name in vars(each).get("__slots__", ()):
                if isinstance(vars(each).get(name), types.MemberDescriptorType):
                    self._add(name, functools.partial(getattr, value, name, _MISSING))

    def _visit_container(self, items: Any) -> None:
        stored = _stored_keys(items) if isinstance(items, dict) else items
        name, is_short = f"a {type(items).__name__}", len(stored) <= MAX_ITEMS
        if isinstance(items, dict | set | frozenset):
            keys = itertools.islice(stored, 16 * MAX_ITEMS)
            self.keys.update(key if type(key) is int else id(key) for key in keys)
        if isinstance(items, tuple | frozenset):
            self._pending += itertools.islice(items, MAX_ITEMS)
            return
        is_ordered = isinstance(items, dict) and len(stored) > 1
        if is_short and (is_ordered or isinstance(items, set | bytearray)):
            self._add_test(f"the keys of {name}", _same_items(stored))
        else:
            self._add_length(f"the length of {name}", stored)
        if isinstance(items, dict | set):
            self._tables.append((items, len(stored)))
        if isinstance(items, dict):
            for key in list(stored)[: 16 * MAX_ITEMS]:
                if is_short or isinstance(dict.get(items, key), Tensor | nn.Module):
                    self._add_entry(items, key, within=items)
        elif is_short and isinstance(items, list | deque):
            for index in range(len(items)):
                self._add(f"item {index} of a list", functools.partial(_item, items, index), items)

    def _visit_namespace(
        self,
        namespace: Mapping[str, Any],
        names: Iterable[Any],
        can_change: bool = True,
        is_instance: bool = False,
    ) -> None:
        for name in [name for name in names if isinstance(name, str)]:
            # `layer2` may be spelled `f"layer{i}"`.
            spellings = {name, name.rstrip("0123456789")}
            if is_instance and not name.startswith("_"):
                spellings.add(_ALL)
            if spellings.isdisjoint(self._names):
                for spelling in spellings:
                    self._unnamed.setdefault(spelling, []).append((namespace, name, can_change))
            else:
                self._follow((namespace, name, can_change))

    def _follow(self, entry: _Entry) -> None:
        namespace, name, can_change = entry
        if can_change:
            self._add_entry(namespace, name)
        else:
            self._pending.append(namespace.get(name))

    def _add_entry(self, mapping: Mapping[Any, Any], key: Any, within: Any = None) -> None:
        if (id(mapping), id(key)) not in self._entries:
            self._entries.add((id(mapping), id(key)))
            name = "a tensor's entry" if isinstance(key, Tensor) else str(key)
            get: Any = dict.get if isinstance(mapping, dict) else type(mapping).get
            self._add(name, functools.partial(get, mapping, key, _MISSING), within)
            if type(mapping) in (dict, OrderedDict):
                write = functools.partial(operator.setitem, cast(Any, mapping), key)
                self.slots[-1] = self.slots[-1]._replace(write=write)

    def _add_test(self, name: str, holds: Callable[[], bool]) -> None:
        self.slots.append(Slot(name, holds, True, is_test=True))

    def _add_length(self, name: str, items: Sized) -> None:
        self.slots.append(Slot(name, items.__len__, len(items), items))

    def _add(self, name: str, read: Callable[[], Any], within: Any = None) -> None:
        self.slots.append(Slot(name, read, read(), within=within))
        self._pending.append(self.slots[-1].value)


def is_own_code(code: types.CodeType) -> bool:
    return not code.co_filename.startswith(_INSTALLED)


def _is_own(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and is_own_code(value.__code__)


def _stored_keys(table: dict[Any, Any]) -> Collection[Any]:
    """View a dict's keys without calling a subclass's methods, which may load entries or raise."""
    return OrderedDict.keys(table) if isinstance(table, OrderedDict) else dict.keys(table)


def _is_special(name: str) -> bool:
    return name.startswith("__")


@functools.cache
def _bookkeeping() -> Set[str]:
    """Name the attributes in which every module keeps its tables."""
    return vars(nn.Module()).keys() - {"training"}


def _same_items(items: Any) -> Callable[[], bool]:
    was = list(items)
    if not any(isinstance(item, Tensor) for item in was):
        return lambda: list(items) == was
    return lambda: len(items) == len(was) and all(map(operator.is_, items, was))


def _global_hooks() -> list[int]:
    """Those of a trace that another thread is making do not count."""
    return [
        key
        for hooks in private.GLOBAL_FORWARD_HOOKS
        if hooks
        for key, hook in list(hooks.items())
        if not getattr(hook, "__module__", "").startswith("layerstack.")
    ]


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _item(items: Any, index: int) -> Any:
    return items[index] if index < len(items) else _MISSING


class Watched:
    """The slots that a trace depends on. It keeps no tensor alive."""

    def __init__(self, found: Surroundings, captured: Collection[int]) -> None:
        found.watch_holders(captured)
        if found.modules:
            found._add_test("the tensors of a functional_call", same_substitutes(found.modules))
        # What the function changed itself, such as a count of its calls, cannot be a condition.
        slots = [
            _by_shape(slot) if _is_tensor(slot) and id(slot.value) not in captured else slot
            for slot in found.slots
            if not slot.changed() and (not _is_tensor(slot) or is_plain(slot.value))
        ]
        # Most slots are lengths, which are read much faster all at once.
        self._lengths = [slot for slot in slots if slot.sized is not None]
        self._sized: list[Any] = [slot.sized for slot in self._lengths]
        self._sizes = [slot.value for slot in self._lengths]
        slots = [slot for slot in slots if slot.sized is None]
        self._reads = [slot.read for slot in slots]
        self._ids = [id(slot.value) for slot in slots]
        self._slots = [slot._replace(value=None) if _is_tensor(slot) else slot for slot in slots]
        self._arrays = found.arrays

    def change(self) -> str | None:
        """Name something that is no longer as it was. The captured tensors must be alive."""
        if list(map(len, self._sized)) != self._sizes:
            return next((slot.name for slot in self._lengths if slot.changed()), "a length")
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
    describe = operator.attrgetter("shape", "dtype", "device", "requires_grad")
    read, was = slot.read, describe(slot.value)

    def is_alike() -> bool:
        now = read()
        return isinstance(now, Tensor) and describe(now) == was

    return Slot(slot.name, is_alike, True)


def _is_tensor(slot: Slot) -> bool:
    return isinstance(slot.value, Tensor)
