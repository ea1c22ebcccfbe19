"""The Vmap layer: run each op once, on all lanes, by its batching rule."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter, RandomnessType
from layerstack.core.mimics import MET_SUBCLASSES, has_nested
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, leaves_in, map_leaves, op_of
from layerstack.core.stack import run_on
from layerstack.core.wrapper import wrap_views
from layerstack.errors import DivergenceError, UnsupportedError
from layerstack.interpreters.ties import ties_of
from layerstack.interpreters.vmap import torch_collectives
from layerstack.interpreters.vmap.batched_tensor import (
    BatchedTensor,
    batch,
    has_separate_lanes,
    is_interleaved,
    steps_within,
    with_outer_lanes,
    with_separate_lanes,
)
from layerstack.interpreters.vmap.failures import CHECKS, claim, note_error
from layerstack.interpreters.vmap.reruns import draw_refusal
from layerstack.interpreters.vmap.state import (
    Operands,
    VmapState,
    lanes_of,
    meta_of,
    operands_of,
    vmap_state,
    warn_of_loop,
)
from layerstack.interpreters.vmap.writes import note_shared_writes, prepare_writes, reshape
from layerstack.rules.batched import Batched, BatchInfo, agreed
from layerstack.rules.loop import loop_over
from layerstack.rules.plans import POINTWISE, plan_for
from layerstack.rules.registry import PLANS, Entry

Plan = tuple[Entry, ...]
_INDEX = op_of(torch.ops.aten.index.Tensor)


def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    plan, below = PLANS.get(op) or plan_for(op), layer.below
    try:
        # The common op is elementwise, on operands whose lanes already line up.
        if plan[0] is POINTWISE and (values := _aligned_values(layer, op, args)) is not None:
            result = Batched(below.handlers.process(below, op, values, kwargs))
            if result.value.is_contiguous():
                return batch(result, layer.token)
            if not _may_be_scrambled(result, operands_of(layer, op, args, kwargs)[0]):
                return _wrap_new(layer, result)
        return _process_any(layer, plan, op, args, kwargs)
    except Exception as error:
        if not op.writes and private.has_only_added_plain(error, leaves_in(Tensor, (args, kwargs))):
            # A rule has made an index or the like, which is the same on every rank.
            with private.implicit_replication():
                return _process_any(layer, plan, op, args, kwargs)
        note_error(layer, error, op, args, kwargs)
        raise


def _aligned_values(layer: Interpreter, op: Op, args: Args) -> list[Any] | None:
    """Unwrap the operands of a pointwise op, if they broadcast and promote rightly as they are."""
    token = layer.token
    state: VmapState = token.state
    if state.fresh.any_promoted or not (op.is_pure and op.flat and op.returns == 1):
        return None
    values, rank, shared_rank, dtype, mixed = [], -1, 0, None, False
    for arg in args:
        if isinstance(arg, Tensor):
            if isinstance(arg, BatchedTensor) and arg.token is token:
                ndim = arg.ndim
                if arg.lanes.dim or (rank >= 0 and ndim != rank):
                    return None
                rank, arg = ndim, arg.value
            elif arg.layout is torch.strided:
                shared_rank = max(shared_rank, arg.ndim)
            else:
                return None
            if rank <= 0:
                mixed, dtype = mixed or (dtype is not None and arg.dtype is not dtype), arg.dtype
        values.append(arg)
    return None if rank < shared_rank or (mixed and rank == 0) else values


def _process_any(layer: Interpreter, plan: Plan, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run any op: by its plan if the lanes differ, or else once for all of them."""
    if op.is_inplace_view:
        return reshape(layer, op, args, kwargs, process)
    if MET_SUBCLASSES or not op.is_builtin:
        result = _process_unusual(layer, op, args, kwargs)
        if result is not NotImplemented:
            return op.hand_back(args, kwargs, result) if op.writes else result
    operands, options, batched = operands_of(layer, op, args, kwargs)
    draws = op.is_random or plan[0].kind == "random rule"
    if batched or (draws and not _draws_nothing(op, args)):
        result = _follow(layer, plan, op, args, kwargs, (operands, options, batched))
    elif op.is_composite:
        result = under(layer, op.run_composite, *args, **kwargs)
    else:
        result = _run_shared(layer, op, args, kwargs)
    if op in CHECKS and under(layer.below, bool, result) is CHECKS[op]:
        note_error(layer, None, op, args, kwargs)
    return op.hand_back(args, kwargs, result) if op.writes else result


def _process_unusual(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Take a collective of torch's or an op on a nested tensor, for which no rule is written."""
    if op.namespace in torch_collectives.NAMESPACES:
        return torch_collectives.run(layer, op, args, kwargs)
    if not has_nested(args):
        return NotImplemented
    if operands_of(layer, op, args, kwargs)[2]:
        raise UnsupportedError(
            f"vmap cannot run {op}.",
            "Its result would be a nested tensor for each example, which cannot be stacked.",
            "Compute on the nested tensor's values(), or map over the nested tensor itself.",
        )
    return NotImplemented if op.draws(args, kwargs) else _run_shared(layer, op, args, kwargs)


def _run_shared(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run an op that is the same in all lanes."""
    below = layer.below
    state: VmapState = layer.token.state
    if op.writes and state.rerun:
        note_shared_writes(layer, state.rerun, op, op.written(args, kwargs))
    results = below.handlers.process(below, op, args, kwargs)
    if not any(op.returned_parameters):
        state.fresh.note_results(op, args, kwargs, results)
    return results


def _follow(
    layer: Interpreter, plan: Plan, op: Op, args: Args, kwargs: Kwargs, unwrapped: Operands
) -> Any:
    """Try each way of batching the op, until one takes the call."""
    operands, options, batched = unwrapped
    state: VmapState = layer.token.state
    if state.looped and _needs_sparse_kernel(op, operands):
        plan = plan[-1:]
    for kind, fn in plan:
        if kind == "decomposition":
            result = under(layer, fn, op.overload, *args, **kwargs)
            if result is not NotImplemented:
                return result
            continue
        differs = batched
        if op.is_random or kind == "random rule":
            differs = _prepare_draw(layer, kind, op, args, kwargs, batched)
            if not differs and kind != "random rule":
                return _run_shared(layer, op, args, kwargs)
        if op.writes and differs and prepare_writes(layer, op, args, kwargs):
            operands, options, batched = operands_of(layer, op, args, kwargs)
        if kind == "rule":
            if not batched:
                continue
            result = under(layer.below, fn, op.overload, *operands, **options)
            takes_layout = op.is_pure and (POINTWISE in plan or op is _INDEX)
            if takes_layout and _may_be_scrambled(result, operands):
                operands = under(layer.below, map_leaves, Batched, with_outer_lanes, operands)
                result = under(layer.below, fn, op.overload, *operands, **options)
        elif kind in ("random rule", "given rule"):
            mode = "different" if _draws_nothing(op, args) else meta_of(layer).randomness.value
            info = BatchInfo(meta_of(layer).batch_size, mode)
            result = under(layer.below, fn, op.overload, info, *operands, **options)
        else:
            remedy = "layerstack.register_batching_rule can add a rule"
            warn_of_loop(layer, op, "for this call", remedy)
            size = meta_of(layer).batch_size
            result = under(layer.below, loop_over, size, op.overload, *operands, **options)
        if result is not NotImplemented:
            return _wrap(layer, op, args, kwargs, result)
    raise AssertionError(f"the plan for {op} does not end in the loop")


def _may_be_scrambled(result: Any, operands: Args) -> bool:
    """Whether the dims of each lane may lie in another order than a loop's result has them.

    An elementwise kernel orders its result's dims by its operands' strides. Lanes that lie between
    the elements of an operand, as with `in_dims=-1`, can displace the dims that it is broadcast to.
    """
    if type(result) is not Batched or result.value.is_contiguous():
        return False
    is_in_order = all(outer >= inner for outer, inner in itertools.pairwise(steps_within(result)))
    return not is_in_order and any(map(is_interleaved, leaves_in(Batched, operands)))


def _needs_sparse_kernel(op: Op, operands: Args) -> bool:
    """Whether an operand is sparse. The rules would reshape it, so the op must be looped."""
    lanes = leaves_in(Batched, operands)
    return op.is_pure and any(x.value.layout is not torch.strided for x in lanes)


def _wrap(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs, result: Any) -> Any:
    token = layer.token
    if op.is_view:
        if type(result) is Batched and not torch.is_inference_mode_enabled():
            return batch(result, token)
        return wrap_views(args[0], lambda lanes: batch(lanes, token), result, Batched)
    if op.writes and all(op.returned_parameters):
        return None
    if op.is_composite and type(result) is Batched:  # It may hand back an argument.
        same = [a for a in args if isinstance(a, BatchedTensor) and a.lanes is result]
        if same:
            return same[0]
    if type(result) is Batched:
        return _wrap_new(layer, result)
    given = [id(t) for t in leaves_in(Tensor, args)]
    made = [t for t in leaves_in(Tensor, result) if id(t) not in given]
    vmap_state(layer).fresh.note_results(op, args, kwargs, made)
    return map_leaves(Batched, lambda lanes: _wrap_new(layer, lanes), result)


def _wrap_new(layer: Interpreter, lanes: Batched) -> BatchedTensor:
    """Wrap a result that aliases nothing. It must allow every `view` that a loop's would."""
    if (lanes.dim or not lanes.value.is_contiguous()) and not has_separate_lanes(lanes):
        lanes = under(layer.below, with_separate_lanes, lanes)
    return batch(lanes, layer.token)


def _draws_nothing(op: Op, args: Args) -> bool:
    """Whether this fills a meta tensor, as a module that is built on that device does."""
    return op.is_random and op.writes == ("self",) and args[0].is_meta


def _prepare_draw(
    layer: Interpreter, kind: str, op: Op, args: Args, kwargs: Kwargs, batched: bool
) -> bool:
    """Check a random op against the layer's mode. Return whether the lanes' results differ."""
    randomness, rerun = meta_of(layer).randomness, vmap_state(layer).rerun
    if rerun:
        rerun.note_draw(randomness, op, args, kwargs)
    refused = randomness is RandomnessType.ERROR or (randomness is RandomnessType.SAME and batched)
    if refused and kind != "random rule":
        raise draw_refusal(op, randomness)
    return batched or randomness is RandomnessType.DIFFERENT


def unwrap_for_read(layer: Interpreter, tensor: Tensor) -> Tensor:
    lanes = run_on(layer, lambda: lanes_of(layer, tensor))
    if not isinstance(lanes, Batched):
        return lanes
    try:
        # A copy, since a write to it could reach only one lane.
        return agreed("a read of a tensor's memory", lanes.at(0).detach(), "its values").clone()
    except DivergenceError as error:
        claim(layer, error)
        raise


def lend(layer: Interpreter, tensor: Tensor, value: Tensor, method: str) -> Tensor:
    """Lend a copy of a tensor whose lanes have, or may yet get, memory of their own."""
    state, is_lanes = vmap_state(layer), value is not tensor
    if is_lanes or ("storage" not in method and tensor in state.fresh):
        return ties_of(layer).lend(layer, tensor, value)
    if (rerun := state.rerun) and not state.fresh.made_memory_of(tensor):
        run_on(layer.below, lambda: rerun.note_loan(method, tensor))
    return value
