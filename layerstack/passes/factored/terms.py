"""Products of tensors in index notation, as `einsum` would write them.

NOTE [Terms]
A term lists its `axes` in the row-major order of its elements and has no shape, so reshaping leaves
it as it is. An index that its factors have and its axes lack is summed over; one that only its axes
have is a broadcast. An index is split in two when a dim or another term's index ends inside it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from layerstack.passes.sizes import divides

# Names for the dims of an operand, as the letters of `einsum` are.
Letters = Sequence[Hashable]


class Unfactorable(Exception):
    """A value cannot be written as a sum of products, or not as a short one."""


@dataclass(eq=False, frozen=True, slots=True)
class Index:
    """Runs over `size` values, at least two."""

    size: int


Indices = tuple[Index, ...]


def indices_for(*sizes: int) -> Indices:
    return tuple(Index(size) for size in sizes if size != 1)


def extent(indices: Iterable[Index]) -> int:
    return math.prod(index.size for index in indices)


class Factor(NamedTuple):
    """A tensor, with the indices that run over its elements in row-major order.

    With `rows` it is a *selector*: `node` is a vector of row numbers, and the factor is one where
    `rows` spell the number at its position, and zero elsewhere. The term must vanish at all but one
    of the positions that hold the same number.
    """

    node: Node
    indices: Indices
    rows: Indices = ()


class Term(NamedTuple):
    scale: float
    factors: tuple[Factor, ...]
    axes: Indices
    # Where two sums were multiplied out, the indices of their terms, over which it may cancel.
    crossed: Indices = ()

    @property
    def used(self) -> set[Index]:
        return {index for factor in self.factors for index in factor.indices + factor.rows}

    @property
    def can_cancel(self) -> bool:
        """Whether an element is a sum of several products."""
        return bool(self.inner)

    @property
    def inner(self) -> set[Index]:
        positions = (index for factor in self.factors if factor.rows for index in factor.indices)
        return self.used.difference(self.axes, positions)

    @property
    def links(self) -> Indices:
        """The inner indices that join two factors. Any other is summed within its factor."""
        counts, inner = Counter(i for factor in self.factors for i in factor.indices), self.inner
        return tuple(index for index, count in counts.items() if count > 1 and index in inner)


class Splits:
    """Records which indices have been found to be runs of others."""

    def __init__(self) -> None:
        self._parts: dict[Index, Indices] = {}

    def resolve(self, indices: Iterable[Index]) -> Indices:
        resolved: list[Index] = []
        for index in indices:
            resolved += self.resolve(self._parts[index]) if index in self._parts else [index]
        return tuple(resolved)

    def resolve_factor(self, factor: Factor) -> Factor:
        return Factor(factor.node, self.resolve(factor.indices), self.resolve(factor.rows))

    def identify(self, first: Iterable[Index], second: Iterable[Index]) -> None:
        """Make two runs of different indices, of equal extent, one and the same run."""
        xs, ys = list(self.resolve(first)), list(self.resolve(second))
        while xs:
            if xs[-1].size < ys[-1].size:
                xs, ys = ys, xs
            large, small = xs.pop(), ys.pop()
            if not divides(small.size, large.size):
                raise Unfactorable
            rest = indices_for(large.size // small.size)
            self._parts[large] = (*rest, small)
            xs += rest


def multiply(
    operands: Sequence[tuple[Term, Letters]],
    result: Letters,
    sizes: Mapping[Hashable, int],
    crosses: bool,
) -> tuple[Term, bool]:
    """Return the `einsum` of some terms, and whether it multiplies one by itself.

    An operand has a letter for each of its dims that is longer than one. `crosses` says that
    the terms are those of sums that can cancel.
    """
    splits, dims = Splits(), {letter: indices_for(size) for letter, size in sizes.items()}
    terms = [_renamed(term) for term, _ in operands]
    for term, (_, letters) in zip(terms, operands, strict=True):
        splits.identify(term.axes, (index for letter in letters for index in dims[letter]))
    every = splits.resolve(index for indices in dims.values() for index in indices)
    is_square = len(terms) == 2 and len({_spelling(term, splits, every) for term in terms}) == 1
    product = Term(
        math.prod(term.scale for term in terms),
        _merge_selectors([factor for term in terms for factor in term.factors], splits),
        splits.resolve(index for letter in result for index in dims[letter]),
        splits.resolve(i for term in terms for i in (term.links if crosses else term.crossed)),
    )
    repeats = extent(set(every).difference(product.used, product.axes))
    return product._replace(scale=product.scale * repeats), is_square


def _renamed(term: Term) -> Term:
    fresh = {index: Index(index.size) for index in term.used.union(term.axes)}

    def rename(indices: Indices) -> Indices:
        return tuple(fresh[index] for index in indices)

    factors = tuple(Factor(f.node, rename(f.indices), rename(f.rows)) for f in term.factors)
    return Term(term.scale, factors, rename(term.axes), rename(term.crossed))


def _spelling(term: Term, splits: Splits, shared: Indices) -> Hashable:
    """Describe a term in a way that does not depend on the names of its own indices."""
    numbers = {index: number for number, index in enumerate(shared)}
    return term.scale, tuple(
        (f.node, *((numbers.setdefault(i, len(numbers)), i.size) for i in f.indices + f.rows))
        for f in map(splits.resolve_factor, term.factors)
    )


def _merge_selectors(factors: list[Factor], splits: Splits) -> tuple[Factor, ...]:
    """A selector times itself is itself, since only one position counts for each row."""
    first: dict[Hashable, Factor] = {}
    kept = []
    for factor in factors:
        key = factor.node, splits.resolve(factor.rows)
        if factor.rows and key in first:
            splits.identify(factor.indices, first[key].indices)
        else:
            first[key] = factor
            kept.append(factor)
    return tuple(map(splits.resolve_factor, kept))
