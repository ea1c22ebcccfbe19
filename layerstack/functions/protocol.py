"""A call of a Function, as a unit that each layer handles.

NOTE [A call goes down the stack]
A Function is not an op, but takes the same way. Each layer unwraps the inputs and hands the layer
below a *lowered* call: one that works on those values, and does again whatever the layer must do
around the user's code. So `forward` runs once, at the floor, with the vmaps seated again around it.
On the way back each layer wraps the results, and each that differentiates adds a node to its graph.

No node keeps a tensor of another level. The *call tensors* are its inputs, its outputs and the
other tensors that it kept, in that order. The user's ctx refers to them by position, and each node
supplies those of its own level.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import CustomInterpreterMeta, Interpreter, OpHandler, Token, Traits
from layerstack.core.ops import Args, Kwargs, Op, each_tensor, map_tensors, picked, replaced
from layerstack.core.stack import run_on, seat, top
from layerstack.core.wrapper import value_in

T = TypeVar("T")
Direction = Literal["backward", "jvp"]


class Rules(Protocol):
    """The derivatives of one call that has run."""

    def run(self, direction: Direction, tensors: Args, seeds: Args) -> list[Any]:
        """Map the outputs' cotangents to the inputs', or the inputs' tangents to the outputs'.

        None stands for zeros. "backward" is given only the tensors that were saved or held.
        """

    def fingerprint(self) -> Hashable:
        """Return a value that two runs share only if their rules can stand in for each other."""
        return id(self)


@dataclass(frozen=True)
class CallResult:
    """What a call gave at one level. Numbers are positions among the call tensors."""

    outputs: list[Any]
    rules: Rules
    kept: list[Tensor] = field(default_factory=list)
    # What `backward` needs: saved tensors must not change meanwhile, held ones may.
    saved: frozenset[int] = frozenset()
    held: frozenset[int] = frozenset()
    # From the index of an output to that of the input which it is, and which the call wrote.
    dirty: dict[int, int] = field(default_factory=dict)
    # The indices of the outputs that have a derivative.
    differentiable: frozenset[int] = frozenset()
    # Whether the user's `forward` returned one value and not a tuple.
    is_single: bool = False
    # The inputs that were given a new value instead of being written, and where that value is.
    moves: dict[int, int] = field(default_factory=dict)
    # What `ctx.set_output_grad_dtype` declared for each output, if it was called.
    grad_dtypes: Sequence[torch.dtype | None] | None = None
    # For a lowered call, what the call that it came from gave.
    above: CallResult | None = None

    def upper(self) -> CallResult:
        assert self.above is not None
        return self.above


class FunctionCall:
    """A Function, as one level sees it. It keeps nothing from a run, so it can run again."""

    name: str

    def forward(self, inputs: Args, needs: Sequence[bool]) -> CallResult:
        """Compute, with both AD modes off. `needs` marks the inputs that are differentiated."""
        raise NotImplementedError

    def has_derivative(self) -> bool:
        """Tell whether the call says what its derivative is, or that it has none."""
        return True

    def vmap_rule(self, fills_context: bool = False) -> Callable[..., Any] | None:
        """Return the user's `vmap` staticmethod, if it can take the place of `forward`."""
        return None

    def giving(self, result: Any) -> FunctionCall:
        """Return this call with `forward` replaced by what its vmap rule has computed."""
        raise NotImplementedError

    def differentiated_twice(self) -> FunctionCall:
        """Return this call, prepared for one level to differentiate another's derivative."""
        return self


def process_call(call: FunctionCall, inputs: Args) -> CallResult:
    """From user code, interpret a call at every level of the current stack."""
    layer = top() or Interpreter.torch()
    result: CallResult = layer.handlers.process_call(layer, call, inputs)
    return result


def run_without_layer(layer: Interpreter, fn: Callable[[], T]) -> T:
    """Run user code as if the top layer had left, so that its tensors act as their values."""
    seats = layer.token.seats
    lifted = [each for each in tuple(seats) if each.below is layer.below]
    try:
        seats.difference_update(lifted)
        with private.with_torch_function():
            return run_on(layer.below, fn)
    finally:
        seats.update(lifted)


def unwrapping(
    unwrap: Callable[[Tensor], Tensor],
    fn: Callable[[], T],
    state: Any = None,
    check: OpHandler | None = None,
) -> T:
    """Run `fn` under a layer that only passes each tensor through `unwrap`, and wraps nothing.

    It takes the place of a layer whose tensors the code may have closed over.
    """

    def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if check is not None:
            check(layer, op, args, kwargs)
        values, options = map_tensors(unwrap, (args, kwargs))
        results = layer.below.handlers.process(layer.below, op, values, options)
        return op.hand_back(args, kwargs, results) if op.writes else results

    def pass_on(layer: Interpreter, call: FunctionCall, inputs: Args) -> CallResult:
        values = run_without_layer(layer, lambda: each_tensor(unwrap, inputs))
        lowered = Lowered(call, lambda body: unwrapping(unwrap, body, state, check), unwrap)
        return raised(run_without_layer(layer, lambda: process_call(lowered, values)), inputs)

    def pass_construct_on(layer: Interpreter, construct: Any, operands: Args) -> Any:
        return run_on(layer.below, lambda: construct(*map(unwrap, operands)))

    layer = Interpreter.custom(
        CustomInterpreterMeta("Function"),
        process=process,
        send_to_next=process,
        unwrap=lambda _, x: unwrap(x),
        process_call=pass_on,
        process_construct=pass_construct_on,
        traits=Traits(follows_ops=True, needs_calls=True),
        new_state=lambda: state,
    )
    return seat(layer, lambda _: fn())


def seeing_values(token: Token) -> Callable[[Callable[[], T]], T]:
    """Return a way to run code in which a layer that is not seated has plain values."""

    def run(fn: Callable[[], T]) -> T:
        # An empty stack needs no extra layer: a wrapper whose layer has left acts as its value.
        return unwrapping(lambda x: value_in(token, x), fn) if top() else fn()

    return run


@dataclass(frozen=True)
class RulesAround:
    """Rules that run inside `around`, and whose results are passed through `unwrap`."""

    inner: Rules
    around: Callable[[Callable[[], Any]], Any]
    unwrap: Callable[[Tensor], Tensor]
    # Where the final values of some inputs are among the call tensors. See `CallResult`.
    moves: dict[int, int] | None = None

    def run(self, direction: Direction, tensors: Args, seeds: Args) -> list[Any]:
        if self.moves:
            tensors = replaced(tensors, self.moves, picked(tensors, self.moves.values()))
        results = self.around(lambda: self.inner.run(direction, tensors, seeds))
        return each_tensor(self.unwrap, results)

    def fingerprint(self) -> Hashable:
        return self.inner.fingerprint(), tuple((self.moves or {}).items())


@dataclass(frozen=True)
class CallBelow(FunctionCall):
    """What a layer hands down in place of the call that it got, `inner`."""

    inner: FunctionCall

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.inner.name

    def has_derivative(self) -> bool:
        return self.inner.has_derivative()

    def vmap_rule(self, fills_context: bool = False) -> Callable[..., Any] | None:
        return self.inner.vmap_rule(fills_context)

    def giving(self, result: Any) -> FunctionCall:
        return replace(self, inner=self.inner.giving(result))

    def differentiated_twice(self) -> FunctionCall:
        return replace(self, inner=self.inner.differentiated_twice())


@dataclass(frozen=True)
class Lowered(CallBelow):
    """A call whose user code runs on the values of a layer, inside `around`."""

    around: Callable[[Callable[[], Any]], Any]
    unwrap: Callable[[Tensor], Tensor]
    # The inputs that the layer differentiates.
    needs: Sequence[bool] = ()

    def forward(self, inputs: Args, needs: Sequence[bool]) -> CallResult:
        either = [a or b for a, b in zip(needs, self.needs or needs, strict=True)]
        inner = self.inner.differentiated_twice() if any(needs) and any(self.needs) else self.inner
        above: CallResult = self.around(lambda: inner.forward(inputs, either))
        rules = RulesAround(above.rules, self.around, self.unwrap)
        outputs, kept = (
            each_tensor(self.unwrap, above.outputs),
            each_tensor(self.unwrap, above.kept),
        )
        return lower(above, outputs=outputs, kept=kept, rules=rules)

    def vmap_rule(self, fills_context: bool = False) -> Callable[..., Any] | None:
        return self.inner.vmap_rule(fills_context or any(self.needs))


def listed(result: Any) -> list[Any]:
    """List what a method of the user's has returned: a tuple, or else one value."""
    return list(result) if isinstance(result, tuple) else [result]


def backward_of(function: Any) -> Any:
    return function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp


def lower(above: CallResult, **changes: Any) -> CallResult:
    """Return the outcome of a lowered call, given that of the call which it came from."""
    return CallResult(**{**vars(above), "above": above, **changes})


def raised(
    below: CallResult, inputs: Args, wrap: Callable[[Any, Tensor], Tensor] = lambda like, x: x
) -> CallResult:
    """Return a layer's outcome, given the one below. `wrap(like, value)` wraps each tensor."""
    above = below.upper()

    def wrapped(likes: Args, values: Args) -> list[Any]:
        pairs = zip(likes, values, strict=False)
        return [wrap(like, x) if isinstance(x, Tensor) else x for like, x in pairs]

    outputs, kept = wrapped(above.outputs, below.outputs), wrapped(above.kept, below.kept)
    for output, index in above.dirty.items():
        if output not in below.dirty:  # The write never reached the layers below.
            inputs[index].copy_(outputs[output])
        outputs[output] = inputs[index]
    return CallResult(**{**vars(above), "outputs": outputs, "kept": kept})
