"""`forward_ad.unpack_dual` inside a transform. See NOTE [Whose graph].

`make_dual` is an op like any other, but the tangent is read off the tensor.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from layerstack import private
from layerstack.core.modes import Rewrites
from layerstack.core.stack import current_stack, run_on
from layerstack.errors import UnsupportedError
from layerstack.ordinary.autograd.levels import (
    handling_layer,
    refuse_payloads,
    value_of,
    wrapper_of,
)


def _unpack_dual(func: Any, tensor: Tensor, level: int) -> Any:
    layer = handling_layer()
    if layer is None or layer.traits.uses_forward_ad:
        return func(tensor, level)
    refuse_payloads(layer, "unpack_dual", [tensor])
    wrapper, value = wrapper_of(layer, tensor), value_of(layer, tensor)
    if layer.traits.has_graph:
        primal, tangent = func(tensor, level)
        # Any tangent further down would be a jvp's, which is none of the function's business.
        if tangent is not None or any(each.traits.uses_forward_ad for each in current_stack()):
            return primal, tangent
    pair = run_on(layer.below, lambda: _unpack_dual(func, value, level))
    if wrapper is None:
        return pair
    if layer.traits.has_graph and pair[1] is None:
        return primal, None
    if layer.traits.has_graph:
        raise UnsupportedError(
            "grad cannot unpack this dual tensor.",
            "Its tangent comes from outside the function, so grad has not recorded it.",
            "Call make_dual inside the function, or use layerstack.jvp.",
        )
    with private.no_torch_function():
        return tuple(None if part is None else wrapper.like(part) for part in pair)


REWRITES: Rewrites = {private.unpack_dual: _unpack_dual}
