"""Reverse mode: `vjp`, `grad` and `grad_and_value`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from layerstack.core.interpreter import Token
from layerstack.core.mimics import UNMIMICKED, has_own_kernels
from layerstack.core.ops import Args, is_differentiable
from layerstack.core.requests import Closure, replayable, request
from layerstack.core.spelling import describe
from layerstack.core.wrapper import unwrapped_result, value_in
from layerstack.errors import ArgumentError, TransformError
from layerstack.interpreters.autodiff.recording import Recording
from layerstack.transforms import trees
from layerstack.transforms.arguments import (
    Argnums,
    Function,
    check_has_tensor,
    flatten_primals,
    flatten_vectors,
    of_chosen,
    split_aux,
)


class RecordedForward(Recording):
    """The `Recording` of a user's function, whose arguments and output are trees."""

    def __init__(
        self, who: str, func: Function, primals: tuple[Any, ...], has_aux: bool, others: Any = ()
    ) -> None:
        self.primals, structure = flatten_primals(
            who, primals, not_tensor=ArgumentError, not_float=TransformError
        )
        self.primal_structure = trees.without_looks(structure)

        def on_leaves(inputs: list[Any]) -> list[Any]:
            result = func(*trees.unflatten(structure, inputs))
            leaves, self.output_structure, self.aux = split_result(who, self.token, result, has_aux)
            return leaves

        super().__init__(on_leaves, self.primals, others=trees.tensors_within(others))

    @property
    def output(self) -> Any:
        return trees.unflatten(self.output_structure, self.outputs)

    def pull(self, cotangents: Args, retain_graph: bool, create_graph: bool) -> list[Tensor]:
        """Like `pull_back`, with zeros written out."""
        pairs = zip(
            self.pull_back(cotangents, retain_graph, create_graph), self.primals, strict=True
        )
        return [torch.zeros_like(primal) if g is None else g for g, primal in pairs]

    def pull_tensors(self, vectors: Args, retain_graph: bool, create_graph: bool) -> list[Tensor]:
        """Like `pull`, given a cotangent only for each output that is a tensor."""
        given = iter(vectors)
        seeds = [next(given) if isinstance(y, Tensor) else None for y in self.outputs]
        return self.pull(seeds, retain_graph, create_graph)


def split_result(
    who: str, token: Token, result: Any, has_aux: bool
) -> tuple[list[Any], trees.Structure, Any]:
    """Return the leaves and the structure of a function's output, and its unwrapped aux."""
    output, aux = split_aux(who, result, has_aux)
    leaves, structure = trees.flatten(output, plain=True)
    check_has_tensor(who, output, leaves)
    unwrap = functools.partial(unwrapped_result, functools.partial(value_in, token))
    return leaves, structure, trees.map_tensors(unwrap, aux)


def own_copies(vectors: Args) -> list[Any]:
    """Copy the caller's tangents or cotangents, which an in-place op or a hook would overwrite."""
    return [v.clone() if isinstance(v, Tensor) else v for v in vectors]


def check_outputs(who: str, recorded: RecordedForward) -> None:
    for i, leaf in enumerate(recorded.outputs):
        if isinstance(leaf, Tensor) and not is_differentiable(leaf):
            raise TransformError(
                f"{who} cannot differentiate output{trees.paths(recorded.output_structure)[i]}.",
                f"It is {describe(leaf)}, and only floating-point and complex tensors have "
                "derivatives.",
                "Return it as aux, with has_aux=True.",
            )


@request("func")
def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Run `func` and return `(output, pull)`, or `(output, pull, aux)`.

    `pull(cotangents)` takes a cotangent for each tensor of the output, and returns a tuple with the
    vector-Jacobian product for each of `primals`. It can be called again, and be transformed.
    """
    recorded = RecordedForward("vjp", func, primals, has_aux)
    check_outputs("vjp", recorded)
    recorded.watch_for_writes()

    @Closure
    def pull(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        structure = recorded.output_structure
        seeds = flatten_vectors("vjp", "cotangents", cotangents, structure, recorded.outputs)
        create_graph = torch.is_grad_enabled() if create_graph is None else create_graph
        grads = recorded.pull(own_copies(seeds), retain_graph, create_graph)
        return trees.unflatten(recorded.primal_structure, grads)

    return (recorded.output, pull, recorded.aux) if has_aux else (recorded.output, pull)


def _gradient(
    who: str, func: Function, argnums: Argnums, has_aux: bool, args: Any, kwargs: Any
) -> tuple[Any, Tensor, Any]:
    recorded = RecordedForward(
        who, *of_chosen(who, func, argnums, args, kwargs), has_aux, (args, kwargs)
    )
    value = recorded.output
    if not isinstance(value, Tensor) or value.ndim or value.dtype.is_complex:
        raise TransformError(
            f"{who} cannot differentiate the function's output.",
            f"It is {describe(value)}, not a real tensor with no dims.",
            "Reduce it (with .sum() or .real), return other values as aux with has_aux=True, or "
            "use vjp or jacrev.",
        )
    if type(value) not in UNMIMICKED and has_own_kernels(type(value)):  # Such as a DTensor.
        seed = torch.ones_like(value)
    else:
        seed = torch.ones((), dtype=value.dtype, device=value.device)
    grads = recorded.pull([seed], retain_graph=False, create_graph=torch.is_grad_enabled())
    gradient = trees.unflatten(recorded.primal_structure, grads)
    return gradient[0] if isinstance(argnums, int) else gradient, value, recorded.aux


@replayable
def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that gives the gradient of `func`, whose output is one real number.

    The gradient has the structure of the argument that `argnums` names, or is a tuple if that is.
    With `has_aux`, `func` returns `(output, aux)` and the result is `(gradient, aux)`.
    """

    def gradient_of(*args: Any, **kwargs: Any) -> Any:
        gradient, _, aux = _gradient("grad", func, argnums, has_aux, args, kwargs)
        return (gradient, aux) if has_aux else gradient

    return gradient_of


@replayable
def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but the result is `(gradient, output)`, or `(gradient, (output, aux))`."""

    def gradient_and_value_of(*args: Any, **kwargs: Any) -> Any:
        gradient, value, aux = _gradient("grad_and_value", func, argnums, has_aux, args, kwargs)
        return (gradient, (value, aux)) if has_aux else (gradient, value)

    return gradient_and_value_of
