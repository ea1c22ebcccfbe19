"""`x.data`: a detached alias to read, and to assign, new memory under the same autograd state."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from layerstack import private
from layerstack.core.aliases import annotate
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import Rewrites
from layerstack.core.stack import on_floor, run_on, top, with_grad_modes
from layerstack.core.wrapper import data_of, owns, whole_storage, without_dead_wrappers
from layerstack.errors import SharedWriteError, UnsupportedError
from layerstack.functions.cuts import before_assignment, would_lose_derivative
from layerstack.interpreters.functionalize.layer import functionalize_state
from layerstack.interpreters.ties import Tie, tensor_behind, ties_of
from layerstack.interpreters.vmap.batched_tensor import BatchedTensor
from layerstack.interpreters.vmap.state import vmap_state
from layerstack.interpreters.vmap.writes import check_runs_once
from layerstack.ordinary.autograd.levels import (
    alias_below,
    give_value,
    handling_layer,
    lay_out_like,
    lifted,
    value_of,
    wrapper_of,
)

_DATA: Any = private.native_tensor.data


def _read_data(func: Any, tensor: Tensor) -> Any:
    return func(tensor) if top() is None or is_lazy(tensor) else data_of(tensor)


def assign_data(tensor: Tensor, data: Tensor) -> None:
    """From user code, do `tensor.data = data`."""
    if tensor is data:  # As `module.to` does for each parameter that it leaves as it is.
        return
    layer, tensor = handling_layer(), without_dead_wrappers(tensor)
    before_assignment(tensor, data)
    if layer is None:
        _DATA.__set__(tensor, without_dead_wrappers(data))
        return
    if layer.traits.has_lanes:
        _assign_under_vmap(layer, tensor, data)
        return
    wrapper, value = wrapper_of(layer, tensor), value_of(layer, data)
    if wrapper is not None:
        give_value(wrapper, _with_data(layer, wrapper.value, value))
    else:
        run_on(layer.below, lambda: assign_data(tensor, value))
        if layer.traits.has_graph and (leaf := lifted(layer, tensor)) is not None:
            give_value(leaf, tensor)
    if layer.traits.defers_writes and not is_lazy(tensor):
        _tie_under_functionalize(layer, tensor, data)


def _assign_under_vmap(layer: Interpreter, tensor: Tensor, data: Tensor) -> None:
    fresh = vmap_state(layer).fresh
    # If either has lanes, both need them, so that a write to one can reach the other.
    if wrapper_of(layer, tensor) is not None and data in fresh:
        wrapper_of(layer, data, separate=True)
    differs = wrapper_of(layer, data) is not None
    wrapper = wrapper_of(layer, tensor, separate=differs)
    if wrapper is None and differs:
        raise SharedWriteError(
            "vmap cannot assign this tensor's .data.",
            "The tensor is shared by all examples, but the new data differs between them.",
            "Make the tensor inside the function, or pass it as a mapped argument.",
        )
    if wrapper is None:
        if not fresh.is_local(tensor) and not is_lazy(tensor):
            check_runs_once(layer, "an assignment to .data")
        before = alias_below(layer, tensor) if tensor in fresh and not is_lazy(tensor) else tensor
        fresh.note_new_data(tensor, before, data)
        run_on(layer.below, lambda: assign_data(tensor, data))
        return
    value = _with_data(layer, wrapper.value, lay_out_like(layer, wrapper, data))
    if wrapper is tensor:
        give_value(wrapper, value)
        return
    with private.no_torch_function():
        assert isinstance(wrapper, BatchedTensor)
        fresh.set_stand_in(tensor, stand_in := wrapper.like(value))
        outline = stand_in.shape, stand_in.dtype
        is_reshaped = outline != (tensor.shape, tensor.dtype)
    if is_reshaped:  # Its shape is still read from the tensor, and not from the stand-in.
        run_on(layer.below, lambda: assign_data(tensor, value.new_empty(outline[0])))


def _tie_under_functionalize(layer: Interpreter, tensor: Tensor, data: Tensor) -> None:
    """Tie the two: they share a value now, but functionalize would give a write to only one."""
    holder = tensor if owns(layer, tensor) else data
    if not owns(layer, holder):
        return
    arguments = functionalize_state(layer)
    if (source := arguments.source_of(tensor)) is not None:
        value = value_of(layer, data)
        arguments.repeats.append(lambda: assign_data(source, value.detach().clone()))
    own, other = holder.detach(), (data if holder is tensor else tensor).detach()
    annotate(holder).tied_copies = (own,)
    ties_of(layer).tie(own, Tie(other))


def _with_data(layer: Interpreter, old: Tensor, data: Tensor) -> Tensor:
    """Return a value of the layer below that has the history of `old` and the memory of `data`."""

    def new_value() -> Tensor:
        if layer.below.traits.ignores_cuts:  # There the history is that of the data.
            return data[...]
        # A clone keeps the history and spares the caller's tensor, but a leaf must stay itself.
        is_leaf = not layer.traits.has_graph and old.requires_grad and old.is_leaf
        value = old if is_leaf else with_grad_modes(True, True, old.clone)
        assign_data(value, data)
        return value

    return run_on(layer.below, new_value)


def _window(
    source: Tensor, storage_offset: int = 0, size: Any = None, stride: Any = None
) -> Tensor:
    size = source.shape if size is None else size
    stride = stride or torch.empty(size, device="meta").stride()
    return source.as_strided(size, stride, source.storage_offset() + storage_offset)


def _set_storage(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`set_` points a tensor at other memory, as assigning `.data` does. Unpickling uses it."""
    if handling_layer() is None:
        return func(tensor, *args, **kwargs)
    source, where = (args[0], args[1:]) if args else (kwargs.pop("source", None), ())
    if source is None:
        source = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    elif not isinstance(source, Tensor):
        source = _tensor_on(source, tensor, *where, **kwargs)
    elif would_lose_derivative(tensor, source):
        return func(tensor, source, *where, **kwargs)  # As an op, which is refused.
    elif where or kwargs:
        source = _window(source, *where, **kwargs)
    assign_data(tensor, source)
    return tensor


def _tensor_on(storage: Any, like: Tensor, *where: Any, **options: Any) -> Tensor:
    """Make a tensor that shows a storage: a view, if the storage stands for a layer's memory."""
    dtype, device, owner = like.dtype, like.device, tensor_behind(private.untyped(storage))
    if owner is None:
        return on_floor(
            lambda: torch.empty(0, dtype=dtype, device=device).set_(storage, *where, **options)
        )
    if owner.dtype is not dtype:
        raise UnsupportedError(
            "A transform cannot run set_ with this storage.",
            f"It stands for the memory of a {owner.dtype} tensor, and the target is {dtype}.",
            "Take the alias from that tensor, with view(dtype).",
        )
    return _window(whole_storage(data_of(owner)), *where, **options)


REWRITES: Rewrites = {
    Tensor.set_: _set_storage,
    _DATA.__get__: _read_data,
    _DATA.__set__: lambda func, tensor, data: assign_data(tensor, data),
}
