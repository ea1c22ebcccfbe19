"""The layer of a user's transform: find the way to take for each op, and keep aliasing honest.

NOTE [What a handler never sees]
Any layer above may open a composite op, so a handler for one might silently not run. This layer
therefore opens them too. With payloads such a handler is allowed as a shortcut, since the op's
parts cannot slip by. A payload describes one value, and a write would leave those of its aliases
stale, so a Functionalize layer always sits above a layer that has payloads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import CustomInterpreterMeta, Interpreter, Token, Traits
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, leaves_in, map_leaves, map_tensors, tensors_in
from layerstack.core.stack import run_on, seat, with_grad_modes
from layerstack.core.subclasses import look_of, without_look
from layerstack.core.wrapper import Wrapper, memory_of, mirror, unwrap, value_in, wrap_views
from layerstack.errors import TransformError, UnsupportedError
from layerstack.functions.protocol import (
    CallResult,
    FunctionCall,
    Lowered,
    process_call,
    run_without_layer,
    seeing_values,
)
from layerstack.functions.wrapped import through
from layerstack.interpreters.autodiff import derived
from layerstack.interpreters.autodiff.grad_mode import keeps_tangents, with_outer_grad_mode
from layerstack.interpreters.functionalize import layer as functionalize
from layerstack.rules.derivatives.registry import DERIVATIONS
from layerstack.rules.plans import plan_for

Handler = Callable[..., Any]
_CLONE = torch.ops.aten.clone.default


class Paired:
    """A tensor, and what a transform carries along with it."""

    __slots__ = ("payload", "value")

    def __init__(self, value: Tensor, payload: Any) -> None:
        self.value, self.payload = value, payload

    def __repr__(self) -> str:
        return f"Paired({self.value!r}, {self.payload!r})"


class PairedTensor(Wrapper):
    """Shows user code the value of a `Paired`."""

    __slots__ = ("payload",)
    payload: Any

    def like(self, value: Tensor) -> PairedTensor:
        return wrap(self.token, Paired(value, self.payload))


def wrap(token: Token, pair: Paired) -> PairedTensor:
    wrapper = mirror(PairedTensor, token, pair.value)
    wrapper.payload = pair.payload
    return wrapper


def paired(token: Token, tensor: Tensor) -> Paired | Tensor:
    if isinstance(tensor, PairedTensor) and tensor.token is token:
        return Paired(tensor.value, tensor.payload)
    return tensor


def _plain(x: Any) -> Any:
    """From user code, take a Python subclass off a tensor or the value of a `Paired`."""
    if isinstance(x, Paired):
        return Paired(_plain(x.value), x.payload) if look_of(x.value) else x
    return without_look(x) if look_of(x) else x


def _on_plain(handler: Handler, op: Any, args: Args, kwargs: Kwargs) -> Any:
    """A subclass has had its say above this layer, and its methods must not run again."""
    args, kwargs = map_leaves((Paired, Tensor), _plain, (args, kwargs))
    return handler(op, *args, **kwargs)


def send_to_next(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    values, options = map_tensors(lambda t: unwrap(layer, t), (args, kwargs))
    below = layer.below
    return with_outer_grad_mode(layer, below.handlers.process, below, op, values, options)


@dataclass(eq=False)
class Definition:
    """What a user's transform does with each op."""

    name: str
    has_payloads: bool
    differentiates: bool
    handlers: dict[Op, Handler] = field(default_factory=dict)
    decompositions: dict[Op, Handler] = field(default_factory=dict)
    fallback: Handler | None = None

    def run(self, body: Callable[[Interpreter], Any]) -> Any:
        """Seat a new layer around `body`. See NOTE [Grad mode and tangents]."""
        carries = self._carries_derivatives
        meta = CustomInterpreterMeta(self.name, torch.is_grad_enabled() or not carries)
        traits = Traits(follows_ops=True, forward_mode=self.differentiates, needs_calls=carries)
        layer = Interpreter.custom(
            meta,
            process=self.process,
            send_to_next=send_to_next,
            process_call=self.process_call if carries else through,
            traits=traits,
        )
        if meta.prev_grad_mode:
            return seat(layer, body)
        return with_grad_modes(True, private.is_fwd_grad_enabled(), lambda: seat(layer, body))

    @property
    def _carries_derivatives(self) -> bool:
        return self.has_payloads and self.differentiates

    def process(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if op.has_composite_kernel and not self._knows(op):
            return self._decompose(layer, op.run_composite, args, kwargs)
        if self._carries_derivatives and not keeps_tangents() and not op.is_inplace_view:
            result = send_to_next(layer, op, args, kwargs)
            return op.hand_back(args, kwargs, result) if op.writes else result
        operands, options = map_tensors(lambda t: paired(layer.token, t), (args, kwargs))
        if self._is_concerned(op, (operands, options)):
            if self._takes_derivation(layer, op, args, kwargs):
                return derived.decompose(layer, DERIVATIONS[op], op, args, kwargs)
            if self.has_payloads and op.writes:
                self._check_writes(layer, op, args, kwargs)
            for handler, is_decomposition in self._ways(op):
                if is_decomposition:
                    result = self._decompose(layer, handler, (op.overload, *args), kwargs)
                else:
                    call = functools.partial(_on_plain, handler, op.overload, operands, options)
                    # Not `under`: calls that make no op, such as `tolist`, must reach the layers.
                    result = with_outer_grad_mode(layer, run_on, layer.below, call)
                    result = self._wrap(layer, op, args, kwargs, result)
                if result is not NotImplemented:
                    return op.hand_back(args, kwargs, result) if op.writes else result
            if self.has_payloads and not self._ignores_payloads(op):
                raise self._no_handler(op)
        return send_to_next(layer, op, args, kwargs)

    def process_call(self, layer: Interpreter, call: FunctionCall, inputs: Args) -> CallResult:
        """Give the fallback a Function as one op: the ops of `forward` hide its derivative."""
        token, outcomes = layer.token, []
        if not keeps_tangents():
            inputs = [value_in(token, x) for x in inputs]
        operands = [paired(token, x) if isinstance(x, Tensor) else x for x in inputs]
        if not any(isinstance(x, Paired) for x in operands):
            return with_outer_grad_mode(layer, through, layer, call, inputs)
        lowered = Lowered(call, seeing_values(token), functools.partial(value_in, token))

        def op(*values: Any) -> tuple[Any, ...]:
            outcomes.append(outcome := process_call(lowered, values))
            if outcome.dirty:
                raise self._refused_write(call.name)
            return *outcome.outputs, *outcome.kept

        fallback = self.fallback or (lambda *_: NotImplemented)
        results = run_without_layer(
            layer, lambda: with_outer_grad_mode(layer, fallback, op, *operands)
        )
        if results is NotImplemented or not outcomes:
            raise self._no_handler(call.name)
        with private.no_torch_function():
            tensors = list(map_leaves(Paired, lambda pair: wrap(token, pair), results))
        count = len(outcomes[-1].outputs)
        kept = [value_in(token, x) for x in tensors[count:]]
        return replace(outcomes[-1].upper(), outputs=tensors[:count], kept=kept)

    def _decompose(self, layer: Interpreter, fn: Handler, args: Args, kwargs: Kwargs) -> Any:
        """Run `fn` with this layer on top. Its writes come too late for the layer above."""

        def body(pure: Interpreter) -> Any:
            with private.no_torch_function():
                return map_tensors(lambda t: functionalize.unwrap(pure, t), fn(*args, **kwargs))

        if not self.has_payloads:
            return under(layer, fn, *args, **kwargs)
        return under(layer, seat, Interpreter.functionalize(add_back_views=True), body)

    def _is_concerned(self, op: Op, operands: Any) -> bool:
        if not self.has_payloads:
            if op.is_view or op.is_inplace_view:
                return False
            return self.fallback is not None or self._knows(op) or self._knows_twin(op)
        is_paired = next(leaves_in(Paired, operands), None) is not None
        return is_paired and (self._knows(op) or not self._ignores_payloads(op))

    def _ignores_payloads(self, op: Op) -> bool:
        return _reads_no_payload(op) or (self.differentiates and op.name == "detach")

    def _takes_derivation(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> bool:
        """Fused kernels, such as attention, are opened as they are for a second derivative."""
        entry = DERIVATIONS.get(op) if self._carries_derivatives else None
        if entry is None or entry.decomposition is None or op.writes or self._knows(op):
            return False
        return not op.is_pointwise and derived.applies(layer, entry, op, args, kwargs)

    def _knows(self, op: Op) -> bool:
        return op in self.handlers or op in self.decompositions

    def _knows_twin(self, op: Op) -> bool:
        """Whether this is `add_`, and the transform was told about `add`."""
        return op.functional is not None and self._knows(op.functional)

    def _ways(self, op: Op) -> Iterator[tuple[Handler, bool]]:
        """Yield what to try, best first, and whether the layer itself should see its ops."""
        if op in self.handlers:
            yield self.handlers[op], False
        if op in self.decompositions:
            yield self.decompositions[op], True
        if op.has_composite_kernel:
            yield (lambda _, *args, **kwargs: op.run_composite(*args, **kwargs)), True
        rewrites_write = self._knows_twin(op)
        if self.fallback is not None and not rewrites_write:
            yield self.fallback, False
        if rewrites_write or op.is_pure:
            # What vmap rewrites an op into holds for any layer.
            yield from ((fn, True) for kind, fn in plan_for(op) if kind == "decomposition")

    def _wrap(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs, result: Any) -> Any:
        if result is NotImplemented:
            return result
        if result is None and op.returns and not op.writes:
            raise self._bad_result(op, "It returned None.")
        if not self.has_payloads:
            if next(leaves_in(Paired, result), None) is not None:
                raise self._bad_result(op, "It returned a Paired, which needs payloads=True.")
            return result if op.writes else _unaliased(layer, op, args, result)
        if op.is_view:
            return wrap_views(args[0], lambda pair: wrap(layer.token, pair), result, Paired)
        return map_leaves(Paired, lambda pair: wrap(layer.token, pair), result)

    def _check_writes(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> None:
        """Only a write to a tensor from outside gets past the Functionalize layer."""
        targets = op.written(args, kwargs)
        if op.updates_statistics and all(unwrap(layer, t) is t for t in targets):
            return
        raise self._refused_write(op)

    def _refused_write(self, op: object) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name} cannot run {op} here.",
            "It writes an argument of the function or a tensor from outside it, and what "
            f"{self.name} carries for the values would be lost or go out of date.",
            "Write a clone of that tensor, or compute the new value out of place.",
        )

    def _no_handler(self, op: object) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name} cannot run {op}.",
            "An operand has a payload, and no handler, fallback or decomposition takes the call.",
            "Give the transform a handler or a decomposition for this op, or a fallback.",
        )

    def _bad_result(self, op: Op, cause: str) -> TransformError:
        return TransformError(
            f"{self.name} cannot use what its handler for {op} returned.",
            cause,
            "Return results like those of the op itself, or NotImplemented to pass the call on.",
        )


@functools.cache
def _reads_no_payload(op: Op) -> bool:
    """Whether the op takes only a shape from its tensors, or gives only Python values."""
    if op.takes_only_shape:
        return True
    results = private.schema_of(op.overload).returns
    return not op.writes and not any("Tensor" in str(result.type) for result in results)


def _unaliased(layer: Interpreter, op: Op, args: Args, results: Any) -> Any:
    """Copy an operand that a handler hands back, since the program may write the result."""
    if op.name in ("lift_fresh", "_unsafe_view"):
        return results
    given = {memory_of(tensor) for tensor in tensors_in(args)}
    return map_tensors(
        lambda t: layer.below.process(_CLONE, (t,)) if memory_of(t) in given else t, results
    )
