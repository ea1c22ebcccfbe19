"""Running a function under a Grad layer, and taking derivatives from what that has recorded.

`grad`, `vjp` and `linearize` are built on this, and so is each derivative that a layer or a
Function needs of a piece of code. All of it is called as user code, so the layers that are running
differentiate it again. Among gradients, tangents and cotangents, None stands for zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import (
    GradInterpreterMeta,
    Handlers,
    Interpreter,
    JvpInterpreterMeta,
)
from layerstack.core.ops import Args
from layerstack.core.placeholder import real_tensor
from layerstack.core.requests import in_users_thread
from layerstack.core.stack import seat, with_grad_modes
from layerstack.core.wrapper import innermost, owns, value_in
from layerstack.interpreters.autodiff.tracked import as_lifted, autograd_state, track

T = TypeVar("T")
Vectors = list[Tensor | None]


class Recording:
    """One run of `function(operands)`, which takes and returns a flat list.

    The variables are the operands that `varies` marks, or else all the tensors among them. `others`
    holds further tensors that the function may write. `handlers` replace the layer's for this run.
    """

    def __init__(
        self,
        function: Callable[[list[Any]], Args],
        operands: Args,
        varies: Sequence[bool] | None = None,
        others: Iterable[Tensor] = (),
        handlers: Handlers | None = None,
    ) -> None:
        self._layer = Interpreter.grad(torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        self.token = token = self._layer.token
        self._operand_count = len(operands)
        self._versions: list[tuple[Tensor, Tensor, int]] = []
        marks = [isinstance(x, Tensor) for x in operands] if varies is None else varies

        def forward(layer: Interpreter) -> None:
            state = autograd_state(token)
            with private.no_torch_function():
                self._inputs = {i: track(x, token) for i, x in enumerate(operands) if marks[i]}
                for variable in self._inputs.values():
                    variable.requires_grad = True
            state.variables = list(self._inputs.values())
            results = function([self._inputs.get(i, x) for i, x in enumerate(operands)])
            results = [as_lifted(token, y) for y in results]
            with private.no_torch_function():
                # Reading `grad_fn` replays a view whose base has changed, while the layer records.
                self._outputs = {
                    i: y
                    for i, y in enumerate(results)
                    if owns(layer, y) and (y.grad_fn is not None or y.requires_grad)
                }
            self._captured = list(state.wrappers.values())
            self.outputs: list[Any] = [value_in(token, y) for y in results]

        layer = self._layer.unseated()
        layer.handlers = handlers or layer.handlers
        differentiate(layer, forward, others)

    def watch_for_writes(self) -> None:
        """Let autograd notice if, before a later pull, the caller changes a tensor it saved."""
        with private.no_torch_function():
            for wrapper in self._tensors():
                plain = innermost(wrapper)
                self._versions.append((wrapper, plain, private.version_of(plain)))

    def pull_back(self, cotangents: Args, retain_graph: bool, create_graph: bool) -> Vectors:
        """Return a gradient for each operand, given a cotangent for each output."""
        live = {i: y for i, y in self._outputs.items() if cotangents[i] is not None}
        grads: Vectors = [None] * self._operand_count
        token = self.token

        def backward(layer: Interpreter) -> Vectors:
            with private.no_torch_function():
                for wrapper, plain, version in self._versions:
                    if private.version_of(plain) != version:
                        torch.autograd.graph.increment_version(wrapper)
                seeds = [track(cotangents[i], token) for i in live]
                # Some formulas take a shortcut that is only right if nothing differentiates them.
                watched = layer.order > 1 or private.dual_level() >= 0
                if create_graph and not watched:
                    values = map(innermost, (*seeds, *self._tensors()))
                    watched = any(map(private.may_require_grad, values))
                inputs = self._inputs.values()
                found = private.run_backward(live.values(), seeds, inputs, retain_graph, watched)
            for i, grad in zip(self._inputs, found, strict=True):
                grads[i] = None if grad is None else value_in(token, grad)
            return grads

        if not (live and self._inputs):
            return grads
        meta = GradInterpreterMeta(create_graph, torch.is_inference_mode_enabled(), records=False)
        layer = self._layer.unseated(meta)
        return differentiate(layer, lambda seated: in_users_thread(lambda: backward(seated)))

    def linearized(self, handlers: Handlers | None = None) -> Callable[[Args], Vectors]:
        """Return the map from the operands' tangents to the outputs'.

        It needs no forward formula: pulling back is linear, and its transpose is the Jacobian.
        """
        pairs = enumerate(self.outputs)
        ones = [torch.ones_like(y) if i in self._outputs else None for i, y in pairs]
        return linear_transpose(lambda seeds: self.pull_back(seeds, True, True), ones, handlers)

    def _tensors(self) -> Args:
        return *self._inputs.values(), *self._captured, *self._outputs.values()


def linear_transpose(
    linear: Callable[[list[Any]], Args], point: Args, handlers: Handlers | None = None
) -> Callable[[Args], Vectors]:
    """Run a linear function once, at `point`, and return its transpose.

    Any point would do, but at zero a solver stops at once and some formulas take a special path.
    """
    recording = Recording(linear, point, handlers=handlers)
    recording.watch_for_writes()
    return lambda vectors: recording.pull_back(vectors, True, torch.is_grad_enabled())


def differentiate(
    layer: Interpreter, body: Callable[[Interpreter], T], others: Iterable[Tensor] = ()
) -> T:
    """Seat a Grad or Jvp layer around `body`, with grad mode and the layer's own AD mode on.

    `others` holds the function's tensors that are not differentiated, but may be written.
    """
    state, meta = autograd_state(layer.token), layer.meta
    assert isinstance(meta, GradInterpreterMeta | JvpInterpreterMeta)
    modes = True, layer.traits.forward_mode or private.is_fwd_grad_enabled()

    def run() -> T:
        try:
            state.arguments = {id(t): t for t in map(real_tensor, others)}
            return with_grad_modes(*modes, lambda: seat(layer, body))
        finally:
            state.clear()

    if not meta.prev_inference_mode:
        return run()
    with private.inference_mode(False):  # In that mode autograd records nothing.
        return run()
