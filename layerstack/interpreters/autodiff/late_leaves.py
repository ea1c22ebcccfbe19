"""Tensors with a tangent that have been asked whether they require grad.

NOTE [Asking makes it true]
Libraries take `requires_grad == False` to mean a constant, so a tensor with a tangent must say
True. Code that hears this may go on to call plain autograd, or skip its own `requires_grad_()`. A
Jvp layer that recorded every tensor for that would need the memory of reverse mode. So a tensor
becomes a leaf of the layer's graph only when it is asked.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import with_own_keys
from layerstack.core.ops import Args, Kwargs, Op
from layerstack.core.stack import with_grad_modes
from layerstack.errors import UnsupportedError
from layerstack.interpreters.autodiff.tracked import TrackedTensor


def make_late_leaf(wrapper: TrackedTensor) -> None:
    with private.no_torch_function():
        if not wrapper.requires_grad:
            wrapper.requires_grad = wrapper.is_late_leaf = True
            wrapper.has_unrecorded_uses = wrapper.is_used


def give_node(layer: Interpreter, wrapper: TrackedTensor) -> None:
    """From user code, give a tensor that was computed from the primals a `grad_fn` to show."""
    if not wrapper.is_primal:
        make_late_leaf(wrapper)
        if wrapper.is_late_leaf:
            layer.run_as_handler(_ensure_node, layer, wrapper)


def allow_writes(layer: Interpreter, targets: Sequence[Tensor]) -> None:
    """From inside a handler, give each late leaf a node, since autograd lets no leaf be written."""
    for target in targets:
        if not isinstance(target, TrackedTensor) or target.token is not layer.token:
            continue
        base = private.base_of(target)
        for wrapper in (base, target):
            if isinstance(wrapper, TrackedTensor) and wrapper.is_late_leaf:
                wrapper.is_late_leaf = False
                _ensure_node(layer, wrapper)
        if base is not None and base.requires_grad:
            _current_node(layer, target)


def _current_node(layer: Interpreter, wrapper: Tensor) -> Any:
    """Reading it connects a view to a base that has got a node since the view was taken."""
    return with_own_keys(layer, layer.handlers.send_to_next, getattr, (wrapper, "grad_fn"), {})


def _ensure_node(layer: Interpreter, wrapper: TrackedTensor) -> None:
    """Make a leaf the copy of a new one. Only autograd sees that: its value and tangent stay."""
    if _current_node(layer, wrapper) is not None:
        return
    source = wrapper.shallow_copy()
    source.requires_grad, wrapper.requires_grad = True, False

    def skip(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        return args[0] if op.writes else layer.handlers.send_to_next(layer, op, args, kwargs)

    copy = torch.ops.aten.copy_.default
    with_grad_modes(True, False, lambda: with_own_keys(layer, skip, copy, (wrapper, source), {}))


def check_recorded(outputs: Sequence[TrackedTensor], inputs: Sequence[TrackedTensor]) -> None:
    """Refuse a backward pass that would miss what was computed before a tensor was asked."""
    if any(y.is_late_leaf for y in outputs) or any(x.has_unrecorded_uses for x in inputs):
        raise UnsupportedError(
            "Plain autograd under jvp cannot run this backward pass.",
            "One of its tensors requires grad only because it has a tangent, and what was computed "
            "from it was not recorded.",
            "Call requires_grad_() on the inputs before using them, whatever their flag says.",
        )
