"""Preparing `cond`, `while_loop` and `scan` for staging, with the signatures of `eager`.

Carried numbers become 0-d tensors, and branches must return equal Python values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack.control import constructs, eager
from layerstack.control.eager import Test
from layerstack.control.signatures import Flat, Leaves
from layerstack.control.staging import Impure, Unstageable
from layerstack.core.ops import replaced
from layerstack.core.sameness import is_same
from layerstack.core.stack import current_stack
from layerstack.interpreters.vmap.queries import is_mapped

_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def cond(pred: Tensor, true_fn: Flat, false_fn: Flat, operands: Leaves) -> Leaves:
    # Each branch's results, with `Tensor` in place of those that are tensors.
    others: list[Leaves] = []

    def tensors_of(branch: Flat) -> Leaves:
        results = branch(*operands)
        others.append([Tensor if isinstance(y, Tensor) else y for y in results])
        if not all(map(is_same, others[-1], others[0])):
            raise Unstageable("its branches return different Python values")
        return [y for y in results if isinstance(y, Tensor)]

    branches = lambda: tensors_of(true_fn), lambda: tensors_of(false_fn)
    tensors = constructs.cond(pred, *branches, may_copy=is_mapped(pred) or not is_jitted())
    return replaced(others[0], [i for i, y in enumerate(others[0]) if y is Tensor], tensors)


def while_loop(test: Test, body: Flat, carry: Leaves) -> Leaves:
    try:
        return constructs.while_loop(
            lambda *state: _as_tensor(test(*state)),
            lambda *state: _as_tensors(body(*state)),
            _as_tensors(carry),
            _numbers(carry),
            twice=is_jitted(),
        )
    except Impure as impure:
        tests, bodies = impure.turns
    return eager.while_loop(
        lambda *state: tests.pop(0)(*state)[0] if tests else test(*state),
        lambda *state: (bodies.pop(0) if bodies else body)(*state),
        _as_tensors(carry),
    )


def scan(
    step: Callable[[Leaves, Leaves], tuple[Leaves, Leaves]], carry: Leaves, xs: Leaves, length: int
) -> tuple[Leaves, Leaves]:
    def on_tensors(state: Leaves, slices: Leaves) -> tuple[Leaves, Leaves]:
        state, ys = step(state, slices[: len(xs)])
        return _as_tensors(state), [y if isinstance(y, Tensor) else torch.tensor(y) for y in ys]

    if length == 0:
        raise Unstageable("it has no step")
    sequences = xs or [torch.zeros(length)]
    try:
        return constructs.scan(
            on_tensors, _as_tensors(carry), sequences, _numbers(carry), twice=is_jitted()
        )
    except Impure as impure:
        (first,) = impure.turns

    def turn(state: Leaves, slices: Leaves) -> tuple[Leaves, Leaves]:
        if not first:
            return on_tensors(state, slices)
        return constructs.split(first.pop(0)(*state, *slices), len(carry))

    return eager.scan(turn, _as_tensors(carry), sequences, length)


def is_jitted() -> bool:
    """Unlike a file, `jit` must give what the function gives, and can record a path for that."""
    return any(layer.traits.traces for layer in current_stack())


def _numbers(leaves: Leaves) -> list[int]:
    return [i for i, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)]


def _as_tensors(leaves: Leaves) -> Leaves:
    return [_as_tensor(leaf) for leaf in leaves]


def _as_tensor(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf
    kind = int if isinstance(leaf, torch.SymInt) else type(leaf)
    if kind not in _NUMBER_TYPES:
        raise Unstageable(f"it carries a Python {kind.__name__}")
    return torch.full((), leaf, dtype=_NUMBER_TYPES[kind])
