"""Finding and replacing the operands among an op's arguments."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from layerstack.extend import Paired, map_leaves


def values_of(tree: Any) -> Any:
    return map_leaves(lambda x: x.value if isinstance(x, Paired) else x, tree)


def leaves_of(kind: Any, tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda x: found.append(x) if isinstance(x, kind) else None, tree)
    return found


def replaced(kind: Any, tree: Any, replacements: Iterable[Any]) -> Any:
    remaining = iter(replacements)
    return map_leaves(lambda x: next(remaining) if isinstance(x, kind) else x, tree)


def of_operands(op: Any, args: Any, kwargs: Any) -> Callable[..., Any]:
    """Return the call as a function of the tensors that stand in for its `Paired` operands."""

    def call(*operands: Any) -> Any:
        given, options = replaced(Paired, (args, kwargs), operands)
        return op(*given, **options)

    return call


def has_derivatives(value: Tensor) -> bool:
    return value.is_floating_point() or value.is_complex()


def joined(tensors: Iterable[Tensor]) -> Tensor:
    """Return all the elements as one vector."""
    flat = [x.reshape(-1) for x in tensors]
    return torch.cat(flat) if len(flat) > 1 else flat[0]


def starts_of(tensors: Iterable[Tensor]) -> list[int]:
    """List where each tensor begins among the elements of all, and then their number."""
    return list(itertools.accumulate((x.numel() for x in tensors), initial=0))
