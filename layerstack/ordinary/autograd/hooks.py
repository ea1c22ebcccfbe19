"""Tensor hooks inside a transform.

A hook goes on every graph that records the tensor, so it runs in each backward pass that crosses
it. A layer that keeps no graph is seated again around the hook, which then sees one example.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.aliases import annotate, notes_of
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import Rewrites
from layerstack.core.stack import current_stack, run_on, seat, with_grad_modes
from layerstack.core.wrapper import Wrapper, innermost, is_recorded, owns, storage_of
from layerstack.errors import TransformError, UnsupportedError
from layerstack.interpreters.autodiff.jvp import carries_tangent
from layerstack.interpreters.autodiff.late_leaves import give_node
from layerstack.interpreters.autodiff.tracked import autograd_state, lift
from layerstack.interpreters.vmap.batched_tensor import BatchedTensor
from layerstack.interpreters.vmap.lane_hooks import Hook, LaneHook, chosen_lane, only_lane, vmaps_of
from layerstack.ordinary.autograd.flags import holds_state, state_holder
from layerstack.ordinary.autograd.levels import (
    give_value,
    handling_layer,
    lay_out_like,
    lifted,
    value_of,
    wrapper_of,
)


class Handles(ExitStack):
    """Removes a hook from all the graphs that it is on, as torch's own handle does from one."""

    remove = ExitStack.close


def note_hook() -> None:
    for layer in current_stack():
        if layer.traits.has_graph:
            autograd_state(layer.token).has_hooks = True


def _stop_staging(layer: Interpreter) -> None:
    """A staged branch has no nodes to hook. `jit` runs real ops, and so records what hooks do."""
    if not layer.traits.traces:
        layer.handlers.stop_recording(layer, "it hangs a hook on a tensor, or reads its grad_fn")


def _register_hook(func: Any, tensor: Tensor, hook: Hook) -> Any:
    if handling_layer() is None:
        return func(tensor, hook)
    if not run_on(handling_layer(), lambda: tensor.requires_grad):
        raise TransformError(
            "Autograd cannot register a hook on a tensor that doesn't require gradient.",
            "No backward pass would ever call it.",
            "Check tensor.requires_grad first.",
        )
    note_hook()
    handles = Handles()
    for handle in _register(tensor, hook):
        handles.push(handle)
    return handles


def _register(tensor: Tensor, hook: Hook) -> list[Any]:
    layer = handling_layer()
    if layer is None:
        return [tensor.register_hook(hook)] if tensor.requires_grad else []
    _stop_staging(layer)
    if not layer.traits.has_graph and layer.token in vmaps_of(hook):
        value = value_of(layer, tensor)
        return run_on(layer.below, lambda: _register(value, hook))
    if not layer.traits.has_graph:
        wrapper = _with_own_gradient(layer, tensor, "register_hook")
        value = value_of(layer, tensor)
        return run_on(layer.below, lambda: _register(value, _reseating(layer, wrapper, hook)))
    if not owns(layer, tensor) and not holds_state(lifted(layer, tensor)):
        return run_on(layer.below, lambda: _register(tensor, hook))
    wrapper = lift(layer.token, tensor)
    handles = _on_graph(wrapper, hook)
    with private.no_torch_function():
        is_input = wrapper.requires_grad and wrapper.is_leaf
    # The value of an input is the caller's own tensor, which would keep the hook for good.
    return (
        handles
        if is_input
        else handles + run_on(layer.below, lambda: _register(wrapper.value, hook))
    )


def _on_graph(tensor: Tensor, hook: Hook) -> list[Any]:
    with private.no_torch_function():
        if not tensor.requires_grad:
            return []
        rewritten = LaneHook(
            lambda grad: run_on(handling_layer(), lambda: hook(grad)), vmaps_of(hook)
        )
        return [tensor.register_hook(rewritten)]


def _reseating(layer: Interpreter, wrapper: Wrapper | None, hook: Hook) -> Hook:
    if wrapper is None or layer.traits.follows_ops:
        return hook
    # The hook will live on the wrapper's value, and so may refer only to a copy without history.
    blank = wrapper.value.detach()
    with private.no_torch_function():
        model, unseated = wrapper.like(blank), layer.unseated()

    def body(seated: Interpreter, grad: Tensor | None) -> Tensor | None:
        with private.no_torch_function():
            wrapped = None if grad is None else model.like(grad)
        result = hook(wrapped)
        return None if result is None else lay_out_like(seated, model, result)

    def run(grad: Tensor | None) -> Tensor | None:
        lane = chosen_lane(unseated.token)
        if isinstance(lane, int):
            raise UnsupportedError(
                "vmap cannot run this backward().",
                "A tensor that all examples share has a hook, so each example needs a pass of its "
                "own. A hook on a mapped tensor would then run once for each, not once for all.",
                "Use torch.autograd.grad(loss, parameters), which runs both hooks.",
            )
        result = seat(unseated, lambda seated: body(seated, grad))
        if result is None or lane is None:
            return result
        assert isinstance(model, BatchedTensor)
        return only_lane(lane, result, model.lanes.dim)

    return LaneHook(run, vmaps_of(hook) | {layer.token})


def _retain_grad(func: Any, tensor: Tensor) -> None:
    layer = handling_layer()
    if layer is None:
        func(tensor)
    elif layer.traits.has_graph and (holder := state_holder(layer, tensor)) is not None:
        func(holder)
    else:
        _with_own_gradient(layer, tensor, "retain_grad")
        run_on(layer.below, value_of(layer, tensor).retain_grad)


def _with_own_gradient(layer: Interpreter, tensor: Tensor, call: str) -> Wrapper | None:
    """Return a tensor's wrapper. If the lanes of a vmap each made the tensor, it gets one now.

    Only later uses go through that stand-in. Whether there were earlier ones shows in the backward
    pass: the tensor itself then gets some other gradient than the one that its stand-in sent.
    """
    if (wrapper := wrapper_of(layer, tensor)) is not None or not is_recorded(tensor):
        return wrapper
    if (stand_in := wrapper_of(layer, tensor, separate=True)) is None:
        return None
    sent: list[Tensor] = []

    def check(grad: Tensor | None) -> None:
        is_whole = grad is None or any(innermost(grad) is innermost(each) for each in sent)
        sent.clear()
        if not is_whole:
            raise UnsupportedError(
                f"vmap cannot honour {call} in this backward pass.",
                "The tensor is the same for all examples and was used before that call, so its "
                "gradient from those uses is a sum over the examples.",
                f"Call {call} right after making the tensor.",
            )

    def guard() -> None:
        if _descends_from(stand_in, tensor):
            route = with_grad_modes(True, True, lambda: _reroute(stand_in, tensor))
            _register(route, LaneHook(sent.append, everywhere))
        _register(tensor, LaneHook(check, everywhere))

    # These two only compare tensors, so no layer need be seated for them.
    everywhere = frozenset(each.token for each in current_stack())
    run_on(layer.below, guard)
    annotate(tensor).guarded_for = layer.token
    return stand_in


def is_guarded(layer: Interpreter, tensor: Tensor) -> bool:
    return notes_of(tensor).guarded_for is layer.token


def _descends_from(stand_in: Wrapper, tensor: Tensor) -> bool:
    """A leaf's stand-in is a new leaf, and a view's is a view of its base's."""
    with private.no_torch_function():
        is_copy = private.base_of(innermost(stand_in)) is None
    return (is_copy or storage_of(stand_in) is storage_of(tensor)) and not stand_in.value.is_leaf


def _reroute(stand_in: Wrapper, tensor: Tensor) -> Tensor:
    """Make a stand-in again from an alias of its tensor, and return that alias."""
    route: Tensor = torch.ops.aten.alias.default(tensor)
    value = route.expand_as(stand_in.value)
    if storage_of(stand_in) is not storage_of(tensor):
        value = torch.empty_like(stand_in.value).copy_(value)
    give_value(stand_in, value)
    return route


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
    note_hook()  # Nothing reports a hook that is put on the node.
    _stop_staging(layer)
    if layer.traits.uses_forward_ad and owns(layer, tensor) and carries_tangent(layer, tensor):
        give_node(layer, lift(layer.token, tensor))
    if layer.traits.has_graph and (holder := state_holder(layer, tensor)) is not None:
        return func(holder)
    value = value_of(layer, tensor)
    node = run_on(layer.below, lambda: value.grad_fn)
    is_batched = layer.traits.has_lanes and value is not tensor
    return BatchedNode(node) if is_batched and node is not None else node


def _register_accumulate_hook(func: Any, tensor: Tensor, hook: Hook) -> Any:
    layer = handling_layer()
    if layer is not None and not layer.traits.has_graph:
        if wrapper_of(layer, tensor, separate=True) is not None:
            raise UnsupportedError(
                f"{layer.name} cannot run register_post_accumulate_grad_hook on its tensors.",
                "The hook would be handed the leaf of the layer below.",
                "Use register_hook, or read .grad after backward().",
            )
        return run_on(layer.below, lambda: tensor.register_post_accumulate_grad_hook(hook))
    return func(tensor, hook)


REWRITES: Rewrites = {
    private.native_tensor.grad_fn.__get__: _grad_fn,
    Tensor.retain_grad: _retain_grad,
    Tensor.register_hook: _register_hook,
    Tensor.register_post_accumulate_grad_hook: _register_accumulate_hook,
}
