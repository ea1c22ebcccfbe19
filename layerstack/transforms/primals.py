"""The parts of the built-in derivatives that a user's transform may want too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.subclasses import looks_of, with_look
from layerstack.errors import TransformError
from layerstack.interpreters.autodiff.tracked import autograd_state
from layerstack.transforms import trees
from layerstack.transforms.arguments import Argnums, Function, flatten_primals, of_chosen
from layerstack.transforms.custom_layer import Paired
from layerstack.transforms.forward import flatten_tangents, pushing
from layerstack.transforms.jacobians import check_real
from layerstack.transforms.reverse import RecordedForward, check_outputs


class Primals:
    """The arguments that the transform `who` differentiates. Unfit ones raise the usual errors."""

    def __init__(self, who: str, arguments: tuple[Any, ...], may_be_complex: bool = False) -> None:
        self._who = who
        self.tensors, self._structure = flatten_primals(
            who, arguments, TransformError, TransformError
        )
        self._looks = looks_of(trees.flatten(arguments)[0])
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
        leaves = list(leaves)
        for i, (look, leaf) in enumerate(zip(self._looks, leaves, strict=False)):
            if isinstance(leaf, Paired):  # Its wrapper takes the subclass from the value.
                leaves[i] = Paired(with_look(look, leaf.value), leaf.payload)
        return trees.unflatten(self._structure, leaves)

    def derivative(self, leaves: Iterable[Any]) -> Any:
        """Like `rebuild`, for derivatives, which do not take an argument's Python subclass."""
        return trees.unflatten(trees.without_looks(self._structure), leaves)

    def flatten_like(self, name: str, vectors: Any) -> list[Tensor]:
        """List copies of the tensors in `vectors`, which must mirror the arguments."""
        return flatten_tangents(self._who, vectors, self._structure, self.tensors, False, name)


class Linearization:
    """One run of `func(*tensors)`, whose real Jacobian can then be applied from either side.

    The vectors are lists, with a tensor for each input or for each tensor of `output`.
    """

    def __init__(
        self, who: str, func: Function, tensors: Sequence[Tensor], has_aux: bool = False
    ) -> None:
        recorded = self._recorded = RecordedForward(who, func, tuple(tensors), has_aux)
        check_outputs(who, recorded)
        check_real(who, "output", [y for y in recorded.outputs if isinstance(y, Tensor)])
        recorded.watch_for_writes()
        self.output, self.aux = recorded.output, recorded.aux
        # If so, `pull` need not be linear, and `push` does not follow from it.
        self.has_hooks = autograd_state(recorded.token).has_hooks

    def derivative(self, leaves: Iterable[Any]) -> Any:
        """Return `output` with one of `leaves` for each tensor, without its Python subclass."""
        given = iter(leaves)
        leaves = [next(given) if isinstance(y, Tensor) else y for y in self._recorded.outputs]
        return trees.unflatten(trees.without_looks(self._recorded.output_structure), leaves)

    def pull(self, cotangents: Sequence[Tensor]) -> list[Tensor]:
        return self._recorded.pull_tensors(cotangents, True, torch.is_grad_enabled())

    def push(self, tangents: Sequence[Tensor]) -> list[Tensor]:
        """Each call transposes `pull` again, so map one call over many tangents."""
        return [t for t in pushing(self._recorded)(tangents) if t is not None]
