"""Telling whether one value can stand in for another.

`==` cannot tell: it has 1 equal to 1.0, and 0.0 to -0.0, and NaN unequal to itself.
"""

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
from layerstack.core.shape_dtype import SYMBOLIC

SCALARS = (
    *(bool, int, float, complex, str, bytes, type(None), type(...), range, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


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
    if isinstance(value, float | complex | range):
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
    if isinstance(value, SYMBOLIC):  # To compare two would be to assume the outcome.
        return kind, private.expression_of(value)
    if is_array(value):
        return kind, value.dtype, value.shape, digest(value.tobytes())
    if dataclasses.is_dataclass(kind) and not isinstance(value, nn.Module):
        fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        return Same(kind), frozen({**fields, **getattr(value, "__dict__", {})})
    if isinstance(value, MethodType):
        return Same(value.__func__), Same(value.__self__)
    # An object with attributes may equal another, and still hold other numbers or tensors.
    if isinstance(value, Hashable) and not any(
        hasattr(value, x) for x in ("__dict__", "__slots__")
    ):
        return kind, value, repr(value)
    return Same(value)


def is_same(one: Any, other: Any) -> bool:
    """Compare two Python values that are both at hand. A class's own `==` is trusted."""
    if isinstance(one, SCALARS) and isinstance(other, SCALARS):
        return frozen(one) == frozen(other)
    return one is other or bool(one == other)


def same_elements(one: Tensor, other: Tensor) -> Tensor:
    """Compare two tensors element by element."""
    if one.is_complex() and other.is_complex():
        return same_elements(one.real, other.real) & same_elements(one.imag, other.imag)
    if not (one.is_floating_point() and other.is_floating_point()):
        return one == other
    if one.itemsize == 1:  # `signbit` has no kernel for float8.
        one, other = one.float(), other.float()
    return ((one == other) & (one.signbit() == other.signbit())) | (one.isnan() & other.isnan())


def have_same_values(one: Tensor, other: Tensor) -> bool:
    return bool(same_elements(one, other).all())


def have_same_bits(one: Tensor, other: Tensor) -> bool:
    """Compare plain tensors of one dtype, in one pass. It tells two kinds of NaN apart too."""
    return torch.equal(_bits_of(one), _bits_of(other))


def _bits_of(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[real.itemsize])
