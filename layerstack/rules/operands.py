"""Checking and lining up the operands of rules that take several tensors."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor

from layerstack.core.ops import leaves_in
from layerstack.core.spelling import spell_dtype
from layerstack.errors import TransformError
from layerstack.rules.batched import Batched, Operand, lanes_first, rank_of
from layerstack.rules.dims import padded


def reject(op: object, needs: str, *operands: Any) -> NoReturn:
    """Refuse operands that one example could not pass, but that the whole batch might."""
    given = ", ".join(
        f"{spell_dtype(x.dtype)} {tuple(x.shape)}" for x in leaves_in((Batched, Tensor), operands)
    )
    raise TransformError(
        f"vmap cannot run {op} here.",
        f"It needs {needs}, but each example gives it {given}.",
        "Check in_dims, and that the call works on a single example.",
    )


def aligned(x: Operand, rank: int) -> Tensor:
    """Return `x` ready to broadcast against a tensor that has lanes first, then `rank` dims."""
    return padded(x, rank) if isinstance(x, Batched) else x


def lanes_then_dims(x: Operand, batch_size: int) -> Tensor:
    """Return `x` with lanes first, and a dim of size 1 for a 0-d example to be indexed along."""
    value = lanes_first(x, batch_size)
    return value if rank_of(x) else value.unsqueeze(1)


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(
        size == 1 or size == wanted
        for size, wanted in zip(reversed(shape), reversed(target), strict=False)
    )
