"""The Vmap layer: run each op once, on all lanes, by its batching rule."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.aliases import is_promoted
from layerstack.core.interpreter import (
    Interpreter,
    RandomnessType,
    VmapInterpreterMeta,
)
from layerstack.core.modes import REWRITES, under
from layerstack.core.ops import (
    Args,
    Kwargs,
    Op,
    leaves_in,
    map_leaves,
    map_tensors,
    op_of,
    tensors_in,
)
from layerstack.core.stack import run_on
from layerstack.core.wrapper import is_recorded, room_of, wrap_views
from layerstack.errors import (
    DivergenceError,
    LoopWarning,
    RandomnessError,
    SharedWriteError,
    warn,
)
from layerstack.interpreters.ties import reshape_keeping_views, ties_of
from layerstack.interpreters.vmap.batched_tensor import (
    BatchedTensor,
    batch,
    has_separate_lanes,
    is_interleaved,
    steps_within,
    with_outer_lanes,
    with_separate_lanes,
)
from layerstack.interpreters.vmap.failures import CHECKS, Failure, may_depend_on_values
from layerstack.interpreters.vmap.fresh import FreshTensors
from layerstack.interpreters.vmap.reruns import Rerun
from layerstack.rules.batched import Batched, BatchInfo, agreed
from layerstack.rules.loop import loop_over
from layerstack.rules.plans import POINTWISE, plan_for
from layerstack.rules.registry import PLANS, Entry

aten = torch.ops.aten
_INDEX, _ALIAS = op_of(aten.index.Tensor), op_of(aten.alias.default)
_RESIZE = op_of(aten.resize_.default)


class VmapState:
    """What one vmap remembers between ops."""

    __slots__ = ("failures", "fresh", "looped", "rerun", "summed_leaves")

    def __init__(self) -> None:
        self.fresh = FreshTensors()
        # The outside leaves into whose `.grad` a backward pass has summed the lanes.
        self.summed_leaves: dict[int, Tensor] = {}
        self.looped: set[Op | str] = set()
        # Set if the function runs more than once, on chunks or groups of the lanes.
        self.rerun: Rerun | None = None
        # The ops that raised for all lanes what a loop may raise for only some.
        self.failures: list[Failure] = []


def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    plan = PLANS.get(op) or plan_for(op)
    try:
        if plan[0] is POINTWISE and op.is_pure and op.flat and op.returns == 1:
            values = _aligned_values(layer, args)
            if values is not None:
                below = layer.below
                result = below.handlers.process(below, op, values, kwargs)
                if result.is_contiguous():
                    return batch(Batched(result), layer.token)
                if not _may_be_scrambled(Batched(result), _operands_of(layer, op, args, kwargs)[0]):
                    return _wrap_new(layer, Batched(result))
        if op.is_inplace_view:
            return _reshape(layer, op, args, kwargs)
        result = _follow(layer, plan, op, args, kwargs)
    except Exception as error:
        _note_error(layer, error, op, args, kwargs)
        raise
    if op in CHECKS and under(layer.below, bool, result) is CHECKS[op]:
        _note_error(layer, None, op, args, kwargs)
    return op.hand_back(args, kwargs, result) if op.writes else result


def _run_shared(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run an op that is the same in all lanes."""
    below, state = layer.below, layer.token.state
    if op.writes and state.rerun:
        note_shared_writes(layer, op, op.written(args, kwargs))
    results = below.handlers.process(below, op, args, kwargs)
    if not any(op.returned_parameters):
        state.fresh.note_results(op, args, kwargs, results)
    return results


def note_shared_writes(layer: Interpreter, writer: object, targets: Sequence[Tensor]) -> None:
    """From inside a handler, tell a rerun of a write that is the same in all lanes, before it."""
    fresh, rerun = layer.token.state.fresh, layer.token.state.rerun
    rerun.note_writes(writer, [t for t in targets if t not in fresh])
    for target in targets if rerun.once else ():
        # The stub that stands for a summed `.grad` has no values to keep.
        if not fresh.made_memory_of(target) and not hasattr(target, "whole"):
            under(layer.below, rerun.once.note, writer, target)


def unwrap_for_read(layer: Interpreter, tensor: Tensor) -> Tensor:
    lanes = run_on(layer, lambda: lanes_of(layer, tensor))
    if not isinstance(lanes, Batched):
        return lanes
    try:
        # A copy, since a write to it could reach only one lane.
        return agreed("a read of a tensor's memory", lanes.at(0).detach(), "its values").clone()
    except DivergenceError as error:
        _claim(layer, error)
        raise


def lend(layer: Interpreter, tensor: Tensor, value: Tensor, method: str) -> Tensor:
    """Lend a copy of a tensor whose lanes have, or may yet get, memory of their own."""
    state, is_lanes = vmap_state(layer), value is not tensor
    if is_lanes or ("storage" not in method and tensor in state.fresh):
        return ties_of(layer).lend(layer, tensor, value)
    if (rerun := state.rerun) and not state.fresh.made_memory_of(tensor):
        run_on(layer.below, lambda: rerun.note_loan(method, tensor))
    return value


def vmap_state(layer: Interpreter) -> VmapState:
    state = layer.token.state
    assert isinstance(state, VmapState)
    return state


def meta_of(layer: Interpreter) -> VmapInterpreterMeta:
    assert isinstance(layer.meta, VmapInterpreterMeta)
    return layer.meta


def lanes_of(layer: Interpreter, tensor: Tensor) -> Batched | Tensor:
    """From user code with `layer` on top, unwrap a tensor if it differs between lanes."""
    fresh, current = layer.token.state.fresh, tensor
    if fresh.any_promoted and tensor in fresh:
        current = aten.alias.default(tensor)  # Any op finds the stand-in.
    if type(current) is BatchedTensor and current.token is layer.token:
        return current.lanes
    return tensor


def _aligned_values(layer: Interpreter, args: Args) -> list[Any] | None:
    """Unwrap the operands of a pointwise op, if they broadcast and promote rightly as they are."""
    token = layer.token
    if token.state.fresh.any_promoted:
        return None
    values, rank, shared_rank, dtype, mixed = [], -1, 0, None, False
    for arg in args:
        if isinstance(arg, Tensor):
            if type(arg) is BatchedTensor and arg.token is token:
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


def _operands_of(
    layer: Interpreter, op: Op, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs, bool]:
    """Return the arguments as a rule takes them, and whether any is batched."""
    token = layer.token
    fresh = token.state.fresh
    if op.flat and not fresh.any_promoted:
        operands, batched = [], False
        for arg in args:
            if type(arg) is BatchedTensor and arg.token is token:
                arg, batched = arg.lanes, True
            operands.append(arg)
        return operands, kwargs, batched

    def unwrap(tensor: Tensor) -> Batched | Tensor:
        tensor = fresh.current(layer, tensor) if fresh.any_promoted else tensor
        return tensor.lanes if type(tensor) is BatchedTensor and tensor.token is token else tensor

    both = map_tensors(unwrap, (args, kwargs))
    return both[0], both[1], next(leaves_in(Batched, both), None) is not None


def _follow(layer: Interpreter, plan: tuple[Entry, ...], op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Try each way of batching the op, until one takes the call."""
    operands, options, batched = _operands_of(layer, op, args, kwargs)
    draws = op.is_random or plan[0].kind == "random rule"
    if not batched and (not draws or _draws_nothing(op, args)):
        if op.is_composite:
            return under(layer, op.run_composite, *args, **kwargs)
        return _run_shared(layer, op, args, kwargs)
    if layer.token.state.looped and _needs_sparse_kernel(op, operands):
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
        if op.writes and differs and _prepare_writes(layer, op, args, kwargs):
            operands, options, batched = _operands_of(layer, op, args, kwargs)
        if kind == "rule":
            if not batched:
                continue
            result = under(layer.below, fn, op.overload, *operands, **options)
            takes_layout = op.is_pure and (plan[0] is POINTWISE or op is _INDEX)
            if takes_layout and _may_be_scrambled(result, operands):
                operands = under(layer.below, map_leaves, Batched, with_outer_lanes, operands)
                result = under(layer.below, fn, op.overload, *operands, **options)
        elif kind in ("random rule", "given rule"):
            mode = "different" if _draws_nothing(op, args) else meta_of(layer).randomness.value
            info = BatchInfo(meta_of(layer).batch_size, mode)
            result = under(layer.below, fn, op.overload, info, *operands, **options)
        else:
            _warn_of_loop(layer, op)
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
    """Only a loop makes sparse lanes, and only a loop can take them: the rules reshape."""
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
        same = [a for a in args if type(a) is BatchedTensor and a.lanes is result]
        if same:
            return same[0]
    if type(result) is Batched:
        return _wrap_new(layer, result)
    given = [id(t) for t in leaves_in(Tensor, args)]
    made = [t for t in leaves_in(Tensor, result) if id(t) not in given]
    token.state.fresh.note_results(op, args, kwargs, made)
    return map_leaves(Batched, lambda lanes: _wrap_new(layer, lanes), result)


def _wrap_new(layer: Interpreter, lanes: Batched) -> BatchedTensor:
    """Wrap a result that aliases nothing. It must allow every `view` that a loop's would."""
    if (lanes.dim or not lanes.value.is_contiguous()) and not has_separate_lanes(lanes):
        lanes = under(layer.below, with_separate_lanes, lanes)
    return batch(lanes, layer.token)


def _reshape(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    target: Tensor = args[0]
    fresh, below = layer.token.state.fresh, layer.below
    if type(target) is BatchedTensor and target.token is layer.token:
        return reshape_keeping_views(layer, op, args, kwargs, process)
    if op.name == "set_" and not any(map(is_recorded, tensors_in(args))):
        assign = functools.partial(REWRITES[Tensor.set_], Tensor.set_, *args, **kwargs)
        run_on(layer, assign)  # As for a wrapper, whose method is ours.
        return target
    # A shared tensor can take the shape of a batched one, which is all that `resize_as_` reads.
    if op.name == "resize_as_":
        op, args = _RESIZE, (target, args[1].shape)
    if not fresh.is_local(target):
        check_runs_once(layer, op)
    is_fresh, is_view = target in fresh, op.functional is not None and op.functional.is_view
    if is_fresh and op is _RESIZE and (room_of(target) or is_promoted(target)):
        # What a resize hides, shows again or outgrows must be each lane's own.
        lanes = process(layer, _ALIAS, (fresh.separate(layer, target, _size(layer)),), {})
        reshape_keeping_views(layer, op, (lanes, *args[1:]), kwargs, process)
        fresh.set_stand_in(target, lanes)
    elif is_fresh and is_view and op.functional:
        fresh.note_reshape(op.functional, args, kwargs, _alias_below(layer, target))
    elif _operands_of(layer, op, args, kwargs)[2]:
        raise _shared_write_error(layer, op, target)
    elif op.name == "set_":
        source = args[1] if len(args) == 2 and isinstance(args[1], Tensor) else None
        fresh.note_new_data(target, _alias_below(layer, target), source)
    below.handlers.process(below, op, args, kwargs)
    return target


def check_runs_once(layer: Interpreter, change: object) -> None:
    """Refuse a change to an outside tensor that a second run could not start without."""
    if (rerun := layer.token.state.rerun) is not None:
        rerun.note_change(change)


def _alias_below(layer: Interpreter, tensor: Tensor) -> Tensor:
    alias: Tensor = layer.below.handlers.process(layer.below, _ALIAS, (tensor,), {})
    return alias


def _size(layer: Interpreter) -> int:
    return meta_of(layer).batch_size


def _prepare_writes(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Give each lane its own copy of what the op writes. Return whether that took a promotion."""
    state, promoted = layer.token.state, False
    written = op.written(args, kwargs)
    for tensor in written:
        is_fresh = tensor in state.fresh
        if is_fresh and (owner := state.fresh.base_of(tensor).other_owner):
            raise _shared_write_error(layer, op, tensor, owner)
        target = state.fresh.current(layer, tensor)
        if type(target) is BatchedTensor and target.token is layer.token:
            if _are_one_memory(target.lanes):
                raise _shared_write_error(layer, op, tensor)
        elif is_fresh:
            state.fresh.promote(layer, tensor, _size(layer))
            promoted = True
        else:
            raise _shared_write_error(layer, op, tensor)
    if state.rerun:
        state.rerun.note_writes(op, state.rerun.arguments_among(written))
    return promoted


def _are_one_memory(lanes: Batched) -> bool:
    value = lanes.value
    is_expanded = value.layout is torch.strided and value.stride(lanes.dim) == 0
    return is_expanded and lanes.batch_size > 1 and value.numel() > 0


def _draws_nothing(op: Op, args: Args) -> bool:
    """Whether this fills a meta tensor, as a module that is built on that device does."""
    return op.is_random and op.writes == ("self",) and args[0].is_meta


def _prepare_draw(
    layer: Interpreter, kind: str, op: Op, args: Args, kwargs: Kwargs, batched: bool
) -> bool:
    """Check a random op against the layer's mode. Return whether the lanes' results differ."""
    randomness, rerun = meta_of(layer).randomness, layer.token.state.rerun
    if rerun:
        rerun.note_draw(randomness, op, args, kwargs)
    refused = randomness is RandomnessType.ERROR or (randomness is RandomnessType.SAME and batched)
    if refused and kind != "random rule":
        raise RandomnessError(
            f'vmap cannot run the random op {op} with randomness="{randomness.value}".',
            "Nothing says that the examples may each draw their own numbers.",
            'Pass randomness="different" to vmap.',
        )
    return batched or randomness is RandomnessType.DIFFERENT


def _claim(layer: Interpreter, error: DivergenceError) -> None:
    """If it was this layer's lanes that disagreed, let its vmap split them."""
    outcomes, error.outcomes = error.outcomes, None
    error.refused_by = error.refused_by or layer.token
    if outcomes is not None and (rerun := layer.token.state.rerun):
        run_on(layer.below, rerun.check_loans)
        rerun.split(outcomes, error)


def _note_error(
    layer: Interpreter, error: Exception | None, op: Op, args: Args, kwargs: Kwargs
) -> None:
    """Hear of an op that has raised, or of a check after which torch will."""
    if isinstance(error, DivergenceError):
        _claim(layer, error)
    elif isinstance(error, SharedWriteError | RandomnessError):
        error.refused_by = error.refused_by or layer.token
    elif not op.is_view and may_depend_on_values(error):
        failures = layer.token.state.failures
        # A composite op fails because one of its parts did, which has been noted.
        if error is None or not failures or failures[-1].error is not error:
            operands, options, batched = _operands_of(layer, op, args, kwargs)
            if batched:
                failures.append(Failure.of(error, op, operands, options))


def check_handled_errors(layer: Interpreter) -> None:
    """The function has returned, so it caught each failure, even in lanes that had none."""
    try:
        for failure in layer.token.state.failures:
            run_on(layer.below, functools.partial(failure.check, _size(layer)))
    except DivergenceError as error:
        _claim(layer, error)
        raise


def _warn_of_loop(layer: Interpreter, op: Op) -> None:
    if op not in layer.token.state.looped:
        layer.token.state.looped.add(op)
        warn(
            f"{op} has no batching rule for this call, so vmap runs it once for each example. "
            "The result is right, but slow; layerstack.register_batching_rule can add a rule.",
            LoopWarning,
        )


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
