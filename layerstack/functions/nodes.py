"""A call at the levels that have autograd: Grad, Jvp, and the floor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from layerstack import private
from layerstack.core.interpreter import Interpreter, Token
from layerstack.core.modes import run_with_own_keys
from layerstack.core.ops import Args, each_tensor
from layerstack.core.stack import run_on, top, with_grad_modes
from layerstack.core.wrapper import memory_of, value_in, watch_writes
from layerstack.errors import CapturedWriteError
from layerstack.functions.protocol import (
    CallResult,
    FunctionCall,
    Lowered,
    Rules,
    process_call,
    raised,
    run_without_layer,
    seeing_values,
)
from layerstack.functions.torch_func import inside_torch_func
from layerstack.interpreters.autodiff.grad import recording_twin
from layerstack.interpreters.autodiff.grad_mode import keeps_tangents
from layerstack.interpreters.autodiff.replayed_views import note_untied
from layerstack.interpreters.autodiff.saved_tensors import with_level_hooks
from layerstack.interpreters.autodiff.tracked import TrackedTensor, autograd_state, lift, track
from layerstack.interpreters.autodiff.zero_tangents import ZeroTangent
from layerstack.private import base_of

T = TypeVar("T")


class Node(torch.autograd.Function):
    """Puts outputs that are already computed into one level's graph."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        *inputs, (outcome, ctx.token, ctx.push_forward) = args
        outputs, ctx.rules = outcome.outputs, outcome.rules
        tensors = [*inputs, *outputs, *outcome.kept]
        # Held by the node, an output would keep it alive for ever.
        own = {i for i in outcome.held if 0 <= i - len(inputs) < len(outputs)}
        ctx.saved = sorted(outcome.saved | own)
        ctx.tensors = [x if i in outcome.held - own else None for i, x in enumerate(tensors)]
        ctx.save_for_backward(*(tensors[i] for i in ctx.saved))
        ctx.set_materialize_grads(False)
        if outcome.grad_dtypes is not None:
            ctx.set_output_grad_dtype(*outcome.grad_dtypes)
        ctx.mark_dirty(*(outputs[i] for i in outcome.dirty))
        constants = (y for i, y in enumerate(outputs) if i not in outcome.differentiable)
        ctx.mark_non_differentiable(*(y for y in constants if isinstance(y, Tensor)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        tensors = list(ctx.tensors)
        for position, tensor in zip(ctx.saved, ctx.saved_tensors, strict=True):
            tensors[position] = tensor
        grads = _pull_back(ctx.token, ctx.rules, tensors, cotangents)
        needs = ctx.needs_input_grad
        return *(g if need else None for g, need in zip(grads, needs, strict=False)), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tuple(ctx.push_forward.pop()(tangents[:-1]))


@functools.cache
def _node_class(name: str) -> Any:
    """So that a result's grad_fn, and autograd's errors, have the name of the user's Function."""
    return type(name, (Node,), {})


def attach_node(
    name: str, token: Token | None, inputs: Args, outcome: CallResult, push: Callable[[Args], Args]
) -> CallResult:
    pending = [push]  # It refers to the outputs, so the node must not keep it.
    try:
        outputs = _node_class(name).apply(*inputs, (outcome, token, pending))
    finally:
        pending.clear()
    return replace(outcome, outputs=list(outputs))


def _with_zeros(outcome: CallResult, tangents: Args) -> list[Any]:
    """Autograd wants a tangent for exactly the outputs that have a derivative."""
    return [
        None if i not in outcome.differentiable else torch.zeros_like(y) if t is None else t
        for i, (y, t) in enumerate(zip(outcome.outputs, tangents, strict=True))
    ]


def _push_forward(outcome: CallResult, inputs: Args, tangents: Args) -> list[Any]:
    """Return the outputs' tangents. That of a written input is written too."""
    written = {
        output: tangents[i] for output, i in outcome.dirty.items() if tangents[i] is not None
    }
    pairs = enumerate(tangents)
    seeds = [t.clone() if t is not None and i in outcome.dirty.values() else t for i, t in pairs]
    tensors = [*inputs, *outcome.outputs, *outcome.kept]
    slopes = _with_zeros(outcome, outcome.rules.run("jvp", tensors, seeds))
    for i, (output, slope) in enumerate(zip(outcome.outputs, slopes, strict=True)):
        if slope is not None and i in written:
            slopes[i] = written[i].copy_(slope)
        elif slope is not None and _alias_among(output, inputs) is None:
            # A later write to the output must not reach the tangent of an input.
            slopes[i] = slope.to(output.dtype, copy=True)
    return slopes


def _alias_among(tensor: Tensor, others: Args) -> Any:
    memory = memory_of(tensor)
    return next((x for x in others if isinstance(x, Tensor) and memory_of(x) == memory), None)


def _needs(inputs: Args, may_have_tangents: bool) -> list[bool]:
    reverse = torch.is_grad_enabled()
    forward = may_have_tangents and private.is_fwd_grad_enabled() and private.dual_level() >= 0

    def has_tangent(x: Tensor) -> bool:
        return (
            x.layout is torch.strided
            and private.unpack_dual(x, private.dual_level())[1] is not None
        )

    return [
        isinstance(x, Tensor) and ((reverse and x.requires_grad) or (forward and has_tangent(x)))
        for x in inputs
    ]


def at_floor(floor: Interpreter, call: FunctionCall, inputs: Args) -> CallResult:
    if private.are_functorch_transforms_active():
        return inside_torch_func(call, inputs)
    with private.no_torch_function():
        needs = _needs(inputs, may_have_tangents=True)
    outcome = with_grad_modes(False, False, lambda: call.forward(inputs, needs))

    def push_forward(tangents: Args) -> list[Any]:
        with private.with_torch_function():
            return _push_forward(outcome, inputs, tangents)

    with private.no_torch_function():
        outcome = replace(outcome, outputs=_on_their_own(outcome.outputs, inputs))
        return attach_node(call.name, None, inputs, outcome, push_forward)


def _on_their_own(outputs: Args, inputs: Args) -> list[Any]:
    """Detach outputs that have a graph or view a non-input: autograd forbids writing those."""
    given = {id(x) for x in inputs if isinstance(x, Tensor)}
    bases = given | {id(base_of(x)) for x in inputs if isinstance(x, Tensor)}

    def is_tied(y: Tensor) -> bool:
        return y.requires_grad if base_of(y) is None else id(base_of(y)) not in bases

    return [
        y.detach() if isinstance(y, Tensor) and id(y) not in given and is_tied(y) else y
        for y in outputs
    ]


def at_level(layer: Interpreter, call: FunctionCall, inputs: Args) -> CallResult:
    """Handle a call for a Grad or Jvp layer."""
    token, modes = layer.token, modes_below(layer)
    unwrap = functools.partial(value_in, token)
    with private.no_torch_function():
        lifted = [lift(token, x) if isinstance(x, Tensor) else x for x in inputs]
    needs = [False] * len(inputs)
    if layer.records:
        dual = keeps_tangents() if layer.traits.uses_forward_ad else autograd_state(token).has_duals
        needs = run_with_own_keys(layer, lambda: _needs(lifted, dual))

    def below_with_modes(fn: Callable[[], T]) -> T:
        return run_without_layer(layer, lambda: with_grad_modes(*modes, fn))

    values, written_inputs = each_tensor(unwrap, lifted), watch_writes(lifted)
    lowered = Lowered(call, seeing_values(token), unwrap, needs)
    below = below_with_modes(lambda: process_call(lowered, values))
    with private.no_torch_function():
        increment_version(written_inputs())
        outcome = raised(below, lifted, lambda like, value: _wrap(token, value, lifted))

    def push_forward(tangents: Args) -> list[Any]:
        seeds = [None if type(t) is ZeroTangent else unwrap(t) for t in tangents]
        slopes = below_with_modes(lambda: _push_forward(below, values, seeds))
        given = {id(s): t for s, t in zip(seeds, tangents, strict=True) if s is not None}
        written = {i: given[id(slopes[i])] for i in below.dirty if id(slopes[i]) in given}
        increment_version(list(written.values()))
        return [written.get(i, s if s is None else track(s, token)) for i, s in enumerate(slopes)]

    def attach() -> CallResult:
        linked = replace(outcome, outputs=_linked(layer, outcome, lifted))
        return with_level_hooks(lambda: attach_node(call.name, token, lifted, linked, push_forward))

    if any(needs):
        _check_writes(layer, call, [lifted[i] for i in outcome.dirty.values()])
        outcome = run_with_own_keys(layer, attach)
    outputs = [
        inputs[outcome.dirty[i]] if i in outcome.dirty else y for i, y in enumerate(outcome.outputs)
    ]
    return replace(outcome, outputs=outputs)


def modes_below(layer: Interpreter) -> tuple[bool, bool]:
    """Return the AD modes for the layers below: on only if on both now and outside this layer."""
    reverse, forward = layer.outer_grad_modes
    return reverse and torch.is_grad_enabled(), forward and private.is_fwd_grad_enabled()


def _wrap(token: Token, value: Tensor, inputs: Args) -> TrackedTensor:
    source = _alias_among(value, inputs)
    return track(value, token, captured=source is not None and source.captured)


def _linked(layer: Interpreter, outcome: CallResult, inputs: Args) -> list[Any]:
    """Make known which outputs are views of inputs, so that writes to them are guarded."""

    def link(output: Tensor) -> Tensor:
        source = _alias_among(output, inputs)
        if source is not None and layer.traits.uses_forward_ad:
            note_untied(source, output)
            return output
        if source is None or not source.requires_grad:
            return output
        view: Callable[[], Tensor] = functools.partial(torch.ops.aten.alias.default, source)
        return run_with_own_keys(
            layer, lambda: with_grad_modes(False, False, view), lambda *_: output
        )

    pairs = enumerate(outcome.outputs)
    return [
        link(y) if i in outcome.differentiable and i not in outcome.dirty else y for i, y in pairs
    ]


def _check_writes(layer: Interpreter, call: FunctionCall, written: Args) -> None:
    if any(x.captured for x in written):
        raise CapturedWriteError(
            f"{layer.name} cannot run {call.name} here.",
            "It writes a differentiated value into a tensor from outside the function, where the "
            "derivative would be lost.",
            "Make the tensor inside the function, or pass it as an argument.",
        )


def _pull_back(token: Token | None, rules: Rules, tensors: Args, cotangents: Args) -> list[Any]:
    """Run a node's backward, on the values of its level unless that level must see the ops."""

    def in_place() -> list[Any]:
        with private.with_torch_function():
            return rules.run("backward", tensors, cotangents)

    layer = top()
    if layer is None or token is None or layer.token is not token:
        return in_place()
    if not layer.traits.reverse_mode or autograd_state(token).has_duals:
        return run_on(layer, in_place)
    if layer.records and torch.is_grad_enabled():
        return run_on(layer, in_place)

    unwrap = functools.partial(value_in, token)

    def on_values() -> list[Any]:
        return rules.run("backward", each_tensor(unwrap, tensors), each_tensor(unwrap, cotangents))

    modes = modes_below(layer)
    try:
        grads = run_without_layer(
            layer, lambda: with_grad_modes(*modes, lambda: seeing_values(token)(on_values))
        )
    except RuntimeError as error:
        if not private.TorchMessage.NOT_RECORDED.is_in(error):
            raise
        # It runs autograd on its saved tensors, which require grad only at this level.
        return run_on(recording_twin(layer), in_place)
    with private.no_torch_function():
        return [g if g is None else track(unwrap(g), token) for g in grads]
