"""The rules that hold for any derivatives which travel forward with a value.

Taylor mode and the forward Laplacian carry different `Derivatives`, but a linear op applies to
each part of either as it is. They differ only in what products and curved functions add.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import layerstack
from layerstack.extend import Paired, Transform, is_elementwise, linear_ops, map_leaves
from layerstack.extras.families import PIECEWISE_LINEAR, REAL_LINEAR
from layerstack.extras.leaves import has_derivatives, leaves_of, of_operands, replaced, values_of

aten = torch.ops.aten
Rule = Callable[..., Any]
# None stands for a part that is known to be zero.
Parts = Sequence[Tensor | None]


class Derivatives:
    """The payload of a value. Each part has the value's shape, after any dim for directions."""

    # The parts that have a leading dim for directions.
    STACKED: tuple[int, ...] = ()

    def __init__(self, parts: Iterable[Tensor | None]) -> None:
        self.parts: list[Any] = list(parts)

    def crossed(self, product: Rule, other: Derivatives) -> Parts:
        """Return what `product(self, other)` gains from both factors varying at once."""
        raise NotImplementedError

    @classmethod
    def paired(cls, value: Tensor, *summands: Parts) -> Paired | Tensor:
        """Pair a value with a sum of parts, which may yet have to be broadcast or promoted."""
        if not has_derivatives(value):
            return value
        totals = []
        for i, terms in enumerate(zip(*summands, strict=True)):
            is_stacked = i in cls.STACKED
            present = [aligned(t, value) if is_stacked else t for t in terms if t is not None]
            total = sum(present[1:], present[0]) if present else None
            totals.append(None if total is None else _fitted(total, value, is_stacked))
        return Paired(value, cls(totals))

    def mapped(self, linear: Rule) -> Parts:
        return [
            None if part is None else self.for_part(i, linear)(part)
            for i, part in enumerate(self.parts)
        ]

    def for_part(self, i: int, linear: Rule) -> Rule:
        return layerstack.vmap(linear) if i in self.STACKED else linear


def aligned(stacked: Tensor, value: Tensor) -> Tensor:
    """Keep the dim for directions out of the way of those that broadcasting adds."""
    for _ in range(value.ndim + 1 - stacked.ndim):
        stacked = stacked.unsqueeze(1)
    return stacked if stacked.device == value.device else stacked.to(value.device)


def _fitted(part: Tensor, value: Tensor, is_stacked: bool) -> Tensor:
    if (part.dtype, part.device) != (value.dtype, value.device):
        part = part.to(value.device, value.dtype)
    shape = (*part.shape[:is_stacked], *value.shape)
    return part if part.shape == shape else part.expand(shape)


def part_of(x: Paired, i: int) -> Tensor:
    part: Tensor | None = x.payload.parts[i]
    return torch.zeros_like(x.value) if part is None else part


def forward_transform(
    name: str, fallback: Rule, own: dict[Any, Rule], around: Callable[[Rule], Rule] = lambda r: r
) -> Transform:
    """Make a transform of these rules and its `own`. Each is wrapped by `around`."""
    transform = Transform(name, payloads=True, differentiates=True)
    rules: dict[Any, Rule] = {
        **{op: linear for op, groups in linear_ops().items() if len(groups) == 1},
        **{op: product for op, groups in linear_ops().items() if groups == ((0,), (1,))},
        **dict.fromkeys((aten.view.default, aten._unsafe_view, aten._reshape_alias), reshape),
        **dict.fromkeys((aten.add, aten.sub, aten.rsub), add),
        aten.addmm.default: affine,
        aten.linear: dense_layer,
        aten.convolution: convolution,
        **own,
    }
    for op, rule in rules.items():
        transform.handler(op)(around(rule))
    transform.handler(aten._local_scalar_dense)(read_number)
    transform.decomposition(aten.div.Tensor)(quotient)
    transform.fallback(around(fallback))
    return transform


def read_number(op: Any, x: Paired) -> Any:
    """Read it under `jvp`, which refuses a tensor that was passed in the place of a number."""
    return layerstack.jvp(lambda v: (v, op(v)), (x.value,), (x.value,), has_aux=True)[2]


# Linear ops


def _through_linear(results: Any, operands: list[Paired], apply: Rule) -> Any:
    """Pair each result with what `apply`, a linear function of the operands, makes of each part."""
    values, payload = leaves_of(Tensor, results), operands[0].payload
    if not any(map(has_derivatives, values)):
        return results
    parts = [
        payload.for_part(i, lambda *xs: leaves_of(Tensor, apply(*xs)))(
            *(part_of(x, i) for x in operands)
        )
        if any(x.payload.parts[i] is not None for x in operands)
        else [None] * len(values)
        for i in range(len(payload.parts))
    ]
    return replaced(Tensor, results, map(payload.paired, values, zip(*parts, strict=True)))


def linear(op: Any, *args: Any, **kwargs: Any) -> Any:
    """The op applies to the derivatives as it is, less the constants that it adds."""
    (slots,) = linear_ops()[op]
    if leaves_of(Paired, ([arg for i, arg in enumerate(args) if i not in slots], kwargs)):
        return NotImplemented
    results = op(*values_of(args), **kwargs)
    without_terms = [map_leaves(_zero, a) if i in slots else a for i, a in enumerate(args)]
    return _through_linear(results, leaves_of(Paired, args), of_operands(op, without_terms, kwargs))


def _zero(term: Any) -> Any:
    if isinstance(term, Tensor):
        return torch.zeros((), dtype=term.dtype, device=term.device).expand(term.shape)
    return term if isinstance(term, Paired) else 0


def is_flat(op: Any, operands: list[Paired]) -> bool:
    """Whether the call has no second derivative."""
    is_real = not any(x.value.is_complex() for x in operands)
    return REAL_LINEAR.has(op) or (is_real and PIECEWISE_LINEAR.has(op))


def flat(op: Any, *args: Any, **kwargs: Any) -> Any:
    """With no second derivative, each part goes through the op as a tangent would."""
    operands, call = leaves_of(Paired, (args, kwargs)), of_operands(op, args, kwargs)
    point = tuple(x.value for x in operands)
    return _through_linear(call(*point), operands, lambda *v: layerstack.jvp(call, point, v)[1])


def reshape(op: Any, x: Paired, *args: Any) -> Any:
    """The derivatives need not be laid out like their value, so they may have no such view."""
    value = op(x.value, *args)

    def reshaped(part: Tensor) -> Tensor:
        return part.reshape((*part.shape[: part.ndim - x.value.ndim], *value.shape))

    return x.payload.paired(value, _each(reshaped, x))


def _each(fn: Callable[[Tensor], Tensor], x: Paired) -> Parts:
    """Apply a linear function that takes a dim for directions as it is."""
    return [None if part is None else fn(part) for part in x.payload.parts]


def add(op: Any, left: Any, right: Any, alpha: Any = 1) -> Any:
    value = op(*values_of((left, right)), alpha=alpha)
    weights = {aten.add: (1, alpha), aten.sub: (1, -alpha), aten.rsub: (-alpha, 1)}
    terms = zip((left, right), weights[op.overloadpacket], strict=True)
    varying = [(x, weight) for x, weight in terms if isinstance(x, Paired)]
    return varying[0][0].payload.paired(value, *(_scaled(*term) for term in varying))


def _scaled(x: Paired, weight: Any) -> Parts:
    return _each(lambda part: part if weight == 1 else part * weight, x)


# Products


def _product_rule(value: Tensor, times: Rule, left: Any, right: Any) -> Any:
    """Find the derivatives of `value`, which is `times(left, right)` plus a constant."""
    a, b = values_of((left, right))
    summands = []
    if isinstance(left, Paired):
        summands.append(left.payload.mapped(lambda part: times(part, b)))
    if isinstance(right, Paired):
        summands.append(right.payload.mapped(lambda part: times(a, part)))
    if len(summands) == 2:
        summands.append(left.payload.crossed(times, right.payload))
    return (left if isinstance(left, Paired) else right).payload.paired(value, *summands)


def product(op: Any, left: Any, right: Any) -> Any:
    return _product_rule(op(*values_of((left, right))), op, left, right)


def affine(op: Any, term: Any, left: Any, right: Any, **scales: Any) -> Any:
    if scales or isinstance(term, Paired):
        return NotImplemented
    return _product_rule(op(term, *values_of((left, right))), torch.mm, left, right)


def dense_layer(op: Any, x: Any, weight: Any, bias: Any = None) -> Any:
    """Only a shortcut: the op takes a dim for directions as it is."""
    if isinstance(weight, Paired) or isinstance(bias, Paired):
        return NotImplemented
    return x.payload.paired(op(x.value, weight, bias), _each(lambda part: op(part, weight), x))


def convolution(op: Any, x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    if isinstance(bias, Paired):
        return NotImplemented
    value = op(*values_of((x, weight)), bias, *options)
    return _product_rule(value, lambda a, b: op(a, b, None, *options), x, weight)


def quotient(op: Any, left: Any, right: Tensor) -> Any:
    return left * right.to(torch.result_type(left, right)).reciprocal()


# Elementwise functions


def sole_real_operand(op: Any, args: Any, kwargs: Any) -> Paired | None:
    """Return the operand of a call that is a real function of one real number at a time."""
    x, *others = leaves_of(Paired, (args, kwargs))
    numbers = values_of(leaves_of(Tensor | Paired | complex, (args, kwargs)))
    is_complex = any(isinstance(n, complex) or n.is_complex() for n in numbers)
    return None if others or is_complex or not is_elementwise(op) else x
