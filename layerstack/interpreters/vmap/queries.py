"""Telling, from user code, which tensors stand for more than one value, and which share memory."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from layerstack import private
from layerstack.core.wrapper import Wrapper
from layerstack.interpreters.functionalize.functional_tensor import FunctionalTensor, storage_of
from layerstack.interpreters.vmap.fresh import is_promoted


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


def memory_of(tensor: Tensor) -> int:
    """Return a number that two tensors share exactly when they are views of one another."""
    with private.no_torch_function():
        core = _core_of(tensor)
        if is_promoted(core):  # Any op finds the stand-in.
            core = _core_of(tensor.detach())
        return storage_of(core)


def _core_of(tensor: Tensor) -> Tensor:
    while isinstance(tensor, Wrapper) and not isinstance(tensor, FunctionalTensor):
        if is_promoted(tensor):
            break
        tensor = tensor.value
    return tensor
