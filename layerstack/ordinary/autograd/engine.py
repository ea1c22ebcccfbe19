"""Running torch's autograd engine under the layers that are seated."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter, Token
from layerstack.core.stack import on_floor, seat, top
from layerstack.interpreters.autodiff.grad_mode import keeps_tangents, with_grad_mode_ignored
from layerstack.interpreters.vmap.batched_tensor import batch, batch_each
from layerstack.interpreters.vmap.lane_hooks import with_chosen_lane
from layerstack.ordinary.autograd.levels import with_lanes_at
from layerstack.rules.batched import Batched

Gradients = Sequence[Tensor | None]


class LaneRows(NamedTuple):
    """Along one dim of a pass's seeds, row `i` holds only lane `start + i` of a vmap."""

    vmap: Token
    start: int
    # How many row dims there are from this one on.
    depth: int


class Pass(NamedTuple):
    """One backward pass, as one layer sees it."""

    outputs: Sequence[Any]
    seeds: Sequence[Any]
    inputs: Sequence[Any]
    retain_graph: bool
    create_graph: bool
    # How many leading dims the seeds and gradients have. Each row of them is a pass of its own.
    row_dims: int = 0
    # The vmaps of which each row takes one lane. See NOTE [One lane at a time].
    lane_rows: tuple[LaneRows, ...] = ()
    # For each leading dim of the seeds, outermost first: its vmap, if each lane needs its own pass.
    in_turn: tuple[Token | None, ...] = ()


def run_engine(task: Pass, accumulate: bool = False) -> Gradients:
    layer = top()
    if layer is not None and layer.traits.uses_forward_ad and not task.create_graph:
        # See NOTE [Grad mode and tangents].
        return with_grad_mode_ignored(keeps_tangents(), lambda: _run(task, accumulate))
    return _run(task, accumulate)


def _run(task: Pass, accumulate: bool) -> Gradients:
    if task.row_dims:
        size = task.seeds[0].shape[0]
        return seat(Interpreter.vmap(size, "same"), lambda layer: _run_rows(layer, task))
    with private.no_torch_function():
        ends = task.outputs, task.seeds, task.inputs
        return private.run_backward(*ends, task.retain_graph, task.create_graph, accumulate)


def _run_rows(layer: Interpreter, task: Pass) -> Gradients:
    seeds = batch_each(map(Batched, task.seeds), layer.token)
    size, device = task.seeds[0].shape[0], task.seeds[0].device

    def lane_of_row(start: int) -> Tensor:
        lanes = on_floor(lambda: torch.arange(start, start + size, device=device))
        with private.no_torch_function():
            return batch(Batched(lanes), layer.token)

    run = functools.partial(run_engine, task._replace(seeds=seeds, row_dims=task.row_dims - 1))
    for vmap, start, depth in task.lane_rows:
        if depth == task.row_dims:
            run = functools.partial(with_chosen_lane, vmap, lane_of_row(start), run)
    grads = run()
    return [None if grad is None else with_lanes_at(layer, grad, 0) for grad in grads]
