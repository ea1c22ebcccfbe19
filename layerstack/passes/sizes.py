"""Symbolic sizes that a pass can compute with and compare, without adding a guard.

Torch's `SymInt` records an assumption whenever it is compared, and cannot be hashed. So while the
passes run, a `Size` stands wherever they expect an int. It is a number times powers of the inputs'
dynamic sizes, each of which torch takes to be at least 2.

- Arithmetic is exact, or raises `UnknownSize`.
- `==` is true only if it holds at every size.
- `<` and `>` go by the example. They serve to estimate costs and to order one tensor's strides.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch.fx import Graph

from layerstack import private
from layerstack.core.ops import leaves_in, map_leaves
from layerstack.graphs.graph import SYMBOLIC, TensorMeta


class UnknownSize(Exception):
    """A result is no product of sizes, or a pass needs the value of one."""


@dataclass(frozen=True)
class _Symbol:
    name: object
    example: int = field(compare=False)
    value: torch.SymInt = field(compare=False)


@functools.total_ordering
@dataclass(frozen=True)
class Size:
    number: float
    powers: frozenset[tuple[_Symbol, int]]

    def __mul__(self, other: Any) -> Any:
        return _product(self.number * _parts(other)[0], self, other, 1)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return _product(self.number / _parts(other)[0], self, other, -1)

    def __rtruediv__(self, other: Any) -> Any:
        return _product(other / self.number, other, self, -1)

    def __divmod__(self, other: Any) -> tuple[Any, int]:
        return _exact_quotient(self, other), 0

    def __rdivmod__(self, other: Any) -> tuple[Any, int]:
        return _exact_quotient(other, self), 0

    def __floordiv__(self, other: Any) -> Any:
        return _exact_quotient(self, other)

    def __mod__(self, other: Any) -> Any:
        return divmod(self, other)[1]

    def __add__(self, other: Any) -> Any:
        number, powers = _parts(other)
        if number and powers != self.powers:
            raise UnknownSize
        return _product(self.number + number, self, 1, 1)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __lt__(self, other: Any) -> bool:
        return in_example(self) < in_example(other)

    def _needs_value(self, *others: Any) -> NoReturn:
        raise UnknownSize

    __index__ = __float__ = __rfloordiv__ = __rmod__ = __rsub__ = _needs_value


def in_example(size: Any) -> float:
    """Return what a size is for the example's inputs. Only a cost may depend on that."""
    number, powers = _parts(size)
    return number * math.prod(symbol.example**n for symbol, n in powers) if powers else number


def divides(small: Any, large: Any) -> bool:
    """Whether one size is a factor of another, whatever the inputs' sizes are."""
    (a, below), (b, above) = _parts(small), _parts(large)
    return not b % a and all(dict(above).get(symbol, 0) >= n for symbol, n in below)


def _parts(size: Any) -> tuple[float, frozenset[tuple[_Symbol, int]]]:
    return (size.number, size.powers) if isinstance(size, Size) else (size, frozenset())


def _product(number: float, x: Any, y: Any, sign: int) -> Any:
    """Return `number` times the symbols of `x`, multiplied or divided by those of `y`."""
    counts = Counter(dict(_parts(x)[1]))
    counts.update({symbol: sign * n for symbol, n in _parts(y)[1]})
    powers = frozenset((symbol, n) for symbol, n in counts.items() if n)
    return Size(number, powers) if number and powers else number


def _exact_quotient(large: Any, small: Any) -> Any:
    if not divides(small, large):
        raise UnknownSize
    return _product(_parts(large)[0] // _parts(small)[0], large, small, -1)


def _from_torch(symbolic: Any) -> Any:
    if (found := private.as_product(symbolic)) is None:
        return symbolic
    number, factors = found
    powers = frozenset((_Symbol(private.expression_of(s), at, s), n) for s, at, n in factors)
    return Size(number, powers) if powers else number


def _to_torch(size: Size) -> Any:
    powers = sorted(size.powers, key=lambda pair: str(pair[0].name))
    above = math.prod([s.value for s, n in powers for _ in range(n)], start=size.number)
    below = [s.value for s, n in powers for _ in range(-n)]
    return above / math.prod(below) if below else above


@contextlib.contextmanager
def comparable_sizes(graph: Graph) -> Iterator[None]:
    """Put a `Size` for each symbolic size of a graph while the block runs.

    A call with a size that is no such product, like `n - 1`, loses its `TensorMeta` for that time.
    The passes leave it alone, as they do a sparse tensor, and also the calls that take it.
    """
    before = {node: node.meta["tensor"] for node in graph.nodes if "tensor" in node.meta}
    for node in graph.nodes:
        values = map_leaves(SYMBOLIC, _from_torch, (node.args, node.kwargs, before.get(node)))
        if any(True for _ in leaves_in(SYMBOLIC, values)):
            node.meta.pop("tensor", None)
        elif node in before:
            node.args, node.kwargs = values[:2]
            node.meta["tensor"] = TensorMeta(*values[2])
    yield
    for node in graph.nodes:
        meta = node.meta.get("tensor", before.get(node))
        values = map_leaves(Size, _to_torch, (node.args, node.kwargs, meta))
        node.args, node.kwargs = values[:2]
        if meta is not None:
            node.meta["tensor"] = TensorMeta(*values[2])
