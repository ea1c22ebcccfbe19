"""A staged construct at a Grad layer: one node, whose backward is another construct.

The backward runs each function again, so it needs only the states that they started from. A scan
keeps them. A loop keeps only its trip count: see NOTE [Rewinding].
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.control import constructs
from layerstack.control.bodies import spread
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
from layerstack.control.noise import with_noise_apart
from layerstack.control.signatures import Leaves
from layerstack.control.staging import Unstageable
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import run_with_own_keys
from layerstack.core.ops import Args, is_differentiable, picked, replaced
from layerstack.core.stack import run_on, with_grad_modes
from layerstack.functions.nodes import attach_node, modes_below
from layerstack.functions.protocol import CallResult, Direction, Rules
from layerstack.interpreters.autodiff.saved_tensors import with_level_hooks
from layerstack.interpreters.autodiff.tracked import autograd_state, lift, track
from layerstack.interpreters.vmap.batched_tensor import may_overlap
from layerstack.transforms import reverse

# Cotangents or gradients, by the position of their value.
Cotangents = dict[int, Tensor]
# The constructs that have a derivative of their own.
Forward = Cond | While | Scan


def at_grad(layer: Interpreter, construct: Construct, operands: Tensors) -> Leaves:
    token, count = layer.token, len(construct.returns)
    if autograd_state(token).has_duals:
        raise Unstageable("torch.autograd.forward_ad follows it inside a grad")
    if isinstance(construct, Rewind):
        return construct.as_loops(operands)
    lifted, needs, varying = lift_operands(layer, construct, operands)
    if varying and construct.draws:
        return with_noise_apart(construct, operands)
    if varying:
        lifted = _with_copies(lifted)
    values, modes = [x.value for x in lifted], modes_below(layer)
    forward = _with_residuals if varying else constructs.bind
    results = run_on(
        layer.below, lambda: with_grad_modes(*modes, lambda: forward(construct, values))
    )
    with private.no_torch_function():
        outputs: Leaves = [track(y, token) for y in results]
    if not varying:
        return outputs
    # Residuals are differentiable outputs, so that the backward can be differentiated too.
    varying |= {i for i in range(count, len(outputs)) if is_differentiable(outputs[i])}
    return attach(layer, Backward(construct, len(lifted), needs), lifted, outputs, varying)[:count]


def _with_copies(lifted: Leaves) -> Leaves:
    """Copy what the function has computed, since it may write that before the backward reads it.

    Python control flow would not have saved it. The passes drop a copy that is not needed.
    """
    with private.no_torch_function():
        given = [x.captured or (x.is_leaf and x.requires_grad) or may_overlap(x) for x in lifted]
    return [x if is_given else x.clone() for x, is_given in zip(lifted, given, strict=True)]


def lift_operands(
    layer: Interpreter, construct: Forward, operands: Tensors
) -> tuple[Leaves, frozenset[int], set[int]]:
    """Return the layer's wrappers, which of them its graph records, and which outputs it will."""
    records = torch.is_grad_enabled() and layer.records
    with private.no_torch_function():
        lifted = [lift(layer.token, x) for x in operands]
        needs = frozenset(i for i, x in enumerate(lifted) if records and x.requires_grad)
    return lifted, needs, varying_outputs(construct, needs)


def attach(
    layer: Interpreter,
    rules: Backward,
    lifted: Leaves,
    outputs: Leaves,
    varying: set[int],
    tangents: Args = (),
) -> Leaves:
    """Put a construct's outputs, and their tangents if any, into the layer's graph."""
    residuals = range(len(lifted) + len(rules.construct.returns), len(lifted) + len(outputs))
    saved = frozenset([*range(len(lifted)), *residuals])
    outcome = CallResult(outputs, rules, saved=saved, differentiable=frozenset(varying))

    def add_node() -> CallResult:
        return attach_node(rules.construct.name, layer.token, lifted, outcome, lambda _: tangents)

    return run_with_own_keys(layer, lambda: with_level_hooks(add_node)).outputs


def active_inputs(construct: While | Scan, needs: Iterable[int]) -> set[int]:
    """Return the inputs of a loop's body that may depend on what is differentiated."""
    body = construct.bodies[-1]
    return spread(lambda found: body.reached_from(found, "derivative"), needs, _carries(construct))


def _carries(construct: While | Scan) -> int:
    return construct.carries if isinstance(construct, Scan) else len(construct.returns)


def varying_outputs(construct: Forward, needs: Iterable[int]) -> set[int]:
    """Return the outputs whose derivative may depend on the operands in `needs`."""
    if isinstance(construct, Cond):
        inputs = [i - 1 for i in needs]
        return {i for body in construct.bodies for i in body.reached_from(inputs, "derivative")}
    active = active_inputs(construct, needs)
    carried = {i for i in active if i < _carries(construct)}
    return carried | construct.bodies[-1].reached_from(active, "derivative")


def or_zeros(vectors: dict[int, Tensor], operands: Tensors, positions: Iterable[int]) -> Leaves:
    """List the tangents or cotangents at these positions, with zeros where there is none."""
    return [vectors[i] if i in vectors else torch.zeros_like(operands[i]) for i in positions]


def _with_residuals(construct: Forward, operands: Tensors) -> Leaves:
    """Run a construct, and add to its results what the backward needs beside the operands."""
    if isinstance(construct, Cond):
        return constructs.bind(construct, operands)
    if isinstance(construct, Scan):
        carry, xs, constants = construct.parts(operands)

        def step(state: Leaves, slices: Leaves) -> tuple[Leaves, Leaves]:
            after, ys = split(construct.bodies[0](*state, *slices, *constants), len(carry))
            return after, ys + state

        last, ys = constructs.scan(step, carry, xs)
        return last + ys
    (test, body), (carry, constants) = construct.bodies, split(operands, len(construct.returns))
    return constructs.while_loop(
        lambda *state: test(*state[:-1], *constants)[0],
        lambda *state: [*body(*state[:-1], *constants), state[-1] + 1],
        [*carry, torch.zeros((), dtype=torch.int64, device=test.returns[0].device)],
    )


@dataclass(frozen=True)
class Backward(Rules):
    construct: Forward
    operand_count: int
    needs: frozenset[int]

    def run(self, direction: Direction, tensors: Args, seeds: Args) -> list[Any]:
        construct, (operands, outputs) = self.construct, split(tensors, self.operand_count)
        residuals = outputs[len(construct.returns) :]
        cotangents = {i: seed for i, seed in enumerate(seeds) if seed is not None}
        try:
            if not residuals and not isinstance(construct, Cond):  # A Jvp layer keeps none.
                residuals = _with_residuals(construct, operands)[len(construct.returns) :]
            if isinstance(construct, Cond):
                grads = _cond(construct, operands, self.needs, cotangents)
            elif isinstance(construct, While):
                grads = _while(construct, operands, residuals[0], self.needs, cotangents)
            else:
                grads = _scan(construct, operands, residuals, self.needs, cotangents)
        except Unstageable as refusal:
            constructs.report(construct.name, refusal)
        else:
            return [grads.get(i) for i in range(len(operands))]
        inputs = sorted(self.needs)
        found = _pull(lambda *xs: _as_python(construct, xs), operands, inputs, cotangents)
        return replaced([None] * len(operands), inputs, found)


def _as_python(construct: Forward, operands: Tensors) -> Leaves:
    """Give what `_with_residuals` gives that has a derivative, by Python control flow."""
    if not isinstance(construct, Scan):
        return construct.run(construct.bodies, operands)
    (body,), count = construct.bodies, construct.carries
    return construct.run([lambda *inputs: [*body(*inputs), *inputs[:count]]], operands)


def _pull(fn: Any, values: Tensors, inputs: Sequence[int], cotangents: Cotangents) -> Leaves:
    """Return the gradient of each of `inputs`."""
    if not inputs or not cotangents:
        return [torch.zeros_like(x) for x in picked(values, inputs)]

    def restricted(*variables: Tensor) -> Leaves:
        return picked(fn(*replaced(values, inputs, variables)), cotangents)

    forward = reverse.RecordedForward(
        "grad", restricted, tuple(picked(values, inputs)), has_aux=False
    )
    return forward.pull(list(cotangents.values()), False, torch.is_grad_enabled())


def _cond(
    construct: Cond, operands: Tensors, needs: frozenset[int], cotangents: Cotangents
) -> Cotangents:
    (pred, *values), (if_true, if_false) = operands, construct.bodies
    inputs = sorted(
        {i - 1 for i in needs} & (if_true.reaching(cotangents) | if_false.reaching(cotangents))
    )
    grads = constructs.cond(
        pred,
        lambda: _pull(if_true, values, inputs, cotangents),
        lambda: _pull(if_false, values, inputs, cotangents),
    )
    return {i + 1: grad for i, grad in zip(inputs, grads, strict=True)}


def _involved(construct: While | Scan, needs: frozenset[int], cotangents: Cotangents) -> list[int]:
    """List the inputs of a loop's body that lie between what is differentiated and a cotangent.

    Zeros pulled back through the others would turn into NaN wherever a slope is infinite.
    """
    body, count, outputs = construct.bodies[-1], _carries(construct), len(construct.returns)
    ys = [i for i in cotangents if count <= i < outputs]
    seeded = [i % outputs if i >= outputs else i for i in cotangents if i not in ys]
    live = spread(lambda found: body.reaching([*found, *ys]), seeded, count)
    return sorted(active_inputs(construct, needs) & (live | body.reaching([*live, *ys])))


def _while(
    construct: While,
    operands: Tensors,
    turns: Tensor,
    needs: frozenset[int],
    cotangents: Cotangents,
) -> Cotangents:
    body, count = construct.bodies[1], len(construct.returns)
    carry, constants = split(operands, count)
    inputs = _involved(construct, needs, cotangents)
    carried = [i for i in inputs if i < count]

    def undo(grads: Leaves, state: Leaves) -> Leaves:
        """`grads` has the cotangents of the carry, then the sums so far for the constants."""
        seeds, totals = split(grads, len(carried))
        pulled = _pull(body, state + constants, inputs, dict(zip(carried, seeds, strict=True)))
        seeds, terms = split(pulled, len(carried))
        return seeds + [total + term for total, term in zip(totals, terms, strict=True)]

    grads = or_zeros(cotangents, operands, inputs)
    grads = constructs.rewind(lambda *state: body(*state, *constants), undo, turns, carry, grads)
    return dict(zip(inputs, grads, strict=True))


def _scan(
    construct: Scan,
    operands: Tensors,
    states: Leaves,
    needs: frozenset[int],
    cotangents: Cotangents,
) -> Cotangents:
    (body,), count, width = construct.bodies, construct.carries, construct.sequences
    _, xs, constants = construct.parts(operands)
    inputs = _involved(construct, needs, cotangents)
    carried, fixed = [i for i in inputs if i < count], [i for i in inputs if i >= count + width]
    sliced = [i for i in inputs if count <= i < count + width]
    stacked = [i for i in cotangents if i >= count]

    def step(grads: Leaves, slices: Leaves, unused: Collection[int] = ()) -> tuple[Leaves, Leaves]:
        (seeds, totals), (values, others) = split(grads, len(carried)), split(slices, count + width)
        pairs = zip(carried + stacked, seeds + others, strict=True)
        given = {i: seed for i, seed in pairs if i not in unused}
        pulled = _pull(lambda *xs: [*body(*xs), *xs[:count]], values + constants, inputs, given)
        seeds, rest = split(pulled, len(carried))
        ys, terms = split(rest, len(sliced))
        return seeds + [total + term for total, term in zip(totals, terms, strict=True)], ys

    start = or_zeros(cotangents, operands, carried) + or_zeros({}, operands, fixed)
    sequences = [*states, *xs, *(cotangents[i] for i in stacked)]
    unused = [i for i in carried if i not in cotangents]
    # Autograd would not go back from a last carry that nothing uses, where zeros may turn into NaN.
    # So that step is undone apart. Torch's own scan stays whole, as its length may be any.
    is_apart = bool(unused) and not becomes_torchs_op() and xs[0].shape[0] > 1
    if is_apart:
        start, rows = step(start, [x[-1] for x in sequences], unused)
        sequences = [x[:-1] for x in sequences]
    last, ys = constructs.scan(step, start, [x.flip(0) for x in sequences])
    ys = [y.flip(0) for y in ys]
    if is_apart:
        ys = [torch.cat([y, row[None]]) for y, row in zip(ys, rows, strict=True)]
    return dict(zip(carried + fixed + sliced, last + ys, strict=True))
