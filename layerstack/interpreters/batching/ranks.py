"""What travels between the processes of a mesh. All of it goes through `torch.distributed`."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from layerstack.core.stack import on_floor
from layerstack.errors import TransformError

# An op can take only a string, and a backward pass may use it long after the vmap has ended.
_GROUPS: dict[str, tuple[weakref.ref[Any], str]] = {}


class Ranks:
    """The processes along one dim of a mesh."""

    def __init__(self, group: Any, device_type: str) -> None:
        self.key: str = group.group_name
        self.rank: int = distributed.get_rank(group)
        self.device_type = device_type
        _GROUPS[self.key] = weakref.ref(group), device_type

    def exchange(self, what: str, numbers: Sequence[int]) -> list[list[int]]:
        """Return every rank's two numbers. All must be doing the same thing, which `what` names."""
        return on_floor(lambda: _exchange(self.key, what, numbers))


def add_up(x: Tensor, key: str) -> Tensor:
    """Return the sum of every rank's `x`."""
    # A back end that is handed unequal sizes aborts the process, or hangs.
    what = f"a collective on {x.dtype} values of shape {tuple(x.shape)}"
    _exchange(key, what, (0, 0))
    group, device_type = _group(key)
    total = x.new_empty(x.shape, device=device_type).copy_(x)
    if total.numel():
        _communicate(what, lambda: distributed.all_reduce(total, group=group))
    return total.to(x.device)


def _group(key: str) -> tuple[Any, str]:
    reference, device_type = _GROUPS[key]
    group = reference()
    if group is None:
        raise TransformError(
            "A collective cannot reach the other ranks.",
            "The process group of its mesh has been destroyed.",
            "Finish the backward pass before calling destroy_process_group.",
        )
    return group, device_type


def _exchange(key: str, what: str, numbers: Sequence[int]) -> list[list[int]]:
    group, device_type = _group(key)
    mine = torch.tensor([zlib.crc32(what.encode()), *numbers], device=device_type)
    rows = [torch.empty_like(mine) for _ in range(group.size())]
    _communicate(what, lambda: distributed.all_gather(rows, mine, group=group))
    table = torch.stack(rows).tolist()
    rank = distributed.get_rank(group)
    if others := [i for i, row in enumerate(table) if row[0] != table[rank][0]]:
        raise TransformError(
            "The ranks of the mesh are out of step.",
            f"Rank {rank} has reached {what}, and ranks {others} something else.",
            "Have every rank run the same collectives, in the same order, on examples of the same "
            "shape and dtype.",
        )
    return [row[1:] for row in table]


def _communicate(what: str, call: Callable[[], Any]) -> None:
    try:
        call()
    except RuntimeError as error:
        raise TransformError(
            f"The ranks of the mesh could not complete {what}.",
            f"torch.distributed reports: {str(error).splitlines()[0]}",
            "Look in the other ranks' logs for one that has died or is stuck. If one is only slow, "
            "raise the timeout of init_process_group.",
        ) from error
