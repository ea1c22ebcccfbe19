"""The constructs as units that each layer handles, so that a trace can hold them whole.

NOTE [A construct goes down the stack]
Its functions are *staged*: each is recorded as a graph, on fake tensors, and what they captured
joins its operands. Each layer then rewrites the construct in terms of the layer below: a vmap of a
loop is a loop of vmaps, the gradient of a `cond` a `cond` of gradients. Those rules are ordinary
programs, which stage new constructs through the three functions here. At the bottom, jit records
one node and export one of torch's higher-order ops. A layer that has no rule for a construct runs
it as Python control flow, which is always right; a trace then holds only the path that was taken.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from layerstack import private
from layerstack.control import eager
from layerstack.control.bodies import Body, dense
from layerstack.control.rewinding import by_checkpoints
from layerstack.control.signatures import Flat, Leaves
from layerstack.control.staging import Stager, Unstageable
from layerstack.core.interpreter import Interpreter
from layerstack.core.shape_dtype import ShapeDtype
from layerstack.core.stack import top
from layerstack.errors import warn

Tensors = Sequence[Tensor]


@dataclass(frozen=True, eq=False)
class _Construct:
    """What a layer may use of any construct. Calling one is the same as `bind`."""

    bodies: tuple[Body, ...]
    # The shape, dtype and device of each result.
    returns: list[ShapeDtype]
    # Whether Inductor is to compile it, where it runs on real tensors.
    is_compiled: bool = field(default=False, kw_only=True)
    # What has been compiled for it so far.
    compilations: dict[object, Any] = field(default_factory=dict, kw_only=True)
    name: ClassVar[str]

    @property
    def __name__(self) -> str:  # A node is named after its target.
        return self.name

    @property
    def draws(self) -> bool:
        return any(body.draws for body in self.bodies)

    @property
    def generators(self) -> list[torch.Generator]:
        found = (generator for body in self.bodies for generator in body.generators)
        return list({private.generator_id(each): each for each in found}.values())

    @property
    def is_foreign(self) -> bool:
        return any(body.is_foreign for body in self.bodies)

    def compiled(self) -> _Construct:
        return replace(self, is_compiled=True)

    def __call__(self: Any, *operands: Tensor) -> Leaves:
        return bind(self, operands)


class Cond(_Construct):
    """Its operands are the predicate, then the inputs of both branches."""

    name = "cond"

    def run(self, functions: Sequence[Flat], operands: Tensors) -> Leaves:
        return eager.cond(operands[0], functions[0], functions[1], list(operands[1:]))


class While(_Construct):
    """Its operands are the inputs of the test and of the body: the carry, then the constants."""

    name = "while_loop"

    def run(self, functions: Sequence[Flat], operands: Tensors) -> Leaves:
        (test, body), (carry, constants) = functions, split(operands, len(self.returns))
        return eager.while_loop(
            lambda *state: test(*state, *constants)[0],
            lambda *state: body(*state, *constants),
            carry,
        )


@dataclass(frozen=True, eq=False)
class Scan(_Construct):
    """Its operands are the carry, at least one sequence, and the constants."""

    carries: int
    sequences: int
    name = "scan"

    def parts(self, operands: Sequence[Any]) -> tuple[Leaves, Leaves, Leaves]:
        carry, rest = split(operands, self.carries)
        return carry, *split(rest, self.sequences)

    def run(self, functions: Sequence[Flat], operands: Tensors) -> Leaves:
        carry, xs, constants = self.parts(operands)

        def step(state: Leaves, slices: Leaves) -> tuple[Leaves, Leaves]:
            return split(functions[0](*state, *slices, *constants), self.carries)

        last, ys = eager.scan(step, carry, xs, xs[0].shape[0])
        return [*last, *ys]


@dataclass(frozen=True, eq=False)
class Rewind(_Construct):
    """See NOTE [Rewinding]. Its bodies are like those of two scans.

    The first takes the state and its constants, and returns the next state and then the one that it
    was given. The second takes the gradients, a state and its constants, and returns the gradients.
    The operands are the number of turns, the first's inputs, the gradients and the other constants.
    """

    carries: int
    constants: int
    name = "rewind"

    def parts(self, operands: Sequence[Any]) -> tuple[Any, Leaves, Leaves, Leaves, Leaves]:
        first, second = split(operands[1:], self.carries + self.constants)
        return operands[0], *split(first, self.carries), *split(second, len(self.returns))

    def run(self, functions: Sequence[Flat], operands: Tensors, is_staged: bool = False) -> Leaves:
        turns, state, constants, grads, others = self.parts(operands)
        return by_checkpoints(
            while_loop if is_staged else eager.while_loop,
            lambda *state: functions[0](*state, *constants)[: self.carries],
            lambda *inputs: functions[1](*inputs, *others),
            *(turns, state, grads),
        )

    def as_loops(self, operands: Tensors) -> Leaves:
        """What a layer that has no rule for it can run in its place."""
        return self.run(self.bodies, operands, is_staged=True)


Construct = Cond | While | Scan | Rewind


def split(values: Sequence[Any], count: int) -> tuple[Leaves, Leaves]:
    return list(values[:count]), list(values[count:])


def cond(pred: Tensor, true_fn: Flat, false_fn: Flat, may_copy: bool = True) -> Leaves:
    """The branches take no arguments. A staged `cond` gives a copy where one returns an alias."""
    stager = Stager()
    bodies = stager.stage(true_fn, 0), stager.stage(false_fn, 0)
    _check_alike(bodies[0].returns, bodies[1].returns)
    if not may_copy and any(body.returns_alias() for body in bodies):
        raise Unstageable("a branch returns an alias")
    return bind(Cond(bodies, bodies[0].returns), [pred, *stager.operands])


def while_loop(
    test: Callable[..., Tensor],
    body: Flat,
    carry: Tensors,
    numbers: Collection[int] = (),
    twice: bool = False,
) -> Leaves:
    stager, count = Stager(carry, numbers), len(carry)
    bodies = stager.stage_loop([lambda *state: [test(*state)], body], count, twice)
    _check_alike(bodies[1].returns, [ShapeDtype.of(x) for x in carry])
    return bind(While(bodies, bodies[1].returns), stager.operands)


def scan(
    step: Callable[[Leaves, Leaves], tuple[Leaves, Leaves]],
    carry: Tensors,
    xs: Tensors,
    numbers: Collection[int] = (),
    twice: bool = False,
) -> tuple[Leaves, Leaves]:
    def body(*inputs: Tensor) -> Leaves:
        state, ys = step(*split(inputs, len(carry)))
        return [*state, *ys]

    stager = Stager(carry, numbers)
    for x in xs:
        stager.add_input(x, ShapeDtype.of(x)._replace(shape=x.shape[1:]))
    (staged,) = stager.stage_loop([body], len(carry) + len(xs), twice)
    last, ys = split(staged.returns, len(carry))
    _check_alike(last, [ShapeDtype.of(x) for x in carry])
    stacked = [y._replace(shape=torch.Size([xs[0].shape[0], *y.shape])) for y in ys]
    construct = Scan((staged,), [*last, *stacked], len(carry), len(xs))
    return split(bind(construct, stager.operands), len(carry))


def rewind(
    advance: Flat,
    undo: Callable[[Leaves, Leaves], Leaves],
    turns: Tensor,
    state: Leaves,
    grads: Leaves,
) -> Leaves:
    """Apply `undo(grads, state)` for the state before each of so many turns, the last one first."""
    forward, backward = Stager(state), Stager([*grads, *state])
    bodies = (
        forward.stage(lambda *state: [*advance(*state), *state], len(state)),
        backward.stage(lambda *both: undo(*split(both, len(grads))), len(grads) + len(state)),
    )
    construct = Rewind(bodies, bodies[1].returns, len(state), len(forward.operands) - len(state))
    others = backward.operands[len(grads) + len(state) :]
    return bind(construct, [turns, *forward.operands, *grads, *others])


def _check_alike(left: Sequence[ShapeDtype], right: Sequence[ShapeDtype]) -> None:
    if list(left) != list(right):
        raise Unstageable("a result's shape, dtype or device depends on the path")


def bind(construct: Construct, operands: Tensors) -> Leaves:
    """From user code, interpret a construct at every level of the current stack."""
    if not construct.returns:
        return []
    layer = top() or Interpreter.torch()
    try:
        return list(layer.handlers.process_construct(layer, construct, [*map(dense, operands)]))
    except Unstageable as refusal:
        report(construct.name, refusal)
    return construct.run(construct.bodies, operands)


def becomes_torchs_op() -> bool:
    """Whether a construct ends as a higher-order op, as under export and `torch.compile`."""
    return private.is_making_fx() or private.is_faking()


def report(name: str, refusal: Unstageable) -> None:
    """Warn in an export, whose file cannot trace again when the path changes, as jit can."""
    if private.is_making_fx():
        place = f"\n{refusal.line}" if refusal.line else ""
        warn(f"This {name} is traced along one path and not whole, since {refusal.reason}.{place}")
