"""A tensor's autograd state: `requires_grad`, `grad`, `grad_fn` and their kin.

Each rewrite handles the top layer, and makes the same call again under the next.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.aliases import annotate, is_promoted, notes_of
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import Rewrites
from layerstack.core.stack import run_on
from layerstack.core.wrapper import Wrapper, is_recorded, owns, value_in, without_dead_wrappers
from layerstack.errors import SharedWriteError, UnsupportedError
from layerstack.functions.context import is_shown_as_differentiated
from layerstack.interpreters.autodiff.jvp import carries_tangent
from layerstack.interpreters.autodiff.late_leaves import make_late_leaf
from layerstack.interpreters.autodiff.tracked import TrackedTensor, lift
from layerstack.interpreters.vmap.state import vmap_state
from layerstack.interpreters.vmap.summed_grads import SumOverLanes
from layerstack.ordinary.autograd.levels import (
    alias_below,
    give_value,
    handling_layer,
    lay_out_like,
    lifted,
    value_of,
    wrapper_of,
)

_NATIVE: Any = private.native_tensor


def holds_state(wrapper: TrackedTensor | None) -> bool:
    """Whether a captured tensor came to require grad, or was written, inside the transform.

    Its `.grad` and hooks then live on this wrapper.
    """
    if wrapper is None:
        return False
    with private.no_torch_function():
        return wrapper.requires_grad and not (wrapper.is_leaf and wrapper.value.requires_grad)


def state_holder(layer: Interpreter, tensor: Tensor) -> Tensor | None:
    """Return the wrapper on which a Grad or Jvp layer records a tensor, if it does."""
    if not owns(layer, tensor):
        return wrapper if holds_state(wrapper := lifted(layer, tensor)) else None
    with private.no_torch_function():
        return tensor if tensor.requires_grad else None


def _read(func: Any, tensor: Tensor) -> Any:
    """Read a flag in the nearest graph that records the tensor."""
    layer = handling_layer()
    while layer is not None and layer.level:
        if layer.traits.has_graph and (holder := state_holder(layer, tensor)) is not None:
            return func(holder)
        if layer.below.traits.ignores_cuts:  # From there down, a detached tensor has a history.
            break
        if is_promoted(tensor) and layer.traits.has_lanes:
            if notes_of(tensor).is_function_input:  # Its stand-in does not have its flag.
                break
            return run_on(layer, lambda: _read_stand_in(func, tensor))  # noqa: B023
        if isinstance(tensor, Wrapper) and tensor.token is layer.token:
            if notes_of(tensor).is_function_input:  # Its flag says what the layers above need.
                break
            tensor = tensor.value
        layer = layer.below
    return func(tensor)


def _read_requires_grad(func: Any, tensor: Tensor) -> bool:
    return _has_tangent(tensor) or bool(_read(func, tensor)) or is_shown_as_differentiated(tensor)


def _has_tangent(tensor: Tensor) -> bool:
    """Tell whether any layer carries a tangent for a tensor. See NOTE [Asking makes it true]."""
    layer, is_nearest_graph = handling_layer(), True
    while layer is not None and layer.order and not layer.traits.ignores_cuts:
        if layer.traits.uses_forward_ad:
            wrapper: Any = tensor if owns(layer, tensor) else lifted(layer, tensor)
            if wrapper is not None and carries_tangent(layer, wrapper):
                if is_nearest_graph:  # The one that plain autograd would use.
                    make_late_leaf(wrapper)
                return True
        elif layer.traits.forward_mode and owns(layer, tensor):
            return True
        if layer.traits.has_lanes and is_promoted(tensor):
            tensor = run_on(layer, functools.partial(value_of, layer, tensor))
        else:
            tensor = value_in(layer.token, tensor)
        layer, is_nearest_graph = layer.below, is_nearest_graph and not layer.traits.has_graph
    return False


def _read_stand_in(func: Any, tensor: Tensor) -> Any:
    layer: Any = handling_layer()
    value = value_of(layer, tensor)
    return run_on(layer.below, lambda: func(value))


def _require_grad(func: Any, tensor: Tensor, requires_grad: bool = True) -> Tensor:
    layer = handling_layer()
    if layer is None or (layer.traits.has_graph and owns(layer, tensor)):
        tensor.requires_grad_(requires_grad)
        if isinstance(tensor, TrackedTensor):  # From here on it is a leaf like any other.
            tensor.is_late_leaf = tensor.has_unrecorded_uses = False
    elif layer.traits.has_graph:
        _require_grad_of_outside(layer, without_dead_wrappers(tensor), requires_grad)
    else:
        _require_grad_of_value(layer, tensor, requires_grad)
    return tensor


def _require_grad_of_outside(layer: Interpreter, tensor: Tensor, flag: bool) -> None:
    """Set the flag of a captured tensor. True is set on its wrapper only, to save a graph."""
    with private.no_torch_function():
        wrapper = lift(layer.token, tensor)
        wrapper.requires_grad_(flag)
        freezes = not flag and tensor.requires_grad
    if freezes or (flag and notes_of(wrapper).was_frozen):
        annotate(wrapper).was_frozen = True
        run_on(layer.below, lambda: tensor.requires_grad_(flag))


def _require_grad_of_value(layer: Interpreter, tensor: Tensor, flag: bool) -> None:
    # A tensor that is recorded already may have been used, and must stay where it is in the graph.
    wrapper = wrapper_of(layer, tensor, separate=flag and not is_recorded(tensor))
    value = value_of(layer, tensor)
    if wrapper is not None and layer.traits.has_lanes:
        if flag and not run_on(layer.below, lambda: _read(_NATIVE.requires_grad.__get__, value)):
            # The value may be the caller's whole batch, which a loop would leave alone.
            value = alias_below(layer, value)
            give_value(wrapper, value)
        if wrapper is not tensor:  # A layer that starts later asks the promoted tensor itself.
            with private.no_torch_function():
                if tensor.is_leaf:
                    tensor.requires_grad_(flag)
    run_on(layer.below, lambda: value.requires_grad_(flag))


def _assign_requires_grad(func: Any, tensor: Tensor, flag: bool) -> None:
    if not isinstance(flag, bool) or not _read(_NATIVE.is_leaf.__get__, tensor):
        raise RuntimeError("you can only change requires_grad flags of leaf variables, to a bool")
    _require_grad(func, tensor, flag)


def make_leaf(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a factory, whose `requires_grad=True` torch would set with no call to be seen."""
    if not kwargs.get("requires_grad"):
        return func(*args, **kwargs)
    del kwargs["requires_grad"]
    return _require_grad(None, func(*args, **kwargs))


def _read_grad(func: Any, tensor: Tensor) -> Any:
    layer = handling_layer()
    if layer is None:
        return func(tensor)
    if layer.traits.has_graph:
        holder = state_holder(layer, tensor)
        if holder is not None or (owns(layer, tensor) and func(tensor) is not None):
            return func(tensor if holder is None else holder)
        if notes_of(lifted(layer, tensor)).lost_graph:
            raise UnsupportedError(
                f"{layer.name} cannot read this .grad.",
                "backward(create_graph=True) left it on a tensor from outside the function, where "
                "it cannot be differentiated.",
                "Use torch.autograd.grad(loss, tensors, create_graph=True).",
            )
    wrapper, value = wrapper_of(layer, tensor), value_of(layer, tensor)
    grad = run_on(layer.below, lambda: value.grad)
    if grad is None or isinstance(grad, SumOverLanes):
        return grad
    if wrapper is not None and not layer.traits.follows_ops:
        with private.no_torch_function():
            return wrapper.like(grad)
    if layer.traits.has_lanes and id(tensor) in vmap_state(layer).summed_leaves:
        return SumOverLanes.of(grad)
    return grad


def _assign_grad(func: Any, tensor: Tensor, grad: Tensor | None) -> None:
    layer = handling_layer()
    if layer is None:
        func(tensor, grad)
        return
    if layer.traits.has_graph and (owns(layer, tensor) or holds_state(lifted(layer, tensor))):
        with private.no_torch_function():
            func(lift(layer.token, tensor), None if grad is None else lift(layer.token, grad))
        return
    wrapper = wrapper_of(layer, tensor, separate=grad is not None)
    value = value_of(layer, tensor)
    if grad is not None and wrapper is not None:
        grad = lay_out_like(
            layer, wrapper, grad.clone() if wrapper_of(layer, grad) is None else grad
        )
    elif grad is not None and layer.traits.has_lanes and wrapper_of(layer, grad) is not None:
        raise SharedWriteError(
            "vmap cannot assign this .grad.",
            "The tensor is shared by all examples, but the gradient differs between them.",
            "Return the gradient, or make the tensor inside the function.",
        )
    elif grad is not None:
        grad = value_of(layer, grad)
    run_on(layer.below, lambda: setattr(value, "grad", grad))


_FACTORIES = ("empty", "zeros", "ones", "rand", "randn", "randint")
REWRITES: Rewrites = {
    **{getattr(torch, name + like): make_leaf for name in _FACTORIES for like in ("", "_like")},
    **dict.fromkeys((torch.arange, torch.eye, torch.normal, torch.randperm), make_leaf),
    **dict.fromkeys((Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones), make_leaf),
    **{getattr(_NATIVE, name).__get__: _read for name in ("is_leaf", "retains_grad", "output_nr")},
    _NATIVE.requires_grad.__get__: _read_requires_grad,
    _NATIVE.requires_grad.__set__: _assign_requires_grad,
    _NATIVE.grad.__get__: _read_grad,
    _NATIVE.grad.__set__: _assign_grad,
    Tensor.requires_grad_: _require_grad,
}
