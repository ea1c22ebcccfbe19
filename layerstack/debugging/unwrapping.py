"""Looking under a transformed tensor, at its wrappers and at its lanes."""

from __future__ import annotations

from torch import Tensor

from layerstack import private
from layerstack.core.placeholder import real_tensor
from layerstack.core.requests import interrupt
from layerstack.core.stack import current_stack
from layerstack.core.wrapper import Wrapper, innermost
from layerstack.interpreters.functionalize.functional_tensor import FunctionalTensor
from layerstack.interpreters.vmap.batched_tensor import BatchedTensor
from layerstack.interpreters.vmap.queries import read_lanes
from layerstack.interpreters.vmap.state import meta_of


def debug_unwrap(tensor: Tensor, *, recurse: bool = True) -> Tensor:
    """Return the tensor beneath the wrappers, or beneath the outermost one, for a debugger to show.

    Under vmap it holds all the examples. The transforms do not follow what is computed from it.
    """
    interrupt("it calls debug_unwrap")
    tensor = real_tensor(tensor)
    if recurse:
        return innermost(tensor)
    return tensor.value if isinstance(tensor, Wrapper) else tensor


def find_lane(mask: Tensor) -> tuple[int, ...] | None:
    """Return the index of the first true element of `mask` in any lane, or None if there is none.

    It starts with one entry for each enclosing vmap, outermost first. This reads the values.
    """
    return read_lanes(mask, _first_true)


def _first_true(mask: Tensor) -> tuple[int, ...] | None:
    return tuple(mask.nonzero()[0].tolist()) if mask.any() else None


def lane_counts() -> list[int]:
    """List the sizes of the enclosing vmaps, outermost first."""
    return [meta_of(each).batch_size for each in current_stack() if each.traits.has_lanes]


def lane_dims(tensor: Tensor) -> tuple[int, ...]:
    """Return the dims of `debug_unwrap(tensor)` along which lanes lie, outermost vmap first."""
    interrupt("it calls lane_dims")
    return physical_layout(real_tensor(tensor))[1]


def physical_layout(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Return a plain tensor of the physical shape, and its lane dims. No op runs."""
    dims: tuple[int, ...] = ()
    while isinstance(tensor, Wrapper):
        if isinstance(tensor, BatchedTensor):
            new = tensor.lanes.dim
            dims = (new, *(dim + (dim >= new) for dim in dims))
        if isinstance(tensor, FunctionalTensor):  # Reading `value` would run pending ops.
            tensor = private.from_functional(tensor.native)
        else:
            tensor = tensor.value
    return tensor, dims
