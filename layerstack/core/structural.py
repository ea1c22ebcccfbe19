"""Marking the constants whose zeros stand for "no dependence": zero tangents and Jacobian bases.

`jit` may drop a product with such a zero. With any other, `0 * inf` must stay NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from layerstack.core.scoped import variable, with_value

T = TypeVar("T")
# The recorder notes this for each call.
IS_STRUCTURAL = variable("is_structural", default=False)


def structural(make: Callable[..., T], *args: Any) -> T:
    return with_value(IS_STRUCTURAL, True, make, *args)
