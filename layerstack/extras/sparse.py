"""Sparse Jacobians and Hessians, from a few products with the sum of many basis vectors each.

The function runs once. That run finds the pattern, and is recorded for the products.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import layerstack
from layerstack.extend import (
    Linearization,
    Paired,
    Primals,
    constant,
    replayable,
    sparse_result,
    unseen,
)
from layerstack.extras.colouring import Plan, count_of, plan, symmetric_plan
from layerstack.extras.dependencies import Dependencies
from layerstack.extras.elements import first_labels
from layerstack.extras.leaves import joined, leaves_of, starts_of, values_of
from layerstack.extras.pattern_rules import PATTERN, Sources

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]
# The latest patterns with their plans, since a solver asks for the same one at every step.
_RECENT: collections.deque[tuple[Any, Tensor, Tensor, Plan]] = collections.deque(maxlen=4)


@replayable
def sparse_jacobian(fn: Function, argnums: Argnums = 0, *, has_aux: bool = False) -> Function:
    """Like `jacrev`, but each block is a sparse COO tensor, and no dense one is formed.

    It stores each entry that the ops of `fn` could make nonzero, even one that is zero now.
    """

    def jacobian_of(*args: Any, **kwargs: Any) -> Any:
        restricted, point = Primals.chosen("sparse_jacobian", fn, argnums, args, kwargs)
        return _sparse("sparse_jacobian", restricted, point, argnums, has_aux, False)

    return jacobian_of


@replayable
def sparse_hessian(fn: Function, argnums: Argnums = 0, *, has_aux: bool = False) -> Function:
    """Like `hessian` of a function that gives one real number, with sparse COO blocks."""

    def hessian_of(*args: Any, **kwargs: Any) -> Any:
        restricted, point = Primals.chosen("sparse_hessian", fn, argnums, args, kwargs)
        gradient = functools.partial(_gradient, restricted, argnums, has_aux)
        return _sparse("sparse_hessian", gradient, point, argnums, has_aux, True)

    return hessian_of


def _gradient(fn: Function, argnums: Argnums, has_aux: bool, *arguments: Any) -> Any:
    """This is `grad`, with errors that name the transform that the user called."""
    point = Primals("sparse_hessian", arguments)
    linear = Linearization(
        "sparse_hessian", lambda *tensors: fn(*point.rebuild(tensors)), point.tensors, has_aux
    )
    y = linear.output
    if not isinstance(y, Tensor) or y.ndim:
        kind = f"has shape {list(y.shape)}" if isinstance(y, Tensor) else f"is a {type(y).__name__}"
        raise layerstack.TransformError(
            "sparse_hessian cannot differentiate the function's output.",
            f"It {kind}, and must be a real tensor with no dims.",
            "Reduce it with .sum(), return other values as aux with has_aux=True, or use "
            "sparse_jacobian of jacrev.",
        )
    tree = point.derivative(linear.pull([torch.ones((), dtype=y.dtype, device=y.device)]))
    gradient = tree[0] if isinstance(argnums, int) else tree
    return (gradient, linear.aux) if has_aux else gradient


def _sparse(
    who: str, fn: Function, point: Primals, argnums: Argnums, has_aux: bool, is_symmetric: bool
) -> Any:
    inputs = point.tensors
    starts = starts_of(inputs)
    graph, found = Dependencies(starts[-1]), list[Any]()

    def seeded(x: Tensor, start: int) -> Paired:
        return Paired(x, Sources(graph, unseen(lambda: first_labels(x, start))))

    def run(*tensors: Tensor) -> Any:
        result = PATTERN(fn)(*point.rebuild(map(seeded, tensors, starts)))
        found.extend(leaves_of(Paired | Tensor, result))
        return values_of(result)

    linear = Linearization(who, run, inputs, has_aux)
    outputs = leaves_of(Tensor, linear.output)

    def find() -> tuple[Tensor, Tensor, Plan]:
        shape = starts_of(outputs)[-1], starts[-1]
        if linear.has_hooks:
            return _row_by_row(*shape)
        nodes = [
            y.payload.nodes.flatten() if isinstance(y, Paired) else torch.zeros(y.numel()).long()
            for y in found[: len(outputs)]
        ]
        pattern = graph.pattern(torch.cat(nodes))
        return _planned(*pattern, shape, is_symmetric and not graph.has_function)

    rows, columns, chosen = unseen(find)
    products = joined(
        _products(linear.push, chosen.column_colours, inputs)
        + _products(linear.pull, chosen.row_colours, outputs)
        or [inputs[0].new_zeros(0)]
    )

    def block(y: Tensor, top: int, x: Tensor, left: int) -> Tensor:
        def entries() -> tuple[Tensor, Tensor]:
            i, j = rows - top, columns - left
            is_inside = (i >= 0) & (i < y.numel()) & (j >= 0) & (j < x.numel())
            indices = _unravelled(i[is_inside], y), _unravelled(j[is_inside], x)
            return torch.cat(indices), chosen.places[is_inside]

        indices, places = (constant(each, products.device) for each in unseen(entries))
        values = products.index_select(0, places).to(torch.promote_types(y.dtype, x.dtype))
        return sparse_result(indices, values, (*y.shape, *x.shape))

    def by_input(y: Tensor, top: int) -> Any:
        tree = point.derivative(
            block(y, top, x, left) for x, left in zip(inputs, starts, strict=False)
        )
        return tree[0] if isinstance(argnums, int) else tree

    jacobian = linear.derivative(map(by_input, outputs, starts_of(outputs)))
    return (jacobian, linear.aux) if has_aux else jacobian


def _row_by_row(height: int, width: int) -> tuple[Tensor, Tensor, Plan]:
    """A hook may move or clip a gradient, so every entry counts, and no rows share a product."""
    places = torch.arange(height * width)
    rows, columns = torch.cartesian_prod(torch.arange(height), torch.arange(width)).t()
    return rows, columns, Plan(torch.full((width,), -1), torch.arange(height), places)


def _planned(
    rows: Tensor, columns: Tensor, shape: tuple[int, int], is_symmetric: bool
) -> tuple[Tensor, Tensor, Plan]:
    if is_symmetric:
        size = max(shape[0], 1)
        pairs = torch.cat([rows * size + columns, columns * size + rows]).unique()
        rows, columns = pairs // size, pairs % size
    for kind, *pattern, known in tuple(_RECENT):
        if kind == (shape, is_symmetric) and all(map(torch.equal, pattern, (rows, columns))):
            return rows, columns, known
    made = symmetric_plan(rows, columns, shape[0]) if is_symmetric else plan(rows, columns, *shape)
    _RECENT.append(((shape, is_symmetric), rows, columns, made))
    return rows, columns, made


def _products(linear: Function, colours: Tensor, like: list[Tensor]) -> list[Tensor]:
    """Apply `linear` to the sum of the basis vectors of each colour, and flatten all that."""
    count, device = unseen(lambda: count_of(colours)), like[0].device
    if not count:
        return []
    seeds = constant(colours, device) == torch.arange(count, device=device)[:, None]
    parts = zip(seeds.split([x.numel() for x in like], 1), like, strict=True)
    vectors = [part.to(x.device, x.dtype).reshape(count, *x.shape) for part, x in parts]
    # A backward pass draws only to replay the forward one.
    return [layerstack.vmap(lambda v: joined(linear(v)), randomness="same")(vectors)]


def _unravelled(index: Tensor, like: Tensor) -> Tensor:
    """Turn flat positions into a row of indices for each dim."""
    strides = [like.shape[d + 1 :].numel() for d in range(like.ndim)]
    sizes = torch.tensor([strides, like.shape], dtype=torch.int64).clamp(min=1)[..., None]
    return index // sizes[0] % sizes[1]
