"""A staged construct at a Functionalize layer, at a layer with no rule, and at the floor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.control import constructs
from layerstack.control.bodies import Body
from layerstack.control.compiled_backward import has_compiled_backward, with_compiled_backward
from layerstack.control.constructs import (
    Cond,
    Construct,
    Rewind,
    Scan,
    Tensors,
    While,
    becomes_torchs_op,
    split,
)
from layerstack.control.signatures import Leaves
from layerstack.control.staging import Unstageable
from layerstack.control.turns import run_turns
from layerstack.core.interpreter import Interpreter
from layerstack.core.ops import is_differentiable
from layerstack.core.stack import current_stack, run_on
from layerstack.core.wrapper import owns
from layerstack.interpreters.functionalize import layer as functionalize
from layerstack.interpreters.functionalize.functional_tensor import make_functional

_AUTOGRAD = private.DispatchKey.AutogradFunctionality


def is_traced() -> bool:
    """Whether a construct must be staged: something is recording, or tensors have no values."""
    is_recorded = any(layer.handlers.is_recording(layer) for layer in current_stack())
    return is_recorded or becomes_torchs_op()


def at_functionalize(layer: Interpreter, construct: Construct, operands: Tensors) -> Leaves:
    """A construct writes nothing that can be seen from outside it."""
    # An outside tensor may share memory with an argument whose writes are still to come.
    copies = [x if owns(layer, x) else x.clone() for x in operands]
    values = [functionalize.unwrap(layer, x) for x in copies]
    results = run_on(layer.below, lambda: constructs.bind(construct, values))
    with private.no_torch_function():
        return run_on(layer.below, lambda: [make_functional(y, layer.token) for y in results])


def refuse(layer: Interpreter, construct: Construct, operands: Tensors) -> Leaves:
    raise Unstageable(f"{layer.name} must see each of its ops")


def at_floor(floor: Interpreter, construct: Construct, operands: Tensors) -> Leaves:
    if becomes_torchs_op():
        return _as_higher_order_op(construct, operands)
    is_on = torch.is_grad_enabled() and not private.is_key_excluded(_AUTOGRAD)
    tracked = next((x for x in operands if is_on and x.requires_grad), None)
    if private.dual_level() >= 0:
        results = construct.run(construct.bodies, operands)
    elif tracked is not None and has_compiled_backward(construct):
        results = with_compiled_backward(construct, operands)
    else:
        results = run_turns(construct, operands, tracked is not None)
    results = _apart(results, operands)
    if tracked is None:
        return results
    # A trace holds for every path, so whether a result requires grad must not depend on the path.
    return [
        _linked(y, tracked) if is_differentiable(y) and not y.requires_grad else y for y in results
    ]


def _linked(result: Tensor, tracked: Tensor) -> Tensor:
    """Make a result require grad, by subtracting an empty sum of a tensor that does."""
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
    """Call torch's own op, on copies: it allows no aliases, and wants equal strides everywhere."""

    def function(body: Body) -> Any:
        return lambda *inputs: tuple(_copies(body(*inputs)))

    if isinstance(construct, Rewind):
        return construct.as_loops(operands)
    operands = _apart(operands)
    if isinstance(construct, Cond):
        branches = map(function, construct.bodies)
        return list(private.cond_op(operands[0], *branches, tuple(operands[1:])))
    if isinstance(construct, While):
        (test, body), (carry, constants) = (
            construct.bodies,
            split(operands, len(construct.returns)),
        )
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
    returns = construct.returns if torch.compiler.is_exporting() else []
    dims = [n for y in returns for n in y.shape if isinstance(n, torch.SymInt)]
    sizes = {symbol: size for n in dims for symbol, size in private.symbols_in(n).items()}

    def step(*inputs: Any) -> tuple[Tensor, ...]:
        unused, rest = split(inputs, len(spare))
        return tuple(_copies([*unused, *construct.bodies[0](*rest[: len(operands)])]))

    results = private.scan_op(step, spare + _copies(carry), xs, (*constants, *sizes.values()))
    return list(results)[len(spare) :]


def _copies(tensors: Sequence[Tensor]) -> Leaves:
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]
