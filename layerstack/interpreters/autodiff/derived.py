"""Deciding when an op is differentiated beyond PyTorch's formulas, and decomposing it then.

See NOTE [Orders] for the table that this reads.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import torch

from layerstack import private
from layerstack.core.interpreter import Interpreter, Token
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, tensors_in
from layerstack.core.scoped import variable, with_value
from layerstack.core.wrapper import Wrapper, innermost, is_recorded
from layerstack.interpreters.autodiff.dual_level import floor_has_tangents
from layerstack.interpreters.autodiff.recording import Recording
from layerstack.rules.derivatives.registry import ANY, DERIVATIONS, Derivation, Pullback, call

# The decompositions that are running, so that one may call its own op.
_RUNNING: ContextVar[tuple[tuple[Token, Op], ...]] = variable("decompositions", default=())


def entry_for(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Derivation:
    entry = DERIVATIONS[op]
    if entry.ignores:
        named = op.bind(args, kwargs)
        if any(map(_may_vary, tensors_in([named.get(n) for n in entry.ignores]))):
            return entry._replace(reverse=0, forward=0, when=None)
    if op.reads_strides and not _keeps_strides(layer):
        return entry._replace(reverse=0, forward=0)
    return entry


def _may_vary(x: torch.Tensor) -> bool:
    """Tell whether any level may differentiate in `x`. Any wrapper might hold a tangent."""
    if isinstance(x, Wrapper) and private.dual_level() >= 0:
        return True
    return is_recorded(x) or floor_has_tangents(x)


def _keeps_strides(layer: Interpreter) -> bool:
    """Tell whether a kernel is sure to get its operands laid out as `layer` sees them."""
    while layer.traits.repeatable:
        layer = layer.below
    return not layer.level and not private.is_making_fx()


def applies(layer: Interpreter, entry: Derivation, op: Op, args: Args, kwargs: Kwargs) -> bool:
    chosen = entry.when is None or entry.when(*args, **kwargs)
    return chosen and (layer.token, op) not in _RUNNING.get()


def order_at(layer: Interpreter, args: Args, kwargs: Kwargs) -> float:
    """Count the levels, from `layer` down, that may differentiate an op."""
    if floor_records(layer, args, kwargs):
        return ANY
    return layer.order + floor_has_tangents((args, kwargs))


def floor_records(layer: Interpreter, args: Args, kwargs: Kwargs) -> bool:
    """Tell whether ordinary autograd, outside all transforms, will record the op."""
    if not any(private.may_require_grad(innermost(x)) for x in tensors_in((args, kwargs))):
        return False
    while layer.level:
        if not layer.outer_grad_modes[0]:
            return False
        layer = layer.below
    return torch.is_grad_enabled()


def decompose(layer: Interpreter, entry: Derivation, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """From inside a handler, compute an op by its decomposition."""
    result = with_value(
        _RUNNING, (*_RUNNING.get(), (layer.token, op)), under, layer, call, entry, op, args, kwargs
    )
    if not isinstance(result, Pullback):
        return result
    grads = under(layer, _gradients, result)
    return tuple(grads) if op.returns > 1 else grads[0]


def _gradients(task: Pullback) -> list[torch.Tensor | None]:
    recording = Recording(lambda primals: [task.function(*primals)], task.primals)
    seed = task.cotangent.reshape(recording.outputs[0].shape)
    pairs = zip(
        recording.pull_back([seed], False, torch.is_grad_enabled()), task.primals, strict=True
    )
    return [torch.zeros_like(x) if g is None and x is not None else g for g, x in pairs]
