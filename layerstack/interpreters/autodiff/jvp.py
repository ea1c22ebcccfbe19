"""The Jvp layer: forward mode, by PyTorch's forward AD on this level's wrappers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from layerstack import private
from layerstack.core.interpreter import Interpreter, JvpInterpreterMeta
from layerstack.core.modes import run_with_own_keys, under, with_own_keys
from layerstack.core.ops import Args, Kwargs, Op, leaves_in, map_tensors, op_of, tensors_in
from layerstack.core.stack import with_grad_modes
from layerstack.core.wrapper import owns, value_in
from layerstack.errors import LayerstackError, UnsupportedError
from layerstack.interpreters.autodiff import derived
from layerstack.interpreters.autodiff.forward_ops import (
    BOOKKEEPING,
    NUMBERS,
    without_numbers_as_tensors,
)
from layerstack.interpreters.autodiff.grad_mode import keeps_tangents, with_outer_grad_mode
from layerstack.interpreters.autodiff.late_leaves import allow_writes
from layerstack.interpreters.autodiff.recording import Recording
from layerstack.interpreters.autodiff.tracked import (
    AutogradState,
    TrackedTensor,
    as_lifted,
    lift,
    record,
    send_down,
    track,
)
from layerstack.interpreters.autodiff.zero_tangents import ZeroTangent, send_with_zeros
from layerstack.private import TorchMessage
from layerstack.rules.derivatives.registry import ANY, DERIVATIONS

aten = torch.ops.aten
_ALIAS = op_of(aten.alias.default)
_DETACH: Callable[[Tensor], Tensor] = aten.detach.default


def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    if not op.is_pure or op in DERIVATIONS or not is_grad_enabled():
        return _process_rare(layer, op, args, kwargs)
    if _note_uses(layer, op, args, kwargs):
        return _with_tangents(layer, op, args, kwargs)
    return send_to_next(layer, op, args, kwargs)


def send_to_next(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    meta = layer.meta
    assert isinstance(meta, JvpInterpreterMeta)
    if not meta.prev_grad_mode and is_grad_enabled():
        return with_outer_grad_mode(layer, send_to_next, layer, op, args, kwargs)
    helper = BOOKKEEPING.get(op)
    if helper is not None:
        return helper(layer, *args, **kwargs)
    if op.writes:
        _reconnect_views(layer, op.written(args, kwargs))
    send = send_down
    for arg in args if op.flat else leaves_in(ZeroTangent, (args, kwargs)):
        if type(arg) is ZeroTangent:
            send = send_with_zeros
    if meta.prev_fwd_grad_mode:
        return send(layer, op, args, kwargs)
    return with_grad_modes(is_grad_enabled(), False, lambda: send(layer, op, args, kwargs))


def _process_rare(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Take a composite op, a view, a write, an op whose formulas may fall short, or `no_grad`."""
    if not (keeps_tangents() or op.is_composite or op.is_inplace_view):
        return _as_constant(layer, op, args, kwargs)
    may_vary = _note_uses(layer, op, args, kwargs)
    if op.writes:
        allow_writes(layer, op.written(args, kwargs))
    if op in DERIVATIONS and needs_decomposition(layer, op, args, kwargs):
        if DERIVATIONS[op].decomposition is None:
            return _by_transposition(layer, op, args, kwargs)
        return derived.decompose(layer, DERIVATIONS[op], op, args, kwargs)
    if op.is_composite:
        return under(layer, op.run_composite, *args, **kwargs)
    if may_vary or not op.is_pure:
        return _with_tangents(layer, op, args, kwargs)
    return send_to_next(layer, op, args, kwargs)


def _note_uses(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Mark this layer's operands as used, and tell whether autograd may have work for the op."""
    token = layer.token
    state: AutogradState = token.state
    may_vary = bool(state.overwritten)
    for arg in args if op.flat else tensors_in((args, kwargs)):
        if isinstance(arg, TrackedTensor) and arg.token is token:
            arg.is_used = may_vary = True
        elif not may_vary and isinstance(arg, Tensor):
            may_vary = id(arg) in state.wrappers or arg.requires_grad
    return may_vary


def _with_tangents(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run an op through forward AD, or transpose its backward if it has no forward formula."""
    if len(args) > 1 and (type(args[1]) in NUMBERS or type(args[0]) in NUMBERS):
        op, args = without_numbers_as_tensors(layer, op, args)
    try:
        return record(layer, op, args, kwargs, has_tangent)
    except NotImplementedError as error:
        if isinstance(error, LayerstackError) or not TorchMessage.NO_FORWARD_FORMULA.is_in(error):
            raise
        if not op.is_builtin or not op.is_pure or op.is_random:  # It has run, and cannot again.
            raise _no_derivative(op, error) from error
    return _by_transposition(layer, op, args, kwargs)


def make_duals(
    layer: Interpreter, primals: Sequence[Tensor], tangents: Sequence[Tensor]
) -> list[TrackedTensor]:
    """From user code with `layer` on top, wrap values of the layer below and pair them."""
    token, level = layer.token, private.dual_level()

    def pair() -> list[TrackedTensor]:
        pairs = zip(primals, tangents, strict=True)
        return [private.make_dual(track(p, token), track(t, token), level) for p, t in pairs]

    duals = run_with_own_keys(layer, pair)
    for dual in duals:
        dual.is_primal = True
    return duals


def tangent_of(layer: Interpreter, wrapper: Tensor) -> Tensor | None:
    """From user code with `layer` on top, return a wrapper's tangent as the layer below sees it."""
    tangent = run_with_own_keys(
        layer, lambda: private.unpack_dual(wrapper, private.dual_level())[1]
    )
    return (
        None if tangent is None or type(tangent) is ZeroTangent else value_in(layer.token, tangent)
    )


def carries_tangent(layer: Interpreter, wrapper: Tensor) -> bool:
    """From user code under any layers, tell whether a wrapper of this one has a tangent."""
    with private.no_torch_function():
        if wrapper.layout is not torch.strided or wrapper.is_inference():
            return False
        return tangent_of(layer, wrapper) is not None


def has_tangent(layer: Interpreter, tensor: Tensor) -> bool:
    """From inside a handler, tell whether a wrapper of this layer has a tangent."""
    return unpack(layer, tensor)[1] is not None


def unpack(layer: Interpreter, tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """From inside a handler, split a tensor into its primal and its tangent at this layer."""
    wrapper, level = as_lifted(layer.token, tensor), private.dual_level()
    if level < 0 or not owns(layer, wrapper) or wrapper.layout is not torch.strided:
        return tensor, None
    primal, tangent = with_own_keys(layer, send_to_next, private.unpack_dual, (wrapper, level), {})
    return (tensor, None) if tangent is None else (primal, tangent)


def _as_constant(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run an op under `no_grad`. As in reverse mode, a tensor that it writes keeps its derivative.

    See NOTE [Grad mode and tangents].
    """
    if op.is_pure:
        return send_to_next(layer, op, args, kwargs)

    def without_tangent(tensor: Tensor) -> Tensor:
        if not has_tangent(layer, tensor):
            return tensor
        # Detached at this level alone. The alias shares the tensor's count of writes.
        wrapper = lift(layer.token, tensor)
        return with_own_keys(layer, lambda *_: wrapper.shallow_copy(), _DETACH, (wrapper,), {})

    operands, options = map_tensors(without_tangent, (args, kwargs))
    results = record(layer, op, operands, options, has_tangent)
    return op.hand_back(args, kwargs, results) if op.writes else results


def needs_decomposition(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Tell whether this call may be differentiated further than PyTorch's formulas reach."""
    entry = derived.entry_for(layer, op, args, kwargs)
    if not derived.applies(layer, entry, op, args, kwargs):
        return False
    if op.is_composite:
        return True
    tensors = list(tensors_in((args, kwargs)))
    # Plain autograd inside the function records on this layer's wrappers.
    recorded = is_grad_enabled() and any(owns(layer, x) and x.requires_grad for x in tensors)
    order = ANY if recorded else derived.order_at(layer, args, kwargs)
    if order > entry.forward and any(has_tangent(layer, x) for x in tensors):
        return True
    # With no tangent here, only autograd can still need it, if no layer below is left to decide.
    if entry.reverse > 0 or entry.decomposition is None:
        return False
    return recorded or (layer.order == 1 and order == ANY)


def _by_transposition(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run an op that has no forward formula, and get its tangents from its backward."""
    pairs = {id(x): unpack(layer, x) for x in tensors_in((args, kwargs))}
    moving = {key: (x, v) for key, (x, v) in pairs.items() if v is not None}
    if not moving:  # The tangent that torch saw is a sparse operand's, which cannot be unpacked.
        raise _sparse_error(f"{op} of a sparse tensor that depends on the primals")

    def call(variables: Args) -> Any:
        standing_in = dict(zip(moving, variables, strict=True))
        operands, options = map_tensors(lambda x: standing_in.get(id(x), x), (args, kwargs))
        results.append(op.overload(*operands, **options))
        return list(tensors_in(results))

    def push_forward(primals: Args, tangents: Args) -> Any:
        recording = Recording(call, primals)
        if any(y.layout is not torch.strided for y in recording.outputs):
            raise _sparse_error("an op whose result is sparse")
        return zip(recording.outputs, recording.linearized()(tangents), strict=True)

    results: list[Any] = []
    try:
        found = under(layer, push_forward, *zip(*moving.values(), strict=True))
    except RuntimeError as error:
        if isinstance(error, LayerstackError) or not TorchMessage.NO_BACKWARD_FORMULA.is_in(error):
            raise
        raise _no_derivative(op, error) from error

    def pair(_: Tensor) -> Any:
        result, tangent = next(found)
        if tangent is None:
            return result
        # A copy, since the tangent of a later in-place op is written into this one.
        both = result, under(layer, torch.clone, tangent), private.dual_level()
        return with_own_keys(layer, send_to_next, private.make_dual, both, {})

    return map_tensors(pair, results[0])


def _no_derivative(op: Op, error: Exception) -> UnsupportedError:
    reason = str(error).splitlines()[0].partition(" because it has not")[0]
    return UnsupportedError(
        f"jvp cannot differentiate {op}.",
        f"PyTorch has no formula from which its tangent follows ({reason}).",
        "Detach the operand if it is meant as a constant, or give the derivative in a "
        "torch.autograd.Function.",
    )


def _sparse_error(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"jvp cannot differentiate {what}.",
        "PyTorch's forward AD keeps tangents only for dense tensors.",
        "Keep the differentiated values dense, or use vjp or jacrev.",
    )


def _reconnect_views(layer: Interpreter, targets: Sequence[Tensor]) -> None:
    """Have autograd below look again at views whose base may since have come to require grad.

    A tangent often starts as a constant. Until an op reads such a view, autograd takes it for a
    leaf, and refuses the write.
    """
    for target in targets:
        if isinstance(target, TrackedTensor) and private.base_of(target) is not None:
            send_down(layer, _ALIAS, (target,), {})
