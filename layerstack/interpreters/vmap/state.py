"""What a Vmap layer remembers, and how to find the lanes of a tensor."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from layerstack.core.interpreter import Interpreter, VmapInterpreterMeta
from layerstack.core.ops import Args, Kwargs, Op, leaves_in, map_tensors
from layerstack.core.ragged import Ragged
from layerstack.errors import LoopWarning, warn
from layerstack.interpreters.vmap.batched_tensor import BatchedTensor
from layerstack.interpreters.vmap.fresh import FreshTensors
from layerstack.interpreters.vmap.reruns import Rerun
from layerstack.rules.batched import Batched

if TYPE_CHECKING:
    from layerstack.interpreters.vmap.failures import Failure

# An op's arguments and keywords as a rule takes them, and whether any is `Batched`.
Operands = tuple[Args, Kwargs, bool]


@dataclass(slots=True, eq=False)
class VmapState:
    fresh: FreshTensors = field(default_factory=FreshTensors)
    # The ops and Functions that have run once for each lane, with a warning.
    looped: set[Op | str] = field(default_factory=set)
    # Set if the function runs more than once, on chunks or groups of the lanes.
    rerun: Rerun | None = None
    # The ops that raised for all lanes what a loop may raise for only some.
    failures: list[Failure] = field(default_factory=list)
    # The outside leaves into whose `.grad` a backward pass has summed the lanes.
    summed_leaves: dict[int, Tensor] = field(default_factory=dict)


def vmap_state(layer: Interpreter) -> VmapState:
    assert isinstance(layer.token.state, VmapState)
    return layer.token.state


def meta_of(layer: Interpreter) -> VmapInterpreterMeta:
    assert isinstance(layer.meta, VmapInterpreterMeta)
    return layer.meta


def lanes_of(layer: Interpreter, tensor: Tensor) -> Batched | Tensor:
    """From user code with `layer` on top, unwrap a tensor if it differs between lanes."""
    tensor = tensor.dense() if type(tensor) is Ragged else tensor
    fresh, current = vmap_state(layer).fresh, tensor
    if fresh.any_promoted and tensor in fresh:
        current = torch.ops.aten.alias.default(tensor)  # Any op finds the stand-in.
    if isinstance(current, BatchedTensor) and current.token is layer.token:
        return current.lanes
    return tensor


def operands_of(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Operands:
    token = layer.token
    fresh: FreshTensors = token.state.fresh
    if op.flat and not fresh.any_promoted:
        operands, batched = [], False
        for arg in args:
            if isinstance(arg, BatchedTensor) and arg.token is token:
                arg, batched = arg.lanes, True
            operands.append(arg)
        return operands, kwargs, batched

    def unwrap(tensor: Tensor) -> Batched | Tensor:
        tensor = fresh.current(layer, tensor) if fresh.any_promoted else tensor
        return (
            tensor.lanes if isinstance(tensor, BatchedTensor) and tensor.token is token else tensor
        )

    both = map_tensors(unwrap, (args, kwargs))
    return both[0], both[1], next(leaves_in(Batched, both), None) is not None


def warn_of_loop(layer: Interpreter, what: Op | str, lack: str, remedy: str) -> None:
    if what not in (looped := vmap_state(layer).looped):
        looped.add(what)
        warn(
            f"{what} has no batching rule {lack}, so vmap runs it once for each example. "
            f"The result is right, but slow; {remedy}.",
            LoopWarning,
        )
