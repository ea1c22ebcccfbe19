"""Taking back the random numbers that one run drew, and none that another thread did."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from torch import Generator

from layerstack.core.generators import saved_state
from layerstack.graphs.draws import state_of

T = TypeVar("T")


class _Course:
    """The states through which one run takes one generator."""

    def __init__(self, generator: Generator) -> None:
        self.generator, self.start = generator, generator.get_state()
        self.seed = generator.initial_seed()
        # Checkpoints and `fork_rng` go back to these. Any other state is someone else's doing.
        self.own = {hash(state_of(generator))}
        self.is_disturbed = False

    def look(self) -> int:
        state = hash(state_of(self.generator))
        self.is_disturbed = self.is_disturbed or state not in self.own
        return state


class OwnDraws:
    def __init__(self, generators: Iterable[Generator]) -> None:
        self._courses = [_Course(generator) for generator in generators]
        self._drawn: set[_Course] = set()

    def around(self, op: Callable[[], T]) -> T:
        """Run an op that may draw."""
        before = [course.look() for course in self._courses]
        try:
            return op()
        finally:
            for course, was in zip(self._courses, before, strict=True):
                if (state := hash(state_of(course.generator))) != was:
                    course.own.add(state)
                    self._drawn.add(course)

    @property
    def has_drawn(self) -> bool:
        return bool(self._drawn)

    @property
    def can_repeat(self) -> bool:
        """Whether the run got the numbers that follow from its generators' first states."""
        return not any(course.is_disturbed for course in self._drawn)

    def take_back(self) -> None:
        """Rewind what the run seeded, and what it alone drew from."""
        for course in self._courses:
            is_alone = not course.is_disturbed and hash(state_of(course.generator)) in course.own
            if (
                course in self._drawn and is_alone
            ) or course.generator.initial_seed() != course.seed:
                course.generator.set_state(course.start)

    @contextlib.contextmanager
    def repeated(self) -> Iterator[None]:
        """Give the block the run's numbers, and then put the generators where they were."""
        resumes = [saved_state(course.generator) for course in self._drawn]
        try:
            for course in self._drawn:
                course.generator.set_state(course.start)
            yield
        finally:
            for resume in resumes:
                resume()
