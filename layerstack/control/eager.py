"""The constructs as Python control flow, on flat leaves."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack.control.branch import ActiveLanes
from layerstack.control.signatures import Flat, Leaves
from layerstack.interpreters.vmap.divergence import merge

# Gives a Python bool, or a 0-d boolean tensor.
Test = Callable[..., Any]


def cond(pred: Tensor, true_fn: Flat, false_fn: Flat, operands: Leaves) -> Leaves:
    pred = pred.clone()  # A branch may write the tensor that was given.
    takers = ActiveLanes(pred)
    if not takers.forks:
        return (true_fn if takers.exist() else false_fn)(*operands)
    others = ActiveLanes(~pred)
    if not others.exist():  # As in an empty batch.
        return takers.run("cond", lambda: true_fn(*operands), are_all=True)
    if not takers.exist():
        return others.run("cond", lambda: false_fn(*operands), are_all=True)
    if_true = takers.run("cond", lambda: true_fn(*operands), are_all=False)
    return merge(pred, if_true, others.run("cond", lambda: false_fn(*operands), are_all=False))


def while_loop(test: Test, body: Flat, carry: Leaves) -> Leaves:
    def turn(carry: Leaves) -> tuple[Leaves, Any]:
        carry = body(*carry)
        return carry, test(*carry)

    # The lanes that are still going get `carry`, which stays shared where they agree on it.
    results, going, are_all = carry, test(*carry), True
    while going is not False:
        if going is True:
            carry, going = turn(carry)
            results = carry
            continue
        going = going.clone()  # It may be one of the carry, which the body may write.
        takers = ActiveLanes(going)
        if not takers.exist():
            break
        are_all = are_all and not (takers.forks and ActiveLanes(~going).exist())
        carry, goes_on = takers.run("while_loop", functools.partial(turn, carry), are_all)
        results = carry if are_all else merge(going, carry, results)
        going = going & goes_on if takers.forks else goes_on
    return results


def scan(
    step: Callable[[Leaves, Leaves], tuple[Leaves, Leaves]], carry: Leaves, xs: Leaves, length: int
) -> tuple[Leaves, Leaves]:
    if length == 0:  # One made-up step shows the shapes of the outputs.
        _, ys = step(carry, [x.new_zeros(x.shape[1:]) for x in xs])
        return carry, [torch.as_tensor(y)[None][:0] for y in ys]
    rows = []
    # `unbind` has one backward for all steps, where indexing would fill a whole gradient in each.
    slices = [x.unbind(0) for x in xs]
    for i in range(length):
        carry, ys = step(carry, [each[i] for each in slices])
        rows.append([y if isinstance(y, Tensor) else torch.tensor(y) for y in ys])
    return carry, [torch.stack(column) for column in zip(*rows, strict=True)]
