"""Tensors of `forward` that reach `backward` by some other way than as a value on the ctx.

NOTE [Strays]
A tensor on the ctx is replaced by the one that each level has for it. One that travels in an
object, a module, a global or a workspace argument is a *stray*: it arrives as `forward` saw it,
with no derivative, so a second derivative would take it for a constant. The ways to travel are too
many to search. So when two levels differentiate a call, `forward` is observed, to learn which
tensors depend on the inputs, and so is `backward`, to learn whether it uses one of them.

The first derivative is left as it is. For the second, `backward` runs again with each stray
replaced by the call tensor that it is. If it is none, that derivative is refused.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor

from layerstack.core.aliases import AliasTable
from layerstack.core.interpreter import Interpreter
from layerstack.core.ops import (
    Args,
    Op,
    is_differentiable,
    map_tensors,
    picked,
    replaced,
    tensors_in,
)
from layerstack.core.wrapper import innermost, levels_of, storage_of
from layerstack.errors import UnsupportedError
from layerstack.functions.intermediates import Intermediates
from layerstack.functions.observing import Observer
from layerstack.functions.opaque import Rule
from layerstack.functions.protocol import CallResult

T = TypeVar("T")
# A kernel may fill these without any op to show it.
_BLANKS = ("empty", "empty_strided", "zeros")


class Dependents(Observer):
    """Finds the tensors of a `forward` that may depend on its differentiated inputs."""

    def __init__(self) -> None:
        self._tensors = AliasTable[None]()
        # The storages that hold such values, since a write reaches tensors that no op returns.
        self._storages = weakref.WeakSet[object]()
        # Once Python has read one, it may have put the values into any tensor.
        self._was_read = False
        self._positions: dict[int, int] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors or storage_of(tensor) in self._storages

    def add(self, tensors: Any) -> None:
        for tensor in filter(is_differentiable, tensors_in(tensors)):
            for x in _forms(tensor):
                self._tensors.note(x, None)

    def step(self, layer: Interpreter, op: Op | None, operands: Any, run: Callable[[Any], T]) -> T:
        results, given = run(operands), list(tensors_in(operands))
        depends = any(x in self for x in given)
        self._was_read |= depends and op is not None and op.reads_number
        if depends or self._was_read or (op is not None and op.name in _BLANKS):
            made = [y for y in _tensors_of(results) if not any(y is x for x in given)]
            written = op.written(*operands) if op is not None and op.writes else []
            self.add(made)
            new = _storages(made) - _storages(given)
            self._storages.update(new | _storages(written))
        return results

    def before_read(self, tensor: Tensor) -> None:
        self._was_read |= tensor in self

    def before_assignment(self, tensor: Tensor, data: Tensor) -> None:
        if data in self:
            self._storages.update(_storages([tensor]))
            self.add(tensor)

    def finish(self, positions: dict[int, int], results: Args, handled: Args) -> None:
        """Note the call tensors' positions, by id. NOTE [Intermediates] deals with `handled`."""
        by_id = {id(tensor): tensor for tensor, _ in self._tensors.pairs()}
        found = [(by_id[key], i) for key, i in positions.items() if key in by_id]
        self._positions = {id(x): i for tensor, i in found for x in _forms(tensor)}
        # `backward` takes views of its own tensors, which must not count as strays.
        self._storages -= _storages([*results, *handled])
        for tensor in tensors_in(handled):
            if id(tensor) not in positions:
                for x in _forms(tensor):
                    self._tensors.pop(id(x), None)

    def position_of(self, tensor: Tensor) -> int | None:
        return self._positions.get(id(tensor)) if id(tensor) in self._tensors else None


def _forms(tensor: Tensor) -> Iterator[Tensor]:
    """Yield a tensor and the values inside it, since `backward` may run after its layers end."""
    return levels_of(tensor, lambda wrapper: wrapper.outlives_layer)


def _tensors_of(results: Any) -> Iterator[Tensor]:
    return tensors_in(results.outputs if isinstance(results, CallResult) else results)


def _storages(leaves: Args) -> set[object]:
    return {storage_of(x) for x in leaves if is_differentiable(x)} - {None}


class _Uses(Observer):
    """Finds the strays that a rule uses, and the other tensors that it closes over."""

    def __init__(self, dependents: Dependents, tensors: Args, seeds: Args) -> None:
        self._dependents, self._tensors = dependents, tensors
        self._given = {id(x) for x in (*tensors, *seeds)}
        self._made = AliasTable[None]()
        # For each of them by `_key`: the tensor, and the one that has its derivative.
        self.outside: dict[int, tuple[Tensor, Tensor]] = {}
        self.has_stray = self.has_lost_one = False

    def step(self, layer: Interpreter, op: Op | None, operands: Any, run: Callable[[Any], T]) -> T:
        for x in filter(is_differentiable, tensors_in(operands)):
            position = self._dependents.position_of(x)
            if x in self._dependents and (position is None or id(x) not in self._given):
                self.has_stray = True
                self._note(x, None if position is None else self._tensors[position])
            elif id(x) not in self._given and id(x) not in self._made:
                self._note(x, x)
        results = run(operands)
        for y in _tensors_of(results):
            self._made.note(y, None)
        return results

    def _note(self, tensor: Tensor, own: Tensor | None) -> None:
        if own is None or self.outside.setdefault(_key(tensor), (tensor, own))[1] is not own:
            self.has_lost_one = True

    def before_pass(self, outputs: Any, creates_graph: bool) -> None:
        if any(y in self._dependents and id(y) not in self._given for y in tensors_in(outputs)):
            self.has_stray = self.has_lost_one = True  # `forward` recorded that graph.

    def before_read(self, tensor: Tensor) -> None:
        if tensor in self._dependents:
            self.has_stray = self.has_lost_one = True

    def before_assignment(self, tensor: Tensor, data: Tensor) -> None:
        self.before_read(data)


def _key(tensor: Tensor) -> int:
    """Identify a tensor that code closes over. It shows fewer wrappers once their layers leave."""
    return id(innermost(tensor))


class _Replacing(Observer):
    """Gives code other tensors in place of some, by `_key`."""

    def __init__(self, replacements: dict[int, Tensor]) -> None:
        self._replacements = replacements

    def step(self, layer: Interpreter, op: Op | None, operands: Any, run: Callable[[Any], T]) -> T:
        return run(map_tensors(lambda x: self._replacements.get(_key(x), x), operands))


def with_strays_followed(
    name: str, dependents: Dependents, first: Rule, again: Rule, tensors: Args, seeds: Args
) -> list[Any]:
    """Return `first(tensors, seeds)`. If that used a stray, differentiate `again` in its place."""
    uses = _Uses(dependents, tensors, seeds)
    results = uses.observe(lambda: first(tensors, seeds))
    slots = [i for i, y in enumerate(results) if is_differentiable(y)]
    if not uses.has_stray or not slots:
        return results
    is_lost, outside = uses.has_lost_one, uses.outside
    count, total = len(tensors), len(tensors) + len(seeds)

    def repeat(operands: Args) -> tuple[list[Any], list[Any]]:
        if is_lost:
            raise UnsupportedError(
                f"{name} cannot be differentiated again, which is needed to differentiate twice.",
                "Its derivative uses a tensor that forward computed and did not leave on the ctx, "
                "but in an argument, an object or a global.",
                "Pass that tensor to ctx.save_for_backward, or compute it in backward.",
            )
        replacing = _Replacing(dict(zip(outside, operands[total:], strict=True)))
        repeated = replacing.observe(lambda: again(operands[:count], operands[count:total]))
        return picked(repeated, slots), []

    operands = [x if isinstance(x, Tensor) else None for x in (*tensors, *seeds)]
    operands += [own for _, own in outside.values()]
    call = Intermediates(name, [repeat], len(operands), has_written=False)
    attached, _ = call.attached(operands, [results[i].detach() for i in slots])
    return replaced(results, slots, attached)
