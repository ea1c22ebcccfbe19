"""`backward()` inside a transform. See NOTE [Whose graph]."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.aliases import annotate
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import Rewrites
from layerstack.core.ops import picked
from layerstack.core.stack import on_floor, run_on
from layerstack.core.wrapper import innermost, watch_writes
from layerstack.errors import SharedWriteError
from layerstack.interpreters.autodiff.tracked import autograd_state
from layerstack.interpreters.vmap.lane_hooks import has_hook_on_sum, only_lane, with_chosen_lane
from layerstack.interpreters.vmap.state import vmap_state
from layerstack.ordinary.autograd.engine import Pass, run_engine
from layerstack.ordinary.autograd.flags import holds_state
from layerstack.ordinary.autograd.gradients import (
    gradients,
    new_pass,
    on_lanes,
    on_lifted,
    on_values,
    skips_layer,
)
from layerstack.ordinary.autograd.levels import handling_layer, leaves_under, wrapper_of


def _backward(func: Any, tensors: Any, **options: Any) -> None:
    if handling_layer() is None:
        func(tensors, **options)
    else:
        seeds, inputs = options["grad_tensors"], options["inputs"] or ()
        accumulate(
            new_pass(tensors, seeds, inputs, options["retain_graph"], options["create_graph"])
        )


def _backward_method(func: Any, tensor: Tensor, *, gradient: Any, **options: Any) -> None:
    run_on(handling_layer(), lambda: torch.autograd.backward(tensor, gradient, **options))


def accumulate(task: Pass) -> None:
    """Add gradients to the `.grad` of the inputs, or if there are none, of all leaves."""
    layer = handling_layer()
    is_own_graph = layer is not None and layer.traits.has_graph and not skips_layer(layer, task)
    if task.in_turn and (layer is None or is_own_graph):
        _lane_after_lane(task)
    elif layer is None:  # By the public name, which other function modes listen for.
        outputs, seeds, inputs, retain_graph, create_graph, *_ = task
        torch.autograd.backward(outputs, seeds, retain_graph, create_graph, inputs=inputs or None)
    elif is_own_graph:
        _on_own_graph(layer, task)
    elif layer.traits.has_lanes:
        _for_each_lane(layer, task)
    else:
        lowered = on_values(layer, task)
        run_on(layer.below, lambda: accumulate(lowered))


def _on_own_graph(layer: Interpreter, task: Pass) -> None:
    here, outside = on_lifted(layer, task)
    with private.no_torch_function():
        wrappers = list(autograd_state(layer.token).wrappers.values())
        leaves = [leaf for leaf in wrappers if leaf.requires_grad and not holds_state(leaf)]
    run_engine(here._replace(inputs=[*here.inputs, *leaves]) if outside else here, accumulate=True)
    with private.no_torch_function():
        reached = [leaf for leaf in leaves if leaf.grad is not None]
        onward = task._replace(
            outputs=[leaf.value for leaf in reached],
            seeds=[leaf.grad for leaf in reached],
            inputs=picked(task.inputs, outside),
        )
        for leaf in reached:
            leaf.grad, annotate(leaf).lost_graph = None, task.create_graph
    if reached:
        lowered = on_values(layer, onward)
        run_on(layer.below, lambda: accumulate(lowered))


def _for_each_lane(layer: Interpreter, task: Pass) -> None:
    """Shared leaves get the sum over the lanes, as in a loop, unless the function made them."""
    fresh, lowered = vmap_state(layer).fresh, on_lanes(layer, task)
    leaves = task.inputs or list(leaves_under(lowered.outputs))
    shared = [t for t in leaves if wrapper_of(layer, t) is None]
    local = [t for t in shared if fresh.is_local(t)]
    vmap_state(layer).summed_leaves.update({id(t): t for t in shared if not fresh.is_local(t)})
    if (rerun := vmap_state(layer).rerun) is not None:
        plain = [innermost(t) for t in lowered.outputs]
        with private.no_torch_function():
            on_floor(lambda: rerun.note_backward(leaves_under(plain)))
    grads = gradients(task._replace(inputs=local, retain_graph=True)) if local else ()
    is_hooked = any(has_hook_on_sum(layer.token, t) for t in shared if not fresh.is_local(t))
    if is_hooked or task.in_turn:
        lowered = lowered._replace(in_turn=(layer.token if is_hooked else None, *task.in_turn))
    run_on(layer.below, lambda: accumulate(lowered))
    for leaf, grad in zip(local, grads, strict=True):
        run_on(handling_layer(), lambda: setattr(leaf, "grad", grad))  # noqa: B023


def _lane_after_lane(task: Pass) -> None:
    """Run a pass for each lane, in the order of a loop. See NOTE [One lane at a time]."""
    vmaps = {dim: vmap for dim, vmap in enumerate(task.in_turn) if vmap is not None}
    turns = list(itertools.product(*(range(task.outputs[0].shape[dim]) for dim in vmaps)))
    written = watch_writes([innermost(leaf) for leaf in leaves_under(task.outputs)])
    for turn in turns:
        seeds = task.seeds
        for dim, lane in zip(vmaps, turn, strict=True):
            seeds = [only_lane(lane, seed, dim) for seed in seeds]
        retain = task.retain_graph or turn is not turns[-1]
        run = functools.partial(
            accumulate, task._replace(seeds=seeds, retain_graph=retain, in_turn=())
        )
        for vmap, lane in zip(vmaps.values(), turn, strict=True):
            run = functools.partial(with_chosen_lane, vmap, lane, run)
        run()
        if turn is not turns[-1] and written():
            raise SharedWriteError(
                "vmap cannot finish this backward().",
                "A hook has changed a parameter for one example. In a loop the next example would "
                "use the new value, but its forward pass has run already.",
                "Return the losses, and call backward() outside the vmap.",
            )


REWRITES: Rewrites = {torch.autograd.backward: _backward, Tensor.backward: _backward_method}
