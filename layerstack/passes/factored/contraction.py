"""Computing a lazy value: the factors of each term are contracted in pairs, the cheapest first."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from layerstack.graphs.graph import meta_of
from layerstack.passes.builder import Builder
from layerstack.passes.factored.costs import kernel_cost
from layerstack.passes.factored.terms import Factor, Index, Indices, Term, Unfactorable, extent
from layerstack.passes.factored.values import Joined, Lazy
from layerstack.passes.sizes import in_example

aten = torch.ops.aten


def compute(build: Builder, value: Lazy, dtype: torch.dtype, root: bool = False) -> Node:
    """Add the calls that compute a value, or its square root."""
    if isinstance(value, Joined):
        # With two dims, `cat` cannot choose a channels-last layout.
        before = math.prod(value.shape[: value.dim])
        parts = [compute(build, part, dtype, root) for part in value.parts]
        rows = tuple(build.reshape(part, (before, meta_of(part).numel // before)) for part in parts)
        joined = build.call(
            (before, sum(meta_of(r).shape[1] for r in rows)), aten.cat.default, rows, 1
        )
        return build.reshape(joined, value.shape)
    working = torch.promote_types(dtype, torch.float32)
    # The squares of a norm's factors can overflow where those of their product do not.
    if dtype is torch.float32 and (value.is_delicate or root):
        if meta_of(build.anchor).device.type != "mps":  # It has no float64.
            working = torch.float64
        elif value.is_delicate:
            raise Unfactorable
    contraction = _Contraction(build, working)
    terms = [build.reshape(contraction.of(term), value.shape) for term in value.terms]
    total = functools.reduce(functools.partial(build.pointwise, aten.add.Tensor), terms)
    if value.is_square and value.is_delicate:
        total = build.pointwise(aten.clamp_min.default, total, 0)
    return build.cast(_root(build, total) if root else total, dtype)


def _root(build: Builder, x: Node) -> Node:
    if not meta_of(x).requires_grad:
        return build.pointwise(aten.sqrt.default, x)
    # The derivative of a norm at zero is zero, where that of a square root is infinite.
    zero = build.compare(aten.eq.Scalar, x, 0)
    root = build.pointwise(aten.sqrt.default, build.pointwise(aten.masked_fill.Scalar, x, zero, 1))
    return build.pointwise(aten.masked_fill.Scalar, root, zero, 0)


class _Piece(NamedTuple):
    """A tensor with one dim for each index."""

    node: Node
    indices: Indices


def _among(indices: Iterable[Index], others: Collection[Index]) -> Indices:
    return tuple(index for index in indices if index in others)


def _without(indices: Iterable[Index], others: Collection[Index]) -> Indices:
    return tuple(index for index in indices if index not in others)


class _Contraction:
    def __init__(self, build: Builder, dtype: torch.dtype) -> None:
        self.build, self.dtype = build, dtype

    def of(self, term: Term) -> Node:
        """Compute a term, with one dim for each of its axes."""
        if not term.factors:
            raise Unfactorable
        pieces = [self._load(factor) for factor in term.factors if not factor.rows]
        selectors = self._select(pieces, [factor for factor in term.factors if factor.rows])
        if term.scale != 1:
            pieces.sort(key=lambda piece: extent(piece.indices))
            scaled = self.build.pointwise(aten.mul.Tensor, pieces[0].node, term.scale)
            pieces[0] = pieces[0]._replace(node=scaled)
        scattered = [(s, rows) for s, owned in selectors if (rows := _among(term.axes, owned))]
        positions = tuple(index for selector, _ in scattered for index in selector.indices)
        result = self._contract(pieces, positions + term.axes)
        for selector, rows in scattered:
            result = self._scatter(result, selector, rows)
        return self.build.expand(self._aligned(result, term.axes), [i.size for i in term.axes])

    # Layout

    def _piece(self, node: Node, indices: Indices) -> _Piece:
        return _Piece(self.build.reshape(node, [index.size for index in indices]), indices)

    def _load(self, factor: Factor) -> _Piece:
        """Take a factor with its dims in the order of memory, so that few steps need a copy."""
        piece = self._piece(factor.node, factor.indices)
        strides = dict(zip(piece.indices, meta_of(piece.node).stride, strict=True))
        order = tuple(sorted(piece.indices, key=strides.__getitem__, reverse=True))
        return _Piece(self.build.cast(self._aligned(piece, order), self.dtype), order)

    def _grouped(self, piece: _Piece, *groups: Indices) -> Node:
        """View a piece with one dim for each group of its indices."""
        order = [piece.indices.index(index) for group in groups for index in group]
        return self.build.reshape(self.build.permute(piece.node, order), list(map(extent, groups)))

    def _aligned(self, piece: _Piece, order: Indices) -> Node:
        return self._grouped(piece, *(_among([index], piece.indices) for index in order))

    # Dense factors

    def _contract(self, pieces: list[_Piece], wanted: Indices) -> _Piece:
        def needed_after(*done: int) -> set[Index]:
            return set(wanted).union(*(p.indices for i, p in enumerate(pieces) if i not in done))

        def cost(pair: tuple[int, int]) -> float:
            x, y = (pieces[i].indices for i in pair)
            result = extent(needed_after(*pair).intersection(x + y))
            read = in_example(extent(x)) + in_example(extent(y))
            return kernel_cost(read, result, extent({*x, *y}))

        pieces = [self._sum(piece, needed_after(i)) for i, piece in enumerate(pieces)]
        while len(pieces) > 1:
            i, j = min(itertools.combinations(range(len(pieces)), 2), key=cost)
            pieces[i] = self._multiply(pieces[i], pieces[j], needed_after(i, j), wanted)
            del pieces[j]
        return pieces[0]

    def _sum(self, piece: _Piece, needed: set[Index]) -> _Piece:
        dims = tuple(dim for dim, index in enumerate(piece.indices) if index not in needed)
        if not dims:
            return piece
        kept = _among(piece.indices, needed)
        total = self.build.call([i.size for i in kept], aten.sum.dim_IntList, piece.node, dims)
        return _Piece(total, kept)

    def _multiply(self, x: _Piece, y: _Piece, needed: set[Index], wanted: Indices) -> _Piece:
        def place(index: Index) -> int:
            return wanted.index(index) if index in wanted else -1

        if extent(x.indices) < extent(y.indices):
            x, y = y, x
        shared = _among(x.indices, y.indices)
        batch, inner = _among(shared, needed), _without(shared, needed)
        rows, columns = _without(x.indices, shared), _without(y.indices, shared)
        if not inner or not (rows or columns):
            order = tuple(sorted(x.indices + columns, key=place)) if columns else x.indices
            operands = self._aligned(x, order), self._aligned(y, order)
            return self._sum(
                _Piece(self.build.pointwise(aten.mul.Tensor, *operands), order), needed
            )
        if min(map(place, rows), default=-1) > min(map(place, columns), default=-1):
            x, y, rows, columns = y, x, columns, rows
        stack = [batch] if batch else []
        result = self.build.call(
            [extent(group) for group in (*stack, rows, columns)],
            aten.bmm.default if batch else aten.mm.default,
            self._grouped(x, *stack, rows, inner),
            self._grouped(y, *stack, inner, columns),
        )
        return self._piece(result, batch + rows + columns)

    # Selectors

    def _select(
        self, pieces: list[_Piece], selectors: list[Factor]
    ) -> list[tuple[Factor, Indices]]:
        """Put positions in place of rows in `pieces`, and say which rows each selector now has.

        The first selector of a row index takes it. Any other must agree with that one.
        """
        owners: list[tuple[Factor, Indices]] = []
        for selector in selectors:
            owned = selector.rows
            for other, taken in owners:
                if rows := _among(taken, owned):
                    pieces.append(self._agreement(other, selector, rows))
                    owned = _without(owned, rows)
            owners.append((selector, owned))
            for i, piece in enumerate(pieces):
                if rows := _among(piece.indices, owned):
                    pieces[i] = self._gather(piece, selector, rows)
        return owners

    def _numbers(self, selector: Factor, rows: Sequence[Index]) -> Node:
        """Compute, for each position, the number that some of the row indices spell there."""
        apply, digits = self.build.pointwise, []
        for i, index in enumerate(rows):
            digit, at = selector.node, selector.rows.index(index)
            if (step := extent(selector.rows[at + 1 :])) > 1:
                digit = apply(aten.div.Tensor_mode, digit, step, rounding_mode="floor")
            if at:
                digit = apply(aten.remainder.Scalar, digit, index.size)
            if (weight := extent(rows[i + 1 :])) > 1:
                digit = apply(aten.mul.Tensor, digit, weight)
            digits.append(digit)
        return functools.reduce(functools.partial(apply, aten.add.Tensor), digits)

    def _agreement(self, first: Factor, second: Factor, rows: Indices) -> _Piece:
        order = first.indices + second.indices
        numbers = (_Piece(self._numbers(s, rows), s.indices) for s in (first, second))
        equal = self.build.compare(aten.eq.Tensor, *(self._aligned(n, order) for n in numbers))
        return _Piece(self.build.cast(equal, self.dtype), order)

    def _gather(self, piece: _Piece, selector: Factor, rows: Indices) -> _Piece:
        rest = _without(piece.indices, rows)
        table, numbers = self._grouped(piece, rows, rest), self._numbers(selector, rows)
        shape = extent(selector.indices), extent(rest)
        picked = self.build.call(shape, aten.index_select.default, table, 0, numbers)
        return self._piece(picked, selector.indices + rest)

    def _scatter(self, piece: _Piece, selector: Factor, rows: Indices) -> _Piece:
        rest = _without(piece.indices, selector.indices)
        source, numbers = (
            self._grouped(piece, selector.indices, rest),
            self._numbers(selector, rows),
        )
        return self._piece(add_rows(self.build, source, numbers, extent(rows)), rows + rest)


def add_rows(build: Builder, rows: Node, numbers: Node, count: int, average: bool = False) -> Node:
    """Add up the rows that have the same number. `index_add` would do so in no fixed order."""
    shape = count, meta_of(rows).shape[1]
    return build.call(
        shape, aten.embedding_dense_backward.default, rows, numbers, count, -1, average
    )
