"""Forward mode for a Function that has only a `backward`.

The transpose of a backward that is linear in its cotangents pushes tangents forward. A Grad layer
of our own finds it. Unless its ops prove the backward linear, that is tested, and so is the result.
Where autograd fails or is misled, as by a solver, the matrix is read off one row at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Handlers, Interpreter
from layerstack.core.ops import Args, Kwargs, Op, is_differentiable, map_tensors
from layerstack.core.shape_dtype import ShapeDtype
from layerstack.core.stack import current_stack, with_grad_modes
from layerstack.errors import LoopWarning, UnsupportedError, warn
from layerstack.functions.cuts import UncutRun, process_uncut_call, run_rule
from layerstack.functions.linearity import Backward, Proof, Trial, generic
from layerstack.functions.opaque import Rule, holds_everywhere, run_or_seal
from layerstack.functions.protocol import CallResult, Direction, FunctionCall, Rules, process_call
from layerstack.interpreters.autodiff.recording import Recording, linear_transpose

Likes = Sequence[ShapeDtype | None]


def transpose(name: str, backward: Rule, tensors: Args, likes: Likes, tangents: Args) -> list[Any]:
    """Return the outputs' tangents. `likes` describes those that have a derivative."""
    method = f"{name}.backward"

    def on_copies(tensors: Args, seeds: Args) -> list[Any]:
        grads = _on_copies(backward, tensors, seeds)
        return [None if v is None else g for g, v in zip(grads, tangents, strict=True)]

    if not any(likes):
        return [None] * len(likes)
    run = _Proving(method, on_copies)
    try:
        slopes = run.slopes(tensors, likes, tangents)
    except RuntimeError:  # If the fault lies with the backward itself, it is raised again below.
        slopes = None
    if slopes is not None and run.is_proved:
        return slopes
    if not (private.is_faking() or private.is_making_fx()):  # Otherwise there are no values.
        trial = Trial(lambda seeds: run_or_seal(method, on_copies, tensors, seeds), likes)
        if (fault := trial.fault()) is not None:
            raise UnsupportedError(
                f"Forward mode cannot differentiate {name}.",
                f"It has no jvp, and its backward is not linear, so none follows from it. {fault}",
                "Give it a jvp staticmethod, or use reverse mode.",
            )
        if slopes is not None and not _agree(trial, slopes, tangents):
            slopes = None
    if slopes is not None:
        return slopes
    return _row_by_row(
        name, lambda seeds: run_rule(method, on_copies, tensors, seeds), likes, tangents
    )


def _on_copies(backward: Rule, tensors: Args, seeds: Args) -> list[Any]:
    """Run a backward on copies, since it may write its tensors and is run more than once."""
    try:
        return backward(*map_tensors(torch.clone, (list(tensors), list(seeds))))
    except RuntimeError as error:
        if not private.TorchMessage.NOT_RECORDED.is_in(error):
            raise
    tensors, seeds = map_tensors(torch.clone, (list(tensors), list(seeds)))

    def without_graph(own: Args) -> list[Any]:
        return with_grad_modes(False, private.is_fwd_grad_enabled(), lambda: backward(own, seeds))

    # It runs autograd on its saved tensors, which in a backward pass would require grad.
    return Recording(without_graph, tensors, list(map(is_differentiable, tensors))).outputs


class _Proving(UncutRun):
    """The run of a backward that autograd transposes, with a `Proof` that follows its ops."""

    def __init__(self, name: str, rule: Rule, **options: bool) -> None:
        super().__init__(name, rule, **options)
        self._proof, self.is_proved = Proof(), False

    def handlers(self) -> Handlers:
        return replace(super().handlers(), process_call=self._process_call)

    def slopes(self, tensors: Args, likes: Likes, tangents: Args) -> list[Any] | None:
        cotangents, totals = generic(likes, 0), []

        def paired(seeds: Args) -> list[Any]:
            grads = self.on_top(tensors, seeds, grad_mode=False)  # As in a first backward pass.
            self.is_proved = self._proof.covers(current_stack()[-1], grads)
            # The gradients may have any dtype and layout, and their pairing is a plain number.
            totals.append(None if self.needs_memory else pairing(grads, tangents))
            return totals

        transposed = linear_transpose(paired, cotangents, self.handlers())
        if self.needs_memory or self.loses_numbers(tensors, cotangents):
            return None
        return transposed(map_tensors(torch.ones_like, totals))

    def process(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        run = functools.partial(super().process, layer, op, args, kwargs)
        if not self.is_running or op.is_composite:
            return run()
        return self._proof.note(layer, op, args, kwargs, run)

    def _process_call(self, layer: Interpreter, call: FunctionCall, inputs: Args) -> CallResult:
        self._proof.give_up()
        return process_uncut_call(layer, call, inputs)


def pairing(left: Args, right: Args) -> Tensor | None:
    """Return the real inner product of two lists of tensors, in which None stands for zeros."""
    pairs = zip(left, right, strict=True)
    terms = [(a.conj() * b).sum().real for a, b in pairs if a is not None and b is not None]
    return sum(terms[1:], terms[0]) if terms else None


def _agree(trial: Trial, slopes: Args, tangents: Args) -> bool:
    """Test <backward(u), v> = <u, slopes> on a cotangent u at which they were not found."""

    def test() -> bool:
        left, right = pairing(trial.grads, tangents), pairing(trial.cotangents, slopes)
        if left is None:
            return right is None or holds_everywhere(right == 0)
        magnitudes = map_tensors(lambda x: x.to_dense().abs(), (trial.grads, list(tangents)))
        size: Any = pairing(*magnitudes)
        error = (left if right is None else left - right).abs()
        return holds_everywhere((error <= trial.eps ** (2 / 3) * size) | ~size.isfinite())

    return with_grad_modes(False, False, test)


def _row_by_row(name: str, backward: Backward, likes: Likes, tangents: Args) -> list[Any]:
    def slope(output: int, element: int, unit: complex) -> Tensor:
        seeds = [None if x is None else x.zeros() for x in likes]
        seed: Any = seeds[output]
        seed.view(-1)[element] = unit
        total = pairing(backward(seeds), tangents)
        return (seed.new_zeros(()) if total is None else total * unit).to(seed.dtype)

    def tangent(output: int, like: ShapeDtype) -> Tensor:
        rows = [slope(output, i, 1) for i in range(math.prod(like.shape))]
        if like.dtype.is_complex:
            rows = [row + slope(output, i, 1j) for i, row in enumerate(rows)]
        return torch.stack(rows).view(like.shape) if rows else like.zeros()

    slopes = [None if x is None else tangent(i, x) for i, x in enumerate(likes)]
    warn(
        f"{name} has no jvp, and autograd cannot transpose its backward, so forward mode runs "
        "that once for each element of the output. The result is right, but slow.",
        LoopWarning,
    )
    return slopes


def is_being_transposed() -> bool:
    """Tell whether the backward pass that is running is the one that `linearize` transposes."""
    layers = (x for x in reversed(current_stack()) if x.traits.reverse_mode)
    return any(x.traits.is_transposed for x in islice(layers, 1))


@dataclass(frozen=True)
class LinearStandIn(FunctionCall, Rules):
    """Takes the place of a backward in a pass of which only the transpose will be used."""

    name: str
    jvp: Rule
    tensor_count: int
    gradients: Likes

    def results(self, tensors: Args, seeds: Args) -> list[Any]:
        return process_call(self, [*tensors, *seeds]).outputs

    def forward(self, inputs: Args, needs: Sequence[bool]) -> CallResult:
        outputs = [None if x is None else x.zeros() + 1 for x in self.gradients]
        varying = frozenset(i for i, x in enumerate(self.gradients) if x is not None)
        return CallResult(
            outputs, self, held=frozenset(range(self.tensor_count)), differentiable=varying
        )

    def run(self, direction: Direction, tensors: Args, seeds: Args) -> list[Any]:
        if direction == "jvp":
            return [None] * len(self.gradients)
        return [*[None] * self.tensor_count, *self.jvp(tensors[: self.tensor_count], seeds)]
