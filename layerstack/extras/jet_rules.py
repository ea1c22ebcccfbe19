"""How each op moves the derivatives along a curve forward. Part k - 1 is the k-th derivative."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

import layerstack
from layerstack.extend import Paired
from layerstack.extras.families import SAFE_TO_OPEN
from layerstack.extras.forward_rules import (
    Derivatives,
    Parts,
    Rule,
    flat,
    forward_transform,
    is_flat,
    part_of,
    sole_real_operand,
)
from layerstack.extras.leaves import leaves_of, of_operands, replaced
from layerstack.extras.series import SLOPES, add_product, through

aten = torch.ops.aten


class Terms(Derivatives):
    def crossed(self, product: Rule, other: Derivatives) -> Parts:
        """Leibniz's rule, without its first and last term."""
        totals: list[Tensor | None] = [None] * len(self.parts)
        for i, a in enumerate(self.parts, 1):
            for j, b in enumerate(other.parts[:-i], 1):
                if a is not None and b is not None:
                    factors = (a, b) if product is aten.mul.Tensor else (product(a, b), 1)
                    total, weight = totals[i + j - 1], math.comb(i + j, i)
                    totals[i + j - 1] = add_product(total, weight, *factors)
        return totals


def any_op(op: Any, *args: Any, **kwargs: Any) -> Any:
    operands = leaves_of(Paired, (args, kwargs))
    if op in SLOPES and (x := sole_real_operand(op, args, kwargs)):
        value = op(x.value, *args[1:])
        return Terms.paired(value, through(op, value, [x.value, *x.payload.parts], *args[1:]))
    if is_flat(op, operands):
        return flat(op, *args, **kwargs)
    # With an `alpha` of 0 a kernel may skip a NaN, which the decomposition would multiply.
    if SAFE_TO_OPEN.has(op) and kwargs.get("alpha") != 0:
        return NotImplemented
    return _by_jvp(of_operands(op, args, kwargs), operands)


def _by_jvp(call: Rule, operands: list[Paired]) -> Any:
    """The k-th derivative of a result is the (k - 1)-th of its tangent, whose ops have rules."""
    order = len(operands[0].payload.parts)

    def shortened(value: Tensor, parts: Parts) -> Paired | Tensor:
        is_constant = all(part is None for part in parts)
        return value if is_constant else Paired(value, Terms(parts))

    def with_tangents(point: Any, tangents: Any) -> Any:
        def tensors_and_results(*point: Tensor) -> Any:
            results = call(*point)
            return leaves_of(Tensor, results), results

        return layerstack.jvp(tensors_and_results, point, tangents, has_aux=True)[1:]

    point = tuple(shortened(x.value, x.payload.parts[:-1]) for x in operands)
    tangents = tuple(shortened(part_of(x, 0), x.payload.parts[1:]) for x in operands)
    slopes, results = (TAYLOR(with_tangents) if order > 1 else with_tangents)(point, tangents)

    def paired(result: Paired | Tensor, slope: Paired | Tensor) -> Paired | Tensor:
        value = result.value if isinstance(result, Paired) else result
        if isinstance(slope, Paired):
            return Terms.paired(value, [slope.value, *slope.payload.parts])
        return Terms.paired(value, [slope, *[None] * (order - 1)])

    either = Paired | Tensor
    return replaced(either, results, map(paired, leaves_of(either, results), slopes))


TAYLOR = forward_transform("jet", any_op, {})


@TAYLOR.decomposition(aten.gelu.default)
def gelu(op: Any, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))


@TAYLOR.decomposition(aten.addcmul.default)
def addcmul(op: Any, term: Tensor, left: Tensor, right: Tensor, value: Any = 1) -> Tensor:
    """The rules use this op themselves, so one `jet` around another meets many."""
    return term.add(left * right, alpha=value)
