"""Ops that write or reshape in place under a vmap: each lane needs a target of its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from layerstack.core.aliases import is_promoted
from layerstack.core.interpreter import Interpreter, OpHandler
from layerstack.core.modes import REWRITES, under
from layerstack.core.ops import Args, Kwargs, Op, op_of, tensors_in
from layerstack.core.shape_dtype import spans_cross
from layerstack.core.stack import run_on
from layerstack.core.wrapper import is_recorded, memory_of, room_of
from layerstack.errors import SharedWriteError, TransformError
from layerstack.interpreters.ties import reshape_keeping_views
from layerstack.interpreters.vmap.batched_tensor import BatchedTensor
from layerstack.interpreters.vmap.reruns import Rerun
from layerstack.interpreters.vmap.state import meta_of, operands_of, vmap_state
from layerstack.interpreters.vmap.summed_grads import SumOverLanes
from layerstack.rules.batched import Batched

aten = torch.ops.aten
_ALIAS, _RESIZE = op_of(aten.alias.default), op_of(aten.resize_.default)


def prepare_writes(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Give each lane its own copy of what the op writes. Return whether that took a promotion."""
    state, promoted = vmap_state(layer), False
    written = op.written(args, kwargs)
    for tensor in written:
        is_fresh = tensor in state.fresh
        if is_fresh and (owner := state.fresh.base_of(tensor).other_owner):
            raise _shared_write_error(layer, op, tensor, owner)
        target = state.fresh.current(layer, tensor)
        if isinstance(target, BatchedTensor) and target.token is layer.token:
            if _are_one_memory(target.lanes):
                raise _shared_write_error(layer, op, tensor)
            if op.is_pointwise or op.name == "copy_":
                _check_overlap(
                    op, target, [state.fresh.current(layer, x) for x in tensors_in(args)]
                )
        elif is_fresh:
            state.fresh.promote(layer, tensor)
            promoted = True
        else:
            raise _shared_write_error(layer, op, tensor)
    if state.rerun:
        state.rerun.note_writes(op, state.rerun.arguments_among(written))
    return promoted


def _check_overlap(op: Op, target: Tensor, operands: list[Tensor]) -> None:
    """Torch refuses this for one example, but cannot see it among the lanes, which leave gaps."""
    for x in operands:
        if x is target or not isinstance(x, BatchedTensor) or memory_of(x) != memory_of(target):
            continue
        if spans_cross(target, x):
            raise TransformError(
                f"vmap cannot run {op} here.",
                "Some elements of an operand and of the target refer to a single memory location, "
                "so the result would depend on the order of the writes.",
                "Clone the operand first.",
            )


def _are_one_memory(lanes: Batched) -> bool:
    value = lanes.value
    is_expanded = value.layout is torch.strided and value.stride(lanes.dim) == 0
    return is_expanded and lanes.batch_size > 1 and value.numel() > 0


def note_shared_writes(layer: Interpreter, rerun: Rerun, op: Op, targets: Sequence[Tensor]) -> None:
    """Tell a rerun of a write that is the same in all lanes, before it happens."""
    fresh = vmap_state(layer).fresh
    rerun.note_writes(op, [t for t in targets if t not in fresh])
    for target in targets:
        if rerun.once and not fresh.made_memory_of(target) and type(target) is not SumOverLanes:
            under(layer.below, rerun.once.note, op, target)


def reshape(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs, process: OpHandler) -> Tensor:
    """Run an op that changes the shape or the memory of its first argument."""
    target: Tensor = args[0]
    fresh, below = vmap_state(layer).fresh, layer.below
    if isinstance(target, BatchedTensor) and target.token is layer.token:
        return reshape_keeping_views(layer, op, args, kwargs, process)
    if op.name == "set_" and not any(map(is_recorded, tensors_in(args))):
        assign = functools.partial(REWRITES[Tensor.set_], Tensor.set_, *args, **kwargs)
        run_on(layer, assign)  # No function mode sees `set_` on a plain tensor.
        return target
    # A shared tensor can take the shape of a batched one, which is all that `resize_as_` reads.
    if op.name == "resize_as_":
        op, args = _RESIZE, (target, args[1].shape)
    if not fresh.is_local(target):
        check_runs_once(layer, op)
    is_fresh, is_view = target in fresh, op.functional is not None and op.functional.is_view
    if is_fresh and op is _RESIZE and (room_of(target) or is_promoted(target)):
        # What a resize hides, shows again or outgrows must be each lane's own.
        lanes = process(layer, _ALIAS, (fresh.separate(layer, target),), {})
        reshape_keeping_views(layer, op, (lanes, *args[1:]), kwargs, process)
        fresh.set_stand_in(target, lanes)
    elif is_fresh and is_view and op.functional:
        fresh.note_reshape(op.functional, args, kwargs, _alias_below(layer, target))
    elif operands_of(layer, op, args, kwargs)[2]:
        raise _shared_write_error(layer, op, target)
    elif op.name == "set_":
        source = args[1] if len(args) == 2 and isinstance(args[1], Tensor) else None
        fresh.note_new_data(target, _alias_below(layer, target), source)
    below.handlers.process(below, op, args, kwargs)
    return target


def check_runs_once(layer: Interpreter, change: object) -> None:
    """Refuse a change to an outside tensor that a second run could not start without."""
    if (rerun := vmap_state(layer).rerun) is not None:
        rerun.note_change(change)


def _alias_below(layer: Interpreter, tensor: Tensor) -> Tensor:
    alias: Tensor = layer.below.handlers.process(layer.below, _ALIAS, (tensor,), {})
    return alias


def _shared_write_error(
    layer: Interpreter, op: Op, target: Tensor, owner: str | None = None
) -> SharedWriteError:
    count = meta_of(layer).batch_size
    remedy = (
        "Write it out of place (total = total + ...), make the target inside the function, or "
        "pass it as a mapped argument, so that each example has its own."
    )
    if owner:
        remedy = f"Its memory also belongs to {owner}. Write a clone of it."
    elif op.updates_statistics:
        remedy = (
            "Use eval mode, map over stacked buffers (stack_module_state), or drop the running "
            "statistics (replace_all_batch_norm_modules_)."
        )
    return SharedWriteError(
        f"vmap cannot run {op} here.",
        f"The target, of shape {tuple(target.shape)}, is one tensor shared by all {count} "
        f"examples, but what is written differs between them, so there is no room for {count} "
        "results.",
        remedy,
    )
