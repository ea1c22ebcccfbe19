"""The part of a call that must be equal for a trace to apply, apart from the tensors' metadata."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import weakref
from collections.abc import Hashable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from layerstack import private
from layerstack.private import DeviceContext
from layerstack.transforms import trees

SCALARS = (
    *(bool, int, float, complex, str, bytes, type(None), type(...), range, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_Parameter = nn.Parameter


class Same:
    """Stands for an object by its identity, and where Python allows does not keep it alive."""

    __slots__ = ("_id", "_object")

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        self._object = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other._object() is self._object() is not None


def digest(value: Any) -> str:
    data = value if isinstance(value, bytes) else repr(value).encode()
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def is_array(value: Any) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "tobytes")


def frozen(value: Any) -> Hashable:
    """Return a snapshot that equals another only if no program could tell the values apart."""
    kind: Any = type(value)
    if isinstance(value, float | complex):
        return kind, repr(value)
    if isinstance(value, SCALARS):
        return kind, value
    if isinstance(value, tuple | list):
        return kind, *map(frozen, value)
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(frozen, value))
    if isinstance(value, dict):
        return kind, *map(frozen, value.items())
    if isinstance(value, slice):
        return kind, frozen((value.start, value.stop, value.step))
    if is_array(value):
        return kind, value.dtype, value.shape, digest(value.tobytes())
    if dataclasses.is_dataclass(kind) and not isinstance(value, nn.Module):
        fields = dataclasses.fields(value)
        return Same(kind), frozen([getattr(value, f.name, None) for f in fields])
    if isinstance(value, MethodType):
        return Same(value.__func__), Same(value.__self__)
    # An object with attributes may equal another, and still hold other numbers or tensors.
    if isinstance(value, Hashable) and not any(
        hasattr(value, x) for x in ("__dict__", "__slots__")
    ):
        return kind, value
    return Same(value)


def key_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Tensor]]:
    """Describe a call, and list its tensors in the order of `trees.flatten((args, kwargs))`."""
    tensors: list[Tensor] = []
    parts: list[Any] = [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        _autocast() if private.is_any_autocast_enabled() else None,
        default_devices() if private.function_mode_count() else None,
    ]
    _describe(args, parts, tensors, 0)
    if kwargs:
        parts.append(tuple(kwargs))
        _describe(kwargs.values(), parts, tensors, 0)
    if len(tensors) > 1 and len(set(map(id, tensors))) < len(tensors):
        parts.append(pattern(map(id, tensors)))
    return tuple(parts), tensors


def pattern(items: Any) -> tuple[int, ...]:
    """Tell which of some items are equal to which, without keeping the items."""
    first: dict[Any, int] = {}
    return tuple([first.setdefault(item, i) for i, item in enumerate(items)])


def _describe(values: Any, parts: list[Any], tensors: list[Tensor], depth: int) -> None:
    """The common containers are opened here, since a key is made on every call."""
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is _Parameter:
            tensors.append(value)
            parts.append(Tensor)
        elif kind is dict and depth < 8:
            # The type of each key counts too, since 1 equals True.
            parts += (kind, tuple(value), tuple(map(type, value)))
            _describe(value.values(), parts, tensors, depth + 1)
        elif (kind is tuple or kind is list) and depth < 8:
            parts += (kind, len(value))
            _describe(value, parts, tensors, depth + 1)
        elif isinstance(value, SCALARS):
            parts.append(frozen(value))
        else:
            leaves, structure = trees.flatten(value)
            tensors += [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            others = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            parts.append(frozen((structure, others)))


def _autocast() -> Hashable:
    on = (device for device in _AUTOCAST_DEVICES if torch.is_autocast_enabled(device))
    return tuple((device, torch.get_autocast_dtype(device)) for device in on)


def default_devices() -> tuple[torch.device | None, ...]:
    """Return the device that each function mode sets, or None if it is of another kind."""
    modes = map(private.function_mode_at, range(private.function_mode_count()))
    return tuple(mode.device if isinstance(mode, DeviceContext) else None for mode in modes)


def difference(old: tuple[Any, ...], new: tuple[Any, ...]) -> str:
    """Say why two keys are not equal."""
    modes = ("grad mode", "inference mode", "the default dtype", "autocast", "the default device")
    for name, before, after in zip(modes, old, new, strict=False):
        if before != after:
            return f"{name} changed"
    for before, after in zip(old, new, strict=False):
        if before != after and all(_is_frozen_leaf(part) for part in (before, after)):
            return "a number or a string among the arguments changed"
    return "the structure of the arguments or a non-tensor argument changed"


def _is_frozen_leaf(part: Any) -> bool:
    return (
        isinstance(part, tuple)
        and len(part) == 2
        and isinstance(part[0], type)
        and issubclass(part[0], SCALARS)
    )
