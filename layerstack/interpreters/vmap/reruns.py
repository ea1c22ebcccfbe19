"""Keeping a vmap right when its function runs several times, on chunks or groups of the lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.generators import (
    default_generators,
    device_of_draw,
    generator_of,
    saved_state,
)
from layerstack.core.interpreter import RandomnessType
from layerstack.core.ops import Args, Kwargs, Op
from layerstack.core.wrapper import memory_of
from layerstack.errors import DivergenceError, RandomnessError, UnsupportedError
from layerstack.interpreters.vmap.divergence import Unwind
from layerstack.interpreters.vmap.writes_once import Write, WritesOnce

# Each generator that a run drew from, and how to put it back where that run found it.
Rewinds = dict[object, tuple[torch.Generator | torch.device, Callable[[], Any]]]


class Draws:
    """Has one run draw the numbers that the first did. All the runs share `rewinds`."""

    def __init__(self, rewinds: Rewinds) -> None:
        if rewinds and private.is_in_torch_compile():
            raise RuntimeError(
                "No graph can put a generator back, to have each chunk draw the same."
            )
        self._rewinds = rewinds
        # Generators are rewound now, since `fork_rng` may save their state before the first draw.
        self._resumes = {key: saved_state(source) for key, (source, _) in rewinds.items()}
        for _, rewind in rewinds.values():
            rewind()
        self._starts: dict[object, Callable[[], Any]] = {
            private.generator_id(g): saved_state(g) for g in default_generators()
        }

    def note(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        device = device_of_draw(op, args, kwargs)
        if device.type == "meta":
            return
        source = generator_of(op, args, kwargs) or device
        key = source if isinstance(source, torch.device) else private.generator_id(source)
        self._resumes.pop(key, None)
        if key not in self._rewinds:
            self._rewinds[key] = source, self._starts.get(key) or saved_state(source)

    def finish(self) -> None:
        """Undo the rewinding of each generator that this run has not drawn from."""
        for resume in self._resumes.values():
            resume()


def draw_refusal(op: Op, randomness: RandomnessType) -> RandomnessError:
    return RandomnessError(
        f'vmap cannot run the random op {op} with randomness="{randomness.value}".',
        "Nothing says that the examples may each draw their own numbers.",
        'Pass randomness="different" to vmap.',
    )


@dataclass(eq=False)
class Rerun:
    """Watches one run of a vmap's function for what another run could not repeat."""

    draws: Draws
    # The values of the mapped arguments.
    arguments: Sequence[Tensor]
    may_split: bool
    is_group: bool
    # Set if there are several chunks.
    once: WritesOnce | None
    # What each lane got, once they have disagreed. The run is dropped then, however it ends.
    outcomes: Tensor | None = None
    _effect: str | None = None
    _loans: list[Write] = field(default_factory=list)
    _old_grads: dict[int, tuple[Tensor, Tensor | None]] = field(default_factory=dict)

    def note_draw(self, randomness: RandomnessType, op: Op, args: Args, kwargs: Kwargs) -> None:
        if randomness is not RandomnessType.DIFFERENT:
            self.draws.note(op, args, kwargs)
        elif not op.has_zero_dropout(args, kwargs):
            self._effect = self._effect or f"{op} has drawn numbers that a rerun would not"

    def arguments_among(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Pick the tensors that share memory with a mapped argument."""
        if not self.may_split:
            return []
        memories = set(map(memory_of, self.arguments))
        return [t for t in tensors if memory_of(t) in memories]

    def note_change(self, change: object) -> None:
        """Note that an outside tensor gets another shape or other memory."""
        if self.once is not None:
            raise UnsupportedError(
                f"vmap cannot run {change} in chunks.",
                "It changes a tensor from outside the function, which each chunk would repeat.",
                "Write the values with copy_, or leave chunk_size out.",
            )
        self._note_effect(change)

    def note_writes(self, writer: object, outside_targets: Sequence[Tensor]) -> None:
        if outside_targets:
            self._note_effect(writer)

    def note_loan(self, method: str, tensor: Tensor) -> None:
        """Under the layer below, note that Python gets an outside tensor's memory."""
        writer = f"code that calls {method}"
        if self.once is not None:
            self.once.note(writer, tensor, is_loan=True)
        if self.may_split:
            self._loans.append(Write.of(writer, tensor, is_loan=True))

    def check_loans(self) -> None:
        """Under the layer below, look for writes to that memory, of which no op tells."""
        for loan in self._loans:
            if loan.has_happened():
                self._note_effect(loan.writer)

    def _note_effect(self, writer: object) -> None:
        self._effect = f"{writer} writes an argument or a captured tensor"
        if self.is_group:
            raise self._cannot_split("The examples took different paths.")

    def note_backward(self, leaves: Iterable[Tensor]) -> None:
        """Outside all layers, keep the `.grad` of leaves, to put back if this run is dropped."""
        for leaf in leaves if self.may_split else ():
            if id(leaf) not in self._old_grads:
                self._old_grads[id(leaf)] = leaf, None if leaf.grad is None else leaf.grad.clone()

    def split(self, outcomes: Tensor, error: DivergenceError) -> None:
        if not self.may_split:
            return
        if self.outcomes is not None:  # A bare `except` has stopped the first signal.
            raise Unwind(self)
        if self._effect:
            raise self._cannot_split(error.cause)
        with private.no_torch_function():
            for leaf, grad in self._old_grads.values():
                leaf.grad = grad
        self.outcomes = outcomes
        raise Unwind(self)

    def _cannot_split(self, cause: str) -> DivergenceError:
        return DivergenceError(
            'vmap cannot use divergence="split" here.',
            f"{cause} Splitting reruns the function for each group, but {self._effect}.",
            "Return the new value instead of writing it, and draw random numbers outside, or "
            "keep the choice in tensors (torch.where, layerstack.cond).",
        )
