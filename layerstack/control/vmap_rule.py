"""A staged construct at a Vmap layer.

Where the predicate differs between lanes, the layer below is given one that asks whether it holds
for any of them, and the others take a donor's values as in NOTE [Donors].
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from layerstack.control import constructs
from layerstack.control.bodies import DRAWS, Body, spread
from layerstack.control.constructs import Cond, Construct, Rewind, Scan, Tensors, While, split
from layerstack.control.signatures import Leaves
from layerstack.control.staging import Unstageable
from layerstack.core.interpreter import Interpreter, RandomnessType
from layerstack.core.stack import run_on
from layerstack.interpreters.vmap.batched_tensor import batch_each
from layerstack.interpreters.vmap.divergence import donated, donor_of, mask_lanes, merge
from layerstack.interpreters.vmap.state import lanes_of, meta_of, vmap_state
from layerstack.rules.batched import Batched, lanes_first
from layerstack.transforms.lanes import VmapCall

# The results, and the positions of those that have lanes.
Lowered = tuple[Leaves, set[int]]


@dataclass(frozen=True)
class Lanes:
    """The lanes of one vmap. They lie along dim 0 of the values whose positions are in a set."""

    size: int
    randomness: RandomnessType

    def outputs(self, body: Body, mapped: Collection[int]) -> set[int]:
        draws = [DRAWS] if self.randomness is RandomnessType.DIFFERENT else []
        return body.reached_from([*mapped, *draws], "value")

    def run(
        self, body: Body, values: Tensors, mapped: Collection[int], outputs: Collection[int]
    ) -> Leaves:
        inputs = [Batched(x) if i in mapped else x for i, x in enumerate(values)]
        results, _ = VmapCall(lambda xs: body(*xs), self.randomness).run(inputs, self.size)
        return self.expanded(results, outputs)

    def expanded(self, values: Leaves, positions: Collection[int]) -> Leaves:
        return [lanes_first(x, self.size) if i in positions else x for i, x in enumerate(values)]


def at_vmap(layer: Interpreter, construct: Construct, operands: Tensors) -> Leaves:
    lanes = Lanes(meta_of(layer).batch_size, meta_of(layer).randomness)
    if construct.draws and (vmap_state(layer).rerun or lanes.randomness is RandomnessType.ERROR):
        raise Unstageable("the vmap around it must see each random draw")
    given = [lanes_of(layer, x) for x in operands]
    mapped = {i for i, x in enumerate(given) if isinstance(x, Batched)}

    def lower() -> Lowered:
        values = [x.at(0) if isinstance(x, Batched) else x for x in given]
        if not mapped and not construct.draws:
            return constructs.bind(construct, values), set()
        if isinstance(construct, Cond):
            return _cond(lanes, construct, values, mapped)
        if isinstance(construct, While):
            return _while(lanes, construct, values, mapped)
        if isinstance(construct, Rewind):
            return _rewind(lanes, construct, values, mapped)
        return _scan(lanes, construct, values, mapped)

    results, outputs = run_on(layer.below, lower)
    shared = [y for i, y in enumerate(results) if i not in outputs]
    vmap_state(layer).fresh.note_new(shared)
    marked = (Batched(y) if i in outputs else y for i, y in enumerate(results))
    return batch_each(marked, layer.token)


def _cond(lanes: Lanes, construct: Cond, operands: Tensors, mapped: set[int]) -> Lowered:
    (pred, *values), (if_true, if_false) = operands, construct.bodies
    inputs = {i - 1 for i in mapped if i}
    if 0 not in mapped:
        outputs = lanes.outputs(if_true, inputs) | lanes.outputs(if_false, inputs)
        return constructs.cond(
            pred,
            lambda: lanes.run(if_true, values, inputs, outputs),
            lambda: lanes.run(if_false, values, inputs, outputs),
        ), outputs
    outputs = set(range(len(construct.returns)))

    def taken(body: Body, mask: Tensor) -> Leaves:
        return constructs.cond(
            mask.any(),
            lambda: lanes.run(body, _stand_ins(mask, values, inputs), inputs, outputs),
            lambda: lanes.expanded([y.zeros() for y in body.returns], outputs),
        )

    return merge(pred, taken(if_true, pred), taken(if_false, ~pred)), outputs


def _while(lanes: Lanes, construct: While, operands: Tensors, mapped: set[int]) -> Lowered:
    (test, body), count = construct.bodies, len(construct.returns)
    inputs = spread(lambda found: lanes.outputs(body, found), mapped, count)
    differs = bool(lanes.outputs(test, inputs))
    inputs |= set(range(count)) if differs else set()
    outputs = {i for i in inputs if i < count}
    carry, constants = split(lanes.expanded(list(operands), inputs - mapped), count)
    if not differs:
        return constructs.while_loop(
            lambda *state: lanes.run(test, [*state, *constants], inputs, ())[0],
            lambda *state: lanes.run(body, [*state, *constants], inputs, outputs),
            carry,
        ), outputs

    def turn(going: Tensor, *state: Tensor) -> Leaves:
        values = _stand_ins(going, [*state, *constants], inputs)
        after = lanes.run(body, values, inputs, outputs)
        (goes_on,) = lanes.run(test, [*after, *values[count:]], inputs, {0})
        return [going & goes_on, *merge(going, after, state)]

    (going,) = lanes.run(test, [*carry, *constants], inputs, {0})
    return constructs.while_loop(lambda going, *_: going.any(), turn, [going, *carry])[1:], outputs


def _scan(lanes: Lanes, construct: Scan, operands: Tensors, mapped: set[int]) -> Lowered:
    (body,), count = construct.bodies, construct.carries
    inputs = spread(lambda found: lanes.outputs(body, found), mapped, count)
    outputs = lanes.outputs(body, inputs) | {i for i in inputs if i < count}
    carry, xs, constants = construct.parts(lanes.expanded(list(operands), inputs - mapped))

    def step(state: Leaves, slices: Leaves) -> tuple[Leaves, Leaves]:
        return split(lanes.run(body, [*state, *slices, *constants], inputs, outputs), count)

    def swapped(sequences: Leaves, positions: set[int]) -> Leaves:
        return [x.transpose(0, 1) if i in positions else x for i, x in enumerate(sequences, count)]

    last, ys = constructs.scan(step, carry, swapped(xs, inputs))
    return [*last, *(y.contiguous() for y in swapped(ys, outputs))], outputs


def _rewind(lanes: Lanes, construct: Rewind, operands: Tensors, mapped: set[int]) -> Lowered:
    (advance, undo), count, width = construct.bodies, construct.carries, len(construct.returns)
    turns, state, constants, grads, others = construct.parts(operands)
    differs, *flags = construct.parts([i in mapped for i in range(len(operands))])

    def positions(flags: list[bool]) -> set[int]:
        return {i for i, flag in enumerate(flags) if flag}

    # The inputs of each body that are given with lanes, and those that come to have them.
    given = positions(flags[0] + flags[1])
    ahead = spread(lambda found: lanes.outputs(advance, found), given, count)
    ahead |= set(range(count * differs))
    pulled = positions(flags[2] + [i in ahead for i in range(count)] + flags[3])
    back = spread(lambda found: lanes.outputs(undo, found), pulled, width)
    back |= set(range(width * differs))
    state, grads = lanes.expanded(state, ahead - given), lanes.expanded(grads, back - pulled)

    def turn(body: Body, values: Leaves, inputs: set[int], carried: int, left: Leaves) -> Leaves:
        """If the lanes differ, `left` holds the number of turns that each has still to take."""
        taking = _stand_ins(left[0] > 0, values, inputs) if differs else values
        after = lanes.run(body, taking, inputs, {i for i in inputs if i < carried})[:carried]
        return merge(left[0] > 0, after, values[:carried]) if differs else after

    def forward(*both: Tensor) -> Leaves:
        state, left = split(both, count)
        return [*turn(advance, state + constants, ahead, count, left), *(n - 1 for n in left)]

    def backward(grads: Leaves, both: Leaves) -> Leaves:
        return turn(undo, grads + both[:count] + others, back, width, both[count:])

    if differs:
        state, turns = [*state, turns], torch.cat([turns, turns.new_zeros(1)]).max()
    return constructs.rewind(forward, backward, turns, state, grads), back & set(range(width))


def _stand_ins(mask: Tensor, values: Tensors, mapped: Collection[int]) -> Leaves:
    donor = donor_of(mask)
    return [
        mask_lanes(mask, x, donated(donor, x.detach())) if i in mapped else x
        for i, x in enumerate(values)
    ]
