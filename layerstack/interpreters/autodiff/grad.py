"""The Grad layer: reverse mode, by PyTorch's autograd on this level's wrappers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from layerstack import private
from layerstack.core.interpreter import GradInterpreterMeta, Interpreter
from layerstack.core.mimics import MET_SUBCLASSES, has_nested
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, op_of, tensors_in
from layerstack.core.wrapper import is_recorded
from layerstack.errors import UnsupportedError
from layerstack.interpreters.autodiff import derived
from layerstack.interpreters.autodiff.dual_level import floor_has_tangents
from layerstack.interpreters.autodiff.grad_mode import with_outer_grad_mode
from layerstack.interpreters.autodiff.jvp import has_tangent
from layerstack.interpreters.autodiff.tracked import (
    AutogradState,
    TrackedTensor,
    autograd_state,
    lift,
    record,
    send_down,
)
from layerstack.rules.derivatives.registry import ANY, DERIVATIONS

aten = torch.ops.aten
_MAKE_DUAL = op_of(aten._make_dual.default)
_RAW_VALUES = op_of(aten._values.default)


def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    if not op.is_pure or op in DERIVATIONS:
        return _process_rare(layer, op, args, kwargs)
    if _may_record(layer, op, args, kwargs):
        return record(layer, op, args, kwargs, _requires_grad)
    return send_to_next(layer, op, args, kwargs)


def send_to_next(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    assert isinstance(layer.meta, GradInterpreterMeta)
    if layer.meta.prev_grad_mode:
        return send_down(layer, op, args, kwargs)
    return with_outer_grad_mode(layer, send_down, layer, op, args, kwargs)


def recording_twin(layer: Interpreter) -> Interpreter:
    """Return a layer that is in its own backward pass, in the same place but recording."""
    assert isinstance(layer.meta, GradInterpreterMeta)
    return layer.unseated(replace(layer.meta, records=True)).on(layer.below)


def _process_rare(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Take a composite op, a view, a write, or an op whose formulas may fall short."""
    if MET_SUBCLASSES and op.has_composite_kernel and has_nested(args):
        if layer.records:
            return record(layer, op, args, kwargs, _requires_grad)
        return send_to_next(layer, op, args, kwargs)
    if op in DERIVATIONS and needs_decomposition(layer, op, args, kwargs):
        return derived.decompose(layer, DERIVATIONS[op], op, args, kwargs)
    if op.is_composite:
        return under(layer, op.run_composite, *args, **kwargs)
    if op is _RAW_VALUES and not layer.records and layer.order > 1:
        _check_sparse_constructor(args[0])
    if op.is_pure:
        is_recording = _may_record(layer, op, args, kwargs)
    else:
        is_recording = layer.records or (op.is_view and _is_reconnecting(args[0]))
    if not is_recording:
        return send_to_next(layer, op, args, kwargs)
    if op is _MAKE_DUAL:
        autograd_state(layer.token).has_duals = True
    return record(layer, op, args, kwargs, _requires_grad)


def _check_sparse_constructor(gradient: Tensor) -> None:
    """Its backward takes the gradient's values with an op that hides them from other levels."""
    node = private.current_autograd_node()
    if node is not None and node.name().startswith("SparseCooTensor") and is_recorded(gradient):
        raise UnsupportedError(
            "The backward pass of torch.sparse_coo_tensor cannot be differentiated.",
            "PyTorch's formula detaches the gradient of the values, so a second derivative, or "
            "linearize, would leave them out.",
            "Put the values in a dense tensor (index_put with accumulate=True), or detach them.",
        )


def _is_reconnecting(source: Tensor) -> bool:
    """Autograd repeats a view of a base that was written, and asserts that it gets a node."""
    return is_grad_enabled() and source.requires_grad and private.version_of(source) > 0


def _may_record(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Most ops of a program involve nothing that requires grad, and can skip autograd."""
    token, meta = layer.token, layer.meta
    assert isinstance(meta, GradInterpreterMeta)
    if not meta.records:
        return False
    state: AutogradState = token.state
    if state.has_duals or state.overwritten:
        return True
    if is_grad_enabled():
        for arg in args if op.flat else tensors_in((args, kwargs)):
            if isinstance(arg, Tensor):
                if arg.requires_grad:
                    return True
                if not isinstance(arg, TrackedTensor) or arg.token is not token:
                    wrapper = state.wrappers.get(id(arg))
                    if wrapper is not None and wrapper.requires_grad:
                        return True
    return False


def needs_decomposition(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Tell whether this call may be differentiated further than PyTorch's formulas reach."""
    entry = derived.entry_for(layer, op, args, kwargs)
    if entry.reverse == ANY and (entry.forward or private.dual_level() < 0):
        return False
    if entry.decomposition is None or not derived.applies(layer, entry, op, args, kwargs):
        return False
    if op.is_composite:
        return True
    if _may_record(layer, op, args, kwargs):
        tensors = list(tensors_in((args, kwargs)))
        if autograd_state(layer.token).has_duals and any(has_tangent(layer, x) for x in tensors):
            return True
        if derived.order_at(layer, args, kwargs) > entry.reverse and is_grad_enabled():
            return any(lift(layer.token, x).requires_grad for x in tensors)
    if layer.order > 1:  # A layer below will decide for itself.
        return False
    if entry.reverse == 0 and derived.floor_records(layer, args, kwargs):
        return True
    return entry.forward == 0 and floor_has_tangents((args, kwargs))


def _requires_grad(layer: Interpreter, tensor: Tensor) -> bool:
    return tensor.requires_grad
