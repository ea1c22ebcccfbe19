"""A staged construct at the layers that wrap nothing that it cares about, and at the bottom."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.control import constructs
from layerstack.control.constructs import Cond, Construct, Scan, Tensors, While, split
from layerstack.control.signatures import Flat, Leaves
from layerstack.control.staging import Stager, Unstageable
from layerstack.control.tapes import Tape
from layerstack.core.interpreter import Interpreter
from layerstack.core.stack import current_stack, run_on
from layerstack.core.wrapper import owns
from layerstack.errors import user_line
from layerstack.graphs.graph import add_call
from layerstack.graphs.recorder import Recorder
from layerstack.interpreters.functionalize import layer as functionalize
from layerstack.interpreters.functionalize.functional_tensor import make_functional
from layerstack.tracing.jit import jit
from layerstack.transforms.arguments import is_differentiable


def is_traced() -> bool:
    """Whether something is recording that should get a construct whole, or no path is known."""
    is_recorded = any(layer.handlers.is_recording(layer) for layer in current_stack())
    return is_recorded or private.is_making_fx() or private.is_faking()


def at_functionalize(layer: Interpreter, construct: Construct, operands: Tensors) -> Leaves:
    """A construct writes nothing that can be seen from outside it."""
    # An outside tensor may share memory with an argument whose writes are still to come.
    copies = [x if owns(layer, x) else x.clone() for x in operands]
    values = [functionalize.unwrap(layer, x) for x in copies]
    results = run_on(layer.below, lambda: constructs.bind(construct, values))
    with private.no_torch_function():
        return run_on(layer.below, lambda: [make_functional(y, layer.token) for y in results])


def at_custom(layer: Interpreter, construct: Construct, operands: Tensors) -> Leaves:
    state, draws = layer.token.state, constructs.is_random(construct)
    if isinstance(state, Stager):
        step = functools.partial(constructs.bind, construct)
        return state.add_block(layer, step, [operands], construct.outlines, draws)
    if not isinstance(state, Recorder) or state.spoiled:
        raise Unstageable(f"{layer.name} must see each of its ops")
    if draws:  # A tape does not notice a generator being seeded or put back.
        raise Unstageable("it draws random numbers")
    target = Replayed(construct)

    def record(results: Tensors) -> None:
        nodes = [state.tensors.operand(x) for x in operands]
        state.bind(add_call(state.graph, target, nodes, None, user_line()), results, [])

    with private.no_torch_function():
        try:
            results = run_on(layer.below, lambda: target.run(construct.tapes, operands))
        except Exception:
            state.spoil(f"it catches an error of {construct.name}")
            raise
    state.attempt(record, results)
    _spoil_on_backward(state, results)
    return list(results)


def _spoil_on_backward(recorder: Recorder, results: Tensors) -> None:
    """A backward pass of plain autograd would be recorded for this call's path alone."""
    reference = weakref.ref(recorder)

    def spoil(grads: Any) -> None:
        if (alive := reference()) is not None:
            alive.spoil("plain autograd goes back through control flow (layerstack.grad may)")

    with private.no_torch_function():
        for node in filter(None, (y.grad_fn for y in results)):
            node.register_prehook(spoil)


def at_floor(floor: Interpreter, construct: Construct, operands: Tensors) -> Leaves:
    if private.is_making_fx() or private.is_faking():
        return _as_higher_order_op(construct, operands)
    return construct.run(construct.tapes, operands)


class Replayed:
    """The target of a construct's node in a jit graph. Each path is traced when first taken."""

    def __init__(self, construct: Construct) -> None:
        self.construct, self.__name__ = construct, construct.name
        self._functions = [jit(tape) for tape in construct.tapes]

    def __call__(self, *operands: Tensor) -> tuple[Tensor, ...]:
        if private.is_making_fx() or private.is_faking() or current_stack():
            return tuple(constructs.bind(self.construct, operands))
        return self.run(self._functions, operands)

    def run(self, functions: Sequence[Flat], operands: Tensors) -> tuple[Tensor, ...]:
        results = _apart(self.construct.run(functions, operands), operands)
        tracked = next((x for x in operands if x.requires_grad), None)
        if tracked is None or not torch.is_grad_enabled():
            return tuple(results)
        # The trace holds for every path, so whether a result requires grad must not depend on it.
        return tuple(
            _linked(y, tracked) if is_differentiable(y) and not y.requires_grad else y
            for y in results
        )


def _linked(result: Tensor, tracked: Tensor) -> Tensor:
    return result - tracked.unsqueeze(0)[:0].real.sum().to(result.device, result.dtype)


def _apart(tensors: Tensors, others: Tensors = ()) -> Leaves:
    """Copy what is not contiguous, or shares memory with `others` or with an earlier one."""
    seen, results = {private.storage_id(x) for x in others}, []
    for x in tensors:
        if private.storage_id(x) in seen or not x.is_contiguous() or x.is_conj():
            x = x.clone(memory_format=torch.contiguous_format)
        seen.add(private.storage_id(x))
        results.append(x)
    return results


def _as_higher_order_op(construct: Construct, operands: Tensors) -> Leaves:
    """Torch's ops want no aliasing at all, and the same strides on every path."""

    def function(tape: Tape) -> Any:
        return lambda *inputs: tuple(_copies(tape(*inputs)))

    operands = _apart(operands)
    if isinstance(construct, Cond):
        branches = map(function, construct.tapes)
        return list(private.cond_op(operands[0], *branches, tuple(operands[1:])))
    if isinstance(construct, While):
        (test, body), (carry, constants) = construct.tapes, split(operands, len(construct.outlines))
        if not private.is_making_fx():  # Fake tensors look the same after any number of turns.
            return _copies(body(*operands))
        functions = lambda *inputs: test(*inputs)[0].clone(), function(body)
        return list(private.while_loop_op(*functions, tuple(_copies(carry)), tuple(constants)))
    return _as_scan_op(construct, operands)


def _as_scan_op(construct: Scan, operands: Tensors) -> Leaves:
    carry, xs, constants = construct.parts(operands)
    spare = [] if carry else [xs[0].new_zeros(())]  # The op needs a carry.
    # Inductor allocates the outputs itself, and looks for their sizes among the constants.
    # Those of a bare `make_fx` may yet turn into ints, which an export of its graph would reject.
    outlines = construct.outlines if torch.compiler.is_exporting() else []
    dims = [n for y in outlines for n in y.shape if isinstance(n, torch.SymInt)]
    sizes = {symbol: size for n in dims for symbol, size in private.symbols_in(n).items()}

    def step(*inputs: Any) -> tuple[Tensor, ...]:
        unused, rest = split(inputs, len(spare))
        return tuple(_copies([*unused, *construct.tapes[0](*rest[: len(operands)])]))

    results = private.scan_op(step, spare + _copies(carry), xs, (*constants, *sizes.values()))
    return list(results)[len(spare) :]


def _copies(tensors: Sequence[Tensor]) -> Leaves:
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]
