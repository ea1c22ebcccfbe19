"""Moving tensors between a layer and the graph that records them. See NOTE [Whose graph].

All of it is called from user code, with `layer` on top.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import CustomInterpreterMeta, Interpreter, TransformType
from layerstack.core.keys import LocalKeys
from layerstack.core.mode_stack import swap_mode
from layerstack.core.stack import run_on, top
from layerstack.core.wrapper import Wrapper, owns, without_dead_wrappers
from layerstack.errors import UnsupportedError
from layerstack.interpreters.autodiff.tracked import TrackedTensor
from layerstack.interpreters.vmap.layer import meta_of
from layerstack.rules.batched import Batched

T = TypeVar("T")


def handling_layer() -> Interpreter | None:
    """Return the layer that must handle autograd's calls, or None if torch can take them as is.

    It can under a torch.func transform, and under a lone layer that only looks on, such as jit's,
    which should see the backward pass too.
    """
    layer = top()
    if layer is None or private.are_functorch_transforms_active():
        return None
    meta = layer.meta
    looks_on = isinstance(meta, CustomInterpreterMeta) and not meta.differentiates
    return None if looks_on and layer.level == 1 else layer


def refuse_payloads(layer: Interpreter, what: str, tensors: Sequence[Tensor]) -> None:
    if layer.key is TransformType.CUSTOM and any(owns(layer, t) for t in tensors):
        raise UnsupportedError(
            f"{getattr(layer.meta, 'name', None)} cannot run {what}.",
            "Plain autograd would work on the values alone, and drop what the transform carries.",
            "Use layerstack.grad, vjp or jvp.",
        )


def has_graph(layer: Interpreter) -> bool:
    return layer.key is TransformType.GRAD or layer.key is TransformType.JVP


def lifted(layer: Interpreter, tensor: Tensor) -> TrackedTensor | None:
    """Return the wrapper that a Grad or Jvp layer has made for an outside tensor."""
    wrapper: TrackedTensor | None = layer.token.state.wrappers.get(id(tensor))
    return wrapper


def wrapper_of(layer: Interpreter, tensor: Tensor, separate: bool = False) -> Wrapper | None:
    """Return the layer's wrapper for a tensor, or None if it leaves the tensor to those below.

    With `separate`, a tensor that a vmap's function made gets one, since it is to hold state.
    """
    tensor = without_dead_wrappers(tensor)
    if layer.key is TransformType.VMAP and not owns(layer, tensor):
        fresh, shared = layer.token.state.fresh, tensor
        if separate and fresh.is_local(shared):
            tensor = _as_handler(lambda: fresh.separate(layer, shared, meta_of(layer).batch_size))
        elif fresh.any_promoted and shared in fresh:
            tensor = _as_handler(lambda: fresh.current(layer, shared))
    return tensor if isinstance(tensor, Wrapper) and tensor.token is layer.token else None


def value_of(layer: Interpreter, tensor: Tensor) -> Tensor:
    wrapper = wrapper_of(layer, tensor)
    return without_dead_wrappers(tensor) if wrapper is None else wrapper.value


def lay_out_like(layer: Interpreter, wrapper: Wrapper, tensor: Tensor) -> Tensor:
    """Unwrap a gradient so that it fits the value of `wrapper`."""
    if layer.key is not TransformType.VMAP:
        return value_of(layer, tensor)
    return with_lanes_at(layer, tensor, getattr(wrapper, "lanes").dim)  # noqa: B009


def with_lanes_at(layer: Interpreter, tensor: Tensor, dim: int) -> Tensor:
    """Unwrap a tensor for a vmap. A shared one is expanded."""
    wrapper: Any = wrapper_of(layer, tensor)
    if wrapper is not None and wrapper.lanes.dim == dim:
        return value_of(layer, wrapper)
    if wrapper is not None:
        lanes: Batched = wrapper.lanes
        return below(layer, lambda: lanes.at(dim))
    size = meta_of(layer).batch_size
    return below(layer, lambda: tensor.expand(size, *tensor.shape).movedim(0, dim))


def below(layer: Interpreter, fn: Callable[[], T]) -> T:
    return run_on(layer.below, fn)


def with_rewrites(fn: Callable[[], T]) -> T:
    """Run `fn` with torch's Python calls rewritten, which they are not in a backward pass."""
    layer = handling_layer()
    return fn() if layer is None else run_on(layer, fn)


def leaves_under(outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield the leaves that a backward pass from `outputs` would accumulate into."""
    with private.no_torch_function():
        carriers = [_carrier(output) for output in outputs]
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


def _carrier(tensor: Tensor) -> Tensor:
    while isinstance(tensor, Wrapper) and not isinstance(tensor, TrackedTensor):
        tensor = tensor.value
    return tensor


def _as_handler(fn: Callable[[], T]) -> T:
    with private.no_torch_function():
        return swap_mode(None, LocalKeys.current, fn)
