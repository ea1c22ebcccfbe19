"""Hooks under a vmap, which must see what they would in a loop: one example's whole gradient.

NOTE [One lane at a time]
A backward pass sums the lanes wherever it reaches a tensor that they share. To get each lane's own
gradient there, the pass is repeated with the seeds of all other lanes set to zero. A hook on a
mapped tensor, or a Function's backward, then sees those zeros too, and what it makes of them must
be dropped.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Token
from layerstack.core.scoped import variable, with_value
from layerstack.core.wrapper import Wrapper

T = TypeVar("T")
Hook = Callable[[Any], Any]
# The lane that counts: a number if the lanes take turns, or a batched index if each row has one.
Lane = int | Tensor
# For each vmap whose lanes a running pass takes apart.
_CHOSEN: ContextVar[tuple[tuple[Token, Lane], ...]] = variable("chosen lanes", default=())


@dataclass(frozen=True, eq=False)
class LaneHook:
    """A hook for which these vmaps need do nothing more, as it sees one of their lanes."""

    run: Hook
    vmaps: frozenset[Token]

    def __call__(self, grad: Tensor | None) -> Any:
        return self.run(grad)


def vmaps_of(hook: Hook) -> frozenset[Token]:
    return hook.vmaps if isinstance(hook, LaneHook) else frozenset()


def has_hook_on_sum(vmap: Token, leaf: Tensor) -> bool:
    """Tell whether a single backward pass would show a hook of this leaf the sum over the lanes."""
    with private.no_torch_function():
        if any(vmap not in vmaps_of(hook) for hook in private.hooks_of(leaf)):
            return True
    return isinstance(leaf, Wrapper) and has_hook_on_sum(vmap, leaf.value)


def with_chosen_lane(vmap: Token, index: Lane, fn: Callable[[], T]) -> T:
    return with_value(_CHOSEN, (*_CHOSEN.get(), (vmap, index)), fn)


def chosen_lane(vmap: Token) -> Lane | None:
    """Return the lane whose gradient the running pass computes, or None if that is every lane."""
    return next((index for token, index in reversed(_CHOSEN.get()) if token is vmap), None)


def only_lane(index: Lane, grad: Tensor, dim: int) -> Tensor:
    """Zero all other lanes of a physical gradient. An index with dims broadcasts against it."""
    lanes = torch.arange(grad.shape[dim], device=grad.device).view(-1, *[1] * (grad.ndim - dim - 1))
    return torch.where(lanes == index, grad, 0)
