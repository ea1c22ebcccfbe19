"""What the Jvp layer makes of the ops that PyTorch's forward AD calls for its own needs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import under
from layerstack.core.ops import Args, Op, op_of, tensors_in
from layerstack.interpreters.autodiff.tracked import TrackedTensor
from layerstack.interpreters.autodiff.zero_tangents import send_with_zeros, zero_tangent

aten = torch.ops.aten
_ALIAS = op_of(aten.alias.default)
NUMBERS = (bool, int, float, complex, torch.SymInt, torch.SymFloat)


def without_numbers_as_tensors(layer: Interpreter, op: Op, args: Args) -> tuple[Op, Args]:
    """Torch would give the number in `x * 2.5` a float64 zero tangent, and compute with that."""
    slots = [
        i for i in (0, 1) if type(args[i]) in NUMBERS and op.parameters[i] in op.tensor_parameters
    ]
    if slots == [1] and (twin := _scalar_twin(op)) is not None:
        return twin, args
    like = next(tensors_in(args), None)
    if not slots or like is None:
        return op, args

    def as_tensor(number: Any) -> Tensor:
        dtype = torch.result_type(like, number)
        return torch.scalar_tensor(number, dtype=dtype, device=like.device)

    return op, [under(layer, as_tensor, a) if i in slots else a for i, a in enumerate(args)]


@functools.cache
def _scalar_twin(op: Op) -> Op | None:
    name = str(op.overload).rpartition(".")[2].replace("Tensor", "Scalar")
    overload = getattr(op.overload.overloadpacket, name, None)
    twin = op_of(overload) if overload is not None and overload is not op.overload else None
    return None if twin is None or twin.is_composite or twin.parameters != op.parameters else twin


def _alias(layer: Interpreter, tensor: Tensor) -> Any:
    """Forward AD takes an alias of each operand to get its primal. No layer below need know."""
    if isinstance(tensor, TrackedTensor) and not torch.is_inference_mode_enabled():
        return tensor.shallow_copy()
    return send_with_zeros(layer, _ALIAS, (tensor,), {})


def _lazy_zeros(layer: Interpreter, shape: Any, dtype: Any, device: Any, **options: Any) -> Tensor:
    return zero_tangent(layer.token, shape, dtype, device)


def _may_keep_tangent(layer: Interpreter, tangent: Tensor, primal: Tensor) -> bool:
    """Forward AD asks this of each new tangent, and copies one that may not be kept.

    Some formulas, as that of `x - 1`, hand on their operand's. A write to one would change both.
    That of `copy_` gives it the dtype of the source.
    """
    if not isinstance(tangent, TrackedTensor):
        return True
    with private.no_torch_function():
        source, base = private.base_of(tangent), private.base_of(primal)
    owner = tangent.tangent_of or (source.tangent_of if isinstance(source, TrackedTensor) else 0)
    if base is None and (owner not in (0, id(primal)) or tangent.dtype is not primal.dtype):
        return False
    tangent.tangent_of = owner or id(primal if base is None else base)
    return True


def _zeros_laid_out_like(layer: Interpreter, tangent: Tensor, primal: Tensor, **_: Any) -> Any:
    """Make room for a tangent, with the dtype, strides, offset and lazy bits of its primal."""

    def send(overload: Any, *args: Any, **options: Any) -> Any:
        return layer.handlers.send_to_next(layer, op_of(overload), args, options)

    shape, strides, offset = primal.shape, primal.stride(), primal.storage_offset()
    if not offset and primal.is_contiguous():
        memory = send(aten.new_empty_strided.default, tangent, shape, strides, dtype=primal.dtype)
        zeros = send(aten.zero_.default, memory)
    else:
        reach = sum((n - 1) * s for n, s in zip(shape, strides, strict=True) if n)
        memory = send(aten.new_zeros.default, tangent, [offset + reach + 1], dtype=primal.dtype)
        zeros = send(aten.as_strided.default, memory, shape, strides, offset)
    # Torch sets these bits on the wrapper alone, and views of it would mirror its value instead.
    zeros = send(aten._conj.default, zeros) if primal.is_conj() else zeros
    zeros = send(aten._neg_view.default, zeros) if primal.is_neg() else zeros
    zeros.tangent_of = id(primal)
    return zeros


# The private ops that forward AD keeps its books with.
BOOKKEEPING: dict[Op, Callable[..., Any]] = {
    _ALIAS: _alias,
    op_of(aten._efficientzerotensor.default): _lazy_zeros,
    op_of(aten._has_same_storage_numel.default): _may_keep_tangent,
    op_of(aten._new_zeros_with_same_feature_meta.default): _zeros_laid_out_like,
}
