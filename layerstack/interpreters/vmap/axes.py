"""The Vmap layer of a named axis, which answers the collectives that are addressed to it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack.core.interpreter import Interpreter, RandomnessType
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, each_tensor
from layerstack.errors import UnsupportedError
from layerstack.interpreters.vmap import layer as vmap
from layerstack.interpreters.vmap.batched_tensor import batch
from layerstack.interpreters.vmap.collective_ops import NAMESPACE, collectives
from layerstack.interpreters.vmap.ranks import summing_dtype
from layerstack.interpreters.vmap.shards import Shard
from layerstack.interpreters.vmap.state import VmapState, lanes_of, meta_of
from layerstack.rules.batched import Batched, lanes_first


@dataclasses.dataclass(frozen=True)
class Axis:
    """The axis of one run of a vmap's function."""

    name: str | None
    device: torch.device
    # This process's part of the axis, if it spans several.
    shard: Shard | None = None
    # Where the run's lanes lie among the vmap's: the first one's place, or each one's.
    start: int = 0
    group: list[int] | None = None
    # Why the run may not hold all the lanes.
    partial: str | None = None


class NamedState(VmapState):
    __slots__ = ("axis",)
    axis: Axis


def named_layer(axis: Axis, size: int, randomness: RandomnessType) -> Interpreter:
    plain = Interpreter.vmap(size, randomness)
    state = NamedState()
    state.axis = axis
    plain.token.state = state
    return plain.with_handlers(process=process)


def axis_of(layer: Interpreter) -> Axis | None:
    state = layer.token.state
    return state.axis if isinstance(state, NamedState) else None


def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    state: NamedState = layer.token.state
    axis = state.axis
    if op.namespace == NAMESPACE and op.name in _ANSWERS and args[-1] == axis.name:
        operands = each_tensor(lambda x: under(layer, lanes_of, layer, x), args[:-1])
        size = meta_of(layer).batch_size
        result = under(layer.below, _ANSWERS[op.name], axis, size, *operands)
        if isinstance(result, Batched):
            return batch(result, layer.token)
        state.fresh.note_results(op, args, kwargs, result)
        return result
    if op.is_random and axis.shard is not None:
        generator = op.bind(args, kwargs).get("generator")
        if generator is not None:
            axis.shard.adopt(generator)
    return vmap.process(layer, op, args, kwargs)


def _psum(axis: Axis, size: int, x: Batched | Tensor, what: str) -> Tensor:
    _require_all_lanes("psum", axis)
    if axis.shard is None:
        return sum_of_lanes(x, size, x.dtype)
    wide = summing_dtype(x)
    total: Tensor = collectives().sum_ranks(sum_of_lanes(x, size, wide), what, axis.shard.key)
    return total if wide == x.dtype else total.to(x.dtype)


def sum_of_lanes(x: Batched | Tensor, size: int, dtype: torch.dtype) -> Tensor:
    lanes, dim = (x.value, x.dim) if isinstance(x, Batched) else (lanes_first(x, size), 0)
    return (lanes if dtype is lanes.dtype else lanes.to(dtype)).sum(dim)


def _all_gather(axis: Axis, size: int, x: Batched | Tensor, what: str) -> Tensor:
    _require_all_lanes("all_gather", axis)
    lanes, shard = lanes_first(x, size), axis.shard
    if shard is None:
        return lanes.clone(memory_format=torch.contiguous_format)
    joined: Tensor = collectives().join_ranks(lanes, int(shard.start), size, what, shard.key)
    return joined


def _axis_index(axis: Axis, size: int) -> Batched:
    if axis.group is None:
        places = torch.arange(axis.start, axis.start + size, device=axis.device)
    else:
        places = torch.tensor(axis.group, device=axis.device) + axis.start
    return Batched(places + axis.shard.start if axis.shard else places)


_ANSWERS: dict[str, Callable[..., Batched | Tensor]] = {
    "psum": _psum,
    "all_gather": _all_gather,
    "axis_index": _axis_index,
}


def _require_all_lanes(who: str, axis: Axis) -> None:
    if axis.partial:
        raise UnsupportedError(
            f"{who} cannot reach all the examples of the axis {axis.name!r}.",
            f"With {axis.partial}, the function runs on only some of them at a time.",
            f"Leave {axis.partial} out, or return the values and reduce them outside the vmap.",
        )
