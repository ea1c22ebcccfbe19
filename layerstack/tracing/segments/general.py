"""Steps that serve every size.

NOTE [General steps]
When a path keeps coming with other sizes, it is rehearsed with symbols for them. The steps that
this makes are *general*. Their keys are *outlines*, which leave the sizes out, and each has a
`Pattern` in their place. User code never sees a symbol: a replay follows the general steps with a
`Cursor`, and answers from a copy of each that has this call's numbers.

Python's own arithmetic on sizes needs no guard, since it runs. Its results come back as sizes in
later requests, where the patterns check them. A size of 0 or 1 is part of the outline, as torch
treats those in their own way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from layerstack.graphs.symbols import LEAST, Formula, all_hold, map_geometry, value_of
from layerstack.tracing.segments.calls import KINDS
from layerstack.tracing.segments.numbers import match_numbers
from layerstack.tracing.segments.spelling import FIRST_PART, INPUT, Code
from layerstack.tracing.segments.steps import Key, Step

# A larger int is no size.
_MOST = 1 << 48


def map_sizes(fn: Callable[[int], Any], key: Key) -> Key:
    """Replace the sizes in a key: those of new inputs, and the ints that an op is given."""
    is_op = key[0] in KINDS

    def size(n: int) -> Any:
        return fn(n) if LEAST <= abs(n) <= _MOST else n

    def walk(code: Code) -> Code:
        if type(code) is not tuple or not code:
            return size(code) if is_op and type(code) is int else code
        if (tag := code[0]) is INPUT:
            return *code[:2], tuple(map(size, code[2])), tuple(map(size, code[3])), *code[4:]
        if tag is torch.Size and is_op:
            return tag, tuple(map(size, code[1]))
        start = FIRST_PART.get(tag, len(code))
        return *code[:start], *map(walk, code[start:])

    return *key[:2], *map(walk, key[2:])


def split(key: Key) -> tuple[Key, list[int]]:
    """Return a key's outline, which keeps the sign of each size, and the sizes."""
    sizes: list[int] = []

    def leave_out(n: int) -> float:
        sizes.append(abs(n))
        return 0.5 if n > 0 else -0.5

    return map_sizes(leave_out, key), sizes


def parts_of(step: Step) -> tuple[Key, list[int]]:
    """Split a step's key. For a general step, the sizes are those that it was rehearsed with."""
    if step.parts is None:
        step.parts = split(step.key)
    return step.parts


class Cursor(NamedTuple):
    """A place among rehearsed steps, with what their symbols and changing numbers are this time."""

    step: Step
    values: dict[str, Any]

    def enter(self, step: Step, sizes: Sequence[int], numbers: Sequence[Any]) -> Cursor | None:
        """Move on to a step, if it suits a request. `settle` must follow its duty."""
        values, pattern = self.values, step.pattern
        if sizes or numbers:
            values = dict(values)
        if not match_numbers(step, numbers, values):
            return None
        if pattern is None or (
            _bind(values, pattern.given, sizes) and all_hold(pattern.before, values)
        ):
            return Cursor(step, values)
        return None

    def settle(self, measured: Sequence[int]) -> Cursor | None:
        """Take in the sizes that the step's tensors have got from their data."""
        pattern = self.step.pattern
        if pattern is None or not (measured or pattern.measured):
            return self
        values = dict(self.values)
        is_fit = _bind(values, pattern.measured, measured) and all_hold(pattern.after, values)
        return Cursor(self.step, values) if is_fit else None

    def agreeing(self, taken: Step) -> Cursor | None:
        """Settle on what another step with the same request has found, and done the duty of."""
        step, expected = self.step, self.step.expected
        if expected and any(taken.settings[name] != x for name, x in expected.values.items()):
            return None
        draws = [each.duty.draws if each.duty else [] for each in (step, taken)]
        is_alike = step.made.keys() == taken.made.keys() and step.reply == taken.reply
        if not is_alike or step.outcomes != taken.outcomes or draws[0] != draws[1]:
            return None
        return self.settle(taken.measured)

    def instance(self, parent: Step, key: Key, numbers: list[Any], measured: list[int]) -> Step:
        """Copy the step for one replay. The copy is in no tree."""
        step, values = self.step.copy(parent, key), self.values
        step.numbers = numbers
        if step.pattern is not None:
            step.pattern, step.measured = None, tuple(measured)
            step.made = {
                name: like and map_geometry(lambda size: value_of(size, values), like)
                for name, like in step.made.items()
            }
        return step


def entering(cursors: Iterable[Cursor], parts: tuple[Key, list[int]], numbers: Any) -> list[Cursor]:
    """List the general steps that a request may lead to."""
    outline, sizes = parts
    found = (c.enter(step, sizes, numbers) for c in cursors for step in c.step.variants(outline))
    return list(filter(None, found))


def agreeing(cursors: Iterable[Cursor], taken: Step) -> list[Cursor]:
    return list(filter(None, (cursor.agreeing(taken) for cursor in cursors)))


def _bind(values: dict[str, Any], formulas: Sequence[Formula], sizes: Sequence[int]) -> bool:
    """Match sizes to their formulas. A symbol gets its value where it is first met."""
    if len(formulas) != len(sizes):
        return False
    for formula, size in zip(formulas, sizes, strict=True):
        if isinstance(formula, str) and formula.isidentifier() and formula not in values:
            if size < LEAST:
                return False
            values[formula] = size
        elif value_of(formula, values) != size:
            return False
    return True
