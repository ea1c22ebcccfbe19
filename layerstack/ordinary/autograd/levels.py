"""Moving tensors between a layer and the graph that records them. See NOTE [Whose graph].

All of it is called from user code, with `layer` on top.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.stack import run_on, top, with_grad_modes
from layerstack.core.wrapper import Wrapper, owns, without_dead_wrappers
from layerstack.errors import UnsupportedError
from layerstack.interpreters.autodiff.tracked import TrackedTensor, autograd_state, nearest_tracked
from layerstack.interpreters.vmap.batched_tensor import BatchedTensor
from layerstack.interpreters.vmap.state import meta_of, vmap_state
from layerstack.rules.batched import lanes_first


def handling_layer() -> Interpreter | None:
    """Return the layer that must handle autograd's calls, or None if torch can take them as is.

    It can under a torch.func transform, and under a lone layer that only looks on, such as jit's,
    which should see the backward pass too.
    """
    layer = top()
    if layer is None or private.are_functorch_transforms_active():
        return None
    looks_on = layer.traits.follows_ops and not layer.traits.differentiates
    return None if looks_on and layer.level == 1 else layer


def refuse_payloads(layer: Interpreter, what: str, tensors: Sequence[Tensor]) -> None:
    if layer.traits.follows_ops and any(owns(layer, t) for t in tensors):
        raise UnsupportedError(
            f"{layer.name} cannot run {what}.",
            "Plain autograd would work on the values alone, and drop what the transform carries.",
            "Use layerstack.grad, vjp or jvp.",
        )


def lifted(layer: Interpreter, tensor: Tensor) -> TrackedTensor | None:
    """Return the wrapper that a Grad or Jvp layer has made for an outside tensor."""
    return autograd_state(layer.token).wrappers.get(id(tensor))


def wrapper_of(layer: Interpreter, tensor: Tensor, separate: bool = False) -> Wrapper | None:
    """Return the layer's wrapper for a tensor, or None if it leaves the tensor to those below.

    With `separate`, a tensor that a vmap's function made gets one, since it is to hold state.
    """
    tensor = without_dead_wrappers(tensor)
    if layer.traits.has_lanes and not owns(layer, tensor):
        fresh, shared = vmap_state(layer).fresh, tensor
        if separate and fresh.is_local(shared):
            tensor = layer.run_as_handler(fresh.separate, layer, shared)
        elif fresh.any_promoted and shared in fresh:
            tensor = layer.run_as_handler(fresh.current, layer, shared)
    return tensor if isinstance(tensor, Wrapper) and tensor.token is layer.token else None


def value_of(layer: Interpreter, tensor: Tensor) -> Tensor:
    wrapper = wrapper_of(layer, tensor)
    return without_dead_wrappers(tensor) if wrapper is None else wrapper.value


def alias_below(layer: Interpreter, tensor: Tensor) -> Tensor:
    """Take an alias that only the layers below see. It keeps the history, even under no_grad."""
    alias: Callable[[], Tensor] = functools.partial(torch.ops.aten.alias, tensor)
    return run_on(layer.below, lambda: with_grad_modes(True, True, alias))


def give_value(wrapper: Wrapper, value: Tensor) -> None:
    """Have a wrapper stand for another value."""
    with private.no_torch_function():
        wrapper.become(wrapper.like(value))


def lay_out_like(layer: Interpreter, wrapper: Wrapper, tensor: Tensor) -> Tensor:
    """Unwrap a gradient so that it fits the value of `wrapper`."""
    if isinstance(wrapper, BatchedTensor):
        return with_lanes_at(layer, tensor, wrapper.lanes.dim)
    return value_of(layer, tensor)


def with_lanes_at(layer: Interpreter, tensor: Tensor, dim: int) -> Tensor:
    """Unwrap a tensor for a vmap. A shared one is expanded."""
    wrapper, size = wrapper_of(layer, tensor), meta_of(layer).batch_size
    if not isinstance(wrapper, BatchedTensor):
        return run_on(layer.below, lambda: lanes_first(tensor, size).movedim(0, dim))
    lanes = wrapper.lanes
    return lanes.value if lanes.dim == dim else run_on(layer.below, lambda: lanes.at(dim))


def leaves_under(outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield the leaves that a backward pass from `outputs` would accumulate into."""
    with private.no_torch_function():
        carriers = [nearest_tracked(output) for output in outputs]
        pending = [t.grad_fn for t in carriers]
    yield from (t for t, node in zip(carriers, pending, strict=True) if node is None)
    seen = set(pending)
    while pending:
        node: Any = pending.pop()
        if hasattr(node, "variable"):
            yield node.variable
        for child, _ in node.next_functions if node is not None else ():
            if child not in seen:
                seen.add(child)
                pending.append(child)
