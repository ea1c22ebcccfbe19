"""Running a call once for each lane of a vmap, because its code cannot be batched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from layerstack.core.interpreter import Interpreter, RandomnessType, Token
from layerstack.core.ops import Args, Kwargs, Op, each_tensor
from layerstack.core.stack import current_stack
from layerstack.core.wrapper import owns
from layerstack.errors import EscapedTensorError, SharedWriteError
from layerstack.functions.opaque import sealed
from layerstack.functions.protocol import CallResult, Direction, FunctionCall, Rules, unwrapping
from layerstack.interpreters.vmap.divergence import Unwind
from layerstack.interpreters.vmap.reruns import Draws, Rewinds, draw_refusal
from layerstack.interpreters.vmap.state import meta_of, warn_of_loop
from layerstack.rules.batched import Batched
from layerstack.rules.loop import stack_lanes


class Lane(NamedTuple):
    """The state of the layer that stands in for a vmap while one of its lanes runs."""

    token: Token
    number: int


def lane_by_lane(
    layer: Interpreter, call: FunctionCall, operands: Args, needs: Sequence[bool]
) -> CallResult:
    """Return the outcome of a call on `Batched` operands, with `Batched` results."""
    size, rewinds = meta_of(layer).batch_size, Rewinds()
    warn_of_loop(layer, call.name, "and its code cannot be batched", "a vmap staticmethod can help")
    runs = [_run_lane(layer, call, operands, needs, i, rewinds) for i in range(size or 1)]
    first = runs[0]
    if not all(isinstance(operands[i], Batched) for i in first.dirty.values()):
        raise SharedWriteError(
            f"vmap cannot run {call.name} once for each example.",
            "It writes a tensor that the examples share.",
            "Pass it a mapped tensor to write, such as x.new_zeros(shape).",
        )

    unwritten = [[None if i in first.dirty else y for i, y in enumerate(r.outputs)] for r in runs]
    outputs = stack_lanes(call.name, unwritten, size)
    for output, index in first.dirty.items():
        outputs[output] = operands[index]
    if all(_traits(run) == _traits(first) for run in runs[1:]):
        kept = stack_lanes(call.name, [run.kept for run in runs], size)
        return replace(first, outputs=outputs, kept=kept)
    return replace(_by_lane(call.name, layer.token, runs, len(operands)), outputs=outputs)


def _by_lane(name: str, token: Token, runs: list[CallResult], input_count: int) -> CallResult:
    """Join runs whose rules differ, for this level and for each one above it."""
    first = runs[0]
    count = input_count + len(first.outputs)
    saved = frozenset(i for run in runs for i in run.saved if i < count)
    return replace(
        first,
        rules=RulesByLane(name, token, count, [(run.rules, run.kept) for run in runs]),
        kept=[],
        saved=saved,
        held=frozenset(i for run in runs for i in run.held if i < count) - saved,
        differentiable=frozenset(i for run in runs for i in run.differentiable),
        above=first.above and _by_lane(name, token, [run.upper() for run in runs], input_count),
    )


def _traits(run: CallResult) -> Any:
    return run.rules.fingerprint(), run.saved, run.held, [(x.shape, x.dtype) for x in run.kept]


def _run_lane(
    layer: Interpreter,
    call: FunctionCall,
    operands: Args,
    needs: Sequence[bool],
    number: int,
    rewinds: Rewinds,
) -> CallResult:
    meta, draws = meta_of(layer), Draws(rewinds)

    def unwrap(tensor: Any) -> Any:
        return tensor.lanes.lane(number) if owns(layer, tensor) else tensor

    def check(_: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> None:
        if op.is_random and meta.randomness is RandomnessType.ERROR:
            raise draw_refusal(op, meta.randomness)
        if op.is_random and meta.randomness is RandomnessType.SAME:
            draws.note(op, args, kwargs)

    inputs = [x.lane(number) if isinstance(x, Batched) else x for x in operands]
    lane = Lane(layer.token, number)
    try:
        run = unwrapping(unwrap, lambda: call.forward(inputs, needs), lane, check)
    finally:
        draws.finish()
    return replace(
        run, outputs=each_tensor(unwrap, run.outputs), kept=each_tensor(unwrap, run.kept)
    )


@dataclass(frozen=True)
class RulesByLane(Rules):
    """The rules of a call whose lanes each left something else on their ctx."""

    name: str
    token: Token
    # How many inputs and outputs there are. Each lane has its own kept tensors.
    count: int
    lanes: list[tuple[Rules, list[Tensor]]]

    def run(self, direction: Direction, tensors: Args, seeds: Args) -> list[Any]:
        def for_one_lane(tensors: Args, seeds: Args) -> list[Any]:
            rules, kept = self.lanes[self._running_lane()]
            return rules.run(direction, [*tensors[: self.count], *kept], seeds)

        reason = "Each example left its own Python values on the ctx, so it runs once for each."
        return sealed(f"{self.name}.{direction}", reason, for_one_lane, tensors, seeds)

    def _running_lane(self) -> int:
        for layer in reversed(current_stack()):
            if layer.token is self.token:
                raise Unwind(self.token)
            if isinstance(lane := layer.token.state, Lane) and lane.token is self.token:
                return lane.number
        raise EscapedTensorError(
            f"The derivative of {self.name} cannot be taken here.",
            "It was called inside a vmap that has ended.",
            "Take the derivative inside the mapped function.",
        )
