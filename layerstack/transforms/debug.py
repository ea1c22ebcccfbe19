"""Looking under a transformed tensor."""

from __future__ import annotations

from torch import Tensor

from layerstack.core.wrapper import Wrapper, innermost


def debug_unwrap(tensor: Tensor, *, recurse: bool = True) -> Tensor:
    """Return the tensor beneath the wrappers, or beneath the outermost one, for a debugger to show.

    Under vmap it holds all the examples. The transforms do not follow what is computed from it.
    """
    if recurse:
        return innermost(tensor)
    return tensor.value if isinstance(tensor, Wrapper) else tensor
