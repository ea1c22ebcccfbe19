"""Running a staged construct on plain tensors, with as little as possible between its turns."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from layerstack import private
from layerstack.control.bodies import Body, dense
from layerstack.control.constructs import Cond, Construct, Scan, Tensors, While, split
from layerstack.control.signatures import Leaves
from layerstack.core import keys
from layerstack.tracing.executable import in_plain_state
from layerstack.tracing.inductor.loops import CompiledLoop, is_one_run
from layerstack.tracing.inductor.regions import warn_uncompiled


def run_turns(construct: Construct, operands: Tensors, is_tracked: bool) -> Leaves:
    """If it `is_tracked`, plain autograd sees its ops."""
    turns = _Turns(construct, is_tracked)
    with private.exclude_keys(keys.AUTOCAST):  # Its casts are in the graphs.
        if isinstance(construct, Cond):
            return turns.once(construct.bodies[0 if operands[0] else 1], operands[1:])
        if isinstance(construct, While):
            test, body = construct.bodies
            return turns.while_loop(test, body, *split(operands, len(construct.returns)))
        if isinstance(construct, Scan):
            carry, xs, fixed = construct.parts(operands)
            return turns.scan(construct.bodies[0], carry, xs, fixed, len(xs[0]))
        count, state, constants, grads, others = construct.parts(operands)
        if not (length := int(count)):
            return grads
        advance, undo = construct.bodies
        states = turns.scan(advance, state, [], constants, length)[len(state) :]
        return turns.scan(undo, grads, [x.flip(0) for x in states], others, length)


class _Turns:
    def __init__(self, construct: Construct, is_tracked: bool) -> None:
        self._construct, self._mode = construct, (is_tracked, construct.is_compiled)
        self._may_compile = construct.is_compiled and not (is_tracked or construct.is_foreign)

    def once(self, body: Body, inputs: Tensors) -> Leaves:
        return list(body.on_floor(*self._mode)(*inputs[: body.inputs]))

    def while_loop(self, test: Body, body: Body, carry: Leaves, fixed: Leaves) -> Leaves:
        if loop := self._compiled(body, len(carry), 0, test):
            first = test.on_floor(False, False)(*[*carry, *fixed][: test.inputs])[0]
            if (results := loop.run(carry, [], fixed, None) if first else carry) is not None:
                return results
        holds, step = (self._replayed(each, loop) for each in (test, body))
        for_test, for_step = (fixed[: each.inputs - len(carry)] for each in (test, body))
        while holds(*carry, *for_test)[0]:
            carry = [*map(dense, step(*carry, *for_step))]
        return carry

    def scan(self, body: Body, carry: Leaves, xs: Leaves, fixed: Leaves, length: int) -> Leaves:
        count, loop = len(carry), self._compiled(body, len(carry), len(xs), None)
        if loop and (results := loop.run(carry, xs, fixed, length)) is not None:
            return results
        step, fixed, rows = self._replayed(body, loop), fixed[: body.inputs - count - len(xs)], []
        # `unbind` has one backward for all steps, where indexing would fill a gradient in each.
        for slices in zip(*(x.unbind(0) for x in xs), strict=True) if xs else [()] * length:
            outputs = step(*carry, *slices, *fixed)
            carry = [*map(dense, outputs[:count])]
            rows.append(outputs[count:])
        return [*carry, *map(torch.stack, zip(*rows, strict=True))]

    def _replayed(self, body: Body, loop: CompiledLoop | None) -> Callable[..., Sequence[Tensor]]:
        """What a compiled loop has turned down is too rare to compile again."""
        return body.on_floor(False, False) if loop else body.on_floor(*self._mode)

    def _compiled(
        self, body: Body, carries: int, xs: int, test: Body | None
    ) -> CompiledLoop | None:
        def build() -> CompiledLoop | None:
            graph, condition = body.simplified(False), test.simplified(False) if test else None
            if not is_one_run(*filter(None, (graph, condition))):
                return None
            try:
                return CompiledLoop(graph, carries, xs, condition)
            except Exception as error:
                warn_uncompiled([n for n in graph.nodes if n.op != "placeholder"], error)
                return None

        known = self._construct.compilations
        if self._may_compile and body not in known:
            known[body] = in_plain_state(build)
        return known[body] if self._may_compile else None
