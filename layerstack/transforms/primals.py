"""`Primals`: the checks of arguments that the built-in derivatives make, for a user's transform."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from layerstack.errors import TransformError
from layerstack.transforms import trees
from layerstack.transforms.arguments import Argnums, Function, flatten_primals, of_chosen
from layerstack.transforms.forward import flatten_tangents
from layerstack.transforms.jacobians import check_real


class Primals:
    """The arguments that the transform `who` differentiates. Unfit ones raise the usual errors."""

    def __init__(self, who: str, arguments: tuple[Any, ...], may_be_complex: bool = False) -> None:
        self._who = who
        self.tensors, self._structure = flatten_primals(
            who, arguments, TransformError, TransformError
        )
        if not may_be_complex:
            check_real(who, "input", self.tensors)

    @staticmethod
    def chosen(
        who: str, func: Function, argnums: Argnums, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Function, Primals]:
        """Return `func` as a function of the arguments that `argnums` names, and those."""
        restricted, arguments = of_chosen(who, func, argnums, args, kwargs)
        return restricted, Primals(who, arguments)

    def rebuild(self, leaves: Iterable[Any]) -> Any:
        """Return the tuple of arguments, with one of `leaves` in the place of each tensor."""
        return trees.unflatten(self._structure, leaves)

    def flatten_like(self, name: str, vectors: Any) -> list[Tensor]:
        """List copies of the tensors in `vectors`, which must mirror the arguments."""
        return flatten_tangents(self._who, vectors, self._structure, self.tensors, False, name)
