"""Tensor hooks inside a transform.

A hook goes on every graph that records the tensor, so it runs in each backward pass that crosses
it. A layer that keeps no graph is seated again around the hook, which then sees one example.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter, TransformType
from layerstack.core.modes import REWRITES
from layerstack.core.stack import seat
from layerstack.core.wrapper import Wrapper, is_recorded, owns
from layerstack.errors import TransformError, UnsupportedError
from layerstack.interpreters.autodiff.tracked import lift
from layerstack.interpreters.plain_autograd.flags import holds_state, state_holder
from layerstack.interpreters.plain_autograd.levels import (
    below,
    handling_layer,
    has_graph,
    lay_out_like,
    lifted,
    value_of,
    with_rewrites,
    wrapper_of,
)

Hook = Callable[[Any], Any]


class Handles:
    """Removes a hook from all the graphs that it is on, as torch's own handle does from one."""

    def __init__(self, handles: list[Any]) -> None:
        self._handles = handles

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> Handles:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def _register_hook(func: Any, tensor: Tensor, hook: Hook) -> Any:
    if handling_layer() is None:
        return func(tensor, hook)
    if not with_rewrites(lambda: tensor.requires_grad):
        raise TransformError(
            "Autograd cannot register a hook on a tensor that doesn't require gradient.",
            "No backward pass would ever call it.",
            "Check tensor.requires_grad first.",
        )
    return Handles(_register(tensor, hook))


def _register(tensor: Tensor, hook: Hook) -> list[Any]:
    layer = handling_layer()
    if layer is None:
        return [tensor.register_hook(hook)] if tensor.requires_grad else []
    if not has_graph(layer):
        wrapper = wrapper_of(layer, tensor, separate=is_recorded(tensor))
        value = value_of(layer, tensor)
        return below(layer, lambda: _register(value, _reseating(layer, wrapper, hook)))
    if not owns(layer, tensor) and not holds_state(lifted(layer, tensor)):
        return below(layer, lambda: _register(tensor, hook))
    wrapper = lift(layer.token, tensor)
    handles = _on_graph(wrapper, hook)
    with private.no_torch_function():
        is_input = wrapper.requires_grad and wrapper.is_leaf
    # The value of an input is the caller's own tensor, which would keep the hook for good.
    return handles if is_input else handles + below(layer, lambda: _register(wrapper.value, hook))


def _on_graph(tensor: Tensor, hook: Hook) -> list[Any]:
    with private.no_torch_function():
        if not tensor.requires_grad:
            return []
        return [tensor.register_hook(lambda grad: with_rewrites(lambda: hook(grad)))]


def _reseating(layer: Interpreter, wrapper: Wrapper | None, hook: Hook) -> Hook:
    if wrapper is None or layer.key is TransformType.CUSTOM:
        return hook
    # The hook will live on the wrapper's value, and so may refer only to a copy without history.
    blank = wrapper.value.detach()
    with private.no_torch_function():
        model, unseated = wrapper.like(blank), layer.with_meta(layer.meta)

    def body(seated: Interpreter, grad: Tensor | None) -> Tensor | None:
        with private.no_torch_function():
            wrapped = None if grad is None else model.like(grad)
        result = hook(wrapped)
        return None if result is None else lay_out_like(seated, model, result)

    return lambda grad: seat(unseated, lambda seated: body(seated, grad))


class BatchedNode:
    """The `grad_fn` of a mapped tensor: that of its value, which has no place for a lane's hook."""

    def __init__(self, node: Any) -> None:
        self._node = node

    def __getattr__(self, name: str) -> Any:
        if name in ("register_hook", "register_prehook"):
            raise UnsupportedError(
                f"vmap cannot register a hook on {self._node.name()}.",
                "The node belongs to the op that ran for all examples, in place of the user's.",
                "Use tensor.register_hook or module.register_full_backward_hook.",
            )
        return getattr(self._node, name)

    def __repr__(self) -> str:
        return repr(self._node)


def _grad_fn(func: Any, tensor: Tensor) -> Any:
    layer = handling_layer()
    if layer is None:
        return func(tensor)
    if has_graph(layer) and (holder := state_holder(layer, tensor)) is not None:
        return func(holder)
    value = value_of(layer, tensor)
    node = below(layer, lambda: value.grad_fn)
    is_batched = layer.key is TransformType.VMAP and value is not tensor
    return BatchedNode(node) if is_batched and node is not None else node


def _register_accumulate_hook(func: Any, tensor: Tensor, hook: Hook) -> Any:
    layer = handling_layer()
    if layer is not None and not has_graph(layer):
        if wrapper_of(layer, tensor, separate=True) is not None:
            raise UnsupportedError(
                f"{layer.key.value} cannot run register_post_accumulate_grad_hook on its tensors.",
                "The hook would be handed the leaf of the layer below.",
                "Use register_hook, or read .grad after backward().",
            )
        return below(layer, lambda: tensor.register_post_accumulate_grad_hook(hook))
    return func(tensor, hook)


REWRITES[private.native_tensor.grad_fn.__get__] = _grad_fn
REWRITES[Tensor.register_hook] = _register_hook
REWRITES[Tensor.register_post_accumulate_grad_hook] = _register_accumulate_hook
