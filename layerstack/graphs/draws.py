"""Following the generators through a trace, since no op says that one was set.

Checkpointing, `fork_rng` and a chunked vmap put a generator back to an earlier state, which a graph
can repeat. Any other jump is a new seed, and that may differ from call to call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Generator, Tensor
from torch.fx import Graph, Node

from layerstack import private
from layerstack.core.generators import default_generators, nudge
from layerstack.errors import user_line
from layerstack.graphs.graph import add_call

T = TypeVar("T")
# By id, the state to which each generator goes back when a `StagedDraws` has done with it.
_lent: dict[int, Tensor] = {}


def save_state(generator: Generator) -> Tensor:
    return generator.get_state()


def restore_state(generator: Generator, state: Tensor) -> None:
    generator.set_state(state)


def state_of(generator: Generator) -> bytes:
    with private.no_torch_function():
        return bytes(generator.get_state().tolist())


class Stream:
    """One generator's states so far."""

    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        self.current = state_of(self.generator)
        # For each earlier state, the node that moved the generator on from it.
        self.places: dict[bytes, Node] = {}

    def catch_up(self, graph: Graph) -> bool:
        """Record what was done to the generator since its last draw, if a graph can repeat it."""
        state = state_of(self.generator)
        if state == self.current:
            return True
        if state not in self.places:
            return False
        line = user_line()
        with graph.inserting_before(self.places[state]):
            saved = add_call(graph, save_state, (self.generator,), None, line)
        self.note_draw(add_call(graph, restore_state, (self.generator, saved), None, line))
        return True

    def note_draw(self, call: Node) -> bool:
        """Note that `call` has just run. Return whether it moved this generator."""
        before, self.current = self.current, state_of(self.generator)
        if before != self.current:
            self.places.setdefault(before, call)
        return before != self.current


class Streams:
    """The default generators, and the others from their first draw on."""

    def __init__(self) -> None:
        self._streams = {private.generator_id(each): Stream(each) for each in default_generators()}

    def __iter__(self) -> Iterator[Stream]:
        return iter(self._streams.values())

    def of(self, generator: Generator) -> Stream:
        key = private.generator_id(generator)
        if key not in self._streams:
            self._streams[key] = Stream(generator)
        return self._streams[key]


class StagedDraws:
    """Notices a function that sets a generator between draws which are only staged.

    Such a draw leaves its generator as it was, and so would putting that back. So each is made to
    take one real number, which is given back when the outermost `run` ends.
    """

    def __init__(self) -> None:
        self.is_disturbed = self._is_running = False
        # By id: each generator, its first state, and the state in which it was last left.
        self._moved: dict[int, tuple[Generator, Tensor, Tensor]] = {}
        self._starts: dict[int, Tensor] = {}

    def run(self, fn: Callable[[], T]) -> T:
        if self._is_running:
            return fn()
        self._is_running = True
        self._starts = {private.generator_id(each): _state(each) for each in default_generators()}
        try:
            return fn()
        finally:
            self._is_running = False
            while self._moved:
                key, (generator, start, left) = self._moved.popitem()
                self.is_disturbed |= not _is_at(generator, left)
                _unseen(functools.partial(generator.set_state, start))
                if _lent.get(key) is start:
                    del _lent[key]

    def note(self, generator: Generator) -> None:
        key = private.generator_id(generator)
        first = self._starts[key] if key in self._starts else _state(generator)
        _, start, left = self._moved.setdefault(key, (generator, first, first))
        self.is_disturbed |= not _is_at(generator, left)
        _lent.setdefault(key, start)
        _unseen(lambda: nudge(generator))
        self._moved[key] = generator, start, _state(generator)


def true_state(generator: Generator) -> Tensor:
    """Return a generator's state, less what a `StagedDraws` is going to give back."""
    state = _lent.get(private.generator_id(generator))
    return generator.get_state() if state is None else state


def _state(generator: Generator) -> Tensor:
    return _unseen(generator.get_state)


def _is_at(generator: Generator, state: Tensor) -> bool:
    return _unseen(lambda: torch.equal(generator.get_state(), state))


def _unseen(fn: Callable[[], T]) -> T:
    with private.no_torch_function(), private.no_dispatch():
        return private.with_no_modes(fn)
