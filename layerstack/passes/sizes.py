"""Symbolic sizes that a pass can compute with and compare, without adding a guard.

NOTE [Sizes]
Torch's `SymInt` records an assumption whenever it is compared, cannot be hashed, and is slow. So
while the passes run, a `Size` stands wherever they expect an int. It is a number times powers of
*atoms*, which are the expressions that are no products, such as `n`, `n - 1` and `n // 2`.

- Arithmetic is exact, or raises `UnknownSize`.
- `==` is true only if it holds at every size.
- `<` and `>` go by the example, with each atom taken as at least 2. So a symbolic dim counts as a
  long one, and what a pass writes for it must also be right when it turns out to be 0 or 1. Order
  serves only for that, to estimate costs, and to sort one tensor's strides.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from torch.fx import Graph, Node

from layerstack import private
from layerstack.core.ops import leaves_in, map_leaves
from layerstack.core.shape_dtype import SYMBOLIC, TensorMeta
from layerstack.graphs.graph import is_tensor, meta_of
from layerstack.graphs.guards import shape_of

# What a size that only values decide is taken to be, for costs.
_GUESS = 32


class UnknownSize(Exception):
    """A pass needs the value of a symbolic size."""


@dataclass(eq=False, frozen=True)
class _Atom:
    place: int
    value: Any
    example: float
    is_positive: bool


_Powers = frozenset[tuple[_Atom, int]]


@functools.total_ordering
class Size:
    """Equal sizes are one object, which `_Table` makes."""

    def __init__(self, table: _Table, number: float, powers: _Powers) -> None:
        self.table, self.number, self.powers = table, number, powers
        self._products: dict[object, Any] = {}
        self.example = number * math.prod(atom.example**n for atom, n in powers)

    @functools.cached_property
    def value(self) -> Any:
        """The same number as torch's."""
        return self.at(operator.attrgetter("value"))

    def at(self, value_of: Callable[[_Atom], Any]) -> Any:
        powers = sorted(self.powers, key=lambda pair: pair[0].place)
        # A lone atom is not multiplied by 1, since it may be a condition.
        factors = [] if repr(self.number) == "1" else [self.number]
        factors += [value_of(a) for a, n in powers for _ in range(n)]
        above = functools.reduce(operator.mul, factors or [1])
        below = [value_of(a) for a, n in powers for _ in range(-n)]
        return above / math.prod(below) if below else above

    def __repr__(self) -> str:
        return self._spelling

    @functools.cached_property
    def _spelling(self) -> str:
        return "*".join([repr(self.number), *sorted(f"n{a.place}^{n}" for a, n in self.powers)])

    def __mul__(self, other: Any) -> Any:
        if (key := (other, type(other))) not in self._products:  # This is by far the most common.
            self._products[key] = _product(self.table, self, other)
        return self._products[key]

    def __truediv__(self, other: Any) -> Any:
        return self.table.apply(_quotient, self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return self.table.apply(_quotient, other, self)

    def __floordiv__(self, other: Any) -> Any:
        return self.table.apply(_floor_quotient, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self.table.apply(_floor_quotient, other, self)

    def __add__(self, other: Any) -> Any:
        return self.table.apply(_sum, self, other)

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __lt__(self, other: Any) -> bool:
        return self.example < in_example(other)

    def _needs_value(self, *others: Any) -> NoReturn:
        raise UnknownSize

    __rmul__, __radd__ = __mul__, __add__
    __index__ = __float__ = __mod__ = __rmod__ = _needs_value


ANY_SYMBOLIC: Any = Size, *SYMBOLIC
_PLAIN = frozenset((int, bool, Node))


def in_example(size: Any) -> float:
    """Return what a size is for the example's inputs. Only a cost may depend on that."""
    found: float = size.example if isinstance(size, Size) else size
    return found


def divides(small: Any, large: Any) -> bool:
    """Whether one size is a factor of another, whatever the inputs' sizes are."""
    (a, below), (b, above) = _parts(small), _parts(large)
    return not b % a and all(dict(above).get(atom, 0) >= n for atom, n in below)


def is_positive(size: Any) -> bool:
    """Whether a number is above zero, whatever the inputs' sizes are."""
    number, powers = _parts(size)
    return number > 0 and all(atom.is_positive for atom, _ in powers)


def is_static(value: Any) -> bool:
    """Whether a `TensorMeta`, or an argument of a call, holds no symbolic number."""
    if isinstance(value, tuple | list):
        return all(type(item) in _PLAIN or is_static(item) for item in value)
    return not isinstance(value, ANY_SYMBOLIC)


def has_static_arguments(node: Node) -> bool:
    return is_static(node.args) and (not node.kwargs or is_static([*node.kwargs.values()]))


def atoms_in(value: Any) -> dict[Size, None]:
    """List the atoms of the sizes among some arguments, each as a size of its own."""
    sizes = leaves_in(Size, value)
    return {size.table.alone(atom): None for size in sizes for atom, _ in size.powers}


def with_values(value: Any, atoms: Mapping[Size, Any]) -> Any:
    """Work out the sizes among some arguments, given the value of each of `atoms_in` them."""
    return map_leaves(Size, lambda size: size.at(lambda a: atoms[size.table.alone(a)]), value)


def _parts(size: Any) -> tuple[float, _Powers]:
    return (size.number, size.powers) if isinstance(size, Size) else (size, frozenset())


def _product(table: _Table, x: Any, y: Any) -> Any:
    return table.combined(_parts(x)[0] * _parts(y)[0], x, y, 1)


def _quotient(table: _Table, x: Any, y: Any) -> Any:
    if not all(atom.is_positive for atom, _ in _parts(y)[1]):  # Python cannot divide by zero.
        raise UnknownSize
    return table.combined(_parts(x)[0] / _parts(y)[0], x, y, -1)


def _floor_quotient(table: _Table, x: Any, y: Any) -> Any:
    if divides(y, x):
        return table.combined(_parts(x)[0] // _parts(y)[0], x, y, -1)
    if not is_positive(y):
        raise UnknownSize
    return table.through_torch(operator.floordiv, x, y)


def _sum(table: _Table, x: Size, y: Any) -> Any:
    number, powers = _parts(y)
    if not number or powers == x.powers:
        return table.combined(x.number + number, x, 1, 1)
    return table.through_torch(operator.add, x, y)


def _to_torch(value: Any) -> Any:
    return map_leaves(Size, operator.attrgetter("value"), value)


class _Table:
    """The sizes of one graph, and the sums and products of them that have been worked out."""

    def __init__(self) -> None:
        self._atoms: dict[object, _Atom] = {}
        self._sizes: dict[object, Size] = {}
        self._known: dict[object, Any] = {}

    def apply(self, fn: Callable[[_Table, Any, Any], Any], x: Any, y: Any) -> Any:
        key = fn, x, y, type(x), type(y)
        if key not in self._known:
            self._known[key] = fn(self, x, y)
        return self._known[key]

    def combined(self, number: float, x: Any, y: Any, sign: int) -> Any:
        """Return `number` times the atoms of `x`, multiplied or divided by those of `y`."""
        counts = Counter(dict(_parts(x)[1]))
        counts.update({atom: sign * n for atom, n in _parts(y)[1]})
        return self._size(number, frozenset((atom, n) for atom, n in counts.items() if n))

    def through_torch(self, fn: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
        return self.from_torch(fn(*_to_torch((x, y))))

    def from_torch(self, value: Any, is_stride: bool = False) -> Any:
        if type(value) is int or not isinstance(value, SYMBOLIC):
            return value
        key = private.expression_of(value), type(value), is_stride
        if (size := self._known.get(key)) is None:
            number, factors = private.as_product(value, is_stride)
            size = math.prod((self._atom(x) for x, n in factors for _ in range(n)), start=number)
            self._known[key] = size
        return size

    def describe(self, tensor: TensorMeta) -> TensorMeta:
        # Most tensors share their sizes with many others, and hashing an expression is slow.
        sizes = (*tensor.shape, *tensor.stride, tensor.offset)
        key = *[n if type(n) is int else private.identity_of(n) for n in sizes], tensor[3:]
        if key not in self._known:
            shape = tuple(map(self.from_torch, tensor.shape))
            stride = tuple(self.from_torch(step, is_stride=True) for step in tensor.stride)
            self._known[key] = TensorMeta(
                shape, stride, self.from_torch(tensor.offset), *tensor[3:]
            )
        found: TensorMeta = self._known[key]
        return found

    def _atom(self, value: Any) -> Any:
        key = private.expression_of(value), type(value)
        if key not in self._atoms:
            example = max(2, private.example_of(value, _GUESS))
            self._atoms[key] = _Atom(
                len(self._atoms), value, example, private.is_always_positive(value)
            )
        return self.alone(self._atoms[key])

    def alone(self, atom: _Atom) -> Any:
        return self._size(1, frozenset([(atom, 1)]))

    def _size(self, number: float, powers: _Powers) -> Any:
        if not (number and powers):
            return number
        key = number, type(number), powers
        return self._sizes.get(key) or self._sizes.setdefault(key, Size(self, number, powers))


@contextlib.contextmanager
def comparable_sizes(graph: Graph) -> Iterator[None]:
    """Put a `Size` for each symbolic number of a graph while the block runs.

    An argument that is the node of such a number comes back as that number.
    """
    inputs = filter(is_tensor, graph.find_nodes(op="placeholder"))
    # A size that comes from data is a number of the graph, or is measured by a guard.
    has_data_sizes = any("number" in n.meta or n.target is shape_of for n in graph.nodes)
    if not has_data_sizes and all(is_static(meta_of(x)[:3]) for x in inputs):
        yield
        return
    table = _Table()
    for node in graph.nodes:
        if "number" in node.meta:
            for user in [user for user in node.users if user.op != "output"]:
                user.args, user.kwargs = map_leaves(Node, _number, (user.args, user.kwargs))
        if "tensor" in node.meta:
            node.meta["tensor"] = table.describe(meta_of(node))
        if not has_static_arguments(node):
            _map_arguments(node, lambda values: map_leaves(SYMBOLIC, table.from_torch, values))
    yield
    restored = functools.cache(lambda tensor: TensorMeta(*_to_torch(tensor)))
    for node in graph.nodes:
        if "tensor" in node.meta:
            node.meta["tensor"] = restored(node.meta["tensor"])
        if not has_static_arguments(node):
            _map_arguments(node, _to_torch)


def _number(node: Node) -> Any:
    return node.meta.get("number", node)


def _map_arguments(node: Node, change: Callable[[Any], Any]) -> None:
    node.args = change(node.args)
    if node.kwargs:
        node.kwargs = change(node.kwargs)
