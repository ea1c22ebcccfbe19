"""A call at a Vmap layer: by the user's rule, by batching its code, or lane by lane."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.ops import Args, each_tensor, leaves_in, map_leaves, map_tensors
from layerstack.core.stack import run_on, seat, with_grad_modes
from layerstack.core.wrapper import memory_of, owns
from layerstack.errors import SharedWriteError
from layerstack.functions.looping import lane_by_lane
from layerstack.functions.opaque import attempt
from layerstack.functions.protocol import (
    CallBelow,
    CallResult,
    Direction,
    FunctionCall,
    Rules,
    lower,
    process_call,
    raised,
    run_without_layer,
)
from layerstack.interpreters.vmap.batched_tensor import batch, batch_each
from layerstack.interpreters.vmap.lane_hooks import chosen_lane, only_lane
from layerstack.interpreters.vmap.state import lanes_of, meta_of, vmap_state
from layerstack.rules.batched import Batched, BatchInfo, any_batched, lanes_first
from layerstack.rules.given import follow_given_rule

Dims = tuple[int | None, ...]


def over_lanes(layer: Interpreter, call: FunctionCall, inputs: Args) -> CallResult:
    # With no derivative of its own, it gets that of the ops in its rule.
    done = None if call.has_derivative() else _by_given_rule(layer, call, inputs, False)
    if done is not None:
        return with_grad_modes(False, False, lambda: done.forward(inputs, [False] * len(inputs)))
    values, dims = _split(_lanes(layer, inputs))
    lowered = Mapped(call, layer.unseated(), dims)
    below = run_without_layer(layer, lambda: process_call(lowered, values))

    def wrap(like: Any, value: Tensor) -> Tensor:
        return like.like(value) if owns(layer, like) else value

    with private.no_torch_function():
        outcome = raised(below, inputs, wrap)
        storages = {memory_of(x) for x in leaves_in(Tensor, values)}
        shared = [y for y in leaves_in(Tensor, outcome.outputs) if not owns(layer, y)]
        made = [y for y in shared if memory_of(y) not in storages]
    vmap_state(layer).fresh.note_new(made)
    return outcome


def _by_given_rule(
    layer: Interpreter, call: FunctionCall, args: Args, fills_context: bool
) -> FunctionCall | None:
    """Return the call with `forward` done by its `vmap` staticmethod, if anything is batched."""
    rule = call.vmap_rule(fills_context)
    if rule is None:
        return None
    operands = [_lanes_within(layer, arg) for arg in args]
    given = {
        (id(x.value), x.dim): arg
        for x, arg in zip(operands, args, strict=True)
        if isinstance(x, Batched)
    }
    if not any_batched(operands):
        return None
    info = BatchInfo(meta_of(layer).batch_size, meta_of(layer).randomness.value)
    result = run_without_layer(
        layer, lambda: follow_given_rule(call.name, rule, info, operands, {})
    )

    def wrap(x: Batched) -> Tensor:
        key = id(x.value), x.dim
        return given[key] if key in given else batch(x, layer.token)

    with private.no_torch_function():
        return call.giving(map_leaves(Batched, wrap, result))


def _lanes_within(layer: Interpreter, arg: Any) -> Any:
    is_walked = isinstance(arg, Tensor) or type(arg) in (list, tuple)
    return map_tensors(lambda x: lanes_of(layer, x), arg) if is_walked else arg


def _lanes(layer: Interpreter, leaves: Args) -> list[Any]:
    return each_tensor(lambda x: lanes_of(layer, x), leaves)


def _split(lanes: Args) -> tuple[list[Any], Dims]:
    values = [x.value if isinstance(x, Batched) else x for x in lanes]
    return values, tuple(x.dim if isinstance(x, Batched) else None for x in lanes)


def _joined(values: Args, dims: Dims) -> list[Any]:
    pairs = zip(values, dims, strict=False)
    return [x if x is None or dim is None else Batched(x, dim) for x, dim in pairs]


@dataclass(frozen=True)
class Mapped(CallBelow):
    """A call on all the lanes at once."""

    layer: Interpreter
    dims: Dims

    def forward(self, inputs: Args, needs: Sequence[bool]) -> CallResult:
        operands = _joined(inputs, self.dims)
        above = seat(self.layer, lambda layer: self._batched(layer, operands, needs))
        if above is None:
            above = lane_by_lane(self.layer, self.inner, operands, needs)
        if any(needs):
            above = self._with_own_cotangents(above, operands)
        (outputs, output_dims), (kept, kept_dims) = _split(above.outputs), _split(above.kept)
        # A fresh tensor that was written has been promoted, and the layers below see no write.
        dirty = {output: i for output, i in above.dirty.items() if outputs[output] is inputs[i]}
        rules = MappedRules(above.rules, self.layer, self.dims, output_dims, kept_dims)
        above = replace(
            above,
            outputs=batch_each(above.outputs, self.layer.token),
            kept=batch_each(above.kept, self.layer.token),
        )
        return lower(above, outputs=outputs, kept=kept, dirty=dirty, rules=rules)

    def vmap_rule(self, fills_context: bool = False) -> Callable[..., Any] | None:
        return (
            self.inner.vmap_rule(fills_context) if all(dim is None for dim in self.dims) else None
        )

    def _batched(
        self, layer: Interpreter, operands: Args, needs: Sequence[bool]
    ) -> CallResult | None:
        inputs = batch_each(operands, layer.token)
        call = _by_given_rule(layer, self.inner, inputs, any(needs)) or self.inner

        def is_batched(tensor: Tensor) -> bool:
            return isinstance(run_on(layer, lambda: lanes_of(layer, tensor)), Batched)

        outcome = attempt(
            self.name, lambda: call.forward(inputs, needs), inputs, layer.token, is_batched
        )
        if outcome is None:
            return None
        return replace(
            outcome, outputs=_lanes(layer, outcome.outputs), kept=_lanes(layer, outcome.kept)
        )

    def _with_own_cotangents(self, outcome: CallResult, operands: Args) -> CallResult:
        """Copy shared outputs for each lane. As in a loop, `backward` then sees one at a time."""
        outputs, size = list(outcome.outputs), meta_of(self.layer).batch_size
        shared = [i for i in outcome.differentiable if not isinstance(outputs[i], Batched)]
        if any(i in outcome.dirty for i in shared):
            if not any_batched(operands, outputs, outcome.kept):
                return outcome
            raise SharedWriteError(
                f"vmap cannot differentiate {self.name} here.",
                "It writes a tensor that the examples share, but each has its own derivative.",
                "Pass it a mapped tensor to write, such as x.new_zeros(shape).",
            )
        for i in shared:
            outputs[i] = Batched(lanes_first(outputs[i], size).contiguous())
        return replace(outcome, outputs=outputs)


@dataclass(frozen=True)
class MappedRules:
    inner: Rules
    layer: Interpreter
    inputs: Dims
    outputs: Dims
    kept: Dims

    def run(self, direction: Direction, tensors: Args, seeds: Args) -> list[Any]:
        backward = direction == "backward"
        sources, targets = (self.outputs, self.inputs) if backward else (self.inputs, self.outputs)

        def body(layer: Interpreter) -> list[Any]:
            each = batch_each(_joined(tensors, self.inputs + self.outputs + self.kept), layer.token)
            given = batch_each(_joined(seeds, sources), layer.token)
            return _lanes(layer, self.inner.run(direction, each, given))

        size = meta_of(self.layer).batch_size
        per_lane = backward and any(dim is not None for dim in self.outputs)
        chosen = chosen_lane(self.layer.token) if backward else None

        def placed(result: Any, dim: int | None) -> Any:
            if result is None or (dim is None and not per_lane and not isinstance(result, Batched)):
                return result
            lanes = lanes_first(result, size)
            if chosen is not None:  # See NOTE [One lane at a time].
                lanes = only_lane(chosen, lanes, 0)
            return lanes.sum(0) if dim is None else lanes.movedim(0, dim)

        return [placed(*pair) for pair in zip(seat(self.layer, body), targets, strict=True)]

    def fingerprint(self) -> Hashable:
        return self.inner.fingerprint(), self.outputs, self.kept
