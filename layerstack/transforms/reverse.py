"""Reverse mode: `vjp`, `grad` and `grad_and_value`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import GradInterpreterMeta, Handlers, Interpreter
from layerstack.core.ops import is_differentiable
from layerstack.core.spelling import describe
from layerstack.core.wrapper import innermost, owns
from layerstack.errors import ArgumentError, TransformError
from layerstack.interpreters.autodiff import grad as grad_layer  # noqa: F401  # Enters its handlers.
from layerstack.interpreters.autodiff.tracked import autograd_state, track, untrack
from layerstack.ordinary.autograd.engine import Pass, run_engine
from layerstack.transforms import trees
from layerstack.transforms.arguments import (
    Argnums,
    Function,
    check_has_tensor,
    flatten_primals,
    flatten_vectors,
    named_after,
    of_chosen,
    split_aux,
)
from layerstack.transforms.differentiating import as_lifted, differentiate, own_copies, released


class RecordedForward:
    """One run of a function under a Grad layer, through which cotangents can be pulled back.

    `others` holds the function's other arguments, and `handlers` replace the layer's for that run.
    """

    def __init__(
        self,
        who: str,
        func: Function,
        primals: tuple[Any, ...],
        has_aux: bool,
        others: Any = (),
        handlers: Handlers | None = None,
    ) -> None:
        self.primals, self.primal_structure = flatten_primals(
            who, primals, not_tensor=ArgumentError, not_float=TransformError
        )
        self._layer = Interpreter.grad(torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        self._versions: list[tuple[Tensor, Tensor, int]] = []
        token = self._layer.token

        def forward(layer: Interpreter) -> None:
            with private.no_torch_function():
                self._inputs = [track(primal, token) for primal in self.primals]
                for variable in self._inputs:
                    variable.requires_grad = True
            autograd_state(token).variables = self._inputs
            result = func(*trees.unflatten(self.primal_structure, self._inputs))
            output, aux = split_aux(who, result, has_aux)
            leaves, self.output_structure = trees.flatten(output)
            check_has_tensor(who, output, leaves)
            leaves = [as_lifted(token, leaf) for leaf in leaves]
            with private.no_torch_function():
                # Reading `grad_fn` replays a view whose base has changed, while the layer records.
                self._outputs = {
                    i: y
                    for i, y in enumerate(leaves)
                    if owns(layer, y) and (y.grad_fn is not None or y.requires_grad)
                }
            self._captured = list(autograd_state(token).wrappers.values())
            self.outputs = [untrack(token, leaf) for leaf in leaves]
            self.aux = released(token, aux)

        recording = self._layer.with_meta(self._layer.meta)
        recording.handlers = handlers or recording.handlers
        differentiate(recording, (True, private.is_fwd_grad_enabled()), forward, others)

    @property
    def output(self) -> Any:
        return trees.unflatten(self.output_structure, self.outputs)

    def watch_for_writes(self) -> None:
        """Let autograd notice if, before a later pull, the caller changes a tensor it saved."""
        with private.no_torch_function():
            for wrapper in (*self._inputs, *self._captured, *self._outputs.values()):
                plain = innermost(wrapper)
                self._versions.append((wrapper, plain, private.version_of(plain)))

    def pull(
        self, cotangents: Sequence[Any], retain_graph: bool, create_graph: bool
    ) -> list[Tensor]:
        """Return a gradient for each primal, given a cotangent for each output."""
        meta = GradInterpreterMeta(create_graph, torch.is_inference_mode_enabled(), records=False)
        token = self._layer.token

        def backward(layer: Interpreter) -> list[Tensor | None]:
            with private.no_torch_function():
                for wrapper, plain, version in self._versions:
                    if private.version_of(plain) != version:
                        torch.autograd.graph.increment_version(wrapper)
                seeds = tuple(track(cotangents[i], token) for i in self._outputs)
                # Some formulas take a shortcut that is only right if nothing differentiates them.
                watched = layer.order > 1 or private.dual_level() >= 0
                watched = watched or (create_graph and self._seen_by_autograd(seeds))
                outputs, inputs = tuple(self._outputs.values()), tuple(self._inputs)
                grads = run_engine(Pass(outputs, seeds, inputs, retain_graph, watched))
            return [None if g is None else untrack(token, g) for g in grads]

        grads: Sequence[Tensor | None] = [None] * len(self.primals)
        if self._outputs and self._inputs:
            layer = self._layer.with_meta(meta)
            grads = differentiate(layer, (True, private.is_fwd_grad_enabled()), backward)
        pairs = zip(grads, self.primals, strict=True)
        return [torch.zeros_like(primal) if g is None else g for g, primal in pairs]

    def _seen_by_autograd(self, seeds: Sequence[Tensor]) -> bool:
        ends = (*self._outputs.values(), *seeds, *self._inputs, *self._captured)
        return any(innermost(tensor).requires_grad for tensor in ends)


def check_outputs(who: str, tape: RecordedForward) -> None:
    for i, leaf in enumerate(tape.outputs):
        if isinstance(leaf, Tensor) and not is_differentiable(leaf):
            raise TransformError(
                f"{who} cannot differentiate output{trees.paths(tape.output_structure)[i]}.",
                f"It is {describe(leaf)}, and only floating-point and complex tensors have "
                "derivatives.",
                "Return it as aux, with has_aux=True.",
            )


@private.uncompiled
def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Run `func` and return `(output, pull)`, or `(output, pull, aux)`.

    `pull(cotangents)` takes a cotangent for each tensor of the output, and returns a tuple with the
    vector-Jacobian product for each of `primals`. It can be called again, and be transformed.
    """
    tape = RecordedForward("vjp", func, primals, has_aux)
    check_outputs("vjp", tape)
    tape.watch_for_writes()

    @private.uncompiled
    def pull(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        structure = tape.output_structure
        seeds = flatten_vectors("vjp", "cotangents", cotangents, structure, tape.outputs)
        create_graph = torch.is_grad_enabled() if create_graph is None else create_graph
        grads = tape.pull(own_copies(seeds), retain_graph, create_graph)
        return trees.unflatten(tape.primal_structure, grads)

    return (tape.output, pull, tape.aux) if has_aux else (tape.output, pull)


def _gradient(
    who: str, func: Function, argnums: Argnums, has_aux: bool, args: Any, kwargs: Any
) -> tuple[Any, Tensor, Any]:
    tape = RecordedForward(
        who, *of_chosen(who, func, argnums, args, kwargs), has_aux, (args, kwargs)
    )
    value = tape.output
    if not isinstance(value, Tensor) or value.ndim or value.dtype.is_complex:
        raise TransformError(
            f"{who} cannot differentiate the function's output.",
            f"It is {describe(value)}, not a real tensor with no dims.",
            "Reduce it (with .sum() or .real), return other values as aux with has_aux=True, or "
            "use vjp or jacrev.",
        )
    seed = torch.ones((), dtype=value.dtype, device=value.device)
    grads = tape.pull([seed], retain_graph=False, create_graph=torch.is_grad_enabled())
    gradient = trees.unflatten(tape.primal_structure, grads)
    return gradient[0] if isinstance(argnums, int) else gradient, value, tape.aux


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that gives the gradient of `func`, whose output is one real number.

    The gradient has the structure of the argument that `argnums` names, or is a tuple if that is.
    With `has_aux`, `func` returns `(output, aux)` and the result is `(gradient, aux)`.
    """

    @named_after(func)
    def gradient_of(*args: Any, **kwargs: Any) -> Any:
        gradient, _, aux = _gradient("grad", func, argnums, has_aux, args, kwargs)
        return (gradient, aux) if has_aux else gradient

    return gradient_of


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but the result is `(gradient, output)`, or `(gradient, (output, aux))`."""

    @named_after(func)
    def gradient_and_value_of(*args: Any, **kwargs: Any) -> Any:
        gradient, value, aux = _gradient("grad_and_value", func, argnums, has_aux, args, kwargs)
        return (gradient, (value, aux)) if has_aux else (gradient, value)

    return gradient_and_value_of
