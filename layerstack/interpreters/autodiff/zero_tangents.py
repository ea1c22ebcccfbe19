"""Tangents that are known to be zero, and so are never computed with.

A forward formula makes one for each operand without a tangent. Torch's own kind sends the op
through meta kernels written in Python, and is filled in before a matrix product.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.interpreter import Interpreter, Token
from layerstack.core.ops import Args, Kwargs, Op, leaves_in, op_of
from layerstack.core.structural import structural
from layerstack.interpreters.autodiff.tracked import TrackedTensor, send_down
from layerstack.private import make_wrapper
from layerstack.rules.op_algebra import linear_groups
from layerstack.rules.pointwise import result_type

aten = torch.ops.aten
_ADD, _SUB = op_of(aten.add.Tensor), op_of(aten.sub.Tensor)
_CLONE, _NEG = op_of(aten.clone.default), op_of(aten.neg.default)
_EXPAND, _ZEROS = op_of(aten.expand.default), op_of(aten.zeros.default)


class ZeroTangent(TrackedTensor):
    """A wrapper with no value yet."""

    __slots__ = ()

    def shallow_copy(self) -> ZeroTangent:
        return zero_tangent(self.token, self.shape, self.dtype, self.device)


def zero_tangent(token: Token, shape: Sequence[int], dtype: Any, device: Any) -> ZeroTangent:
    zero: ZeroTangent = make_wrapper(ZeroTangent, shape, dtype=dtype, device=device)
    zero.token, zero.captured = token, False
    return zero


def _fill_in(layer: Interpreter, zero: Any) -> None:
    """Turn a zero tangent into an ordinary wrapper."""
    options = {"dtype": zero.dtype, "device": zero.device}
    zero.value = structural(
        layer.below.handlers.process, layer.below, _ZEROS, (zero.shape,), options
    )
    zero.__class__ = TrackedTensor


def send_with_zeros(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Compute an op of which some operand is a zero tangent."""
    if op.flat and op.is_pure and not kwargs and (result := _shortcut(layer, op, args)) is not None:
        return result
    for zero in leaves_in(ZeroTangent, (args, kwargs)):
        _fill_in(layer, zero)
    return send_down(layer, op, args, kwargs)


def _shortcut(layer: Interpreter, op: Op, args: Args) -> Any:
    """Return the result of a linear op without making the zeros, or None if that cannot be done."""
    groups, tensors = linear_groups(op), [x for x in args if isinstance(x, Tensor)]
    x, y = tensors[0], tensors[-1]
    if not groups or len(tensors) > 2 or complex in map(type, args):
        return None
    is_mixed = x.dtype is not y.dtype
    if op.is_pointwise:
        shape = x.shape if x.shape == y.shape or not y.ndim else _broadcast(x, y)
    elif len(groups) == 2 and not is_mixed:  # A matrix product.
        shape = (*x.shape[:-1], y.shape[-1]) if y.ndim > 1 else x.shape[:-1]
    else:
        return None
    zeros = {i for i, arg in enumerate(args) if type(arg) is ZeroTangent}
    if any(map(zeros.issuperset, groups)):
        dtype = result_type(tensors) if is_mixed else x.dtype
        return zero_tangent(layer.token, shape, dtype, (x if x.ndim >= y.ndim else y).device)
    if op not in (_ADD, _SUB) or len(tensors) < 2 or is_mixed:
        return None
    kept = y if 0 in zeros else x
    whole = kept if kept.shape == shape else send_down(layer, _EXPAND, (kept, shape), {})
    return send_down(layer, _NEG if op is _SUB and kept is y else _CLONE, (whole,), {})


def _broadcast(x: Tensor, y: Tensor) -> Sequence[int]:
    return tuple(torch.broadcast_shapes(x.shape, y.shape)) if x.ndim else y.shape
