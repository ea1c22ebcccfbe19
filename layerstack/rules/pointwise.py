"""Ops that broadcast their operands and treat each element on its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import Op, op_of
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, rank_of
from layerstack.rules.dims import lanes_at, padded, require_rank, unchanged_dims
from layerstack.rules.registry import batching_rule, register

aten = torch.ops.aten


def pointwise(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Batch an elementwise op: put the lanes first, and let the kernel broadcast the rest."""
    promoted = _promoted(op, args)
    if promoted is args:
        return lanes_at(0, op(*broadcastable(op, args), **kwargs))
    if reads_factor_in_float32(op_of(op), (promoted[0], *args[1:])) and type(args[1]) is Batched:
        factor = Batched(args[1].value.to(promoted[1].device, torch.float32))
        return Batched(
            op(*broadcastable(op, (promoted[0], factor)), **kwargs).to(promoted[0].dtype)
        )
    result = op(*broadcastable(op, promoted), **kwargs)
    if isinstance(result, Tensor) and result.is_floating_point() and _narrows(args, promoted):
        # An op such as `div` takes integers straight to floats, so none of them wraps around.
        whole = [
            Batched(x.value.to(result.device)) if x is not y else x
            for x, y in zip(args, promoted, strict=True)
        ]
        result = op(*broadcastable(op, whole), **kwargs)
    return lanes_at(0, result)


def reads_factor_in_float32(op: Op, args: Sequence[Any]) -> bool:
    """Whether the kernel reads `args[1]` in float32, though the result has a lower precision.

    It does so for a 0-d factor or divisor on the CPU, so a loss scale of 2**16 does not overflow.
    """
    if op.name.removesuffix("_") not in ("mul", "div", "floor_divide"):
        return False
    x, factor = args[:2]
    return (
        getattr(x, "dtype", None) in (torch.float16, torch.bfloat16)
        and isinstance(factor, Batched | Tensor)
        and not rank_of(factor)
        and factor.device.type == "cpu"
        and result_type((x, factor)) is x.dtype
    )


def _narrows(given: Sequence[Any], promoted: Sequence[Any]) -> bool:
    """Whether promotion gave some integers a type that may not hold them."""
    return any(
        y is not x
        and not (y.dtype.is_floating_point or y.dtype.is_complex)
        and torch.promote_types(x.dtype, y.dtype) is not y.dtype
        for x, y in zip(given, promoted, strict=True)
    )


def broadcastable(op: OpOverload, args: Sequence[Any]) -> list[Any]:
    """Unwrap operands so that their lanes meet along dim 0 when they are broadcast."""
    rank = 0
    for x in args:
        if isinstance(x, Batched):
            rank = max(rank, x.value.ndim - 1)
        elif isinstance(x, Tensor):
            rank = max(rank, x.ndim)
    if op_of(op).writes:
        # The target cannot grow, and must not pass its lanes off as the dim that it lacks.
        require_rank(op, rank, 0, rank_of(args[0]))
    return [padded(x, rank) if isinstance(x, Batched) else _dense(x) for x in args]


def expanded(op: OpOverload, args: Sequence[Any]) -> list[Any]:
    """Like `broadcastable`, but with every tensor expanded to the whole shape of the result."""
    values = broadcastable(op, args)
    tensors = iter(torch.broadcast_tensors(*(x for x in values if isinstance(x, Tensor))))
    return [next(tensors) if isinstance(x, Tensor) else x for x in values]


def _dense(x: Any) -> Any:
    """Sparse kernels do not broadcast, so a sparse constant cannot meet the lanes as it is."""
    return x.to_dense() if isinstance(x, Tensor) and x.layout is not torch.strided else x


def _promoted(op: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
    """Convert 0-d examples to the dtype and device that the op would give them.

    A 0-d tensor yields to operands that have dims, and may lie on the CPU while they do not. Its
    lanes are a dim, so the kernel would grant it neither.
    """
    if not any(isinstance(x, Batched) and x.value.ndim == 1 for x in args):
        return args
    operands = [x for x in args if isinstance(x, Batched | Tensor)]
    if len({(x.dtype, x.device) for x in operands}) == 1:
        return args
    dtype = result_type(operands)
    device = next((x.device for x in operands if x.device.type != "cpu"), operands[0].device)

    def convert(x: Any) -> Any:
        if not isinstance(x, Batched) or x.rank:
            return x
        # A mask must stay one, and booleans yield to every dtype as it is.
        return Batched(x.value.to(device, torch.bool if x.dtype is torch.bool else dtype))

    targets = len(op_of(op).writes)
    return [*args[:targets], *map(convert, args[targets:])]


def result_type(operands: Sequence[Operand]) -> torch.dtype:
    with_dims, without = (
        functools.reduce(
            torch.promote_types,
            (x.dtype for x in operands if bool(rank_of(x)) is has_dims),
            torch.bool,
        )
        for has_dims in (True, False)
    )
    if _category(without) <= _category(with_dims):
        return with_dims
    if without.is_complex and with_dims.is_floating_point:
        return with_dims.to_complex()
    return without


def _category(dtype: torch.dtype) -> tuple[bool, bool, bool]:
    return dtype.is_complex, dtype.is_floating_point, dtype is not torch.bool


def same_shapes(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Batch an elementwise op whose kernel does not broadcast on every device."""
    return lanes_at(0, op(*expanded(op, args), **kwargs))


register(
    same_shapes,
    *(aten._prelu_kernel, aten._prelu_kernel_backward, aten._add_relu),
    *(aten.native_dropout_backward, aten._masked_scale),
    *(aten._standard_gamma_grad, aten._dirichlet_grad),
    aten.rrelu_with_noise_backward,  # In evaluation it ignores the noise, and so its lanes.
    aten.gelu_backward,  # In float32 and bfloat16 the CPU hands it to oneDNN.
)
register(
    unchanged_dims,
    *(aten.zero_, aten.zero, aten.fill_.Scalar, aten.fill.Scalar),
    aten.fake_quantize_per_tensor_affine_cachemask,
)


@batching_rule(aten.copy_.default)
def batch_copy_(op: OpOverload, *args: Any) -> Batched:
    """The source is converted to the target's dtype, never promoted."""
    return Batched(op(*broadcastable(op, args)))


@batching_rule(aten.copy.default)
def batch_copy(op: OpOverload, target: Operand, source: Operand, *args: Any) -> Batched:
    require_rank(op, rank_of(source), 0, rank_of(target))
    return Batched(op(*expanded(op, (target, source)), *args))


@batching_rule(aten.fill_.Tensor, aten.fill.Tensor)
def batch_fill(op: OpOverload, x: Operand, value: Operand) -> Any:
    if isinstance(x, Batched) and not isinstance(value, Batched):
        return unchanged_dims(op, x, value)
    require_rank(op, rank_of(value), 0, 0)
    if op is aten.fill_.Tensor:
        return batch_copy_(aten.copy_.default, x, value)
    _, filled = expanded(op, (x, value))
    return Batched(filled.to(x.device, x.dtype, copy=True))


@batching_rule(aten.masked_fill.Tensor, aten.masked_fill_.Tensor)
def batch_masked_fill(op: OpOverload, x: Operand, mask: Operand, value: Operand) -> Batched:
    """The kernel takes a single value, so one for each lane is chosen with `where`."""
    require_rank(op, rank_of(value), 0, 0)
    if not isinstance(value, Batched):
        return Batched(op(*broadcastable(op, (x, mask)), value))
    target, chosen, values = broadcastable(op, (x, mask, value))
    filled = torch.where(chosen, values.to(x.device, x.dtype), target)
    return Batched(target.copy_(filled) if op is aten.masked_fill_.Tensor else filled.contiguous())


@batching_rule(aten.log_sigmoid_forward.default)
def batch_log_sigmoid(op: OpOverload, x: Batched) -> tuple[Batched, Operand]:
    """Only the CPU kernel fills the buffer. Elsewhere it is an empty vector."""
    output, buffer = op(x.at(0))
    return Batched(output), Batched(buffer) if x.device.type == "cpu" else buffer


@batching_rule(aten.log_sigmoid_backward.default)
def batch_log_sigmoid_backward(op: OpOverload, grad: Operand, x: Operand, buffer: Operand) -> Any:
    if x.device.type == "cpu":
        return same_shapes(op, grad, x, buffer)
    unused = buffer.value if isinstance(buffer, Batched) else buffer
    return Batched(op(*expanded(op, (grad, x)), unused))
