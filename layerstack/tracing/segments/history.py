"""What earlier segments with the same outline tell of a new one: which sizes and numbers change.

This only guesses what will come next. The patterns and conditions of the steps check each guess.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from layerstack.graphs.symbols import LEAST, Symbols
from layerstack.tracing.segments.general import parts_of
from layerstack.tracing.segments.steps import Step, Tree

MAX_SAMPLES = 6
# A size is compared with the products of up to three of the first few symbols.
_MAX_FACTORS, _MAX_RELATED = 3, 6
# One size in this segment, under -1, and in each sample that has come as far.
Values = dict[int, int]


class History:
    """The *samples* are the latest paths of the tree that begin as this segment has."""

    def __init__(self, tree: Tree, path: Sequence[Step], request: Step | None) -> None:
        self._path = [*path, request] if request else list(path)
        ahead, behind = dict[Any, list[Step]](), list[list[Step]]()
        for ending in reversed(tree.endings):
            shared = _shared_length(ending.path, self._path)
            if shared == len(self._path):
                ahead.setdefault(_sizes_in(ending.path[:shared]), ending.path)
            elif shared == len(path) > 0:
                behind.append(ending.path)
            if len(ahead) == MAX_SAMPLES:
                break
        # Those that have made the latest request too.
        self._ahead = list(ahead.values())
        self._all = [*self._ahead, *behind][:MAX_SAMPLES]
        self._samples = dict(enumerate(self._all))
        self._position = -1
        self._symbols: list[tuple[Any, Values]] = []

    def keeps_changing(self, unrecorded: list[int] | None) -> bool:
        """Whether the sizes so far are a third set. A second may be an epoch's last batch.

        `unrecorded` are those of a first request that has left no sample.
        """
        length, mine = len(self._path), _given_in(self._path)
        if any(sample[0].pattern for sample in self._ahead):
            return True
        if any(sample[length - 1].measured for sample in self._ahead):  # It comes from data.
            return True
        others = [_given_in(sample[:length]) for sample in self._ahead]
        others += [[unrecorded]] if unrecorded and length == 1 else []
        return len(others) >= 2 and mine not in others

    def restart(self) -> None:
        self._samples, self._position, self._symbols = dict(enumerate(self._all)), -1, []

    def advance(self, step: Step) -> None:
        """Go on to the next request, and drop the samples that have made another."""
        at = self._position = self._position + 1
        outline, samples = parts_of(step)[0], self._samples.items()
        self._samples = {i: s for i, s in samples if at < len(s) and parts_of(s[at])[0] == outline}

    def breaks_at(self, step: Step) -> bool:
        """Whether a sample has met the next request as a break."""
        outline, at = parts_of(step)[0], self._position
        return any(outline in sample[at].breaks for sample in self._samples.values())

    def numbers(self, mine: Sequence[Any]) -> list[Any]:
        """Return a request's numbers, with None for each that changes."""
        others = [sample[self._position].numbers for sample in self._samples.values()]
        return [x if all(each[i] == x for each in others) else None for i, x in enumerate(mine)]

    def given(self, symbols: Symbols, place: int, size: int) -> Any:
        """Return what stands for one of a request's sizes."""
        others = {i: parts_of(s[self._position])[1][place] for i, s in self._samples.items()}
        return self._size(symbols, {-1: size, **others})

    def measured(self, symbols: Symbols, place: int, size: int) -> Any:
        """Return what stands for a size that comes from data."""
        steps = ((i, sample[self._position]) for i, sample in self._samples.items())
        others = {i: step.measured[place] for i, step in steps if place < len(step.measured)}
        return self._size(symbols, {-1: size, **others}) if size >= LEAST else size

    def _size(self, symbols: Symbols, values: Values) -> Any:
        if len(set(values.values())) == 1:
            return values[-1]
        for count in range(1, _MAX_FACTORS + 1):
            known = self._symbols[: None if count == 1 else _MAX_RELATED]
            for factors in itertools.combinations_with_replacement(known, count):
                if (size := _related(values, factors)) is not None:
                    if count == 1 and values[-1] % factors[0][1][-1]:  # Such as `n + 1`.
                        self._symbols.append((size, values))
                    return size
        self._symbols.append((symbols.new(values[-1]), values))
        return self._symbols[-1][0]


def _related(values: Values, factors: Sequence[tuple[Any, Values]]) -> Any:
    """Spell a size as a multiple of some symbols' product, or as that plus a number."""
    pairs = [(n, math.prod(known.get(i, 0) for _, known in factors)) for i, n in values.items()]
    times, more = pairs[0][0] // pairs[0][1], pairs[0][0] - pairs[0][1]
    if all(n == times * product for n, product in pairs):
        return math.prod((symbol for symbol, _ in factors), start=times)
    if len(factors) == 1 and all(n == product + more for n, product in pairs):
        return factors[0][0] + more
    return None


def _shared_length(one: Sequence[Step], other: Sequence[Step]) -> int:
    pairs = zip(one, other, strict=False)
    return sum(
        1 for _ in itertools.takewhile(lambda p: parts_of(p[0])[0] == parts_of(p[1])[0], pairs)
    )


def _given_in(path: Sequence[Step]) -> list[list[int]]:
    return [parts_of(step)[1] for step in path]


def _sizes_in(path: Sequence[Step]) -> Any:
    return tuple((*parts_of(step)[1], *step.measured) for step in path)
