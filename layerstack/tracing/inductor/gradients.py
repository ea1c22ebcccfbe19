"""Joining compiled code to autograd. See NOTE [One run, one set of results].

A compiled backward takes a plain gradient for every output, and cannot itself be differentiated. In
any other case the run's ops are replayed from its inputs, and autograd goes back through those.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from layerstack import private
from layerstack.core import keys
from layerstack.graphs.tensors import is_plain

Run = Callable[..., Sequence[Tensor]]
Gradients = Sequence[Tensor | None]


class Differentiable:
    """A run as compiled code and as a replay.

    `tracked` tells which inputs get a gradient. `last` lists the outputs that get theirs only from
    outside the run.
    """

    def __init__(self, compiled: Run, replay: Run, tracked: list[bool], last: list[int]) -> None:
        self.compiled, self.replay, self.tracked, self.last = compiled, replay, tracked, last
        # A caller who has differentiated a gradient will do so again, and would pay for both.
        self.prefers_replay = False

    def call(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self.prefers_replay:
            return self.replay(*inputs)
        pairs = zip(inputs, self.tracked, strict=True)
        given = [x if flag or not x.requires_grad else x.detach() for x, flag in pairs]
        outputs: Sequence[Tensor] = _CompiledRun.apply(self, *given)  # type: ignore[no-untyped-call]
        return outputs


class _CompiledRun(torch.autograd.Function):
    """Keeps the compiler's own autograd node in a graph apart, where only `backward` calls it."""

    @staticmethod
    def forward(ctx: Any, run: Differentiable, *inputs: Tensor) -> tuple[Tensor, ...]:
        pairs = zip(inputs, run.tracked, strict=True)
        leaves = [x.detach().requires_grad_() if flag else x for x, flag in pairs]
        with torch.enable_grad():
            inner = run.compiled(*leaves)
        ctx.run = run
        ctx.inner = [get_gradient_edge(y) if y.requires_grad else None for y in inner], leaves
        outputs = tuple(y.detach() for y in inner)
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        constant = (y for y, edge in zip(outputs, ctx.inner[0], strict=True) if edge is None)
        ctx.mark_non_differentiable(*constant)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        run, inner = ctx.run, ctx.inner
        if all(grad is None for grad in grads):
            return (None,) * (1 + len(run.tracked))
        keeps, is_recorded = private.backward_keeps_graph(), torch.is_grad_enabled()
        ctx.inner = inner if keeps else None
        run.prefers_replay |= is_recorded
        with private.exclude_keys(keys.AUTOCAST):
            if inner is None or is_recorded or not _suit_compiled_code(grads, run.last):
                with torch.enable_grad():
                    # Aliases, since one input may have been computed from another.
                    inputs = [x.view_as(x) for x in ctx.saved_tensors]
                    inner = run.replay(*inputs), inputs
            return None, *_pull_back(inner[0], inner[1], grads, keeps)


def _suit_compiled_code(grads: Gradients, needed: list[int]) -> bool:
    if private.dual_level() >= 0 or any(grads[i] is None for i in needed):
        return False
    return all(grad is None or is_plain(grad) for grad in grads)


def _pull_back(outputs: Any, inputs: list[Tensor], grads: Gradients, keeps: bool) -> Gradients:
    given = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if grad is not None]
    wanted = [x for x in inputs if x.requires_grad]
    task = [y for y, _ in given], [grad for _, grad in given], wanted
    with private.keeping_saved_tensors() if keeps else contextlib.nullcontext():
        found = iter(private.run_backward(*task, keeps, torch.is_grad_enabled()))
    return [next(found) if x.requires_grad else None for x in inputs]
