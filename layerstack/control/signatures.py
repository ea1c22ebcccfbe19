"""What the functions of a construct must agree on: a structure, and each leaf's shape and dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from layerstack.core.shape_dtype import ShapeDtype
from layerstack.core.spelling import describe
from layerstack.errors import TransformError
from layerstack.transforms import trees

Leaves = list[Any]
# A branch or a body, as a function of flat leaves.
Flat = Callable[..., Leaves]
_NUMBERS = (bool, int, float, complex)


class Form:
    """Flattens values that must be interchangeable. The first one sets the form of the others."""

    def __init__(self, who: str, name: str, remedy: str) -> None:
        self._who, self._name, self._remedy = who, name, remedy
        self._first: tuple[Sequence[Any], trees.Structure] | None = None

    def flatten(self, tree: Any) -> Leaves:
        if self._first is None:
            leaves, structure = trees.flatten(tree)
            self._first = [_without_values(leaf) for leaf in leaves], structure
            return leaves
        firsts, structure = self._first
        try:
            leaves = trees.leaves_like(structure, tree)
        except trees.Mismatch as mismatch:
            raise self._error("", f"In it, {mismatch}.") from None
        for i, (leaf, first) in enumerate(zip(leaves, firsts, strict=True)):
            if not _fits(_without_values(leaf), first):
                cause = f"It is {describe(first)} at one time, and {describe(leaf)} at another."
                raise self._error(trees.paths(structure)[i], cause)
        return leaves

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        assert self._first is not None
        return trees.unflatten(self._first[1], leaves)

    def _error(self, path: str, cause: str) -> TransformError:
        what = f"{self._who} needs one form for {self._name}{path}."
        return TransformError(what, cause, self._remedy)


def _without_values(leaf: Any) -> Any:
    return ShapeDtype.of(leaf) if isinstance(leaf, Tensor) else leaf


def _fits(left: Any, right: Any) -> bool:
    if isinstance(left, ShapeDtype) and isinstance(right, ShapeDtype):
        return left.shape == right.shape and left.dtype == right.dtype
    # A number turns into a 0-d tensor where lanes come to differ on it.
    if all(isinstance(x, _NUMBERS) or getattr(x, "shape", None) == () for x in (left, right)):
        return True
    return left is right or bool(left == right)
