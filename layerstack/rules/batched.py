"""The value that batching rules work on, and the vocabulary that they share.

A *lane* is one example. *Logical* dims and shapes are those of one lane, as the user's function
sees them; *physical* ones belong to the tensor that holds all lanes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack.core.ops import leaves_in
from layerstack.core.sameness import same_elements
from layerstack.errors import DimensionError, DivergenceError

_OUTCOMES_SHOWN = 8


class Batched:
    """A physical tensor, and the dim of it (never negative) along which the lanes lie."""

    __slots__ = ("dim", "value")

    def __init__(self, value: Tensor, dim: int = 0) -> None:
        self.value, self.dim = value, dim

    def __repr__(self) -> str:
        return f"Batched(shape={tuple(self.value.shape)}, dim={self.dim})"

    @property
    def batch_size(self) -> int:
        return self.value.shape[self.dim]

    @property
    def rank(self) -> int:
        """The number of dims of one lane."""
        return self.value.ndim - 1

    @property
    def shape(self) -> torch.Size:
        """The shape of one lane."""
        shape = self.value.shape
        return shape[: self.dim] + shape[self.dim + 1 :]

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def device(self) -> torch.device:
        return self.value.device

    def lane(self, number: int) -> Tensor:
        """Return one lane. An empty batch gets a made-up one, which shows the shapes of results."""
        if self.batch_size == 0:
            return self.value.new_zeros(self.shape)
        return self.value.select(self.dim, number)

    def at(self, dim: int) -> Tensor:
        """Return the physical tensor with the lanes moved to `dim`."""
        return self.value if dim == self.dim else self.value.movedim(self.dim, dim)


Operand = Batched | Tensor


class BatchInfo(NamedTuple):
    """What a rule for a random op, or a `vmap` staticmethod, is told of its vmap."""

    batch_size: int
    randomness: str


def rank_of(x: Operand) -> int:
    return x.rank if isinstance(x, Batched) else x.ndim


def any_batched(*values: object) -> bool:
    return next(leaves_in(Batched, values), None) is not None


def batch_size_of(*args: Any) -> int:
    """Return the number of lanes, given arguments of which at least one is or holds a `Batched`."""
    first: Batched = next(leaves_in(Batched, args))
    return first.batch_size


def lanes_first(x: Operand, batch_size: int) -> Tensor:
    """Return `x` with lanes along dim 0. A shared tensor is expanded, not copied."""
    return x.at(0) if isinstance(x, Batched) else x.expand(batch_size, *x.shape)


def wrap_dim(op: object, dim: int, rank: int) -> int:
    """Check a logical dim and make it non-negative. A 0-d example accepts 0 and -1."""
    bound = max(rank, 1)
    if not -bound <= dim < bound:
        raise DimensionError(
            f"Dimension out of range (expected to be in range of [{-bound}, {bound - 1}], "
            f"but got {dim}) in {op}.",
            f"Each example has {rank} dims; the mapped dim is hidden inside vmap.",
            "Count dims as for a single example.",
        )
    return dim % bound


def agreed(op: object, outcomes: Tensor, what: str) -> Tensor:
    """Return the outcome that all lanes (dim 0) share, or raise. `what` names it for the user."""
    if outcomes.shape[0] == 0:
        raise DivergenceError(
            f"vmap cannot run {op} on an empty batch.",
            f"Python needs {what}, and there is no example to take it from.",
            "Skip the call when the batch is empty, or keep the value in a tensor.",
        )
    first = outcomes[0]
    if same_elements(outcomes, first).all():
        return first
    raise _divergence(op, outcomes, what)


def _divergence(op: object, outcomes: Tensor, what: str) -> DivergenceError:
    """Made apart from the `raise`, whose frame would form a cycle with a local that held it."""
    error = DivergenceError(
        f"vmap cannot run {op} here.",
        f"Python needs {what}, but it differs between the {outcomes.shape[0]} examples: "
        f"{_listed(outcomes)}.",
        "Keep the choice in tensors (torch.where, layerstack.cond, a mask of fixed shape), or "
        'pass divergence="split" to vmap, which reruns each group of examples that agree.',
    )
    error.outcomes = outcomes
    return error


def _listed(outcomes: Tensor) -> str:
    shown = outcomes[:_OUTCOMES_SHOWN]
    if shown[0].numel() > _OUTCOMES_SHOWN:
        return f"tensors of shape {tuple(shown.shape[1:])}"
    try:
        values = ", ".join(str(value) for value in shown.tolist())
    except DivergenceError:
        return "values that differ along an outer vmap too"
    return values + (", ..." if outcomes.shape[0] > _OUTCOMES_SHOWN else "")
