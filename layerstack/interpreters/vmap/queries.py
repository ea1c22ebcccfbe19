"""Telling, from user code, which tensors stand for more than one value, and reading those."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from layerstack import private
from layerstack.core.aliases import is_promoted
from layerstack.core.interpreter import RandomnessType
from layerstack.core.ops import map_tensors
from layerstack.core.ragged import Ragged
from layerstack.core.stack import current_stack, run_on, top
from layerstack.core.wrapper import Wrapper, read, without_dead_wrappers
from layerstack.interpreters.vmap.batched_tensor import batch
from layerstack.interpreters.vmap.state import lanes_of, meta_of
from layerstack.rules.batched import Batched, lanes_first

T = TypeVar("T")


def is_mapped(x: Any) -> bool:
    """Whether `x` is a tensor with no single value: one for each lane, or none while staged."""
    while not is_promoted(x):
        if not isinstance(x, Wrapper):
            return type(x) is Ragged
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


def has_lanes() -> bool:
    """Whether a vmap is running."""
    return any(layer.traits.has_lanes for layer in current_stack())


def lanes_draw_alike() -> bool:
    """Whether a running vmap has its lanes draw the same random numbers."""
    vmaps = (layer for layer in current_stack() if layer.traits.has_lanes)
    return any(meta_of(layer).randomness is RandomnessType.SAME for layer in vmaps)


def across_lanes(tensor: Tensor, fn: Callable[[Tensor], T]) -> T:
    """Call `fn`, as code outside the outermost vmap, on the tensor with a leading dim for each."""
    tensor, layer = without_dead_wrappers(tensor), top()
    if layer is None or not has_lanes():
        return fn(tensor)
    if layer.traits.has_lanes:
        lanes, size = lanes_of(layer, tensor), meta_of(layer).batch_size
        return run_on(layer.below, lambda: across_lanes(lanes_first(lanes, size), fn))
    return run_on(layer.below, lambda: across_lanes(layer.unwrap_for_read(tensor), fn))


def on_all_lanes(tensor: Tensor, fn: Callable[[Tensor], Any]) -> Any:
    """Like `across_lanes`, for the vmaps that map the tensor. The results' tensors have lanes too.

    They are constants to all other layers.
    """
    tensor, layer = without_dead_wrappers(tensor), top()
    if layer is None or not has_lanes():
        return fn(tensor)
    if not layer.traits.has_lanes:
        return run_on(layer.below, lambda: on_all_lanes(layer.unwrap_for_read(tensor), fn))
    lanes = lanes_of(layer, tensor)
    if not isinstance(lanes, Batched):
        return run_on(layer.below, lambda: on_all_lanes(lanes, fn))
    results = run_on(layer.below, lambda: on_all_lanes(lanes.at(0), fn))
    with private.no_torch_function():
        return map_tensors(lambda value: batch(Batched(value), layer.token), results)


def read_lanes(tensor: Tensor, reader: Callable[[Tensor], T]) -> T:
    """Call `reader`, outside all layers, on a plain tensor with a leading dim for each vmap."""
    return across_lanes(tensor, lambda lanes: read(lanes, "find_lane", reader))
