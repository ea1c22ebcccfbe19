"""The fallback: run an op once for each lane."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import map_leaves, op_of
from layerstack.errors import UnsupportedError
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, agreed


def loop_over(batch_size: int, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    facts = op_of(op)
    if facts.is_view:
        raise UnsupportedError(
            f"vmap cannot run {op}.",
            "It returns a view, and a loop would return copies, so writes to it would be lost.",
            "Give it a rule with layerstack.register_batching_rule.",
        )

    def run(number: int) -> Any:
        lane_args, lane_kwargs = map_leaves(Batched, lambda x: x.lane(number), (args, kwargs))
        targets = facts.written(lane_args, lane_kwargs) if facts.writes else []
        shapes = [x.shape for x in targets]
        results = op(*lane_args, **lane_kwargs)
        if shapes != [x.shape for x in targets]:
            raise UnsupportedError(
                f"vmap cannot run {op} here.",
                "It resizes an argument, and one example of a batch cannot grow on its own.",
                "Give the argument its final shape first, for example by one call outside vmap.",
            )
        return results

    return stack_lanes(op, [run(number) for number in range(batch_size or 1)], batch_size)


def stack_lanes(op: object, lanes: list[Any], count: int) -> Any:
    """Join what each lane got from `op`. They must agree on shapes and on plain values.

    If their `count` is 0, the only one is made up.
    """
    first = lanes[0]
    if isinstance(first, Tensor):
        _check_equal(op, [tuple(lane.shape) for lane in lanes], "one shape for the result")
        return Batched(torch.stack(lanes) if count else torch.stack(lanes)[:0])
    if isinstance(first, list | tuple):
        _check_equal(op, [len(lane) for lane in lanes], "one number of results")
        columns = [stack_lanes(op, list(column), count) for column in zip(*lanes, strict=True)]
        return columns if isinstance(first, list) else tuple(columns)
    _check_equal(op, lanes, "one result")
    return first


def _check_equal(op: object, outcomes: list[Any], what: str) -> None:
    if any(outcome != outcomes[0] for outcome in outcomes[1:]):
        try:
            table = torch.tensor(outcomes)
        except (TypeError, ValueError, RuntimeError):  # Not numbers: name each by its first lane.
            table = torch.tensor([outcomes.index(outcome) for outcome in outcomes])
        agreed(op, table, what)
