"""Telling whether one value can stand in for another.

`==` cannot tell: it has 1 equal to 1.0, and 0.0 to -0.0, and NaN unequal to itself.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from layerstack import private
from layerstack.core.records import record_attributes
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


def frozen(value: Any, otherwise: Callable[[Any], Hashable] = Same) -> Hashable:
    """Return a snapshot that equals another only if no program could tell the values apart.

    `otherwise` gives what stands for an object of a class that is not known here.
    """
    kind: Any = type(value)
    if isinstance(value, float | complex | range):
        return kind, repr(value)
    if isinstance(value, SCALARS):
        return kind, value
    if isinstance(value, SYMBOLIC):  # To compare two would be to assume the outcome.
        return kind, private.expression_of(value)
    if isinstance(value, set | frozenset):
        return kind, frozenset(frozen(x, otherwise) for x in value)
    if (parts := _parts_of(value)) is not None:
        # A dataclass may be made by a function, and would keep that function's variables alive.
        label = Same(kind) if dataclasses.is_dataclass(kind) else kind
        return label, *[frozen(x, otherwise) for x in parts]
    if is_array(value):
        return kind, value.dtype, value.shape, digest(value.tobytes())
    if isinstance(value, MethodType):
        return Same(value.__func__), Same(value.__self__)
    if isinstance(value, Tensor):
        return Same(value)
    # An object with attributes may equal another, and still hold other numbers or tensors.
    has_attributes = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    is_plain = isinstance(value, Hashable) and not has_attributes
    return (kind, value, repr(value)) if is_plain else otherwise(value)


def _parts_of(value: Any) -> Iterable[Any] | None:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if dataclasses.is_dataclass(type(value)) and not isinstance(value, nn.Module):
        return record_attributes(value).items()
    return None


def is_same(one: Any, other: Any) -> bool:
    """Compare two Python values. The `==` of a class that `frozen` does not know is trusted."""

    def by_equality(value: Any) -> Any:
        return type(value), value

    return one is other or bool(frozen(one, by_equality) == frozen(other, by_equality))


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
