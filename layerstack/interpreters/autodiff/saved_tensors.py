"""Saved-tensor hooks, which torch would apply blindly at every level.

NOTE [Hooks and levels]
What a hook does to a wrapper cuts it off from the graphs of the levels below. So a hook only gets
a value that no level below differentiates. Otherwise that level holds the value anyway, and
the wrapper is kept as it is. A checkpoint's hooks belong to one level, which does the recomputing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Token
from layerstack.core.keys import AUTOGRAD
from layerstack.core.mode_stack import swap_mode
from layerstack.core.modes import Back
from layerstack.core.stack import current_stack, on_floor, top
from layerstack.core.wrapper import Wrapper
from layerstack.errors import TransformError
from layerstack.interpreters.autodiff.dual_level import floor_has_tangents
from layerstack.interpreters.vmap.batched_tensor import BatchedTensor
from layerstack.private import (
    Hooks,
    pop_saved_tensors_hooks,
    push_saved_tensors_hooks,
    saved_tensors_hooks,
)

T = TypeVar("T")
# What is stored in place of a tensor: a way to get it back.
Packed = Callable[[], Tensor]
HOOKED = "it sets hooks on saved tensors"


def with_hooks(hooks: Hooks, fn: Callable[[], T]) -> T:
    before = saved_tensors_hooks()
    try:
        push_saved_tensors_hooks(*hooks)
        return fn()
    finally:
        if saved_tensors_hooks() != before:
            pop_saved_tensors_hooks()


def has_users_hooks() -> bool:
    """Whether hooks other than a checkpoint's are on top."""
    return (hooks := saved_tensors_hooks()) is not None and hooks[1] is not _unpack


def with_level_hooks(fn: Callable[[], T]) -> T:
    """Run `fn`, which lets a layer's autograd save tensors, with any hooks made fit for that."""
    hooks = saved_tensors_hooks()
    if hooks is None or hooks[1] is _unpack:
        return fn()
    if getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint":
        return with_hooks(for_level(hooks, None), fn)  # It began outside every transform.
    return with_hooks((functools.partial(_pack_value, hooks), _unpack), fn)


def for_level(hooks: Hooks, token: Token | None) -> Hooks:
    """Confine hooks to the tensors that one layer saves, or with None the floor."""
    pack, unpack = hooks

    @functools.wraps(pack)
    def pack_own(tensor: Tensor) -> Packed:
        if not isinstance(tensor, Wrapper):
            return functools.partial(unpack, pack(tensor)) if token is None else keep(tensor)
        if tensor.token is not token:
            return keep(tensor)
        # A copy that does not require grad, so that the hook has no reason to detach it.
        with private.no_torch_function():
            return functools.partial(unpack, pack(tensor.shallow_copy()))

    return pack_own, _unpack


def _unpack(packed: Packed) -> Tensor:
    return packed()


def keep(tensor: Tensor) -> Packed:
    """Save a tensor as autograd does with no hooks, which includes noticing a write to it."""
    with private.no_torch_function():
        # Shares the tensor's count of writes but not its node, which would make a cycle.
        alias = Tensor.detach(tensor) if not isinstance(tensor, Wrapper) else _alias(tensor)
        version = private.version_of(alias)

    def restore() -> Tensor:
        with private.no_torch_function():
            if private.version_of(alias) != version:
                raise TransformError(
                    "The backward pass cannot use a tensor that it saved.",
                    f"That tensor, of shape {tuple(alias.shape)}, has been modified by an inplace "
                    "operation since.",
                    "Write a clone of it, or compute the new value out of place.",
                )
        return alias

    return restore


def _alias(wrapper: Wrapper) -> Tensor:
    """Autograd's own `detach`, with a shallow copy in place of the op that it would send down."""
    layer = top()
    assert layer is not None
    back = Back(layer, lambda *_: wrapper.shallow_copy())
    keys = layer.saved_keys.owning(AUTOGRAD).own
    alias: Tensor = swap_mode(back, lambda: keys, lambda: torch.ops.aten.detach.default(wrapper))
    return alias


def _pack_value(hooks: Hooks, tensor: Tensor) -> Packed:
    """Give a user's hook the plain tensor inside a wrapper."""
    pack, unpack = hooks
    if not isinstance(tensor, Wrapper):
        return functools.partial(unpack, pack(tensor))
    with private.no_torch_function():
        rewrap = tensor.rewrapper()
        plain, rewrap_lanes = without_lanes(tensor.value)
        is_differentiated = plain.requires_grad or floor_has_tangents(plain)
        for layer in (each for each in current_stack() if each.traits.traces):
            layer.handlers.stop_recording(layer, HOOKED)
        is_followed = any(x.traits.follows_ops and not x.traits.traces for x in current_stack())
        if isinstance(plain, Wrapper) or is_differentiated or is_followed:
            return keep(tensor)
    packed = on_floor(lambda: pack(plain))

    def restore() -> Tensor:
        value: Tensor = on_floor(lambda: unpack(packed))
        with private.no_torch_function():
            return rewrap(rewrap_lanes(value))

    return restore


def without_lanes(tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Take the outer vmaps' wrappers off a tensor, and return how to put them on again."""
    if not isinstance(tensor, BatchedTensor):
        return tensor, lambda value: value
    rewrap = tensor.rewrapper()
    plain, rewrap_inner = without_lanes(tensor.value)
    return plain, lambda value: rewrap(rewrap_inner(value))
