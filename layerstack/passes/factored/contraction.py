"""Computing a lazy value: the factors of each term are contracted in pairs, the cheapest first."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from layerstack.core.shape_dtype import wide_dtype
from layerstack.graphs.graph import meta_of
from layerstack.passes.builder import Builder
from layerstack.passes.factored.costs import kernel_cost
from layerstack.passes.factored.doubts import SCALES, Evidence
from layerstack.passes.factored.terms import Factor, Index, Indices, Term, Unfactorable, extent
from layerstack.passes.factored.values import Joined, Lazy, Sum
from layerstack.passes.layouts import contiguous
from layerstack.passes.sizes import in_example

aten = torch.ops.aten


def compute(
    build: Builder, value: Lazy, dtype: torch.dtype, root: bool, evidence: list[Evidence] | None
) -> Node:
    """Add the calls that compute a value, or its square root.

    What is not safe by itself adds to `evidence`, for a fallback. With none, it takes float64.
    """
    if isinstance(value, Joined):
        # With two dims, `cat` cannot choose a channels-last layout.
        before = math.prod(value.shape[: value.dim])
        parts = [compute(build, part, dtype, root, evidence) for part in value.parts]
        rows = tuple(build.reshape(part, (before, meta_of(part).numel // before)) for part in parts)
        joined = build.call(
            (before, sum(meta_of(r).shape[1] for r in rows)), aten.cat.default, rows, 1
        )
        return build.reshape(joined, value.shape)
    working, is_watched = _precision(
        value, dtype, meta_of(build.anchor).device, evidence is not None
    )
    contraction = _Contraction(build, working, has_spread=is_watched and value.is_delicate)
    terms = [contraction.of(term) for term in value.terms]

    def added(parts: Iterable[Node]) -> Node:
        add = functools.partial(build.pointwise, aten.add.Tensor)
        return functools.reduce(add, (build.reshape(part, value.shape) for part in parts))

    total = added(term.value for term in terms)
    if is_watched and evidence is not None:
        spread = added(term.spread for term in terms) if value.is_delicate else None
        factors = {f.node: None for term in value.terms for f in term.factors if not f.rows}
        partials = tuple(term.partials for term in terms)
        evidence.append(Evidence(total, spread, _is_norm(value), partials, (*factors,)))
    if value.is_square and value.is_delicate and not (is_watched and _is_norm(value)):
        total = build.pointwise(aten.clamp_min.default, total, 0)
    return build.cast(_root(build, total) if root else total, dtype)


def _precision(
    value: Sum, dtype: torch.dtype, device: torch.device, has_fallback: bool
) -> tuple[torch.dtype, bool]:
    """Return the dtype to contract in, and whether that needs a fallback. See NOTE [Doubts]."""
    own = wide_dtype(dtype)
    if not (value.is_delicate or value.is_regrouped):
        return own, False
    can_widen = own is torch.float32 and device.type != "mps"  # It has no float64.
    can_watch = has_fallback and all(
        SCALES[0] < abs(in_example(term.scale)) < SCALES[1] for term in value.terms
    )
    # A fallback would wait for an accelerator. And an inner product may rightly be near zero, so
    # its cancellation can be judged only against the largest.
    prefers_wide = device.type != "cpu" if _is_norm(value) else value.is_delicate
    if can_widen and (prefers_wide or not can_watch):
        return torch.float64, False
    if not can_watch:
        raise Unfactorable
    return own, True


def _is_norm(value: Sum) -> bool:
    """Whether a value is a sum of squares with no more elements than one factor of each term."""
    return value.is_square and all(
        any({*factor.indices, *factor.rows}.issuperset(term.axes) for factor in term.factors)
        for term in value.terms
    )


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
    # Whether it is a product of several factors.
    is_partial: bool = False


def _among(indices: Iterable[Index], others: Collection[Index]) -> Indices:
    return tuple(index for index in indices if index in others)


def _without(indices: Iterable[Index], others: Collection[Index]) -> Indices:
    return tuple(index for index in indices if index not in others)


class _Computed(NamedTuple):
    """A term with one dim for each of its axes, and its share of the `Evidence`."""

    value: Node
    spread: Node
    partials: tuple[Node, ...]


class _Contraction:
    def __init__(self, build: Builder, dtype: torch.dtype, has_spread: bool) -> None:
        self.build, self.dtype, self._has_spread = build, dtype, has_spread

    def of(self, term: Term) -> _Computed:
        if not term.factors:
            raise Unfactorable
        pieces = [self._load(factor) for factor in term.factors if not factor.rows]
        crossed = term.crossed if self._has_spread else ()
        selectors = [factor for factor in term.factors if factor.rows]
        owners = self._select(pieces, selectors, {*term.axes, *crossed})
        scattered = [(s, rows) for s, owned in owners if (rows := _among(term.axes, owned))]
        wanted = (*(index for selector, _ in scattered for index in selector.indices), *term.axes)
        if term.scale != 1:
            pieces.sort(key=lambda piece: extent(piece.indices))
        held = extent({i for piece in pieces for i in _among(piece.indices, wanted + crossed)})
        scales_first = extent(pieces[0].indices) < held and not crossed
        if scales_first:
            pieces[0] = self._scaled(pieces[0], term.scale)
        terms, partials = self._contract(pieces, wanted + crossed)

        def total(piece: _Piece, scale: float) -> Node:
            piece = self._scaled(self._sum(piece, set(wanted)), 1 if scales_first else scale)
            for selector, rows in scattered:
                piece = self._scatter(piece, selector, rows)
            return self.build.expand(self._aligned(piece, term.axes), [i.size for i in term.axes])

        spread = value = total(terms, term.scale)
        if crossed:
            magnitudes = terms._replace(node=self.build.pointwise(aten.abs.default, terms.node))
            spread = total(magnitudes, term.scale)
        if self._has_spread:
            spread = self.build.pointwise(aten.abs.default, spread)
        return _Computed(value, spread, partials)

    def _scaled(self, piece: _Piece, scale: float) -> _Piece:
        if scale == 1:
            return piece
        return piece._replace(node=self.build.pointwise(aten.mul.Tensor, piece.node, scale))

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

    def _matrices(
        self, piece: _Piece, stack: list[Indices], rows: Indices, columns: Indices
    ) -> Node:
        """View a piece as matrices. If that takes a copy, it is made in the longer runs."""
        strides = dict(zip(piece.indices, meta_of(piece.node).stride, strict=True))

        def run(group: Indices) -> float:
            return in_example(group[-1].size) if group and strides[group[-1]] == 1 else 0

        if run(rows) <= run(columns):
            return self._grouped(piece, *stack, rows, columns)
        transposed = self._grouped(piece, *stack, columns, rows)
        return self.build.permute(transposed, (0, 2, 1) if stack else (1, 0))

    def _aligned(self, piece: _Piece, order: Indices) -> Node:
        return self._grouped(piece, *(_among([index], piece.indices) for index in order))

    # Dense factors

    def _contract(self, pieces: list[_Piece], wanted: Indices) -> tuple[_Piece, tuple[Node, ...]]:
        """Return the product of the pieces, and its `Evidence.partials`."""

        def needed_after(*done: int) -> set[Index]:
            return set(wanted).union(*(p.indices for i, p in enumerate(pieces) if i not in done))

        def cost(pair: tuple[int, int]) -> float:
            x, y = (pieces[i].indices for i in pair)
            result = extent(needed_after(*pair).intersection(x + y))
            read = in_example(extent(x)) + in_example(extent(y))
            return kernel_cost(read, result, extent({*x, *y}))

        pieces = [self._sum(piece, needed_after(i)) for i, piece in enumerate(pieces)]
        partials: list[Node] = []
        while len(pieces) > 1:
            i, j = min(itertools.combinations(range(len(pieces)), 2), key=cost)
            if pieces[i].is_partial or pieces[j].is_partial:
                partials += pieces[i].node, pieces[j].node
            product = self._multiply(pieces[i], pieces[j], needed_after(i, j), wanted)
            pieces[i] = product._replace(is_partial=True)
            del pieces[j]
        return pieces[0], (*partials,)

    def _sum(self, piece: _Piece, needed: set[Index]) -> _Piece:
        dims = tuple(dim for dim, index in enumerate(piece.indices) if index not in needed)
        if not dims:
            return piece
        kept = _among(piece.indices, needed)
        total = self.build.call([i.size for i in kept], aten.sum.dim_IntList, piece.node, dims)
        return piece._replace(node=total, indices=kept)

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
            self._matrices(x, stack, rows, inner),
            self._matrices(y, stack, inner, columns),
        )
        return self._piece(result, batch + rows + columns)

    # Selectors

    def _select(
        self, pieces: list[_Piece], selectors: list[Factor], wanted: set[Index]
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
            # Those with the most rows come first, since they may be the weights of the others.
            takers = [piece for piece in pieces if _among(piece.indices, owned)]
            for piece in sorted(takers, key=lambda p: -extent(_among(p.indices, owned))):
                rows = _among(piece.indices, owned)
                pieces.remove(piece)
                later = {i for other in selectors for i in other.indices + other.rows} | wanted
                if weights := self._weights_for(piece, selector, rows, pieces, later):
                    pieces.remove(weights)
                    pieces.append(self._gather_and_sum(piece, weights, selector, rows))
                else:
                    pieces.append(self._gather(piece, selector, rows))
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
        if piece.indices[: len(rows)] == rows:
            table, numbers = self._grouped(piece, rows, rest), self._numbers(selector, rows)
            shape = [extent(selector.indices), extent(rest)]
        else:  # Single elements are picked, since to bring the rows together would copy them all.
            table = self._grouped(piece, piece.indices)
            numbers = self._places(selector, piece.indices, rest)
            shape = [meta_of(numbers).numel]
        picked = self.build.call(shape, aten.index_select.default, table, 0, numbers)
        return self._piece(picked, selector.indices + rest)._replace(is_partial=piece.is_partial)

    def _places(self, selector: Factor, order: Indices, free: Indices) -> Node:
        """Compute the numbers that `order` spells, for each position and each value of `free`."""
        apply, dims, parts = self.build.pointwise, selector.indices + free, []
        for i, index in enumerate(order):
            if index in free:
                digit = _Piece(self.build.count(index.size, selector.node), (index,))
            else:
                digit = self._piece(self._numbers(selector, [index]), selector.indices)
            parts.append(apply(aten.mul.Tensor, self._aligned(digit, dims), extent(order[i + 1 :])))
        places = functools.reduce(functools.partial(apply, aten.add.Tensor), parts)
        return self.build.reshape(places, [extent(dims)])

    def _weights_for(
        self,
        piece: _Piece,
        selector: Factor,
        rows: Indices,
        others: list[_Piece],
        later: set[Index],
    ) -> _Piece | None:
        """Find a piece that weighs, for each position, some parts of a row that are then summed.

        That is the mixed term of a tied embedding. Its rows, which are whole samples, would be
        repeated for each token.
        """
        repeats = extent(rows) < extent(selector.indices)
        if not repeats or any(meta_of(p.node).requires_grad for p in (piece, *others)):
            return None  # The kernel has no second derivative.
        for weights in others:
            inner = _without(weights.indices, selector.indices)
            taken = later.union(*(p.indices for p in others if p is not weights))
            fits = weights.indices == selector.indices + inner and {*inner} < {*piece.indices}
            if inner and fits and taken.isdisjoint(inner):
                return weights
        return None

    def _gather_and_sum(
        self, piece: _Piece, weights: _Piece, selector: Factor, rows: Indices
    ) -> _Piece:
        build, inner = self.build, _without(weights.indices, selector.indices)
        rest, count = _without(piece.indices, rows + inner), extent(selector.indices)
        table = self._grouped(piece, rows + inner, rest)
        starts = build.pointwise(aten.mul.Tensor, build.count(count, selector.node), extent(inner))
        args = table, self._places(selector, rows + inner, inner), starts, False, 0, False
        like = contiguous(meta_of(table)._replace(shape=(count, extent(rest))))
        sums = build.first(
            like, aten._embedding_bag.default, *args, self._grouped(weights, weights.indices)
        )
        return self._piece(sums, selector.indices + rest)._replace(is_partial=True)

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
