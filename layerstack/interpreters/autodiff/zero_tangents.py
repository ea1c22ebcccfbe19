"""Tangents that are known to be zero, and so are never computed with.

A forward formula makes one for each operand without a tangent. Torch's own kind sends the op
through meta kernels written in Python, and is filled in before a matrix product.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.interpreter import Interpreter, Token
from layerstack.core.ops import Args, Kwargs, Op, leaves_in, op_of, tensors_in
from layerstack.interpreters.autodiff.tracked import TrackedTensor, send_down
from layerstack.private import make_wrapper

aten = torch.ops.aten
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
    zero.value = layer.below.handlers.process(layer.below, _ZEROS, (zero.shape,), options)
    zero.__class__ = TrackedTensor


def send_with_zeros(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Compute an op of which some operand is a zero tangent."""
    shortcut = _SHORTCUTS.get(op)
    if shortcut is not None and _keeps_dtype(args):
        result = shortcut(layer, *args, **kwargs)
        if result is not None:
            return result
    for zero in leaves_in(ZeroTangent, (args, kwargs)):
        _fill_in(layer, zero)
    return send_down(layer, op, args, kwargs)


def _keeps_dtype(args: Args) -> bool:
    dtypes = {t.dtype for t in tensors_in(args)}
    return len(dtypes) == 1 and not any(isinstance(arg, complex) for arg in args)


def _broadcast(*args: Any) -> Sequence[int]:
    shapes = [t.shape for t in tensors_in(args) if t.ndim]
    if len(shapes) == 2 and shapes[0] != shapes[1]:
        return tuple(torch.broadcast_shapes(*shapes))
    return shapes[0] if shapes else ()


def _absorbing(shape_of: Callable[..., Sequence[int]]) -> Callable[..., Tensor]:
    """The shortcut for an op that is zero if any operand is."""

    def shortcut(layer: Interpreter, *args: Any) -> Tensor:
        widest = max(tensors_in(args), key=lambda t: t.ndim)
        return zero_tangent(layer.token, shape_of(*args), widest.dtype, widest.device)

    return shortcut


def _sum(of_second: Op) -> Callable[..., Any]:
    """The shortcut for `x + y` or `x - y`, where `of_second` is what it does to `y` alone."""

    def shortcut(layer: Interpreter, x: Any, y: Any, alpha: Any = 1) -> Any:
        if alpha != 1 or not isinstance(x, Tensor) or not isinstance(y, Tensor):
            return None
        if type(x) is type(y):
            return _zero_product(layer, x, y)
        op, kept = (of_second, y) if type(x) is ZeroTangent else (_CLONE, x)
        if (shape := _broadcast(x, y)) != kept.shape:
            kept = send_down(layer, _EXPAND, (kept, shape), {})
        return send_down(layer, op, (kept,), {})

    return shortcut


def _quotient(layer: Interpreter, x: Any, y: Any) -> Tensor | None:
    return _zero_product(layer, x, y) if type(x) is ZeroTangent else None


_zero_product = _absorbing(_broadcast)
_zero_matrix = _absorbing(lambda x, y: (*x.shape[:-1], y.shape[-1]))
_SHORTCUTS: dict[Op, Callable[..., Any]] = {
    op_of(overload): shortcut
    for shortcut, overloads in (
        (_zero_product, (aten.mul.Tensor, aten.mul.Scalar, aten.neg.default)),
        (_quotient, (aten.div.Tensor, aten.div.Scalar)),
        (_zero_matrix, (aten.mm.default, aten.bmm.default)),
        (_absorbing(lambda x, y: x.shape[:-1]), (aten.mv.default, aten.dot.default)),
        (_sum(_CLONE), (aten.add.Tensor,)),
        (_sum(_NEG), (aten.sub.Tensor,)),
    )
    for overload in overloads
}
