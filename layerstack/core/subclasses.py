"""Taking a Python subclass off a tensor, and putting it on another. See NOTE [Subclasses]."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import WrapperBase
from layerstack.core.mimics import (
    UNMIMICKED,
    Mimic,
    has_own_kernels,
    is_users_subclass,
    make_mimic,
    slots_of,
    users_class,
)
from layerstack.core.modes import user_front
from layerstack.core.ops import Args
from layerstack.core.placeholder import real_tensor
from layerstack.core.requests import interrupt
from layerstack.core.stack import on_floor, with_grad_modes

T = TypeVar("T")


def as_class(tensor: Tensor, cls: type) -> Tensor:
    """From user code, do `tensor.as_subclass(cls)`, with an alias that the layers see."""
    cls = users_class(cls)
    if cls is not Tensor:
        interrupt(f"it uses a {cls.__name__}")
    if user_front() is None and not isinstance(tensor := real_tensor(tensor), WrapperBase):
        return private.as_subclass(tensor, cls)
    with private.no_subclass_function():
        alias: Tensor = torch.ops.aten.alias.default(tensor)
    return with_class(alias, cls)


def with_class(new: Tensor, cls: type) -> Tensor:
    """Change the class of a tensor that an op has just made."""
    if cls is Tensor or has_own_kernels(type(new := real_tensor(new))):
        return new
    if isinstance(new, WrapperBase):
        make_mimic(new, cls)
        return new
    try:
        new.__class__ = cls  # The same object, since the layers know tensors by identity.
    except TypeError:  # The class has slots.
        return on_floor(lambda: private.as_subclass(new, cls))
    return new


@dataclasses.dataclass(frozen=True)
class Look:
    """All that a tensor of a Python subclass has beyond a plain one."""

    cls: type
    attributes: dict[str, Any] = dataclasses.field(compare=False)

    def put_on(self, tensor: Tensor) -> Tensor:
        """From user code, return an alias of a tensor that looks like this."""
        alias = with_grad_modes(True, True, lambda: as_class(tensor, self.cls))
        set_attributes(alias, self.attributes)
        return alias


def look_of(leaf: Any) -> Look | None:
    kind = type(leaf)
    if kind in UNMIMICKED or not isinstance(leaf, Tensor):
        return None
    cls = users_class(kind)
    if not is_users_subclass(cls) or has_own_kernels(cls):
        return None
    return Look(cls, attributes_of(leaf))


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Return what user code has set on a tensor. Those of a wrapper subclass are its contents."""
    kind: Any = type(tensor)
    if has_own_kernels(kind):
        return {}
    attributes = {k: v for k, v in vars(tensor).items() if not k.startswith("layerstack_")}
    if not isinstance(tensor, WrapperBase):
        return attributes | {k: getattr(tensor, k) for k in slots_of(kind) if hasattr(tensor, k)}
    bare = kind.bare if isinstance(kind, Mimic) else kind
    # The flags of its layer have defaults in that class.
    return {k: v for k, v in attributes.items() if not isinstance(getattr(bare, k, None), int)}


def set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    slots = () if isinstance(tensor, WrapperBase) else slots_of(type(tensor))
    for name, value in attributes.items():
        if name in slots:
            object.__setattr__(tensor, name, value)
        else:
            vars(tensor)[name] = value


def without_look(tensor: Tensor) -> Tensor:
    """From user code, return a plain alias of a tensor that has a look."""
    return with_grad_modes(True, True, lambda: as_class(tensor, Tensor))


def with_look(look: Look | None, leaf: T) -> T:
    """Put a look on a tensor, unless there is none or the tensor has it."""
    if look is None or not isinstance(leaf, Tensor) or look_of(leaf) == look:
        return leaf
    return cast(T, look.put_on(leaf))


def looks_of(leaves: Args) -> Sequence[Look | None]:
    """Give the look of each leaf, or nothing if none has one."""
    looks = list(map(look_of, leaves))
    return looks if any(looks) else ()


def with_looks(looks: Sequence[Look | None], leaves: Args) -> Args:
    return [*map(with_look, looks, leaves), *leaves[len(looks) :]] if looks else leaves
