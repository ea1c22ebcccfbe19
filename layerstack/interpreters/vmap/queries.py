"""Telling, from user code, which tensors stand for more than one value, and reading those."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from layerstack import private
from layerstack.core.aliases import is_promoted
from layerstack.core.stack import run_on, top
from layerstack.core.wrapper import Wrapper, read, without_dead_wrappers
from layerstack.interpreters.vmap.state import lanes_of, meta_of
from layerstack.rules.batched import lanes_first

T = TypeVar("T")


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


def read_lanes(tensor: Tensor, reader: Callable[[Tensor], T]) -> T:
    """Call `reader`, outside all layers, on a plain tensor with a leading dim for each vmap."""
    tensor, layer = without_dead_wrappers(tensor), top()
    if layer is None:
        return read(tensor, "find_lane", reader)
    if layer.traits.has_lanes:
        lanes, size = lanes_of(layer, tensor), meta_of(layer).batch_size
        return run_on(layer.below, lambda: read_lanes(lanes_first(lanes, size), reader))
    return run_on(layer.below, lambda: read_lanes(layer.unwrap_for_read(tensor), reader))
