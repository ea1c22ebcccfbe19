"""Ops that change a wrapper's shape in place, such as `squeeze_` and `resize_`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack.core.interpreter import Interpreter
from layerstack.core.ops import Args, Kwargs, Op, op_of
from layerstack.core.wrapper import Wrapper, room_of
from layerstack.errors import UnsupportedError
from layerstack.private import OpOverload

aten = torch.ops.aten


def reshape_in_place(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs, run: Any) -> Wrapper:
    """Do `squeeze_` and its kin by giving the wrapper a view, so that its value never changes.

    `run` is the handler of `layer` that computes the view.
    """
    target: Wrapper = args[0]

    def call(overload: OpOverload, *args: Any, **kwargs: Any) -> Any:
        return run(layer, op_of(overload), args, kwargs)

    if op.name in ("resize_", "resize_as_"):
        shape = args[1].shape if op.name == "resize_as_" else torch.Size(args[1])
        result = _resized(call, target, shape, kwargs.get("memory_format"))
    elif op.functional is not None and op.functional.is_view:
        result = run(layer, op.functional, args, kwargs)
    else:
        raise UnsupportedError(
            f"{layer.name} cannot run {op} on one of its tensors.",
            "The op points the tensor at other memory, which the transform cannot follow.",
            "Bind the name to the other tensor, or use copy_.",
        )
    target.become(result)
    return target


def _resized(call: Callable[..., Any], x: Tensor, shape: torch.Size, memory_format: Any) -> Any:
    if shape == x.shape and memory_format is None:
        return call(aten.alias.default, x)
    if memory_format is torch.preserve_format:
        memory_format = None
    strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
    room = room_of(x)
    if shape.numel() > room:
        grown = call(aten.new_empty.default, x, [shape.numel()])
        kept = call(aten.as_strided.default, x, [room], [1])
        call(aten.copy_.default, call(aten.slice.Tensor, grown, 0, 0, room), kept)
        x = grown
    return call(aten.as_strided.default, x, shape, strides)
