"""Tensors that are not computed yet: sums of terms, and concatenations of those."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node

from layerstack.graphs.graph import meta_of
from layerstack.passes.builder import Builder
from layerstack.passes.factored.terms import (
    Factor,
    Letters,
    Splits,
    Term,
    Unfactorable,
    indices_for,
    multiply,
)
from layerstack.passes.sizes import divides, in_example, is_positive

Shape = tuple[int, ...]
# These bound the work for each node, which keeps the pass linear in the graph.
_MAX_FACTORS, _MAX_TERMS, _MAX_BLOCKS, MAX_DEPTH = 8, 16, 64, 3


class Sum(NamedTuple):
    shape: Shape
    terms: tuple[Term, ...]
    # Whether it is a sum of squares, which rounding must not make negative.
    is_square: bool = False
    # Whether it multiplies out two sums, so that any cancellation in them costs twice the digits.
    is_delicate: bool = False
    # Whether it multiplies out two products, whose parts may leave the range that they stay in.
    is_regrouped: bool = False


class Joined(NamedTuple):
    shape: Shape
    dim: int
    parts: tuple[Lazy, ...]


Lazy = Sum | Joined
Operand = tuple[Lazy, Letters]


def whole(node: Node) -> Sum:
    """A tensor as its own only factor."""
    shape = meta_of(node).shape
    axes = indices_for(*shape)
    return Sum(shape, (Term(1.0, (Factor(node, axes),), axes),))


def filled(number: float, shape: Shape = ()) -> Sum:
    is_square = number == 0 or is_positive(number)
    return Sum(shape, (Term(1.0 * number, (), indices_for(*shape)),), is_square)


def join(parts: Sequence[Lazy], dim: int) -> Joined:
    return Joined(_resized(parts[0].shape, dim, sum(p.shape[dim] for p in parts)), dim, (*parts,))


def depth(value: Lazy) -> int:
    """Count the concatenations that lie one inside another."""
    return 1 + max(map(depth, value.parts)) if isinstance(value, Joined) else 0


def _sums_in(value: Lazy) -> Iterator[Sum]:
    if isinstance(value, Sum):
        yield value
    else:
        for part in value.parts:
            yield from _sums_in(part)


def is_compact(value: Lazy) -> bool:
    """Whether the factors have fewer elements than the value."""
    return is_smaller(factors_in(value), math.prod(value.shape))


def factors_in(value: Lazy) -> set[Node]:
    return {f.node for part in _sums_in(value) for term in part.terms for f in term.factors}


def is_smaller(tensors: Iterable[Node], count: int) -> bool:
    return sum(in_example(meta_of(node).numel) for node in tensors) < count


def map_factors(value: Lazy, change: Callable[[Node], Node]) -> Lazy:
    if isinstance(value, Joined):
        return value._replace(parts=tuple(map_factors(part, change) for part in value.parts))
    terms = tuple(
        term._replace(factors=tuple(f._replace(node=change(f.node)) for f in term.factors))
        for term in value.terms
    )
    return value._replace(terms=terms)


def reshape(value: Lazy, shape: Shape) -> Lazy:
    if isinstance(value, Sum):
        return value._replace(shape=shape)
    before = math.prod(value.shape[: value.dim])
    for dim, size in enumerate(shape):
        if size > 1 and math.prod(shape[:dim]) == before:
            step = math.prod(shape) // size
            counts = [math.prod(part.shape) for part in value.parts]
            if all(divides(step, count) for count in counts):
                shapes = [_resized(shape, dim, count // step) for count in counts]
                return join(list(map(reshape, value.parts, shapes)), dim)
    raise Unfactorable


def einsum(build: Builder, result: Letters, *operands: Operand) -> Lazy:
    """Multiply values, whose dims of size one broadcast, and sum over what `result` lacks."""
    if (cut := _blocks(build, operands)) is not None:
        letter, blocks = cut
        parts = [einsum(build, result, *block) for block in blocks]
        if letter in result:
            return join(parts, result.index(letter))
        return _total(build, parts)
    sums = [value for value, _ in operands if isinstance(value, Sum)]
    counts = [len(value.terms) for value in sums]
    is_delicate = sum(map(_can_cancel, sums)) > 1
    if math.prod(counts) > _MAX_TERMS or (is_delicate and any(map(_is_difference, sums))):
        raise Unfactorable
    dims = [_long_dims(*operand) for operand in operands]
    sizes = dict.fromkeys(result, 1) | {letter: n for each in dims for letter, n in each.items()}
    terms: dict[tuple[int, ...], Term] = {}
    is_square = len(counts) == 2 and counts[0] == counts[1]
    for choice in itertools.product(*map(range, counts)):
        chosen = [(s.terms[i], list(d)) for s, i, d in zip(sums, choice, dims, strict=True)]
        term, squares = multiply(chosen, result, sizes, is_delicate)
        if len(term.factors) > _MAX_FACTORS:
            raise Unfactorable
        is_square &= squares or len(set(choice)) > 1
        terms[choice] = term
    if is_square:  # A mixed term comes twice, and is no larger than the squares beside it.
        terms = {
            (i, j): term if i == j else term._replace(scale=2 * term.scale, crossed=())
            for (i, j), term in terms.items()
            if i <= j
        }
    return Sum(
        tuple(sizes[letter] for letter in result),
        tuple(terms.values()),
        is_square or all(value.is_square for value in sums),
        is_delicate or any(value.is_delicate for value in sums),
        sum(map(_is_product, sums)) > 1 or any(value.is_regrouped for value in sums),
    )


def product(build: Builder, *values: Lazy) -> Lazy:
    """Multiply values element by element, with broadcasting."""
    rank = max(len(value.shape) for value in values)
    return einsum(build, range(-rank, 0), *((v, range(-len(v.shape), 0)) for v in values))


def add(build: Builder, x: Lazy, y: Lazy) -> Lazy:
    """Add values of one shape."""
    total = _total(build, [x, y])
    if any(len(part.terms) > _MAX_TERMS for part in _sums_in(total)):
        raise Unfactorable
    return total


def narrow(build: Builder, value: Lazy, dim: int, start: int, end: int) -> Lazy:
    shape = _resized(value.shape, dim, end - start)
    if shape == value.shape:
        return value
    if isinstance(value, Sum):
        terms = tuple(_narrow(build, term, value.shape, dim, start, end) for term in value.terms)
        return value._replace(shape=shape, terms=terms)
    if value.dim == dim:
        raise Unfactorable
    return join([narrow(build, part, dim, start, end) for part in value.parts], value.dim)


def _total(build: Builder, values: Sequence[Lazy]) -> Lazy:
    dims: Letters = range(len(values[0].shape))
    if (cut := _blocks(build, [(value, dims) for value in values])) is not None:
        dim, blocks = cut
        return join(
            [_total(build, [part for part, _ in block]) for block in blocks], dims.index(dim)
        )
    parts = [value for value in values if isinstance(value, Sum)]
    return Sum(
        parts[0].shape,
        tuple(term for part in parts for term in part.terms),
        all(part.is_square for part in parts),
        any(part.is_delicate for part in parts),
        any(part.is_regrouped for part in parts),
    )


def _can_cancel(value: Sum) -> bool:
    return len(value.terms) > 1 or value.terms[0].can_cancel


def _is_product(value: Sum) -> bool:
    return any(sum(not factor.rows for factor in term.factors) > 1 for term in value.terms)


def _is_difference(value: Sum) -> bool:
    """Whether terms have opposite signs. Squaring such a sum would lose its few good digits."""
    return len({term.scale < 0 for term in value.terms}) > 1


def _long_dims(value: Lazy, letters: Letters) -> dict[Hashable, int]:
    return {letter: size for letter, size in zip(letters, value.shape, strict=True) if size > 1}


def _resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _blocks(
    build: Builder, operands: Sequence[Operand]
) -> tuple[Hashable, list[Sequence[Operand]]] | None:
    """Cut all operands where the first concatenation among them is joined, if there is one."""
    joined = [(value, names[value.dim]) for value, names in operands if isinstance(value, Joined)]
    if not joined:
        return None
    (first, letter), *others = joined
    if any(name != letter and len(v.parts) * len(first.parts) > _MAX_BLOCKS for v, name in others):
        raise Unfactorable
    lengths = [part.shape[first.dim] for part in first.parts]
    columns = [
        [(part, names) for part in _cut(build, value, names.index(letter), lengths)]
        if letter in _long_dims(value, names)
        else [(value, names)] * len(lengths)
        for value, names in operands
    ]
    return letter, list(zip(*columns, strict=True))


def _cut(build: Builder, value: Lazy, dim: int, lengths: list[int]) -> Sequence[Lazy]:
    if isinstance(value, Joined) and [part.shape[dim] for part in value.parts] == lengths:
        return value.parts
    ends = itertools.accumulate(lengths)
    return [narrow(build, value, dim, end - n, end) for n, end in zip(lengths, ends, strict=True)]


def _narrow(build: Builder, term: Term, shape: Shape, dim: int, start: int, end: int) -> Term:
    splits, (index,) = Splits(), indices_for(shape[dim])
    before, after = indices_for(*shape[:dim]), indices_for(*shape[dim + 1 :])
    splits.identify(term.axes, (*before, index, *after))
    (index, *rest), shorter = splits.resolve([index]), indices_for(end - start)
    factors = list(map(splits.resolve_factor, term.factors))
    if rest or any(index in factor.rows for factor in factors):
        raise Unfactorable
    for i, (node, indices, _) in enumerate(factors):
        if index in indices:
            at = indices.index(index)
            node = build.narrow(build.reshape(node, [j.size for j in indices]), at, start, end)
            factors[i] = Factor(node, (*indices[:at], *shorter, *indices[at + 1 :]))
    axes = (*splits.resolve(before), *shorter, *splits.resolve(after))
    return term._replace(factors=tuple(factors), axes=axes)
