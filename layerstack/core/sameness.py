"""Whether one value can stand for another. Unlike with `==`, NaN can, and -0.0 cannot for 0.0."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def same_elements(one: Tensor, other: Tensor) -> Tensor:
    """Compare two tensors element by element."""
    if one.is_complex() and other.is_complex():
        return same_elements(one.real, other.real) & same_elements(one.imag, other.imag)
    if not (one.is_floating_point() and other.is_floating_point()):
        return one == other
    if one.itemsize == 1:  # `signbit` has no kernel for float8.
        one, other = one.float(), other.float()
    return ((one == other) & (one.signbit() == other.signbit())) | (one.isnan() & other.isnan())


def is_same(one: Any, other: Any) -> bool:
    """Compare two Python values."""
    if type(one) is type(other) and isinstance(one, float | complex):
        return repr(one) == repr(other)
    return one is other or bool(one == other)
