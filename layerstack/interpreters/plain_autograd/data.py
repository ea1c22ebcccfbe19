"""`x.data`: a detached alias to read, and to assign, new memory under the same autograd state."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from layerstack import private
from layerstack.core.interpreter import Interpreter, TransformType
from layerstack.core.modes import REWRITES
from layerstack.core.stack import on_floor, top, with_grad_modes
from layerstack.core.wrapper import Wrapper, without_dead_wrappers
from layerstack.errors import SharedWriteError
from layerstack.interpreters.plain_autograd.levels import (
    below,
    handling_layer,
    has_graph,
    lay_out_like,
    lifted,
    value_of,
    wrapper_of,
)

_DATA: Any = private.native_tensor.data


def _read_data(func: Any, tensor: Tensor) -> Any:
    return func(tensor) if top() is None or is_lazy(tensor) else tensor.detach()


def _assign_data(func: Any, tensor: Tensor, data: Tensor) -> None:
    layer = handling_layer()
    if layer is None:
        _DATA.__set__(without_dead_wrappers(tensor), without_dead_wrappers(data))
        return
    is_vmap = layer.key is TransformType.VMAP
    differs = is_vmap and wrapper_of(layer, data) is not None
    wrapper = wrapper_of(layer, tensor, separate=differs)
    if wrapper is not None:
        # A shared value is copied, so that the lanes can write it.
        _swap_value(layer, wrapper, lay_out_like(layer, wrapper, data), is_vmap and not differs)
    elif differs:
        raise SharedWriteError(
            "vmap cannot assign this tensor's .data.",
            "The tensor is shared by all examples, but the new data differs between them.",
            "Make the tensor inside the function, or pass it as a mapped argument.",
        )
    else:
        value = value_of(layer, data)
        if is_vmap and not layer.token.state.fresh.is_local(tensor):
            layer.token.state.fresh.give_away(value)
        below(layer, lambda: _assign_data(func, tensor, value))
        if has_graph(layer) and (leaf := lifted(layer, tensor)) is not None:
            _become(leaf, tensor)


def _swap_value(layer: Interpreter, wrapper: Wrapper, data: Tensor, copies: bool) -> None:
    old = wrapper.value

    def new_value() -> Tensor:
        # A clone keeps the history and spares the caller's tensor, but a leaf must stay itself.
        is_leaf = not has_graph(layer) and old.requires_grad and old.is_leaf
        value = old if is_leaf else with_grad_modes(True, True, old.clone)
        _assign_data(None, value, data.clone() if copies else data)
        return value

    _become(wrapper, below(layer, new_value))


def _become(wrapper: Wrapper, value: Tensor) -> None:
    with private.no_torch_function():
        wrapper.become(wrapper.like(value))


def _set_storage(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Unpickling makes an empty tensor, which here is a wrapper, and points it at a storage."""
    layer = handling_layer()
    is_storage = bool(args) and isinstance(args[0], torch.UntypedStorage | torch.TypedStorage)
    if layer is None or not is_storage:
        return func(tensor, *args, **kwargs)
    options: Any = {"dtype": tensor.dtype, "device": tensor.device}
    plain = on_floor(lambda: func(torch.empty(0, **options), *args, **kwargs))
    _assign_data(None, tensor, plain)
    return tensor


REWRITES[Tensor.set_] = _set_storage
REWRITES[_DATA.__get__], REWRITES[_DATA.__set__] = _read_data, _assign_data
