"""Ragged rules for products, and for the layers that apply one weight to each row.

The padding of each operand is zero and that of the result is guarded, so the sums that make a
value or a weight's gradient meet only zeros there.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import Op, tensors_in
from layerstack.core.ragged import Dim, Ragged
from layerstack.ordinary.ragged.padding import (
    broadcast,
    dims_of,
    filled,
    guarded,
    is_uneven,
    ragged,
    require,
    rule,
    same,
)

aten = torch.ops.aten


@rule(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.vdot)
def matmul(op: Op, x: Tensor, y: Tensor) -> Tensor:
    require(x.ndim and y.ndim)
    left, right = dims_of(x), dims_of(y)
    rows, columns = left[-2:-1], right[-1:] if y.ndim > 1 else []
    inner = same(left[-1], right[-1 - len(columns)])
    batch = broadcast(left[:-2], right[:-2])
    factors = filled(x, [*batch, *rows, inner], 0), filled(y, [*batch, inner, *columns], 0)
    return guarded(op.overload(*factors), [*batch, *rows, *columns])


@rule(aten.einsum)
def einsum(op: Op, equation: str, operands: list[Tensor], **options: Any) -> Tensor:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    require(len(terms) == len(operands))

    def labels(term: str, rank: int) -> list[Any]:
        """The dims of an ellipsis are numbered from its end."""
        before, dots, after = term.partition("...")
        return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

    named = [labels(term, x.ndim) for term, x in zip(terms, operands, strict=True)]
    sizes: dict[Any, Dim] = {}
    for names, x in zip(named, operands, strict=True):
        require(len(names) == x.ndim)
        for name, dim in zip(names, dims_of(x), strict=True):
            (sizes[name],) = broadcast([sizes.get(name, 1)], [dim])
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    pairs = zip(named, operands, strict=True)
    factors = [filled(x, [sizes[name] for name in names], 0) for names, x in pairs]
    result = op.overload(equation, factors, **options)
    return guarded(result, [sizes[name] for name in labels(output, result.ndim)])


@rule(aten.outer)
def outer(op: Op, x: Tensor, y: Tensor) -> Tensor:
    require(x.ndim == y.ndim == 1)
    return x.unsqueeze(1) * y


@rule(aten.addmm.default, aten.addmv.default, aten.baddbmm.default)
def add_product(op: Op, start: Tensor, x: Tensor, y: Tensor, **scales: Any) -> Tensor:
    require(not scales and x.ndim == 2 + (op.name == "baddbmm") == y.ndim + (op.name == "addmv"))
    return (x @ y).add_(start)


@rule(aten.linear, aten.layer_norm, aten.rms_norm)
def by_rows(op: Op, x: Tensor, *args: Any) -> Tensor:
    named, dims = op.bind((x, *args), {}), dims_of(x)
    is_linear = op.name == "linear"
    width = 1 if is_linear else len(named["normalized_shape"])
    if any(map(is_uneven, dims[-width:])) or any(type(w) is Ragged for w in tensors_in(args)):
        require(is_linear)
        product = x @ named["weight"].t()
        return product if named["bias"] is None else product + named["bias"]  # type: ignore[no-any-return]
    require(named.get("eps") is None or named["eps"] > 0)  # A row of zeros would be NaN.
    result = op.overload(filled(x, dims, 0), *args)
    return guarded(result, dims[: result.ndim])


@rule(aten.embedding.default)
def embedding(op: Op, weight: Tensor, labels: Tensor, *args: Any) -> Tensor:
    require(type(weight) is not Ragged and not any(args[1:]))  # Frequencies would count padding.
    dims = dims_of(labels)
    return guarded(op.overload(weight, filled(labels, dims, 0), *args), [*dims, 1])


@rule(aten.one_hot)
def one_hot(op: Op, labels: Tensor, classes: int = -1) -> Tensor:
    require(classes > 0)
    dims = dims_of(labels)
    return ragged(op.overload(filled(labels, dims, 0), classes), [*dims, classes])
