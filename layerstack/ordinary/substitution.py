"""Showing one thread other tensors in a module, while all others see the module's own.

NOTE [Substitutes belong to a thread]
The module's tensors are never replaced. Each thread has a *view*, which holds its substitutes, and
while any thread needs it the module has a *redirect* that asks the reading thread's view first:

- for parameters and buffers, a `_Table` in place of the dict that holds them;
- for a plain attribute, an `_Attribute` on the class, since Python reads an instance's own
  attributes with no hook.

The last thread to leave takes a redirect away, so TorchScript, `torch.compile` and pickle find an
ordinary module afterwards. A copy of the module would be simpler, but hooks and closures that name
the module would go on reading the original.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from layerstack import private

T = TypeVar("T")
ABSENT: Any = object()
_PARAMETER_CONTAINERS = (nn.ParameterList, nn.ParameterDict)


@dataclasses.dataclass(slots=True)
class Substitute:
    """What one thread finds under one name of a module."""

    module: nn.Module
    name: str
    value: Any
    # The attribute whose dict has the name, or None for a plain attribute.
    table: str | None
    # Whether the module also gets what is assigned to the name. See `assign`.
    writes_through: bool = False


class _Cached(NamedTuple):
    """The substitute for a parametrized tensor: its value under one `parametrize.cached()`."""

    cache: object
    tensor: Tensor | None

    def current(self, module: Any, name: str) -> _Cached:
        cache = private.parametrization_cache()
        if cache is not None and cache is self.cache:
            return self
        return _Cached(cache, module.parametrizations[name]())


# Keyed by the id of the dict that has the module's own value, and the name in it.
View = dict[tuple[int, str], Substitute]


class _Thread(threading.local):
    running: Substitution | None = None


_thread = _Thread()
_running: set[Substitution] = set()
# Held only to put up or take down redirects, never while a module runs.
_lock = threading.RLock()


class Substitution:
    """One thread's substitutes for the length of one call. It starts with those in `view`."""

    def __init__(self, view: View) -> None:
        self.view = view
        self._thread_id = threading.get_ident()
        self._redirects: list[_Redirect] = []
        self._is_in_setter = False

    def add(self, module: nn.Module, name: str, value: Any, table: str | None) -> Substitute:
        """Add a substitute, before `run`."""
        home = module.__dict__ if table is None else module.__dict__[table]
        key = id(home.own if type(home) is _Table else home), name
        substitute = self.view[key] = Substitute(module, name, value, table)
        return substitute

    def add_to_copies(self, module: nn.Module) -> None:
        """Have a copy of the module get its substituted attributes, which `vars` does not show."""
        self.add(module, "__getstate__", functools.partial(_state_of, module), None)

    def add_derived(self, module: nn.Module) -> None:
        """Keep to this thread the attributes that torch computes from the module's parameters."""
        for name in private.derived_attributes(module):
            value = getattr(module, name)
            self.add(module, name, list(value) if type(value) is list else value, None)
        for name in private.parametrized_names(module):
            self.add(module, name, _Cached(None, None), None)

    def run(self, body: Callable[[], T]) -> T:
        """Run `body` with these substitutes, and with no others."""
        outer, threaded = _thread.running, private.is_multithreading_enabled()
        try:
            with _lock:
                _running.add(self)
                self._redirect(self.view.values())
            _thread.running = self
            # A backward pass that the module starts must not move to a device's thread.
            with private.no_torch_function():
                private.set_multithreading_enabled(False)
            return body()
        finally:
            try:
                self._leave(outer, threaded)
            except BaseException:  # An interrupt must not leave the work half done.
                self._leave(outer, threaded)
                raise

    def set_property(self, module: nn.Module, name: str, value: Any) -> None:
        """During `run`, call a property's setter, and keep what it assigns to this thread."""
        self._is_in_setter = True
        setattr(module, name, value)
        self._is_in_setter = False

    def _add_now(self, module: nn.Module, name: str, value: Any) -> Substitute:
        substitute = self.add(module, name, value, private.table_name(module, name))
        with _lock:
            self._redirect([substitute])
        return substitute

    def _redirect(self, substitutes: Iterable[Substitute]) -> None:
        for substitute in substitutes:
            module, table = substitute.module, substitute.table
            if table is None:
                name = substitute.name
                found = vars(type(module)).get(name)
                self._use(found if type(found) is _Attribute else _Attribute(module, name))
            elif type(found := module.__dict__[table]) is not _Table:
                self._use(_Table(module, table, found))
            elif found.module is not module:  # The module is a shallow copy.
                self._use(_Table(module, table, found.own))
            elif self not in found.users:
                self._use(found)
            if isinstance(module, _PARAMETER_CONTAINERS) and isinstance(substitute.value, Tensor):
                found = vars(substitute.value).get(private.IS_PARAMETER)
                if found is not True:
                    self._use(found or _ParameterMark(substitute.value))

    def _use(self, redirect: _Redirect) -> None:
        if self not in redirect.users:
            self._redirects.append(redirect)  # First, so that it is undone after an interrupt.
            redirect.users.add(self)
            if len(redirect.users) == 1:
                redirect.put_up()

    def _leave(self, outer: Substitution | None, threaded: bool) -> None:
        _thread.running = outer
        with private.no_torch_function():
            private.set_multithreading_enabled(threaded)
        self._release()

    def _release(self) -> None:
        with _lock:
            for redirect in self._redirects:
                redirect.users.discard(self)
                if not redirect.users:
                    redirect.take_down()
            _running.discard(self)


def is_substituting() -> bool:
    return _thread.running is not None


def current_view() -> View:
    return {} if _thread.running is None else _thread.running.view


def _find(home: Any, name: str) -> Substitute | None:
    running = _thread.running
    return None if running is None else running.view.get((id(home), name))


def with_view(view: View, fn: Callable[..., T]) -> Callable[..., T]:
    """Return `fn` as a function that sees the view as it is now, at any time and in any thread."""

    def copied(view: View) -> View:
        return {key: copy.copy(substitute) for key, substitute in view.items()}

    kept = copied(view)
    return lambda *args: Substitution(copied(kept)).run(lambda: fn(*args))


def assign(original: Callable[..., None], module: nn.Module, name: str, value: Any) -> None:
    """Stand in for `nn.Module.__setattr__`.

    A tensor that `forward` keeps in an attribute may come from the substitutes. The module gets it,
    as in any call, but this thread reads back its own, whatever another has assigned since.
    """
    running = _thread.running
    if running is None:
        original(module, name, value)
        return
    if (value is None or isinstance(value, Tensor)) and not has_setter(module, name):
        for home in map(own_table, private.tensor_tables(module)):
            if (found := _find(home, name)) and not found.writes_through:
                found.value = value
                return
        if running._is_in_setter:
            running._add_now(module, name, value)
            return
    original(module, name, value)
    is_new = name in vars(module) and not _find(vars(module), name)
    if is_new and isinstance(value, Tensor | tuple | list) and not has_setter(module, name):
        running._add_now(module, name, value).writes_through = True


def _state_of(module: nn.Module) -> Any:
    state = _class_attribute(type(module).__mro__, "__getstate__")(module)
    if not isinstance(state, dict):
        return state
    found = {name: _find(vars(module), name) for name in state}
    return state | {k: v.value for k, v in found.items() if v and v.value is not ABSENT}


def has_setter(module: nn.Module, name: str) -> bool:
    """Whether the module's class decides what assigning `name` does, as a property does."""
    return inspect.isdatadescriptor(_class_attribute(type(module).__mro__, name))


def _class_attribute(classes: Iterable[type], name: str) -> Any:
    for cls in classes:
        found = vars(cls).get(name, ABSENT)
        if type(found) is _Attribute:
            found = found.hidden
        if found is not ABSENT:
            return found
    return ABSENT


def own_table(table: Any) -> Any:
    """Return the module's own dict, given what it has in that place now."""
    return table.own if type(table) is _Table else table


class _Redirect:
    """A change that stays for as long as it has users. Either method may be called twice."""

    users: set[Substitution]

    def put_up(self) -> None:
        raise NotImplementedError

    def take_down(self) -> None:
        raise NotImplementedError


class _Table(_Redirect, MutableMapping[str, Any]):
    """A module's parameters or buffers, as the reading thread sees them.

    It is not a dict, which native code would read without asking.
    """

    def __init__(self, module: nn.Module, attribute: str, own: dict[str, Any]) -> None:
        self.module, self.attribute, self.own, self.users = module, attribute, own, set()

    def put_up(self) -> None:
        self.module.__dict__[self.attribute] = self

    def take_down(self) -> None:
        namespace = self.module.__dict__
        if namespace.get(self.attribute) is self:
            namespace[self.attribute] = self.own

    # Each read of a parameter comes through these two, so they do the work of `_find` themselves.

    def __contains__(self, name: Any) -> bool:
        running = _thread.running
        found = None if running is None else running.view.get((id(self.own), name))
        return name in self.own if found is None else found.value is not ABSENT

    def __getitem__(self, name: str) -> Any:
        running = _thread.running
        found = None if running is None else running.view.get((id(self.own), name))
        if found is None:
            return self.own[name]
        if found.value is ABSENT:
            raise KeyError(name)
        return found.value

    def __setitem__(self, name: str, value: Any) -> None:
        if found := _find(self.own, name):
            found.value = value
        else:
            self.own[name] = value

    def __delitem__(self, name: str) -> None:
        if found := _find(self.own, name):
            found.value = ABSENT
        else:
            del self.own[name]

    # `nn.Module.__setattr__` takes what is not a dict for a set.
    discard = __delitem__

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in list(self.own) if name in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def copy(self) -> dict[str, Any]:
        return type(self.own)((name, self[name]) for name in self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.own), (), None, None, iter(self.copy().items())


class _Attribute(_Redirect):
    """A plain attribute of a class's instances, as the reading thread sees it."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.cls, self.name, self.users = type(module), name, set()
        self.hidden = vars(self.cls).get(name, ABSENT)

    def put_up(self) -> None:
        setattr(self.cls, self.name, self)

    def take_down(self) -> None:
        if vars(self.cls).get(self.name) is not self:
            return
        if self.hidden is ABSENT:
            delattr(self.cls, self.name)
        else:
            setattr(self.cls, self.name, self.hidden)

    def __get__(self, module: nn.Module | None, cls: type) -> Any:
        value = ABSENT
        if module is not None:
            found = _find(vars(module), self.name)
            value = vars(module).get(self.name, ABSENT) if found is None else found.value
            if found is not None and type(value) is _Cached:
                found.value = value.current(module, self.name)
                return found.value.tensor
        if value is ABSENT:
            value = _class_attribute(cls.__mro__[cls.__mro__.index(self.cls) :], self.name)
            if hasattr(type(value), "__get__"):
                return value.__get__(module, cls)
        if value is ABSENT:
            raise AttributeError(self.name)  # Python goes on to the module's `__getattr__`.
        return value

    def __set__(self, module: nn.Module, value: Any) -> None:
        if has_setter(module, self.name):
            _class_attribute(type(module).__mro__, self.name).__set__(module, value)
            return
        found = _find(vars(module), self.name)
        if found is not None:
            found.value = value
        if found is None or found.writes_through:
            if value is ABSENT:
                vars(module).pop(self.name, None)
            else:
                vars(module)[self.name] = value

    def __delete__(self, module: nn.Module) -> None:
        self.__set__(module, ABSENT)


class _ParameterMark(_Redirect):
    """A slice or a copy of a container would detach any item that does not pass for a parameter."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.users = tensor, set()

    def put_up(self) -> None:
        vars(self.tensor)[private.IS_PARAMETER] = self

    def take_down(self) -> None:
        if vars(self.tensor).get(private.IS_PARAMETER) is self:
            del vars(self.tensor)[private.IS_PARAMETER]

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # A copy of the tensor is not marked.


def _forget_other_threads() -> None:
    """A forked child has only the thread that forked it, so the others' calls never end."""
    for substitution in list(_running):
        if substitution._thread_id != threading.get_ident():
            substitution._release()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_forget_other_threads
    )
