"""Classes of wrappers that pass for a user's tensor subclass.

NOTE [Subclasses]
A wrapper must stay of its layer's class, so it gets a *mimic*: a subclass of that, which has the
methods of the user's class and names it as `__class__`. `isinstance` and `super` believe that.
It inherits from the user's class too where it can, which is not where both have slots.

A subclass with a `__torch_dispatch__`, such as DTensor, computes in its own way. It is the value at
the floor, so every wrapper of it is a mimic, and reads the value's attributes.

Any other subclass exists only in Python. The layers compute on plain tensors, and only the topmost
wrapper is a mimic. It becomes one by `as_subclass`, which is how torch converts each result, and
the transforms carry its `Look` across their boundaries.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any

from torch import Tensor, nn

from layerstack.private import DISABLED_TORCH_FUNCTION

_ABSENT: Any = object()
_LAZY = nn.UninitializedParameter, nn.UninitializedBuffer
# The wrapper subclasses that have been met. Until the first, no op need look for a nested operand.
MET_SUBCLASSES: set[str] = set()
_set_class = vars(object)["__class__"].__set__
# What a mimic keeps of its layer's class, whatever the user's has. Dunder data is left out too.
_KEPT = {
    *("__new__", "__init__", "__init_subclass__", "__getattr__", "__getattribute__", "__del__"),
    *("__repr__", "__dict__", "__weakref__", "__torch_function__", "__torch_dispatch__"),
    *("__tensor_flatten__", "__tensor_unflatten__", "__annotate__", "__annotate_func__"),
}


class Mimic(type(Tensor)):  # type: ignore[misc]
    """The class of mimics. `type(x)(...)` and tests against `type(x)` mean the user's class."""

    bare: type
    mimicked: type

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.mimicked(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.mimicked)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(users_class(other), cls.mimicked)


def users_class(cls: type) -> type:
    return cls.mimicked if isinstance(cls, Mimic) else cls


def is_users_subclass(cls: type) -> bool:
    """Whether user code can tell tensors of this class from those of the layers and of tracers."""
    if cls is Tensor or cls is nn.Parameter or issubclass(cls, _LAZY):
        return False
    return not cls.__module__.startswith(("layerstack.", "torch._subclasses."))


def has_own_kernels(cls: type) -> bool:
    """Whether this is a wrapper subclass of the user's, or the mimic of one."""
    cls = users_class(cls)
    dispatch = _class_member(cls, "__torch_dispatch__")
    is_so = dispatch is not vars(Tensor)["__torch_dispatch__"] and is_users_subclass(cls)
    if is_so:
        MET_SUBCLASSES.add(cls.__name__)
    return is_so


def overrides_calls(cls: type) -> bool:
    has_own_kernels(cls := users_class(cls))  # It notes the class.
    is_hooked = _class_member(cls, "__torch_function__") is not DISABLED_TORCH_FUNCTION
    return is_hooked and issubclass(cls, Tensor) and is_users_subclass(cls)


# Classes whose tensors a wrapper need not pass for. It grows as they are met.
UNMIMICKED: set[type] = {Tensor, nn.Parameter}


def has_nested(args: Any) -> bool:
    """Whether an op has a nested operand. Its keys then pick the kernel, even of a composite op."""
    return any(isinstance(x, Tensor) and x.is_nested for x in args)


def class_for(bare: type, value: Tensor) -> Any:
    """Return the class for a wrapper of a value whose class is not among `UNMIMICKED`."""
    kind = type(value)
    if has_own_kernels(kind):
        return mimic_of(bare, users_class(kind))
    if not is_users_subclass(users_class(kind)):
        UNMIMICKED.add(kind)
    return bare


def make_mimic(wrapper: Tensor, cls: type) -> None:
    """Have a wrapper pass for a `cls`."""
    cls, bare = users_class(cls), vars(type(wrapper)).get("bare", type(wrapper))
    _set_class(wrapper, bare if cls in (Tensor, bare) else mimic_of(bare, cls))


# The classes are dropped in the end, since a function may define a new subclass in every call.
@functools.lru_cache(maxsize=1024)
def mimic_of(bare: type, cls: type) -> Any:
    namespace: dict[str, Any] = {}
    for owner in reversed([each for each in cls.__mro__ if each not in Tensor.__mro__]):
        for name, member in vars(owner).items():
            is_data = name.startswith("__") and not hasattr(member, "__get__")
            if name in _KEPT or is_data or isinstance(member, MemberDescriptorType):
                continue
            namespace[name] = member if inspect.isdatadescriptor(member) else _Borrowed(cls, name)
    for name in set(dir(bare)) - set(dir(Tensor)):
        own = inspect.getattr_static(bare, name)
        if hasattr(own, "__get__") and not name.startswith("__"):
            namespace[name] = _Contested(name, own, namespace.get(name, _ABSENT))
    namespace |= {
        "__slots__": (),
        "__module__": __name__,
        "__class__": property(lambda self: cls, make_mimic),
        "__torch_function__": property(_torch_function),
        "__getattr__": _missing_attribute,
        "__hash__": Tensor.__hash__,
    }
    # Python runs a constructor's `__init__` only on a true instance.
    inherits = not has_own_kernels(cls) and not slots_of(cls)
    meta = Mimic if issubclass(Mimic, type(cls)) else type("Mimic", (Mimic, type(cls)), {})
    mimic = meta(cls.__name__, (bare, cls) if inherits else (bare,), namespace)
    mimic.bare, mimic.mimicked = bare, cls
    return mimic


def slots_of(cls: type) -> list[str]:
    members = (item for each in cls.__mro__ for item in vars(each).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _bound(member: Any, tensor: Any, cls: type) -> Any:
    return member.__get__(tensor, cls) if hasattr(type(member), "__get__") else member


def _class_member(cls: type, name: str) -> Any:
    return next((vars(each)[name] for each in cls.__mro__ if name in vars(each)), _ABSENT)


class _Borrowed:
    """A member of the user's class, as that has it at the time."""

    def __init__(self, cls: type, name: str) -> None:
        self.cls, self.name = cls, name

    def __get__(self, tensor: Any, _: type | None = None) -> Any:
        if tensor is not None and has_own_kernels(self.cls) and self.name in _state(tensor):
            return _missing_attribute(tensor, self.name)
        return _bound(_class_member(self.cls, self.name), tensor, self.cls)


class _Contested:
    """A name of the layer's class, such as `value`. To the user's code it means the user's."""

    def __init__(self, name: str, own: Any, users: Any) -> None:
        self.name, self.own, self.users = name, own, users

    def __get__(self, tensor: Any, cls: type) -> Any:
        if tensor is None or _is_asked_by_library():
            return self.own.__get__(tensor, cls)
        if self.name in vars(tensor) and not inspect.isdatadescriptor(self.users):
            return vars(tensor)[self.name]
        if self.users is _ABSENT:
            raise AttributeError(self.name)
        return _bound(self.users, tensor, cls)

    def __set__(self, tensor: Any, value: Any) -> None:
        if _is_asked_by_library():
            self.own.__set__(tensor, value)
        elif hasattr(self.users, "__set__"):
            self.users.__set__(tensor, value)
        else:
            vars(tensor)[self.name] = value

    def __delete__(self, tensor: Any) -> None:
        if _is_asked_by_library():
            self.own.__delete__(tensor)
        else:
            del vars(tensor)[self.name]


def _is_asked_by_library() -> bool:
    return bool(sys._getframe(2).f_globals.get("__name__", "").startswith("layerstack."))


def _state(wrapper: Any) -> dict[str, Any]:
    while isinstance(type(wrapper), Mimic):
        wrapper = wrapper.value
    return dict(vars(wrapper))


def _missing_attribute(wrapper: Any, name: str) -> Any:
    cls = wrapper.__class__
    if has_own_kernels(cls) and not name.startswith(("__", "layerstack_")):
        value = wrapper.value
        # Not by `getattr`, to which a mimic beneath would give the layer's meaning of the name.
        if isinstance(type(value), Mimic):
            return wrapper.show(name, _missing_attribute(value, name))
        return wrapper.show(name, getattr(value, name))
    if (fallback := _class_member(cls, "__getattr__")) is not _ABSENT:
        return fallback(wrapper, name)
    raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")


def _torch_function(wrapper: Any) -> Callable[..., Any]:
    own: Callable[..., Any] = type(wrapper).bare.__torch_function__.__get__(wrapper)
    if own is not DISABLED_TORCH_FUNCTION:  # Its transform has ended.
        return own
    cls = wrapper.__class__
    users: Callable[..., Any] = _bound(_class_member(cls, "__torch_function__"), wrapper, cls)
    if users is DISABLED_TORCH_FUNCTION:
        return users

    def handle(func: Any, types: Any, *arguments: Any) -> Any:
        return users(func, tuple(dict.fromkeys(map(users_class, types))), *arguments)

    return handle
