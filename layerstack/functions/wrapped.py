"""A call at any other layer: Functionalize, or a custom one that has no handler for calls.

The layer sees the ops of `forward`. Its wrappers need only `.value` and `.like`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.ops import Args, each_tensor, tensors_in
from layerstack.core.stack import current_stack, seat, with_grad_modes
from layerstack.core.wrapper import innermost, owns, value_in, watch_writes
from layerstack.functions.context import requiring_grad
from layerstack.functions.opaque import attempt
from layerstack.functions.protocol import (
    CallBelow,
    CallResult,
    FunctionCall,
    RulesAround,
    lower,
    process_call,
    raised,
    run_without_layer,
    seeing_values,
)


def through(layer: Interpreter, call: FunctionCall, inputs: Args) -> CallResult:
    if not _concerns_layers_below(layer, inputs):
        needs = [False] * len(inputs)
        outcome = with_grad_modes(False, False, lambda: _attempt(layer, call, inputs, needs))
        if outcome is not None:
            return outcome
    values = [value_in(layer.token, x) for x in inputs]
    lowered = Rewrapped(call, layer, [x if owns(layer, x) else None for x in inputs])
    below = run_without_layer(layer, lambda: process_call(lowered, values))
    tensors = [*values, *below.outputs, *below.kept]
    for index, position in below.moves.items():
        if index not in below.upper().dirty.values():
            with_grad_modes(False, False, functools.partial(inputs[index].copy_, tensors[position]))
    return raised(below, inputs, lambda like, x: like.like(x) if owns(layer, like) else x)


def _attempt(
    layer: Interpreter, call: FunctionCall, inputs: Args, needs: Sequence[bool]
) -> CallResult | None:
    is_own = functools.partial(owns, layer)
    return attempt(call.name, lambda: call.forward(inputs, needs), inputs, layer.token, is_own)


def _concerns_layers_below(layer: Interpreter, inputs: Args) -> bool:
    if layer.below.order or private.dual_level() >= 0:
        return True
    if any(each.traits.needs_calls for each in current_stack()[:-1]):
        return True
    with private.no_torch_function():
        return torch.is_grad_enabled() and any(
            innermost(x).requires_grad for x in tensors_in(inputs)
        )


@dataclass(frozen=True)
class Rewrapped(CallBelow):
    """A call that seats the layer again around `forward`, on new wrappers of the same kind."""

    layer: Interpreter
    # The wrapper that each input had, or None.
    likes: Args

    def forward(self, inputs: Args, needs: Sequence[bool]) -> CallResult:
        # Detached, since a write under no_grad to a tensor with a history has no pure form.
        values = list(inputs)
        for i in (i for i, like in enumerate(self.likes) if like is not None):
            # A wrapper that `forward` stores will act as this value, flag and all, in `backward`.
            values[i] = requiring_grad(inputs[i].detach()) if needs[i] else inputs[i].detach()

        def on_wrappers(layer: Interpreter) -> CallResult | None:
            with private.no_torch_function():
                pairs = zip(values, self.likes, strict=True)
                wrapped = [x if like is None else like.like(x) for x, like in pairs]
            above = _attempt(layer, self.inner, wrapped, needs)
            now = enumerate(value_in(layer.token, x) for x in wrapped)
            return above and self._lowered(
                above, inputs, {i: x for i, x in now if x is not values[i]}
            )

        return seat(self.layer, on_wrappers) or self._on_copies(inputs, needs)

    def _on_copies(self, inputs: Args, needs: Sequence[bool]) -> CallResult:
        """Code that needs real memory may write it, which the layer's values must be spared."""
        pairs = zip(inputs, self.likes, strict=True)
        copies = [x if like is None else x.clone() for x, like in pairs]
        written = watch_writes(copies)
        above = seeing_values(self.layer.token)(lambda: self.inner.forward(copies, needs))
        changed = {id(x) for x in written()} | {id(copies[i]) for i in above.dirty.values()}
        new = {i: x for i, x in enumerate(copies) if id(x) in changed and x is not inputs[i]}
        return self._lowered(above, inputs, new)

    def _lowered(self, above: CallResult, inputs: Args, new: dict[int, Tensor]) -> CallResult:
        """`new` has the final values of the inputs that were not really written."""
        unwrap = functools.partial(value_in, self.layer.token)
        outputs, kept = each_tensor(unwrap, above.outputs), each_tensor(unwrap, above.kept)
        dirty = {output: i for output, i in above.dirty.items() if i not in new}
        moves = {i: len(inputs) + output for output, i in above.dirty.items() if i in new}
        for i in sorted(new.keys() - moves.keys()):
            moves[i] = len(inputs) + len(outputs) + len(kept)
            kept.append(new[i])
        for output, i in dirty.items():
            outputs[output] = inputs[i]
        saved, held = (frozenset(moves.get(i, i) for i in s) for s in (above.saved, above.held))
        rules = RulesAround(above.rules, seeing_values(self.layer.token), unwrap, moves)
        changes = {"dirty": dirty, "saved": saved, "held": held - saved, "moves": moves}
        return lower(above, outputs=outputs, kept=kept, rules=rules, **changes)
