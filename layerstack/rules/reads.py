"""Ops that hand a value to Python, or whose result's shape depends on values.

They succeed when the lanes agree on the narrowest thing that Python gets to see: a truth, a
number, or a count. A check that only raises needs no agreement: it fails if any lane fails it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, agreed, rank_of
from layerstack.rules.dims import flattened
from layerstack.rules.operands import aligned, reject
from layerstack.rules.registry import batching_rule

aten = torch.ops.aten


def true_positions(op: object, mask: Tensor) -> Tensor:
    """Return `nonzero` of each lane (dim 0) of a boolean mask, if the lanes agree on the count."""
    count = int(agreed(op, flattened(Batched(mask)).sum(1), "the number of selected elements"))
    return mask.nonzero()[:, 1:].reshape(mask.shape[0], count, mask.ndim - 1)


def _lone_elements(op: OpOverload, x: Batched) -> Tensor:
    if any(size != 1 for size in x.shape):
        reject(op, "a tensor with one element", x)
    return x.value.reshape(x.batch_size) if x.rank else x.value


@batching_rule(aten._local_scalar_dense.default)
def read_number(op: OpOverload, x: Batched) -> Any:
    return op(agreed("item()", _lone_elements(op, x), "the value of a tensor"))


@batching_rule(aten.is_nonzero.default)
def read_truth(op: OpOverload, x: Batched) -> bool:
    return bool(agreed("bool()", _lone_elements(op, x).bool(), "the truth of a tensor"))


def _holds_throughout(op: OpOverload, holds: Tensor) -> bool:
    return bool(agreed(op, flattened(Batched(holds)).all(1), "the outcome of a comparison"))


@batching_rule(aten.equal.default)
def read_equal(op: OpOverload, left: Operand, right: Operand) -> bool:
    if left.shape != right.shape:
        return False
    rank = rank_of(left)
    return _holds_throughout(op, aligned(left, rank) == aligned(right, rank))


@batching_rule(aten.allclose.default)
def read_allclose(op: OpOverload, left: Operand, right: Operand, *tolerances: Any) -> bool:
    rank = max(rank_of(left), rank_of(right))
    close = torch.isclose(aligned(left, rank), aligned(right, rank), *tolerances)
    return _holds_throughout(op, close)


@batching_rule(aten.nonzero.default)
def batch_nonzero(op: OpOverload, x: Batched) -> Batched:
    return Batched(true_positions(op, x.at(0).bool()).contiguous())


# Checks


@batching_rule(aten._is_all_true.default, aten._is_any_true.default)
def check_every_lane(op: OpOverload, x: Batched) -> Any:
    """Torch reads these only to decide whether to raise, as in the checks of distributions."""
    return op(x.value)


@batching_rule(aten._assert_async, aten._functional_assert_async)
def assert_every_lane(op: OpOverload, x: Batched, *args: Any) -> Any:
    return op(_lone_elements(op, x).bool().all(), *args)


@batching_rule(aten._linalg_check_errors.default)
def check_linalg_errors(op: OpOverload, info: Batched, name: str, *, is_matrix: bool) -> None:
    op(info.at(0).contiguous(), name, is_matrix=False)


@batching_rule(aten.size.default)
def batch_size(op: OpOverload, x: Batched) -> list[int]:
    """Native code asks so for the numbers behind symbolic sizes, as torch 2.11's `matmul` does."""
    return [int(size) for size in x.shape]
