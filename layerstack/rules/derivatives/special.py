"""Bessel and Airy functions and orthogonal polynomials, which PyTorch takes for constants.

Their kernels do not decompose into ops that have derivatives. So each is an `autograd.Function`
that computes its derivative of some order, and whose own derivative is that of the next order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack.core.shape_dtype import widened
from layerstack.private import OpOverload
from layerstack.rules.derivatives import bessel, polynomials
from layerstack.rules.derivatives.registry import register_derivation

# Called as `derivative(order, x)`, or with the degree of a polynomial after `x`.
Derivative = Callable[..., Tensor]
DERIVATIVES: dict[OpOverload, Derivative] = {**bessel.DERIVATIVES, **polynomials.DERIVATIVES}


class SpecialFunction(torch.autograd.Function):
    """The derivative of `op` in `x` of a given order. A `degree` is a number, or shaped as `x`."""

    @staticmethod
    def forward(op: OpOverload, order: int, x: Tensor, *degree: Any) -> Any:
        if order == 0:
            return op(x, *degree)
        return DERIVATIVES[op](order, widened(x), *degree).to(x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.op, ctx.order, *operands = inputs
        tensors = [x for x in operands if isinstance(x, Tensor)]
        ctx.numbers = operands[len(tensors) :]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (None, None, grad * _slope(ctx), None)[: len(ctx.needs_input_grad)]

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[2] * _slope(ctx)

    @staticmethod
    def vmap(info: Any, in_dims: Any, op: OpOverload, order: int, *operands: Any) -> Any:
        """Take all lanes at once, so that they need not agree on the highest degree."""

        def lanes_first(x: Any, dim: int | None) -> Any:
            if not isinstance(x, Tensor):
                return x
            return x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)

        return _apply(op, order, *map(lanes_first, operands, in_dims[2:])), 0


def _apply(op: OpOverload, order: int, *operands: Any) -> Tensor:
    result: Tensor = SpecialFunction.apply(op, order, *operands)  # type: ignore[no-untyped-call]
    return result


def _slope(ctx: Any) -> Tensor:
    return _apply(ctx.op, ctx.order + 1, *ctx.saved_tensors, *ctx.numbers)


def special_function(op: OpOverload, x: Tensor, *degree: Any) -> Tensor:
    if not degree or not isinstance(degree[0], Tensor):
        return _apply(op, 0, x, *degree)
    # The kernel rounds the degree to a whole number, so the slope along it is 0.
    dtype = torch.result_type(x, degree[0])
    pair = [each.to(x.device if x.ndim else degree[0].device, dtype) for each in (x, degree[0])]
    return _apply(op, 0, *torch.broadcast_tensors(pair[0], pair[1].detach()))


register_derivation(special_function, *DERIVATIVES)
