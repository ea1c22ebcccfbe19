"""What the graph alone tells of the values in a tensor of indices."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from layerstack.graphs.graph import alias_source, is_tensor, meta_of, op_in, operands, written_by

aten = torch.ops.aten
# An index that takes more steps to work out is simply checked.
_MAX_STEPS = 12
# The last result of each is a position along `dim`.
_RANKINGS = (
    *("argmax", "argmin", "max", "min", "sort", "topk", "kthvalue"),
    *("median", "nanmedian", "mode", "cummax", "cummin"),
)
# For each pooling, the number of dims that its second result counts through.
_POOLINGS = {
    name.format(rank): rank
    for name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d")
    for rank in (2, 3)
}
# For each LU factorisation, which of its results holds the pivots.
_PIVOTS = {"linalg_lu_factor_ex": 1, "_linalg_solve_ex": 2, "_linalg_det": 2, "_linalg_slogdet": 3}
# Each element of their result is an element of their first operand.
_MOVES = ("clone", "_to_copy", "_unsafe_view", "repeat", "flip", "gather", "index", "index_select")


class Range(NamedTuple):
    """The numbers from `low` to `high`, both included, and `extra`, such as an ignored label."""

    low: Any
    high: Any
    extra: int | None = None

    @property
    def is_static(self) -> bool:
        """Whether no end is a symbolic size, which a comparison would fix."""
        return isinstance(self.low, int) and isinstance(self.high, int)

    def covers(self, other: Range) -> bool:
        if not other.is_static:
            return False
        has_extra = other.extra in (None, self.extra) or self.low <= other.extra <= self.high
        return bool(has_extra and self.low <= other.low and other.high <= self.high)


class Ranges:
    """Bounds the values that tensors have when the graph reaches `reader`.

    `demanded(call, tensor)` is the range outside which that call would have raised, if any.
    """

    def __init__(self, reader: Node, demanded: Callable[[Node, Node], Range | None]) -> None:
        self._reader, self._demanded = reader, demanded

    def of(self, value: Any, steps: int = _MAX_STEPS) -> Range | None:
        if not isinstance(value, Node):
            return Range(value, value) if isinstance(value, int) else None
        if not steps or not is_tensor(value) or self._was_written(value):
            return None
        if (found := self._by_origin(value, steps - 1)) is not None:
            return found if _fits(found, meta_of(value).dtype) else None
        earlier = (self._demanded(user, value) for user in value.users if user < self._reader)
        return next(filter(None, earlier), None)

    def _was_written(self, node: Node) -> bool:
        while (source := alias_source(node)) is not None:
            node = source
        # Any two inputs may overlap.
        roots = node.graph.find_nodes(op="placeholder") if node.op == "placeholder" else [node]
        return any(
            user < self._reader and view in written_by(user)
            for root in roots
            if is_tensor(root) and meta_of(root).dtype is meta_of(node).dtype
            for view in _views_of(root)
            for user in view.users
        )

    def _by_origin(self, node: Node, steps: int) -> Range | None:
        tensor = meta_of(node)
        if tensor.is_differentiable:
            return None
        if node.op == "get_attr":
            constant = node.meta["constant"]
            return Range(int(constant.min()), int(constant.max())) if tensor.numel else None
        call, place = (node.args[0], node.args[1]) if node.target is operator.getitem else (node, 0)
        op = op_in(call) if isinstance(call, Node) else None
        if op is None or not op.is_builtin or op.writes:
            return None
        assert isinstance(call, Node)
        name, named = op.name, operands(call)
        if name in _RANKINGS and place == op.returns - 1 and "dim" in named:
            shape, dim = meta_of(named["self"]).shape or (1,), named["dim"]
            return Range(0, (math.prod(shape) if dim is None else shape[dim]) - 1)
        if name in _POOLINGS and place == 1:
            return Range(0, math.prod(meta_of(named["self"]).shape[-_POOLINGS[name] :]) - 1)
        if place == _PIVOTS.get(name):
            return Range(1, meta_of(named["A"]).shape[-2])
        if name == "arange":
            return _of_sequence(named.get("start", 0), named.get("step", 1), tensor.numel)
        if name in ("randint", "randperm"):
            high = named.get("high", named.get("n"))
            return _of_sequence(named.get("low", 0), 1, high - named.get("low", 0))
        if name in _MOVES or (op.is_view and _keeps_elements(call)):
            return self.of(call.args[0], steps)
        if name in ("add", "sub", "mul") and named.get("alpha", 1) == 1:
            return _combined(name, self.of(named["self"], steps), self.of(named["other"], steps))
        if name == "clamp" and all(isinstance(named[end], int) for end in ("min", "max")):
            return Range(min(named["min"], named["max"]), named["max"])
        if name == "remainder" and isinstance(named["other"], int) and named["other"] > 0:
            return Range(0, named["other"] - 1)
        return None


def _views_of(node: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        yield (view := pending.pop())
        for user in view.users:
            parts = (part for part in user.users if part.target is operator.getitem)
            pending += [each for each in (user, *parts) if alias_source(each) is view]


def _keeps_elements(view: Node) -> bool:
    """Whether a view shows only elements of its operand, and as the numbers that they are."""
    return view.target not in (aten.view.dtype, aten.as_strided.default)


def _fits(found: Range, dtype: torch.dtype) -> bool:
    """Whether no value wraps around in a narrow type."""
    if dtype is torch.bool:
        return False
    return Range(torch.iinfo(dtype).min, torch.iinfo(dtype).max).covers(found)


def _of_sequence(start: Any, step: Any, count: int) -> Range | None:
    if not all(isinstance(number, int) for number in (start, step, count)):
        return None
    return Range(*sorted((start, start + step * (count - 1))))


def _combined(name: str, x: Range | None, y: Range | None) -> Range | None:
    if x is None or y is None or (x.extra, y.extra) != (None, None):
        return None
    if not (x.is_static and y.is_static):
        return None
    corners = [getattr(operator, name)(a, b) for a in x[:2] for b in y[:2]]
    return Range(min(corners), max(corners))
