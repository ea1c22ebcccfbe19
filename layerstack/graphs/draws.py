"""Following the generators through a trace, since no op says that one was set.

Checkpointing, `fork_rng` and a chunked vmap put a generator back to an earlier state, which a graph
can repeat. Any other jump is a new seed, and that may differ from call to call.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Generator, Tensor
from torch.fx import Graph, Node

from layerstack import private
from layerstack.core.generators import default_generator, default_generators
from layerstack.errors import user_line
from layerstack.graphs.graph import add_call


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

    def of(self, generator: Generator | None, device: torch.device) -> Stream | None:
        """Return the stream that a draw takes its numbers from."""
        generator = generator or default_generator(device)
        if generator is None:
            return None
        key = private.generator_id(generator)
        if key not in self._streams:
            self._streams[key] = Stream(generator)
        return self._streams[key]
