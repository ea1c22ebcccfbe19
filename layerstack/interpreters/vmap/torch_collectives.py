"""The collectives of `torch.distributed` under a vmap: one call carries all the lanes.

They split and join only along dim 0, so with the lanes last, each gives every lane what it would
get alone. The call is waited for at once, since the lanes must be copied out of its buffers.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, leaves_in, map_leaves, tensors_in
from layerstack.errors import UnsupportedError
from layerstack.interpreters.vmap.batched_tensor import batch
from layerstack.interpreters.vmap.ranks import ranks_of
from layerstack.interpreters.vmap.state import meta_of, operands_of
from layerstack.rules.batched import Batched, lanes_first

NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")
_WAITS = ("wait_tensor", "_wrap_tensor_autograd")
# The ops that not every rank of a group calls, or that carry no values.
_UNPAIRED = ("send", "recv", "p2p", "barrier", "check_for_nan")


def run(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Return NotImplemented if the call is the same for all lanes, on every rank."""
    operands, options, is_mapped = operands_of(layer, op, args, kwargs)
    if op.name in _WAITS:
        return under(layer, torch.clone, args[0]) if is_mapped else NotImplemented
    if any(word in op.name for word in _UNPAIRED):
        if is_mapped:
            raise UnsupportedError(
                f"vmap cannot run {op} on a tensor that differs between the examples.",
                "The other rank cannot know that it is to get all of them.",
                "Use a collective such as broadcast, or send the whole batch outside the vmap.",
            )
        return NotImplemented
    if not _any_rank_maps(layer, op, op.bind(args, kwargs), is_mapped):
        return NotImplemented
    size = meta_of(layer).batch_size

    def lanes_last(x: Batched | Tensor) -> Tensor:
        lanes: Tensor = torch.atleast_2d(lanes_first(x, size).movedim(0, -1))
        return lanes.clone(memory_format=torch.contiguous_format)

    values, named = under(
        layer.below, map_leaves, Batched | Tensor, lanes_last, (operands, options)
    )
    results = under(layer.below, op.overload, *values, **named)
    if op.namespace == "c10d":  # Its schema does not say so, but it writes its first argument.
        work = results[-1] if isinstance(results, tuple) else results
        if work is not None:
            work.wait()
        targets, outputs = list(tensors_in(args[0])), list(tensors_in(values[0]))
    else:
        targets = op.written(args, kwargs) if op.writes else []
        outputs = [under(layer.below, private.wait_for, y) for y in tensors_in(results)]
    mapped: list[Tensor] = [
        batch(Batched(under(layer.below, _lanes_apart, y)), layer.token) for y in outputs
    ]
    if op.namespace == "c10d" or op.writes:
        for target, result in zip(targets, mapped, strict=True):
            under(layer, lambda: target.copy_(result.view(target.shape)))  # noqa: B023
        return (args[0], results[-1]) if isinstance(results, tuple) else results
    if op.name.startswith(("all_reduce", "broadcast")):  # An example may have had no dims.
        sources = leaves_in(Tensor, args[0])
        mapped = [under(layer, y.view, x.shape) for x, y in zip(sources, mapped, strict=True)]
    return mapped[0] if isinstance(results, Tensor) else mapped


def _lanes_apart(result: Tensor) -> Tensor:
    return result.movedim(-1, 0).clone(memory_format=torch.contiguous_format)


def _any_rank_maps(layer: Interpreter, op: Op, named: Kwargs, is_mapped: bool) -> bool:
    """Ask the other ranks: a buffer that is to receive a broadcast is the same in all lanes."""
    group = private.process_group(named.get("process_group", named.get("group_name")))
    ranks = ranks_of(group, next(tensors_in(named)).device.type)
    mine = meta_of(layer).batch_size, int(is_mapped)
    table = ranks.exchange(f"{op} in a vmap", mine)
    sizes, is_needed = [size for size, _ in table], any(flag for _, flag in table)
    if is_needed and len(set(sizes)) > 1:
        raise UnsupportedError(
            f"vmap cannot run {op}.",
            f"It pairs the examples of the ranks by position, and they have {sizes} of them.",
            "Give the ranks batches of one size, or reduce over all examples with psum and mesh=.",
        )
    return is_needed
