"""A staged construct at a Jvp layer: the same construct, with tangents beside its values.

Only values that can have a tangent are given one. A zero in place of none would turn into NaN
wherever a slope is infinite.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from layerstack import private
from layerstack.control import constructs, grad_rule
from layerstack.control.bodies import Body
from layerstack.control.constructs import Cond, Construct, Rewind, Scan, Tensors, While, split
from layerstack.control.noise import with_noise_apart
from layerstack.control.signatures import Leaves
from layerstack.core.interpreter import Interpreter
from layerstack.core.ops import picked, replaced
from layerstack.core.shape_dtype import ShapeDtype
from layerstack.core.stack import run_on, with_grad_modes
from layerstack.functions.nodes import modes_below
from layerstack.interpreters.autodiff.grad_mode import keeps_tangents
from layerstack.interpreters.autodiff.jvp import make_duals, tangent_of
from layerstack.interpreters.autodiff.tracked import track
from layerstack.transforms.forward import jvp

# Tangents, by the position of their value.
Tangents = dict[int, Tensor]


def at_jvp(layer: Interpreter, construct: Construct, operands: Tensors) -> Leaves:
    token, is_on = layer.token, private.is_fwd_grad_enabled() and keeps_tangents()
    if isinstance(construct, Rewind):
        return construct.as_loops(operands)
    lifted, needs, varying = grad_rule.lift_operands(layer, construct, operands)
    if varying and construct.draws:
        return with_noise_apart(construct, operands)
    found = [tangent_of(layer, x) if is_on else None for x in lifted]
    values = [x.value for x in lifted]

    def lower() -> tuple[Leaves, Tangents]:
        tangents = {i: t.to(values[i].dtype) for i, t in enumerate(found) if t is not None}
        if not tangents:
            return constructs.bind(construct, values), {}
        if isinstance(construct, Cond):
            return _cond(construct, values, tangents)
        if isinstance(construct, While):
            return _while(construct, values, tangents)
        return _scan(construct, values, tangents)

    modes = modes_below(layer)
    results, slopes = run_on(layer.below, lambda: with_grad_modes(*modes, lower))
    with private.no_torch_function():
        outputs: Leaves = [track(y, token) for y in results]
    if not varying:
        duals = make_duals(layer, picked(results, slopes), list(slopes.values()))
        return replaced(outputs, slopes, duals)
    # Plain autograd inside the jvp records on this layer's wrappers, so they need a node too.
    for i in varying - set(slopes):
        slopes[i] = run_on(layer.below, ShapeDtype.of(results[i]).zeros)
    with private.no_torch_function():
        tangents = [track(slopes[i], token) if i in slopes else None for i in range(len(outputs))]
    rules = grad_rule.Backward(construct, len(lifted), needs)
    return grad_rule.attach(layer, rules, lifted, outputs, set(slopes), tangents)


def _push(
    body: Body, values: Tensors, inputs: Sequence[int], tangents: Tensors, outputs: Sequence[int]
) -> tuple[Leaves, Leaves]:
    """Run a body, and return its results with the tangents of `outputs`."""
    results, slopes = jvp(
        lambda *moving: body(*replaced(values, inputs, moving)),
        tuple(picked(values, inputs)),
        tuple(tangents),
    )
    return results, picked(slopes, outputs)


def _cond(construct: Cond, operands: Tensors, tangents: Tangents) -> tuple[Leaves, Tangents]:
    inputs = [i - 1 for i in tangents]
    outputs = sorted(grad_rule.varying_outputs(construct, tangents))

    def pushed(body: Body) -> Leaves:
        results, slopes = _push(body, operands[1:], inputs, list(tangents.values()), outputs)
        return results + slopes

    if_true, if_false = construct.bodies
    both = constructs.cond(operands[0], lambda: pushed(if_true), lambda: pushed(if_false))
    results, slopes = split(both, len(construct.returns))
    return results, dict(zip(outputs, slopes, strict=True))


def _moving(construct: While | Scan, operands: Tensors, tangents: Tangents) -> Tangents:
    """Give a zero tangent to each carry that may get one in a later turn."""
    inputs = sorted(grad_rule.active_inputs(construct, tangents))
    return dict(zip(inputs, grad_rule.or_zeros(tangents, operands, inputs), strict=True))


def _while(construct: While, operands: Tensors, tangents: Tangents) -> tuple[Leaves, Tangents]:
    (test, body), count = construct.bodies, len(construct.returns)
    moving = _moving(construct, operands, tangents)
    outputs = [i for i in moving if i < count]
    carry, constants = split(operands, count)
    carried, fixed = split(list(moving.values()), len(outputs))

    def turn(*both: Tensor) -> Leaves:
        state, slopes = split(both, count)
        state, slopes = _push(body, state + constants, list(moving), slopes + fixed, outputs)
        return state + slopes

    both = constructs.while_loop(
        lambda *both: test(*both[:count], *constants)[0], turn, carry + carried
    )
    return both[:count], dict(zip(outputs, both[count:], strict=True))


def _scan(construct: Scan, operands: Tensors, tangents: Tangents) -> tuple[Leaves, Tangents]:
    (body,), count, width = construct.bodies, construct.carries, construct.sequences
    moving = _moving(construct, operands, tangents)
    outputs = sorted(grad_rule.varying_outputs(construct, tangents))
    carry, xs, constants = construct.parts(operands)
    carried, rest = split(list(moving.values()), sum(i < count for i in moving))
    sliced, fixed = split(rest, sum(count <= i < count + width for i in moving))

    def step(state: Leaves, slices: Leaves) -> tuple[Leaves, Leaves]:
        values, seeds = state[:count] + slices[:width] + constants, state[count:] + slices[width:]
        results, slopes = _push(body, values, list(moving), seeds + fixed, outputs)
        return results[:count] + slopes[: len(carried)], results[count:] + slopes[len(carried) :]

    last, ys = constructs.scan(step, carry + carried, xs + sliced)
    stacked, slopes = split(ys, len(construct.returns) - count)
    return last[:count] + stacked, dict(zip(outputs, last[count:] + slopes, strict=True))
