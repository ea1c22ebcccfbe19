"""How each op moves a Jacobian and a Laplacian forward.

For y = f(x), the chain rule gives J(y) = f'(x) J(x) and L(y) = f'(x) L(x) + sum_d f''(x)[J_d, J_d],
where J_d is the derivative by one input element. Nested `jvp` computes that for any op; the other
rules only do it with less work.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import layerstack
from layerstack.extend import Paired
from layerstack.extras.forward_rules import (
    Derivatives,
    Parts,
    Rule,
    aligned,
    flat,
    forward_transform,
    is_flat,
    part_of,
    sole_real_operand,
)
from layerstack.extras.leaves import has_derivatives, leaves_of, of_operands, replaced
from layerstack.extras.series import SLOPES, add_product, through
from layerstack.extras.slots import Slots, with_slots

aten = torch.ops.aten
JACOBIAN, LAPLACIAN = 0, 1


class Curvature(Derivatives):
    """A Jacobian, with a leading dim for the input's elements, and a Laplacian."""

    STACKED = (JACOBIAN,)
    # If set, that dim has only a few slots.
    slots: Slots | None = None

    def crossed(self, product: Rule, other: Derivatives) -> Parts:
        return None, 2 * layerstack.vmap(product)(self.parts[0], other.parts[0]).sum(0)


def any_op(op: Any, *args: Any, **kwargs: Any) -> Any:
    operands, call = leaves_of(Paired, (args, kwargs)), of_operands(op, args, kwargs)
    if x := sole_real_operand(op, args, kwargs):
        value = call(x.value)
        if isinstance(value, Tensor) and not value.is_complex():
            return _elementwise(op, call, x, value, args[1:]) if has_derivatives(value) else value
    return flat(op, *args, **kwargs) if is_flat(op, operands) else _by_jvp(call, operands)


def _by_jvp(call: Rule, operands: list[Paired]) -> Any:
    jacobians = [part_of(x, JACOBIAN) for x in operands]
    # Along x + t J_d + t^2 L / 2n, the second derivatives of all n directions sum to the Laplacian.
    bends = tuple(part_of(x, LAPLACIAN) / jacobians[0].shape[0] for x in operands)
    outputs = []

    def tensors(*values: Tensor) -> list[Tensor]:
        outputs.append(call(*values))
        return leaves_of(Tensor, outputs[-1])

    def along(*slopes: Tensor) -> Any:
        point = tuple(x.value for x in operands)
        (value, slope), (_, bend) = layerstack.jvp(
            lambda x, v: layerstack.jvp(tensors, x, v), (point, slopes), (slopes, bends)
        )
        return value, slope, bend

    # The op runs once, so all directions share its random draws and its value.
    parts = zip(*layerstack.vmap(along, randomness="same")(*jacobians), strict=True)
    results = [Curvature.paired(y[0], (jacobian, bend.sum(0))) for y, jacobian, bend in parts]
    return replaced(Tensor, outputs[0], results)


def _elementwise(op: Any, call: Rule, x: Paired, value: Tensor, options: Any) -> Any:
    """With one varying operand, the op's own derivatives are found once, not for each direction."""
    if op in SLOPES:
        first, second = through(op, value, (x.value, 1, None), *options)
    else:
        point, ones = (x.value,), (torch.ones_like(x.value),)
        if is_flat(op, [x]):
            first, second = layerstack.jvp(call, point, ones)[1], None
        else:
            first, second = layerstack.jvp(
                lambda t: layerstack.jvp(call, (t,), ones)[1], point, ones
            )
    jacobian, laplacian = x.payload.parts
    bend = None if second is None else second * _sum_of_squares(jacobian)
    laplacian = add_product(bend, 1, first, laplacian)
    return Curvature.paired(
        value, ((0 if first is None else first) * aligned(jacobian, value), laplacian)
    )


def _sum_of_squares(jacobian: Tensor) -> Tensor:
    return (jacobian * jacobian).sum(0)


def softmax(op: Any, x: Paired, dim: int, *options: Any) -> Any:
    value, is_log = op(x.value, dim, *options), op is aten._log_softmax.default
    if not value.ndim:
        return value
    dim = dim % value.ndim - value.ndim  # Counted from the end, it fits the Jacobian too.
    weights = value.exp() if is_log else value
    jacobian, laplacian = part_of(x, JACOBIAN), part_of(x, LAPLACIAN)
    centred = jacobian - (weights * jacobian).sum(dim, keepdim=True)
    spread = _sum_of_squares(centred)
    laplacian = laplacian - (weights * (laplacian + spread)).sum(dim, keepdim=True)
    if is_log:
        return Curvature.paired(value, (centred, laplacian))
    return Curvature.paired(value, (weights * centred, weights * (laplacian + spread)))


def slogdet(op: Any, x: Paired) -> Any:
    if x.value.is_complex():
        return NotImplemented
    sign, value, *factors = op(x.value)
    inverse = torch.linalg.inv_ex(x.value).inverse
    steps = inverse @ part_of(x, JACOBIAN)
    laplacian = (inverse.mT * part_of(x, LAPLACIAN) - (steps * steps.mT).sum(0)).sum((-2, -1))
    return sign, Curvature.paired(value, (steps.diagonal(0, -2, -1).sum(-1), laplacian)), *factors


_OWN: dict[Any, Rule] = dict.fromkeys(
    (aten._softmax, aten._safe_softmax, aten._log_softmax), softmax
)
FORWARD_LAPLACIAN = forward_transform(
    "laplacian", any_op, {**_OWN, aten._linalg_slogdet: slogdet}, with_slots
)
