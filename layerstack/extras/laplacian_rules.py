"""How each op moves a Jacobian and a Laplacian forward.

For y = f(x), the chain rule gives J(y) = f'(x) J(x) and L(y) = f'(x) L(x) + sum_d f''(x)[J_d, J_d],
where J_d is the derivative by one input element. Nested `jvp` computes that for any op; the other
handlers only do it with less work.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import layerstack
from layerstack.extend import Paired, Transform, is_elementwise, linear_ops, map_leaves

aten = torch.ops.aten
FORWARD_LAPLACIAN = Transform("laplacian", payloads=True, differentiates=True)
handler, decomposition = FORWARD_LAPLACIAN.handler, FORWARD_LAPLACIAN.decomposition


class Jet(NamedTuple):
    """The derivatives of a value. The Jacobian has a leading dim for the input's elements."""

    jacobian: Tensor
    # None where it is known to be zero.
    laplacian: Tensor | None


def _values(tree: Any) -> Any:
    return map_leaves(lambda x: x.value if isinstance(x, Paired) else x, tree)


def _leaves(kind: type, tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda x: found.append(x) if isinstance(x, kind) else None, tree)
    return found


def _replaced(kind: type, tree: Any, replacements: Any) -> Any:
    remaining = iter(replacements)
    return map_leaves(lambda x: next(remaining) if isinstance(x, kind) else x, tree)


def _has_derivatives(value: Tensor) -> bool:
    return value.is_floating_point() or value.is_complex()


def _paired(value: Tensor, jacobian: Tensor, laplacian: Tensor | None) -> Paired | Tensor:
    """Pair a value with derivatives that may yet have to be broadcast or promoted like it."""
    if not _has_derivatives(value):
        return value

    def fitted(part: Tensor, shape: tuple[int, ...]) -> Tensor:
        part = part if part.dtype == value.dtype else part.to(value.dtype)
        return part if part.shape == shape else part.expand(shape)

    jacobian = fitted(_aligned(jacobian, value), (jacobian.shape[0], *value.shape))
    return Paired(
        value, Jet(jacobian, None if laplacian is None else fitted(laplacian, value.shape))
    )


def _aligned(jacobian: Tensor, value: Tensor) -> Tensor:
    """Keep the leading dim of a Jacobian out of the way of those that broadcasting adds."""
    for _ in range(value.ndim + 1 - jacobian.ndim):
        jacobian = jacobian.unsqueeze(1)
    return jacobian if jacobian.device == value.device else jacobian.to(value.device)


def _laplacian_of(x: Paired) -> Tensor:
    laplacian: Tensor | None = x.payload.laplacian
    return torch.zeros_like(x.value) if laplacian is None else laplacian


def _total(*terms: Tensor | None) -> Any:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


@FORWARD_LAPLACIAN.fallback
def any_op(op: Any, *args: Any, **kwargs: Any) -> Any:
    operands = _leaves(Paired, (args, kwargs))
    if is_elementwise(op):
        result = elementwise(op, *args, **kwargs)
        if result is not NotImplemented:
            return result
    directions = operands[0].payload.jacobian.shape[0]
    # Along x + t J_d + t^2 L / 2n, the second derivatives of all n directions sum to the Laplacian.
    bends = tuple(_laplacian_of(x) / directions for x in operands)
    outputs = []

    def call(*values: Tensor) -> list[Tensor]:
        given, options = _replaced(Paired, (args, kwargs), values)
        result = op(*given, **options)
        outputs.append(result)
        return _leaves(Tensor, result)

    def along(*slopes: Tensor) -> Any:
        point = tuple(x.value for x in operands)
        (value, slope), (_, bend) = layerstack.jvp(
            lambda x, v: layerstack.jvp(call, x, v), (point, slopes), (slopes, bends)
        )
        return value, slope, bend

    # The op runs once, so all directions share its random draws and its value.
    mapped = layerstack.vmap(along, randomness="same")
    parts = zip(*mapped(*(x.payload.jacobian for x in operands)), strict=True)
    return _replaced(Tensor, outputs[0], [_paired(y[0], j, bend.sum(0)) for y, j, bend in parts])


@handler(aten._local_scalar_dense)
def read_number(op: Any, x: Paired) -> Any:
    """Read it under `jvp`, which refuses a tensor that was passed in the place of a number."""
    return layerstack.jvp(lambda v: (v, op(v)), (x.value,), (x.value,), has_aux=True)[2]


# Linear ops


@handler(*(op for op, groups in linear_ops().items() if len(groups) == 1))
def linear(op: Any, *args: Any, **kwargs: Any) -> Any:
    """The op applies to the derivatives as it is. Later handlers replace this one for some ops."""
    (slots,) = linear_ops()[op]
    if _leaves(Paired, ([arg for i, arg in enumerate(args) if i not in slots], kwargs)):
        return NotImplemented
    operands, results = _leaves(Paired, args), op(*_values(args), **kwargs)
    values = _leaves(Tensor, results)
    if not any(map(_has_derivatives, values)):
        return results
    without_terms = [map_leaves(_zero, a) if i in slots else a for i, a in enumerate(args)]

    def apply(*parts: Tensor) -> list[Any]:
        return _leaves(Tensor, op(*_replaced(Paired, without_terms, parts), **kwargs))

    jacobians = layerstack.vmap(apply)(*(x.payload.jacobian for x in operands))
    laplacians = [None] * len(values)
    if any(x.payload.laplacian is not None for x in operands):
        laplacians = apply(*map(_laplacian_of, operands))
    return _replaced(Tensor, results, map(_paired, values, jacobians, laplacians))


def _zero(term: Any) -> Any:
    if isinstance(term, Tensor):
        return torch.zeros((), dtype=term.dtype, device=term.device).expand(term.shape)
    return term if isinstance(term, Paired) else 0


@handler(aten.view.default, aten._unsafe_view, aten._reshape_alias)
def reshape(op: Any, x: Paired, *args: Any) -> Any:
    """The derivatives need not be laid out like their value, so they may have no such view."""
    value, (jacobian, laplacian) = op(x.value, *args), x.payload
    laplacian = None if laplacian is None else laplacian.reshape(value.shape)
    return _paired(value, jacobian.reshape(jacobian.shape[0], *value.shape), laplacian)


@handler(aten.add, aten.sub, aten.rsub)
def add(op: Any, left: Any, right: Any, alpha: Any = 1) -> Any:
    value = op(*_values((left, right)), alpha=alpha)
    weights = {aten.add: (1, alpha), aten.sub: (1, -alpha), aten.rsub: (-alpha, 1)}
    jacobians, laplacians = [], []
    for x, weight in zip((left, right), weights[op.overloadpacket], strict=True):
        if isinstance(x, Paired):
            jet = x.payload if weight == 1 else _scaled(x.payload, weight)
            jacobians.append(_aligned(jet.jacobian, value))
            laplacians.append(jet.laplacian)
    return _paired(value, _total(*jacobians), _total(*laplacians))


def _scaled(jet: Jet, weight: Any) -> Jet:
    return Jet(jet.jacobian * weight, None if jet.laplacian is None else jet.laplacian * weight)


# Products


def _product_rule(value: Tensor, product: Callable[..., Tensor], left: Any, right: Any) -> Any:
    """Find the derivatives of `value`, which is `product(left, right)` plus a constant."""
    a, b = _values((left, right))
    jacobians, laplacians = [], []
    partials: list[Callable[[Tensor], Tensor]] = [lambda t: product(t, b), lambda t: product(a, t)]
    for x, times in zip((left, right), partials, strict=True):
        if isinstance(x, Paired):
            jacobian, laplacian = x.payload
            jacobians.append(layerstack.vmap(times)(jacobian))
            laplacians.append(None if laplacian is None else times(laplacian))
    if len(jacobians) == 2:
        crossed = layerstack.vmap(product)(left.payload.jacobian, right.payload.jacobian)
        laplacians.append(2 * crossed.sum(0))
    return _paired(value, _total(*jacobians), _total(*laplacians))


@handler(*(op for op, groups in linear_ops().items() if groups == ((0,), (1,))))
def product(op: Any, left: Any, right: Any) -> Any:
    return _product_rule(op(*_values((left, right))), op, left, right)


@handler(aten.addmm.default)
def affine(op: Any, term: Any, left: Any, right: Any, **scales: Any) -> Any:
    if scales or isinstance(term, Paired):
        return NotImplemented
    return _product_rule(op(term, *_values((left, right))), torch.mm, left, right)


@handler(aten.linear)
def dense_layer(op: Any, x: Any, weight: Any, bias: Any = None) -> Any:
    """Only a shortcut: the op takes the Jacobian's leading dim as it is."""
    if isinstance(weight, Paired) or isinstance(bias, Paired):
        return NotImplemented
    jacobian, laplacian = x.payload
    laplacian = None if laplacian is None else op(laplacian, weight)
    return _paired(op(x.value, weight, bias), op(jacobian, weight), laplacian)


@handler(aten.convolution)
def convolution(op: Any, x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    if isinstance(bias, Paired):
        return NotImplemented
    value = op(*_values((x, weight)), bias, *options)
    return _product_rule(value, lambda a, b: op(a, b, None, *options), x, weight)


@decomposition(aten.div.Tensor)
def quotient(op: Any, left: Any, right: Tensor) -> Any:
    return left * right.to(torch.result_type(left, right)).reciprocal()


# Elementwise functions

# The first and second derivative, given the input and the output.
_SLOPES: dict[Any, Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]] = {
    aten.exp.default: lambda x, y: (y, y),
    aten.sin.default: lambda x, y: (x.cos(), -y),
    aten.cos.default: lambda x, y: (-x.sin(), -y),
    aten.relu.default: lambda x, y: ((x > 0).to(y.dtype), None),
    aten.tanh.default: lambda x, y: (first := 1 - y * y, -2 * y * first),
    aten.sigmoid.default: lambda x, y: (first := y * (1 - y), first * (1 - 2 * y)),
    aten.reciprocal.default: lambda x, y: (first := -y * y, -2 * y * first),
}


def elementwise(op: Any, *args: Any, **kwargs: Any) -> Any:
    """With one varying operand, the op's own derivatives are found once, not for each direction."""
    given, options = _values((args, kwargs))
    value, operands = op(*given, **options), _leaves(Paired, (args, kwargs))
    if isinstance(value, Tensor) and not _has_derivatives(value):
        return value
    (x, *others) = operands
    if others or not isinstance(value, Tensor) or value.is_complex() or x.value.is_complex():
        return NotImplemented
    if op in _SLOPES:
        first, second = _SLOPES[op](x.value, value)
    else:
        first, second = _slopes(lambda t: op(*_replaced(Paired, args, [t]), **kwargs), x.value)
    jacobian, laplacian = x.payload
    bend = None if second is None else second * _sum_of_squares(jacobian)
    slope = None if laplacian is None else first * laplacian
    return _paired(value, first * _aligned(jacobian, value), _total(slope, bend))


def _slopes(fn: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    ones = (torch.ones(x.shape, dtype=x.dtype, device=x.device),)
    first, second = layerstack.jvp(lambda t: layerstack.jvp(fn, (t,), ones)[1], (x,), ones)
    return first, second


def _sum_of_squares(jacobian: Tensor) -> Tensor:
    return (jacobian * jacobian).sum(0)


# Softmax and determinants


@handler(aten._softmax, aten._safe_softmax, aten._log_softmax)
def softmax(op: Any, x: Paired, dim: int, *options: Any) -> Any:
    value, is_log = op(x.value, dim, *options), op is aten._log_softmax.default
    if not value.ndim:
        return value
    dim = dim % value.ndim - value.ndim  # Counted from the end, it fits the Jacobian too.
    weights, laplacian = value.exp() if is_log else value, _laplacian_of(x)
    centred = x.payload.jacobian - (weights * x.payload.jacobian).sum(dim, keepdim=True)
    spread = _sum_of_squares(centred)
    laplacian = laplacian - (weights * (laplacian + spread)).sum(dim, keepdim=True)
    if is_log:
        return _paired(value, centred, laplacian)
    return _paired(value, weights * centred, weights * (laplacian + spread))


@handler(aten._linalg_slogdet)
def slogdet(op: Any, x: Paired) -> Any:
    if x.value.is_complex():
        return NotImplemented
    sign, value, *factors = op(x.value)
    inverse = torch.linalg.inv_ex(x.value).inverse
    steps = inverse @ x.payload.jacobian
    laplacian = (inverse.mT * _laplacian_of(x) - (steps * steps.mT).sum(0)).sum((-2, -1))
    return sign, _paired(value, steps.diagonal(0, -2, -1).sum(-1), laplacian), *factors
