"""Calls that reach a plain tensor's memory with no op, which the layers must still hear of.

The tensor may have been promoted by a vmap, or be an input of a trace.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.modes import Rewrites
from layerstack.core.ops import map_tensors, tensors_in
from layerstack.core.stack import on_floor, run_on, top
from layerstack.core.subclasses import Look, attributes_of, look_of, with_look
from layerstack.core.wrapper import RAW_READS, RAW_WRITES, Wrapper, is_recorded, raw_read, read
from layerstack.errors import TransformError
from layerstack.interpreters.ties import ties_of
from layerstack.interpreters.vmap.queries import is_mapped

_POINTS = "tensor_indices_or_sections"


def _read(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    layer, is_wrapper = top(), isinstance(tensor, Wrapper)
    if layer is None and not is_wrapper:
        return func(tensor, *args, **kwargs)
    result = raw_read(func.__name__, tensor, *args, **kwargs)
    if layer is not None and "storage" in func.__name__ and (is_wrapper or is_mapped(tensor)):
        ties_of(layer).storages.note(private.untyped(result), tensor)  # For `set_` to find.
    return result


def _reduce(func: Any, tensor: Tensor, protocol: int) -> Any:
    """Pickle a wrapper as its value, with the subclass, attributes and flag of the wrapper."""
    if not isinstance(tensor, Wrapper):
        return _read(func, tensor, protocol)
    attributes = attributes_of(tensor)
    look = look_of(tensor) or (Look(Tensor, attributes) if attributes else None)
    requires_grad = tensor.requires_grad and private.dual_level() < 0  # A tangent is not saved.

    def reduce(plain: Tensor) -> Any:
        # Loading would set a lazy conjugation with no op, which no layer would hear of.
        leaf = plain.detach().resolve_conj().resolve_neg().requires_grad_(requires_grad)
        return with_look(look, leaf).__reduce_ex__(protocol)

    return read(tensor, func.__name__, reduce)


def _write(func: Any, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run `apply_` and its kin on plain copies, and write the result with an op."""
    name = func.__name__
    if top() is None:
        func(target, *args, **kwargs)
        return target
    if any(map(is_recorded, tensors_in((target, args, kwargs)))):
        raise TransformError(
            f"{name} cannot take a tensor that requires grad.",
            "It computes with Python numbers, which have no derivatives.",
            "Use torch ops, or call it on tensor.detach().",
        )
    copy, rest, options = map_tensors(lambda t: read(t, name, Tensor.clone), (target, args, kwargs))
    return target.copy_(on_floor(lambda: func(copy, *rest, **options)))


def _split(func: Any, *args: Any, **kwargs: Any) -> Any:
    """`tensor_split` reads a tensor of split points straight from memory."""
    points = args[1] if len(args) > 1 else kwargs.get(_POINTS)
    if isinstance(points, Tensor) and points.dtype is torch.int64 and top():
        kwargs.pop(_POINTS, None)
        source = args[0] if args else kwargs.pop("input")
        args = (source, read(points, "tensor_split", Tensor.tolist), *args[2:])
    return func(*args, **kwargs)


def _repr(func: Any, tensor: Tensor, **kwargs: Any) -> Any:
    """Torch's printer runs ops with the modes off, which the layers' keys are not set for."""
    if isinstance(tensor, Wrapper):  # A subclass has called the method of its base.
        return Wrapper.__repr__(tensor)
    return on_floor(lambda: func(tensor, **kwargs))


def _format(func: Any, tensor: Tensor, spec: str) -> Any:
    """But for a plain number, torch prints the tensor, with this mode off."""
    if isinstance(tensor, Wrapper) or (type(tensor) is Tensor and not tensor.ndim):
        return func(tensor, spec)
    return on_floor(lambda: func(tensor, spec))


def _number(func: Any, tensor: Tensor) -> Any:
    # Constructors such as `torch.Tensor([a, b])` read their elements with the modes shut out.
    if private.is_key_excluded(private.DispatchKey.Python) and (layer := top()) is not None:
        return run_on(layer, lambda: func(tensor))
    # Lanes need to agree only on what Python gets to see.
    if func is Tensor.__bool__ and is_mapped(tensor):
        return func(tensor.bool())
    if func is Tensor.__int__ and is_mapped(tensor) and tensor.is_floating_point():
        return func(tensor.detach().trunc())
    return func(tensor)


REWRITES: Rewrites = {
    **{
        getattr(Tensor, f"__{name}__"): _number
        for name in ("bool", "float", "int", "index", "complex")
    },
    **{getattr(Tensor, name): _read for name in RAW_READS},
    **{getattr(Tensor, name): _write for name in RAW_WRITES},
    **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), _split),
    Tensor.__reduce_ex__: _reduce,
    Tensor.__repr__: _repr,
    Tensor.__format__: _format,
}
