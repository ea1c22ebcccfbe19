"""Forward mode for a Function that has only a `backward`.

A backward is linear in its cotangents, and its transpose pushes tangents forward. A Grad layer of
our own finds that transpose. If the backward is not made of differentiable ops, its matrix is read
off one row at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter, TransformType
from layerstack.core.keys import AUTOGRAD
from layerstack.core.ops import Args, Kwargs, Op, op_of
from layerstack.core.stack import current_stack, with_grad_modes
from layerstack.core.wrapper import owns
from layerstack.errors import LoopWarning, warn
from layerstack.interpreters import grad
from layerstack.interpreters.autodiff.tracked import reveal
from layerstack.interpreters.autodiff.transposition import Variables, under_grad
from layerstack.interpreters.functions.calls import CALL_HANDLERS, Call, HandlersWithCalls, Outcome
from layerstack.interpreters.functions.opaque import attempt

Backward = Callable[[Args], list[Any]]
_DETACH, _ALIAS = op_of(torch.ops.aten.detach.default), op_of(torch.ops.aten.alias.default)


def transpose(name: str, backward: Backward, zeros: Args, tangents: Args) -> list[Any]:
    """Return the outputs' tangents. `zeros` has a zero for each that has a derivative, or None."""
    try:
        slopes = _by_autograd(name, backward, zeros, tangents)
    except RuntimeError:  # If the fault lies with the backward itself, it is raised again below.
        slopes = None
    return _row_by_row(name, backward, zeros, tangents) if slopes is None else slopes


def _pairing(grads: Args, tangents: Args) -> Tensor | None:
    pairs = zip(grads, tangents, strict=True)
    terms = [(g.conj() * v).sum().real for g, v in pairs if g is not None and v is not None]
    return sum(terms[1:], terms[0]) if terms else None


def _by_autograd(name: str, backward: Backward, zeros: Args, tangents: Args) -> list[Any] | None:
    def body(variables: Variables) -> list[Any] | None:
        layer, inputs = current_stack()[-1], variables([x for x in zeros if x is not None])
        each = iter(inputs)
        seeds = [None if x is None else next(each).clone() for x in zeros]

        def is_hidden(tensor: Tensor) -> bool:
            return owns(layer, tensor) and tensor.requires_grad

        def run() -> list[Any]:  # With grad mode off, as in a first backward pass.
            return with_grad_modes(False, private.is_fwd_grad_enabled(), lambda: backward(seeds))

        if (grads := attempt(name, run, (), None, is_hidden)) is None:
            return None
        total = _pairing(grads, tangents)
        with private.no_torch_function():
            if total is None or not total.requires_grad:
                return [None] * len(zeros)
            # With a graph, since grad mode must stay on for the layers below to record.
            slopes = iter(torch.autograd.grad(total, inputs, create_graph=True, allow_unused=True))
        return [None if x is None else next(slopes) for x in zeros]

    return under_grad(body, ALWAYS_RECORDING)


def _recording(fn: Callable[[], Any]) -> Any:
    return with_grad_modes(True, private.is_fwd_grad_enabled(), fn)


def _process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    return _recording(lambda: grad.process(layer, _ALIAS if op is _DETACH else op, args, kwargs))


def _process_call(layer: Interpreter, call: Call, inputs: Args) -> Outcome:
    outcome: Outcome = _recording(lambda: CALL_HANDLERS[TransformType.GRAD](layer, call, inputs))
    return outcome


# A Grad layer that heeds neither `no_grad` nor `detach`, which would drop terms of the backward.
ALWAYS_RECORDING = HandlersWithCalls(
    _process, grad.send_to_next, reveal, AUTOGRAD, process_call=_process_call
)


def _row_by_row(name: str, backward: Backward, zeros: Args, tangents: Args) -> list[Any]:
    def slope(output: int, element: int, unit: complex) -> Tensor:
        seeds = [None if x is None else torch.zeros_like(x) for x in zeros]
        seed: Any = seeds[output]
        seed.view(-1)[element] = unit
        total = _pairing(backward(seeds), tangents)
        return (seed.new_zeros(()) if total is None else total * unit).to(seed.dtype)

    def tangent(output: int, zero: Tensor) -> Tensor:
        rows = [slope(output, i, 1) for i in range(zero.numel())]
        if zero.is_complex():
            rows = [row + slope(output, i, 1j) for i, row in enumerate(rows)]
        return torch.stack(rows).view(zero.shape) if rows else zero

    slopes = [None if x is None else tangent(i, x) for i, x in enumerate(zeros)]
    warn(
        f"{name} has no jvp, and its backward is not made of differentiable ops, so forward mode "
        "runs it once for each element of the output. The result is right, but slow.",
        LoopWarning,
    )
    return slopes
