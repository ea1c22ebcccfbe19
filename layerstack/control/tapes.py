"""A function as a list of steps that can be run again, on any stack, with nothing captured."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack import private
from layerstack.core import keys
from layerstack.core.ops import Args, Kwargs, map_leaves, tensors_in
from layerstack.core.shape_dtype import ShapeDtype
from layerstack.core.stack import with_grad_modes

# Stands among a result's sources for the random numbers that went into it.
DRAWS = -1


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a tensor in the arguments of a step."""

    number: int


class Step(NamedTuple):
    fn: Callable[..., Any]
    args: Args
    kwargs: Kwargs
    # Where each tensor among the results goes. None for one that the tape already has.
    slots: list[Slot | None]
    # Whether reverse and forward AD were on.
    modes: tuple[bool, bool]


class Sources(NamedTuple):
    """The positions of the inputs on which a tensor's value, and its derivative, may depend."""

    value: frozenset[int] = frozenset()
    derivative: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True, eq=False)
class Tape:
    inputs: list[Slot]
    steps: list[Step]
    outputs: list[Slot]
    outlines: list[ShapeDtype]
    sources: list[Sources]
    draws: bool

    def __call__(self, *args: Tensor) -> list[Tensor]:
        values = {slot: dense(x) for slot, x in zip(self.inputs, args, strict=True)}
        now = torch.is_grad_enabled(), private.is_fwd_grad_enabled()
        included, excluded = keys.LocalKeys.current()
        with private.force_keys(included, excluded | keys.AUTOCAST):  # Its casts are on the tape.
            for step in self.steps:
                results = zip(step.slots, tensors_in(_run(step, values, now)), strict=True)
                values.update((slot, y) for slot, y in results if slot is not None)
        return [values[slot] for slot in self.outputs]

    def reached_from(self, inputs: Iterable[int], by: str) -> set[int]:
        """Return the outputs whose "value" or "derivative" may depend on these inputs."""
        given = set(inputs)
        return {i for i, sources in enumerate(self.sources) if given & getattr(sources, by)}

    def reaching(self, outputs: Iterable[int]) -> set[int]:
        """Return the inputs that may get a gradient from these outputs."""
        return {i for output in outputs for i in self.sources[output].derivative}


def _run(step: Step, values: dict[Slot, Tensor], now: tuple[bool, bool]) -> Any:
    args, kwargs = map_leaves(Slot, values.__getitem__, (step.args, step.kwargs))
    modes = now[0] and step.modes[0], now[1] and step.modes[1]
    if modes == now:
        return step.fn(*args, **kwargs)
    return with_grad_modes(*modes, lambda: step.fn(*args, **kwargs))


def dense(tensor: Tensor) -> Tensor:
    """Every tensor that enters a tape is laid out alike, so that its views hold for all of them."""
    return (tensor.resolve_conj() if tensor.dtype.is_complex else tensor).contiguous()


def spread(grow: Callable[[set[int]], set[int]], start: Iterable[int], carries: int) -> set[int]:
    """Add the carries that `grow` finds to a set of a loop's inputs, until there are no more."""
    found = set(start)
    while more := {i for i in grow(found) if i < carries} - found:
        found |= more
    return found


def picked(values: Sequence[Any], positions: Iterable[int]) -> list[Any]:
    return [values[i] for i in positions]


def replaced(values: Sequence[Any], positions: Iterable[int], new: Iterable[Any]) -> list[Any]:
    changes = dict(zip(positions, new, strict=True))
    return [changes.get(i, value) for i, value in enumerate(values)]
