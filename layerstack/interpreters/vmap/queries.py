"""Telling, from user code, which tensors stand for more than one value."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from layerstack import private
from layerstack.core.aliases import is_promoted
from layerstack.core.wrapper import Wrapper


def is_mapped(x: Any) -> bool:
    """Whether `x` is a tensor with no single value: one for each lane, or none while staged."""
    while not is_promoted(x):
        if not isinstance(x, Wrapper):
            return False
        if not x.outlives_layer:
            return True
        x = x.value
    return True


def is_mapped_number(x: Any) -> bool:
    """Whether torch would read `x` with `item()`, and the lanes may disagree."""
    if not isinstance(x, Tensor) or not is_mapped(x):
        return False
    with private.no_torch_function():
        return x.ndim == 0
