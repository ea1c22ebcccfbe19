"""`torch.autograd.grad` inside a transform. See NOTE [Whose graph]."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter, Token
from layerstack.core.modes import Rewrites
from layerstack.core.ops import picked
from layerstack.core.stack import run_on, with_grad_modes
from layerstack.core.wrapper import Wrapper, without_dead_wrappers
from layerstack.errors import TransformError, UnsupportedError
from layerstack.interpreters.autodiff.late_leaves import check_recorded
from layerstack.interpreters.autodiff.tracked import TrackedTensor, autograd_state, lift
from layerstack.interpreters.vmap.batched_tensor import batch_each
from layerstack.interpreters.vmap.lane_hooks import only_lane
from layerstack.interpreters.vmap.state import vmap_state
from layerstack.ordinary.autograd.engine import Gradients, LaneRows, Pass, run_engine
from layerstack.ordinary.autograd.flags import holds_state
from layerstack.ordinary.autograd.hooks import is_guarded
from layerstack.ordinary.autograd.levels import (
    handling_layer,
    leaves_under,
    refuse_payloads,
    value_of,
    with_lanes_at,
    wrapper_of,
)
from layerstack.rules.batched import Batched

# Each row of a pass for shared inputs costs a whole batch's memory.
_ROWS_AT_ONCE = 16


def _grad(
    func: Any,
    outputs: Any,
    inputs: Any,
    *,
    grad_outputs: Any,
    retain_graph: bool | None,
    create_graph: bool,
    allow_unused: bool,
    is_grads_batched: bool,
    materialize_grads: bool,
    **_: Any,
) -> tuple[Tensor | None, ...]:
    task = new_pass(outputs, grad_outputs, inputs, retain_graph, create_graph, is_grads_batched)
    results = []
    for i, (grad, wanted) in enumerate(zip(gradients(task), inputs, strict=True)):
        if grad is None and not allow_unused:
            raise TransformError(
                f"torch.autograd.grad has no gradient for input {i}.",
                "It appears to not have been used in the graph.",
                "Set allow_unused=True if this is the desired behavior.",
            )
        if grad is None and materialize_grads:
            zeros = functools.partial(torch.zeros_like, wanted, requires_grad=create_graph)
            grad = run_on(handling_layer(), zeros)
        results.append(grad)
    return tuple(results)


def new_pass(
    outputs: Any, seeds: Any, inputs: Any, retain: bool | None, create: bool, has_rows: bool = False
) -> Pass:
    """Check the arguments of a pass and fill in the implicit seeds, in the user's own shapes."""
    if not all(isinstance(end, Tensor) for end in (*outputs, *inputs)):
        raise UnsupportedError(
            "A backward pass inside a transform cannot start or end at a GradientEdge.",
            "An edge does not say which transform's graph it belongs to.",
            "Pass the tensor itself.",
        )

    def checked_seeds() -> Any:
        for i, end in enumerate((*outputs, *inputs)):
            if not end.requires_grad:
                name = f"Output {i}" if i < len(outputs) else f"Input {i - len(outputs)}"
                raise TransformError(
                    "Autograd cannot run this backward pass.",
                    f"{name} does not require grad and does not have a grad_fn.",
                    "Call requires_grad_() on the inputs before using them, with grad mode on.",
                )
        given = private.as_tuple_of(seeds, len(outputs))
        return private.make_seeds(outputs, given, is_grads_batched=has_rows)

    ends = [[without_dead_wrappers(t) for t in each] for each in (outputs, inputs)]
    retain = create if retain is None else retain
    return Pass(
        ends[0], run_on(handling_layer(), checked_seeds), ends[1], retain, create, int(has_rows)
    )


def gradients(task: Pass) -> Gradients:
    """Return a gradient, or None, for each input."""
    layer = handling_layer()
    if layer is None:
        return run_engine(task)
    if layer.traits.has_graph and not skips_layer(layer, task):
        return _on_own_graph(layer, task)
    if layer.traits.has_lanes:
        return _for_each_lane(layer, task)
    return _below(layer, task)


def on_values(layer: Interpreter, task: Pass) -> Pass:
    refuse_payloads(layer, "a backward pass", [*task.outputs, *task.seeds])
    outputs, seeds, inputs = ([value_of(layer, t) for t in ends] for ends in task[:3])
    return task._replace(outputs=outputs, seeds=seeds, inputs=inputs)


def _below(layer: Interpreter, task: Pass) -> Gradients:
    lowered = on_values(layer, task)
    return run_on(layer.below, lambda: gradients(lowered))


# Under a Grad or Jvp layer


def skips_layer(layer: Interpreter, task: Pass) -> bool:
    """Whether a pass concerns only the layers below a Grad layer, which has recorded none of it."""
    if not layer.traits.reverse_mode:
        return False
    with private.no_torch_function():
        outputs, inputs = ([lift(layer.token, t) for t in ts] for ts in (task.outputs, task.inputs))
        if not any(t.requires_grad for t in (*outputs, *task.seeds)):
            return True
        return bool(inputs) and not task.create_graph and not any(t.requires_grad for t in inputs)


def on_lifted(layer: Interpreter, task: Pass) -> tuple[Pass, list[int]]:
    """Lift a pass, and list the places of the inputs whose gradients belong to a layer below."""
    with private.no_torch_function():
        outputs, inputs = ([lift(layer.token, t) for t in ts] for ts in (task.outputs, task.inputs))
        if not all(end.requires_grad for end in (*outputs, *inputs)):
            raise UnsupportedError(
                f"Plain autograd under {layer.name} cannot reach one of these tensors.",
                "It requires grad only for an enclosing transform, so nothing was recorded here.",
                "Call requires_grad_() on it inside the function, or use layerstack.grad.",
            )
    check_recorded(outputs, inputs)
    pairs = enumerate(zip(task.inputs, inputs, strict=True))
    outside = [i for i, (given, leaf) in pairs if given is not leaf and not holds_state(leaf)]
    return task._replace(outputs=outputs, inputs=inputs), outside


def _on_own_graph(layer: Interpreter, task: Pass) -> Gradients:
    here, outside = on_lifted(layer, task)
    if not outside:
        return run_engine(here)
    # An outside input may also be reached through other outside tensors.
    wrappers = autograd_state(layer.token).wrappers
    with private.no_torch_function():
        leaves = {
            id(leaf): leaf
            for leaf in leaves_under(here.outputs)
            if isinstance(leaf, TrackedTensor) and wrappers.get(id(leaf.value)) is leaf
        }
        ends = [leaf for leaf in leaves.values() if not holds_state(leaf)]
    grads = list(run_engine(here._replace(inputs=[*here.inputs, *ends])))
    arrived = zip(ends, grads[len(here.inputs) :], strict=True)
    reached = [(leaf.value, grad) for leaf, grad in arrived if grad is not None]
    if reached:
        sources, seeds = zip(*reached, strict=True)
        onward = task._replace(outputs=sources, seeds=seeds, inputs=picked(task.inputs, outside))
        for i, grad in zip(outside, _continued(layer, onward), strict=True):
            grads[i] = grad
    return grads[: len(here.inputs)]


def _continued(layer: Interpreter, task: Pass) -> Gradients:
    """Carry this layer's gradients on through a graph from outside it."""
    ends = (*task.outputs, *task.inputs)
    if run_on(layer.below, lambda: all(t.is_leaf for t in task.outputs)):
        return _as_they_are(task)
    if layer.level == 1 and not any(isinstance(t, Wrapper) for t in ends):
        return run_engine(task)
    if layer.traits.reverse_mode and not task.create_graph:
        return _below(layer, task)
    # The layers below would drop this one's derivatives, so only ask them if a path exists.
    is_inner = run_on(layer.below, lambda: [not t.is_leaf for t in task.outputs])
    for i, wanted in enumerate(task.inputs):
        others = [k for k, t in enumerate(task.outputs) if is_inner[k] and t is not wanted]
        outputs, seeds = ([each[k] for k in others] for each in task[:2])
        probe = Pass(outputs, seeds, [wanted], True, False, task.row_dims, task.lane_rows)
        if others and _below(layer, probe)[0] is not None:
            raise UnsupportedError(
                f"torch.autograd.grad under {layer.name} cannot follow this graph.",
                f"The output depends on input {i} through work done before the transform began.",
                "Do that work inside the function, or use layerstack.grad.",
            )
    return _as_they_are(task)


def _as_they_are(task: Pass) -> Gradients:
    by_source = dict(zip(map(id, task.outputs), task.seeds, strict=True))
    return [by_source.get(id(t)) for t in task.inputs]


# Under a vmap


def _for_each_lane(layer: Interpreter, task: Pass) -> Gradients:
    rows, token = task.row_dims, layer.token
    if all(wrapper_of(layer, t) is None for t in task.outputs):
        if all(wrapper_of(layer, t) is None for t in task.seeds):
            return _below(layer, task)
        # The lanes pull different seeds through one graph, which has no lanes of its own.
        seeds = [with_lanes_at(layer, seed, 0) for seed in task.seeds]
        lowered = on_values(layer, task)._replace(seeds=seeds, row_dims=rows + 1)
        return _batched(
            token, run_on(layer.below, lambda: gradients(lowered)), [0] * len(task.inputs)
        )
    lowered = on_lanes(layer, task)
    wrappers: list[Any] = [wrapper_of(layer, t) for t in task.inputs]
    shared = [t for t, wrapper in zip(lowered.inputs, wrappers, strict=True) if wrapper is None]
    own = [wrapper.value for wrapper in wrappers if wrapper is not None]
    # The pass must go on to these, to find out whether they have uses that their stand-ins miss.
    guarded = [t for t in task.inputs if is_guarded(layer, t)]

    def run() -> Gradients:
        retain = lowered.retain_graph or bool(shared)
        first = lowered._replace(inputs=[*own, *guarded], retain_graph=retain)
        of_own = iter(gradients(first) if own else ())
        of_shared = iter(
            _of_shared_inputs(token, lowered._replace(inputs=shared)) if shared else ()
        )
        return [next(of_shared if wrapper is None else of_own) for wrapper in wrappers]

    dims = [0 if wrapper is None else rows + wrapper.lanes.dim for wrapper in wrappers]
    return _batched(token, run_on(layer.below, run), dims)


def on_lanes(layer: Interpreter, task: Pass) -> Pass:
    """Unwrap a pass for a vmap, with the lanes first in outputs, and after the rows in seeds."""
    modes = True, private.is_fwd_grad_enabled()
    outputs = with_grad_modes(*modes, lambda: [with_lanes_at(layer, t, 0) for t in task.outputs])
    seeds = [with_lanes_at(layer, seed, task.row_dims) for seed in task.seeds]
    # Another run of the function may pass through the part of the graph that came before this one.
    retain = task.retain_graph or vmap_state(layer).rerun is not None
    return on_values(layer, task)._replace(outputs=outputs, seeds=seeds, retain_graph=retain)


def _of_shared_inputs(vmap: Token, task: Pass) -> Gradients:
    """Under the layer below a vmap, get each lane's gradient for inputs that the lanes share."""
    size, rows = task.outputs[0].shape[0], task.row_dims
    parts = []
    for start in range(0, size or 1, _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, size)
        seeds = [_one_lane_per_row(seed, rows, start, stop) for seed in task.seeds]
        retain = task.retain_graph or stop < size
        by_lane = task._replace(lane_rows=(*task.lane_rows, LaneRows(vmap, start, rows + 1)))
        parts.append(
            gradients(by_lane._replace(seeds=seeds, retain_graph=retain, row_dims=rows + 1))
        )
    columns: list[Any] = list(zip(*parts, strict=True))
    return [None if column[0] is None else torch.cat(column) for column in columns]


def _one_lane_per_row(seed: Tensor, lane_dim: int, start: int, stop: int) -> Tensor:
    lanes = torch.arange(start, stop, device=seed.device)
    return only_lane(lanes.view(-1, *[1] * seed.ndim), seed, lane_dim)


def _batched(token: Any, grads: Gradients, dims: list[int]) -> Gradients:
    pairs = zip(grads, dims, strict=True)
    return batch_each((None if g is None else Batched(g, dim) for g, dim in pairs), token)


REWRITES: Rewrites = {torch.autograd.grad: _grad}
