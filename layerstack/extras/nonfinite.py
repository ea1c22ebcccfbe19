"""`find_nonfinite`: stop at the op that makes the first NaN or infinity.

A forward op is judged as the program called it, and a backward pass one autograd node at a time.
Both often make such values on the way and mask them out again, which is no fault.
"""

from __future__ import annotations

import cmath
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import layerstack
from layerstack.extend import SourceLine, Step, find_lane, lane_dims, watch
from layerstack.extras.leaves import leaves_of

_FINITE, _INFINITE, _NAN = range(3)
_SITE = "layerstack.find_nonfinite"


def find_nonfinite(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return a version of `fn` that raises `NonFiniteError` where a NaN or infinity is made.

    The error names the op, the user's line and the lane. The derivatives of `fn`'s ops are
    checked too, in a backward pass that runs inside it or after it.
    """

    @functools.wraps(fn, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        return watch(fn, _Watcher(), "find_nonfinite")(*args, **kwargs)

    return checked


@dataclass
class _Site:
    """A call in the user's program, which the autograd nodes that it makes remember."""

    op: Any
    line: SourceLine | None
    # For each shape that an operand has in some layer, where vmaps above that one put their lanes.
    lanes: dict[tuple[int, ...], set[tuple[int, ...]]] = field(default_factory=dict)

    def note_lanes(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            dims = lane_dims(tensor)
            for level in _levels(tensor):
                below = lane_dims(level)
                above = tuple(d - sum(b < d for b in below) for d in dims[len(below) :])
                self.lanes.setdefault(tuple(level.shape), set()).add(above)

    def error(self, what: str, kind: int, source: str, lane: tuple[int, ...]) -> Exception:
        value, worst = ("a NaN", "NaN") if kind == _NAN else ("an infinity", "NaN or infinity")
        where = f" in lane {lane[0] if len(lane) == 1 else lane}" if lane else ""
        name = self.op.__name__ if isinstance(self.op, type) else str(self.op)
        name = name.removesuffix(".default")
        error = layerstack.NonFiniteError(
            f"{what}{name} made {value}{where}.",
            f"There is no {worst} in {source}.",
            "Keep the op's operands inside its domain, for instance with clamp. A torch.where "
            "around its result does not protect the gradient.",
            self.line,
        )
        error.op, error.lane = self.op, lane
        return error


class _Watcher:
    def __init__(self) -> None:
        self._site: _Site | None = None

    def __call__(self, step: Step) -> Callable[[Any], None]:
        if step.parent is None:
            inherited = step.node.metadata.get(_SITE) if step.node is not None else None
            self._site = inherited or _Site(step.op, step.line)
        site, operands = self._site, leaves_of(object, (step.args, step.kwargs))
        assert site is not None
        tensors = [x for x in operands if isinstance(x, Tensor)]
        older = {level.grad_fn for tensor in tensors for level in _levels(tensor)}
        # Judged now, since the op may overwrite them.
        parts = _parts_to_check(step)
        before = [_worst(part(operands)) for _, part in parts]

        def after(results: Any) -> None:
            # An op that returns nothing has written its first argument.
            made = leaves_of(Tensor, step.args[:1] if results is None else results)
            for (what, part), given in zip(parts, before, strict=True):
                if found := _find_new(part(made), given):
                    raise site.error(what, found[0], "its operands", found[1])
            if step.parent is None and step.node is None:
                site.note_lanes(tensors + made)
            _check_backward([level.grad_fn for y in made for level in _levels(y)], older, site)

        return after


def _parts_to_check(step: Step) -> list[tuple[str, Callable[[list[Any]], list[Any]]]]:
    name = str(step.op)
    is_view = getattr(step.op, "is_view", False) and not name.startswith("aten.to.")
    if step.node is not None or is_view:  # A cast only may be a view, and can overflow.
        return []
    if name.startswith("aten.") and ("empty" in name or "resize" in name):  # Stale memory.
        return []
    parts: list[tuple[str, Callable[[list[Any]], list[Any]]]] = []
    if step.parent is None:
        parts.append(("", list))
    if step.layer.traits.uses_forward_ad and not _is_nested_in_layer(step):
        parts.append(("The tangent of ", _with_tangents))
    return parts


def _is_nested_in_layer(step: Step) -> bool:
    return step.parent is not None and step.parent.layer is step.layer


def _with_tangents(leaves: list[Any]) -> list[Any]:
    floats = [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point()]
    return leaves + [forward_ad.unpack_dual(x).tangent for x in floats]


def _check_backward(nodes: list[Any], older: set[Any], site: _Site) -> None:
    """Hook the nodes that one op added to any autograd graph."""
    while nodes:
        node = nodes.pop()
        is_leaf = node is None or not node.next_functions
        if not is_leaf and node not in older and _SITE not in node.metadata:
            node.metadata[_SITE] = site
            node.register_hook(functools.partial(_check_node, site))
            nodes += [following for following, _ in node.next_functions]


def _check_node(site: _Site, made: tuple[Any, ...], given: tuple[Any, ...]) -> None:
    worst = _worst(given)
    for gradient in made:
        if found := _find_new([gradient], worst):
            kind, lane = found
            # To this graph, the lanes of a vmap inside the grad are just a dim.
            layouts = site.lanes.get(tuple(gradient.shape), set())
            if len(layouts) == 1 and (dims := next(iter(layouts))):
                index = find_lane(gradient.isnan() if kind == _NAN else gradient.isinf())
                assert index is not None
                lane = (*index[: len(lane)], *(index[len(lane) + dim] for dim in dims))
            raise site.error("The backward of ", kind, "the gradient that it got", lane)


def _find_new(made: Iterable[Any], given: Any) -> tuple[int, tuple[int, ...]] | None:
    """Find the first lane in which the results are worse than the operands, and say how."""
    worst = _worst(made)
    if not isinstance(worst, Tensor):
        return None
    is_new = worst > given
    lane = find_lane(is_new)
    if lane is None:
        return None
    return _NAN if find_lane(is_new & (worst == _NAN)) == lane else _INFINITE, lane


def _worst(leaves: Iterable[Any]) -> Any:
    """Return the gravest kind of value among some tensors and numbers, in each lane."""
    number, kinds = _FINITE, []
    for x in leaves:
        if isinstance(x, float | complex):
            number = max(number, cmath.isnan(x) + (not cmath.isfinite(x)))
        elif isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()) and not x.is_meta:
            x = x.detach() if x.layout is torch.strided else x.detach().to_dense()
            kinds.append(x.isnan().any().int() + (~x.isfinite()).any().int())
    return functools.reduce(torch.maximum, kinds).clamp(min=number) if kinds else number


def _levels(tensor: Tensor) -> Iterator[Tensor]:
    """Yield what a tensor is to each layer, from the top down."""
    yield tensor
    while (below := layerstack.debug_unwrap(tensor, recurse=False)) is not tensor:
        yield (tensor := below)
