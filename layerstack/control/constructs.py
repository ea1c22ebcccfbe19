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
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from layerstack import private
from layerstack.control import eager
from layerstack.control.bodies import Body, dense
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
    name: ClassVar[str]

    @property
    def __name__(self) -> str:  # A node is named after its target.
        return self.name

    @property
    def draws(self) -> bool:
        return any(body.draws for body in self.bodies)

    @property
    def is_foreign(self) -> bool:
        return any(body.is_foreign for body in self.bodies)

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


Construct = Cond | While | Scan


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


def report(name: str, refusal: Unstageable) -> None:
    """Warn in an export, whose file cannot trace again when the path changes, as jit can."""
    if private.is_making_fx():
        place = f"\n{refusal.line}" if refusal.line else ""
        warn(f"This {name} is traced along one path and not whole, since {refusal.reason}.{place}")
