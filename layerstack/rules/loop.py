"""The fallback: run an op once for each lane."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import map_leaves, op_of
from layerstack.errors import UnsupportedError
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, agreed, batch_size_of


def loop(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return loop_over(batch_size_of(args, kwargs), op, *args, **kwargs)


def loop_over(batch_size: int, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    facts = op_of(op)
    if facts.is_view:
        raise UnsupportedError(
            f"vmap cannot run {op}.",
            "It returns a view, and a loop would return copies, so writes to it would be lost.",
            "Give it a rule with layerstack.register_batching_rule.",
        )

    def run(pick: Any) -> Any:
        lane_args, lane_kwargs = map_leaves(Batched, pick, (args, kwargs))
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

    if batch_size == 0:
        # One made-up lane shows the shapes of the results.
        results = stack_lanes(op, [run(lambda x: x.value.new_zeros(x.shape))])
        return map_leaves(Batched, lambda x: Batched(x.value[:0]), results)
    lanes = [run(lambda x, i=i: x.value.select(x.dim, i)) for i in range(batch_size)]
    return stack_lanes(op, lanes)


def stack_lanes(op: object, lanes: list[Any]) -> Any:
    """Join what each lane got from `op`. They must agree on shapes and on plain values."""
    first = lanes[0]
    if isinstance(first, Tensor):
        _check_equal(op, [tuple(lane.shape) for lane in lanes], "one shape for the result")
        return Batched(torch.stack(lanes))
    if isinstance(first, list | tuple):
        _check_equal(op, [len(lane) for lane in lanes], "one number of results")
        columns = [stack_lanes(op, list(column)) for column in zip(*lanes, strict=True)]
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
