"""Forward mode: `jvp` and `linearize`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.ops import is_differentiable
from layerstack.core.requests import Closure, request
from layerstack.core.spelling import describe
from layerstack.core.stack import current_stack
from layerstack.core.wrapper import Wrapper, owns, value_in
from layerstack.errors import ArgumentError, TransformError
from layerstack.interpreters.autodiff.dual_level import with_dual_level
from layerstack.interpreters.autodiff.jvp import make_duals, tangent_of
from layerstack.interpreters.autodiff.recording import differentiate
from layerstack.interpreters.autodiff.tracked import as_lifted, autograd_state
from layerstack.interpreters.vmap.batched_tensor import may_overlap
from layerstack.transforms import trees
from layerstack.transforms.arguments import Function, flatten_primals, flatten_vectors
from layerstack.transforms.reverse import RecordedForward, own_copies, split_result


class Pushed(NamedTuple):
    """The flat results of a forward pass. An output that depends on no input has no tangent."""

    outputs: list[Any]
    tangents: list[Tensor | None]
    structure: trees.Structure
    aux: Any

    def dense_tangents(self) -> list[Tensor | None]:
        return [
            torch.zeros_like(output) if tangent is None and isinstance(output, Tensor) else tangent
            for output, tangent in zip(self.outputs, self.tangents, strict=True)
        ]


def push(
    who: str,
    func: Function,
    structure: trees.Structure,
    primals: Sequence[Tensor],
    tangents: Sequence[Tensor],
    has_aux: bool,
    others: Any = (),
) -> Pushed:
    """Run `func` under a Jvp layer. If it writes a primal, that writes the tangent too."""
    outer_modes = private.is_fwd_grad_enabled(), torch.is_inference_mode_enabled()
    layer = Interpreter.jvp(*outer_modes, torch.is_grad_enabled())
    token = layer.token
    autograd_state(token).marks_outside = torch.is_grad_enabled()
    primals = [_fit_for_a_tangent(p) for p in primals]

    def body(layer: Interpreter) -> Pushed:
        duals = make_duals(layer, primals, tangents)
        result = func(*trees.unflatten(structure, duals))
        leaves, output_structure, aux = split_result(who, token, result, has_aux)
        leaves = [as_lifted(token, leaf) for leaf in leaves]
        pushed = [tangent_of(layer, leaf) if owns(layer, leaf) else None for leaf in leaves]
        outputs = [value_in(token, leaf) for leaf in leaves]
        return Pushed(outputs, pushed, output_structure, aux)

    return with_dual_level(lambda: differentiate(layer, body, trees.tensors_within(others)))


def _fit_for_a_tangent(primal: Tensor) -> Tensor:
    """A tangent is laid out like its primal, and so must each of their views be."""
    if primal.layout is not torch.strided:
        return primal
    if may_overlap(primal):  # Elements that share memory could not have tangents of their own.
        return primal.contiguous()
    # A traced branch lays captured tensors out densely, and a vmap that loops puts one lane in the
    # place of each of its own. Only a view of them shows that.
    is_dense = primal.is_contiguous() and not primal.storage_offset()
    return primal if is_dense and not _is_stood_in_for(primal) else primal[...]


def _is_stood_in_for(primal: Tensor) -> bool:
    return isinstance(primal, Wrapper) and not any(owns(each, primal) for each in current_stack())


@request("func", replays_alone=True)
def jvp(
    func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> tuple[Any, ...]:
    """Return `(output, tangent)`, or `(output, tangent, aux)`: `func` and its slope on `tangents`.

    `primals` is the tuple of arguments, and `tangents` mirrors it. An output that does not depend
    on them gets a zero tangent, or is an error if `strict`.
    """
    if not isinstance(primals, tuple) or not primals:
        raise TransformError(
            "jvp cannot use its primals.",
            f"They are {describe(primals)}, not a tuple of the function's arguments.",
            "Write jvp(f, (x,), (v,)).",
        )
    leaves, structure = flatten_primals("jvp", primals, TransformError, not_float=ArgumentError)
    directions = flatten_tangents("jvp", tangents, structure, leaves, exact=False)
    pushed = push("jvp", func, structure, leaves, directions, has_aux)
    for i, (output, tangent) in enumerate(zip(pushed.outputs, pushed.tangents, strict=True)):
        if strict and tangent is None and isinstance(output, Tensor):
            raise TransformError(
                f"jvp(strict=True) has no tangent for output{trees.paths(pushed.structure)[i]}.",
                "It is independent of the inputs.",
                "Pass strict=False to get zeros for it.",
            )
    output = trees.unflatten(pushed.structure, pushed.outputs)
    tangent = trees.unflatten(trees.without_looks(pushed.structure), pushed.dense_tangents())
    return (output, tangent, pushed.aux) if has_aux else (output, tangent)


def flatten_tangents(
    who: str,
    tangents: Any,
    structure: trees.Structure,
    primals: Sequence[Tensor],
    exact: bool,
    name: str = "tangents",
) -> list[Tensor]:
    leaves = flatten_vectors(who, name, tangents, structure, primals)
    for i, (leaf, primal) in enumerate(zip(leaves, primals, strict=True)):
        if leaf.dtype != primal.dtype if exact else not is_differentiable(leaf):
            raise (TransformError if exact else ArgumentError)(
                f"{who} cannot use {name}{trees.paths(structure)[i]}.",
                f"It is {describe(leaf)}, but belongs to {describe(primal)}.",
                "Give it the dtype of its primal.",
            )
    return own_copies(leaves)


@request("func")
def linearize(func: Function, *primals: Any) -> tuple[Any, Function]:
    """Run `func` once, and return its output and a function from tangents to the output's tangent.

    That function reuses what was computed here, so it suits many directions at one point.
    """
    recorded = RecordedForward("linearize", func, primals, has_aux=False)
    linear = pushing(recorded)

    @Closure
    def push_forward(*tangents: Any) -> Any:
        structure = recorded.primal_structure
        directions = flatten_tangents(
            "linearize", tangents, structure, recorded.primals, exact=True
        )
        return trees.unflatten(trees.without_looks(recorded.output_structure), linear(directions))

    return recorded.output, push_forward


def pushing(recorded: RecordedForward) -> Callable[[Sequence[Tensor]], list[Tensor | None]]:
    """Return the map from the tangents of a recording's primals to those of its outputs."""
    # Here, to keep the machinery for Functions out of `import layerstack`.
    from layerstack.functions.cuts import uncut_handlers

    linear = recorded.linearized(uncut_handlers(is_transposed=True))
    return lambda tangents: Pushed(recorded.outputs, linear(tangents), None, None).dense_tangents()
