"""Derivatives of a piece of code, taken from inside the stack by a Grad layer of its own.

All of it is called as user code, and the layers that are running differentiate it again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Handlers, Interpreter
from layerstack.core.ops import map_tensors, tensors_in
from layerstack.core.stack import seat, with_grad_modes
from layerstack.errors import UnsupportedError
from layerstack.interpreters.autodiff.tracked import track, untrack

T = TypeVar("T")
Variables = Callable[[Sequence[Tensor]], list[Tensor]]


def pull_back(
    function: Callable[..., Tensor],
    primals: Sequence[Tensor | None],
    cotangent: Tensor | None = None,
) -> list[Tensor | None]:
    """Return the gradient of `function(*primals)` for each primal that is not None.

    With no `cotangent`, it is that of the sum.
    """

    def body(variables: Variables) -> list[Tensor]:
        inputs = variables([x for x in primals if x is not None])
        given = iter(inputs)
        output = function(*(None if x is None else next(given) for x in primals))
        seed = torch.ones_like(output) if cotangent is None else cotangent.reshape(output.shape)
        grads = _gradients([output], inputs, [seed])
        return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, grads, strict=True)]

    grads = iter(under_grad(body))
    return [None if x is None else next(grads) for x in primals]


def push_forward(
    function: Callable[..., T], primals: Sequence[Tensor], tangents: Sequence[Tensor]
) -> tuple[T, list[Tensor | None]]:
    """Return `function(*primals)`, which runs once, and a tangent or None for each tensor in it.

    This needs no forward formula. Pulling back is linear in the cotangents, so a second pull, with
    respect to those, applies its transpose: the Jacobian itself.
    """

    def body(variables: Variables) -> tuple[T, list[Tensor | None]]:
        inputs = variables(primals)
        result = function(*inputs)
        outputs = list(tensors_in(result))
        if any(y.layout is not torch.strided for y in outputs):
            raise sparse_tangent_error("an op whose result is sparse")
        moving = [i for i, y in enumerate(outputs) if y.requires_grad]
        # Any values would do, but at zero some backward formulas take a special path.
        cotangents = variables([torch.ones_like(outputs[i]) for i in moving])
        grads = _gradients([outputs[i] for i in moving], inputs, cotangents)
        slopes = dict(zip(moving, linear_transpose(grads, cotangents, tangents), strict=True))
        return result, [slopes.get(i) for i in range(len(outputs))]

    return under_grad(body)


def linear_transpose(
    results: Sequence[Tensor | None], variables: Sequence[Tensor | None], vectors: Sequence[Any]
) -> list[Tensor | None]:
    """Apply to `vectors` the transpose of the linear map that made `results` from `variables`.

    Those are variables of the Grad layer on top. None stands for zeros.
    """
    given = [x for x in variables if x is not None]
    each = iter(_gradients(results, given, vectors))
    return [None if x is None else next(each) for x in variables]


def pairing(left: Sequence[Any], right: Sequence[Any]) -> Tensor | None:
    """Return the real inner product of two lists of tensors, in which None stands for zeros."""
    pairs = zip(left, right, strict=True)
    terms = [(a.conj() * b).sum().real for a, b in pairs if a is not None and b is not None]
    return sum(terms[1:], terms[0]) if terms else None


def sparse_tangent_error(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"jvp cannot differentiate {what}.",
        "PyTorch's forward AD keeps tangents only for dense tensors.",
        "Keep the differentiated values dense, or use vjp or jacrev.",
    )


def _gradients(
    outputs: Sequence[Tensor | None], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    pairs = zip(outputs, cotangents, strict=True)
    with private.no_torch_function():  # Which asks this layer alone.
        live = [(y, u) for y, u in pairs if y is not None and u is not None and y.requires_grad]
    if not live:
        return [None] * len(inputs)
    ends, seeds = zip(*live, strict=True)
    # With a graph, since grad mode must stay on for the layers below to record.
    return torch.autograd.grad(ends, inputs, seeds, create_graph=True, allow_unused=True)


def under_grad(body: Callable[[Variables], T], handlers: Handlers | None = None) -> T:
    """Run `body(variables)` under a new Grad layer, where `variables` makes inputs of tensors."""
    layer = Interpreter.grad(torch.is_grad_enabled())
    layer.handlers, token = handlers or layer.handlers, layer.token

    def variables(tensors: Sequence[Tensor]) -> list[Tensor]:
        with private.no_torch_function():
            return [track(untrack(token, x), token).requires_grad_() for x in tensors]

    def run(seated: Interpreter) -> Any:
        return map_tensors(lambda x: untrack(token, x), body(variables))

    try:
        result: T = with_grad_modes(True, private.is_fwd_grad_enabled(), lambda: seat(layer, run))
        return result
    finally:
        token.state.clear()
