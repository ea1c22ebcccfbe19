"""Grouping the columns or rows of a sparse matrix, so that one product gives a whole group.

A pattern is a pair of tensors, `rows` and `columns`. Sets of colours are the bits of an int, so
each colouring takes a few passes over the nonzeros.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Colours greedily in the given order, or returns None if it needs more colours than the limit.
Greedy = Callable[[list[int], int], list[int] | None]


class Plan(NamedTuple):
    """The products that give a matrix, and where each nonzero lies in them."""

    # The colour of each column and of each row, from 0. One that no product needs has -1.
    column_colours: Tensor
    row_colours: Tensor
    # Positions in the products for the column colours, flattened, followed by those for the rows.
    places: Tensor


def count_of(colours: Tensor) -> int:
    return int(colours.max()) + 1 if len(colours) else 0


def _lists(keys: Tensor, members: Tensor, count: int) -> list[list[int]]:
    """List the members that each of `count` keys has."""
    flat = members[keys.argsort(stable=True)].tolist()
    ends = [0, *keys.bincount(minlength=count).cumsum(0).tolist()]
    return [flat[start:end] for start, end in itertools.pairwise(ends)]


def _first_free(taken: int) -> int:
    return (~taken & (taken + 1)).bit_length() - 1


def _fewest(colour_in: Greedy, lists: list[list[int]], again: int = 0) -> Tensor:
    """Colour those that have members in several orders, and keep the best outcome.

    Taking the longest first suits most patterns, and their own order suits a grid. Going through
    them `again`, colour by colour, can only merge the colours of columns.
    """
    given = [i for i, members in enumerate(lists) if members]
    best = colour_in(sorted(given, key=lambda i: -len(lists[i])), len(lists))
    assert best is not None
    best = colour_in(given, max(best, default=0)) or best
    for _ in range(again):
        order = sorted(given, key=best.__getitem__, reverse=True)
        best = colour_in(order, len(lists)) or best
    return torch.tensor(best, dtype=torch.int64)


def _colour_columns(rows: Tensor, columns: Tensor, height: int, width: int) -> Tensor:
    """Give columns that share a row different colours."""
    rows_of = _lists(columns, rows, width)

    def colour_in(order: list[int], limit: int) -> list[int] | None:
        colours, in_row = [-1] * width, [0] * height
        for column in order:
            taken = 0
            for row in rows_of[column]:
                taken |= in_row[row]
            colours[column] = colour = _first_free(taken)
            if colour >= limit:
                return None
            for row in rows_of[column]:
                in_row[row] |= 1 << colour
        return colours

    return _fewest(colour_in, rows_of, again=3)


def plan(rows: Tensor, columns: Tensor, height: int, width: int) -> Plan:
    """Take the whole matrix by columns or by rows, or else just its fullest rows by rows."""
    lengths = rows.bincount(minlength=height + 1)
    longest = lengths.sort(descending=True).values
    # A row needs as many column colours as it has nonzeros, and a column as many row colours.
    # Both kinds of product at once cost more than one, and so must save half.
    split = int((torch.arange(height + 1) + longest).argmin())
    none = torch.zeros_like(rows, dtype=torch.bool)
    choices = [
        (int(longest[0]), 1, none),
        (int(columns.bincount(minlength=1).max()), 1, ~none),
        (2 * (split + int(longest[split])), 2, lengths[rows] > longest[split]),
    ]
    best, least = None, 0
    for bound, weight, by_row in sorted(choices, key=lambda choice: choice[0]):
        if best is None or bound < least:
            of_columns = _colour_columns(rows[~by_row], columns[~by_row], height, width)
            of_rows = _colour_columns(columns[by_row], rows[by_row], width, height)
            cost = weight * (count_of(of_columns) + count_of(of_rows))
            if best is None or cost < least:
                in_rows = count_of(of_columns) * height + of_rows[rows] * width + columns
                places = torch.where(by_row, in_rows, of_columns[columns] * height + rows)
                best, least = Plan(of_columns, of_rows, places), cost
    assert best is not None
    return best


def symmetric_plan(rows: Tensor, columns: Tensor, size: int) -> Plan:
    """Read each pair of mirrored nonzeros once, in the product for the lower of their two colours.

    So among the neighbours of a row, only the colours below its own have to be different.
    """
    neighbours = _lists(rows, columns, size)

    def colour_in(order: list[int], limit: int) -> list[int] | None:
        colours, around = [-1] * size, [0] * size
        for row in order:
            taken = 0
            for other in neighbours[row]:
                if (colour := colours[other]) < 0:
                    taken |= around[other]
                else:
                    taken |= (1 << colour) | (around[other] & ((1 << colour) - 1))
            colours[row] = colour = _first_free(taken)
            if colour >= limit:
                return None
            for other in neighbours[row]:
                around[other] |= 1 << colour
        return colours

    found = _fewest(colour_in, neighbours)
    places = torch.minimum(found[rows] * size + columns, found[columns] * size + rows)
    return Plan(torch.full_like(found, -1), found, places)
