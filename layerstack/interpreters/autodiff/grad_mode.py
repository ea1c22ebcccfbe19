"""What grad mode means to the layers that differentiate in forward mode.

NOTE [Grad mode and tangents]
Torch's forward AD ignores `no_grad`. These layers heed it, so that `jacfwd`, `jacrev` and `hessian`
describe one function. Like a Grad layer, each switches grad mode on for the function, and off again
for the layers below if it was off outside.

Autograd also switches grad mode off by itself, for a backward pass without `create_graph`. If that
pass runs through a Jvp layer's own graph, tangents follow it, as they do in plain forward AD.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.scoped import variable, with_value
from layerstack.core.wrapper import Wrapper

T = TypeVar("T")
_IGNORED: ContextVar[bool] = variable("tangents ignore grad mode", default=False)


def keeps_tangents() -> bool:
    """Tell whether a forward-mode layer differentiates what runs now."""
    return torch.is_grad_enabled() or _IGNORED.get()


def with_grad_mode_ignored(ignored: bool, fn: Callable[[], T]) -> T:
    return with_value(_IGNORED, ignored, fn)


def with_outer_grad_mode(layer: Interpreter, fn: Callable[..., T], /, *args: Any) -> T:
    """Run `fn` for the layers below, with grad mode off if it is on for this layer's sake only."""
    if layer.outer_grad_modes[0] or not torch.is_grad_enabled():
        return fn(*args)
    try:
        private.set_grad_enabled(False)
        return fn(*args)
    finally:
        private.set_grad_enabled(True)


def may_have_tangent(tensor: Tensor) -> bool:
    """Tell whether a running forward-mode layer has wrapped this tensor, at any depth."""
    while isinstance(tensor, Wrapper):
        if any(layer.traits.forward_mode for layer in tuple(tensor.token.seats)):
            return True
        tensor = tensor.value
    return False
