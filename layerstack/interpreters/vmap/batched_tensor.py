"""The wrapper that shows user code one example of a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Token
from layerstack.core.ops import map_leaves
from layerstack.core.wrapper import Wrapper, mirror, new_wrapper, room_of
from layerstack.errors import UnsupportedError
from layerstack.rules.batched import Batched


class BatchedTensor(Wrapper):
    __slots__ = ("lanes",)
    lanes: Batched
    outlives_layer: ClassVar[bool] = False

    def like(self, value: Tensor) -> BatchedTensor:
        return batch(Batched(value, self.lanes.dim), self.token)

    def rewrapper(self) -> Callable[[Tensor], Tensor]:
        dim, token = self.lanes.dim, self.token
        return lambda value: batch(Batched(value, dim), token)

    def show(self, name: str, attribute: Any) -> Any:
        value, dim = self.value, self.lanes.dim
        if not isinstance(attribute, Tensor) or not attribute.ndim:
            return private.without_dim(attribute, dim)
        if attribute.ndim == value.ndim and attribute.shape[dim] == value.shape[dim]:
            return self.like(attribute)
        raise UnsupportedError(
            f"vmap cannot read {name} of this {type(self).__name__}.",
            "It belongs to the whole batch, and its shape does not show where the examples are.",
            "Use the tensor through torch's ops, or map its inner tensors.",
        )

    def describe(self) -> str:
        return f"vmap[dim={self.lanes.dim}]"

    @property
    def requires_grad(self) -> bool:
        """A vmap records no graph, so the value answers. User code goes to `flags.py` instead."""
        return super().requires_grad or self.value.requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    def room(self) -> int:
        """Count the room of the last lane, which has the least. No lane may reach into the next."""
        value, dim = self.value, self.lanes.dim
        if value.numel() == 0:
            return 0
        step, others = value.stride(dim), value.shape[dim] - 1
        room = room_of(value) - others * step
        return min(room, step) if others and has_separate_lanes(self.lanes) else room

    def become(self, other: BatchedTensor) -> None:
        super().become(other)
        self.lanes = other.lanes


def batch(lanes: Batched, token: Token) -> BatchedTensor:
    value, dim = lanes.value, lanes.dim
    if value.layout is not torch.strided:
        sparse = mirror(BatchedTensor, token, value, lanes.shape)
        sparse.lanes = lanes
        return sparse
    shape, strides = tuple(value.shape), value.stride()
    if dim:
        shape, strides = shape[:dim] + shape[dim + 1 :], strides[:dim] + strides[dim + 1 :]
    else:
        shape, strides = shape[1:], strides[1:]
    wrapper = new_wrapper(BatchedTensor, token, value, shape, strides)
    wrapper.lanes = lanes
    return wrapper


def batch_each(leaves: Iterable[Any], token: Token) -> list[Any]:
    """From user code, wrap those of `leaves` that are `Batched`."""
    with private.no_torch_function():
        return [batch(x, token) if isinstance(x, Batched) else x for x in leaves]


def has_separate_lanes(lanes: Batched) -> bool:
    """Whether each lane has a stretch of memory to itself, as a loop's results would."""
    if lanes.value.layout is not torch.strided:
        return True
    sizes, strides = lanes.value.shape, lanes.value.stride()
    reach = sum((sizes[d] - 1) * strides[d] for d in range(len(sizes)) if d != lanes.dim)
    return strides[lanes.dim] > reach or sizes[lanes.dim] <= 1 or 0 in sizes


def with_separate_lanes(lanes: Batched) -> Batched:
    """Copy the lanes apart, keeping the order that each one's dims have in memory."""
    value = lanes.at(0)
    order = [0, *sorted(range(1, value.ndim), key=lambda d: -value.stride()[d])]
    if order == sorted(order):
        return Batched(value.clone(memory_format=torch.contiguous_format))
    dense = value.permute(order).clone(memory_format=torch.contiguous_format)
    return Batched(dense.permute([order.index(d) for d in range(value.ndim)]))


def as_stacked(value: Tensor) -> Tensor:
    """Copy a result whose elements share memory, so that a write to one row reaches no other."""
    if value.layout is not torch.strided:
        return value
    return value.clone(memory_format=torch.contiguous_format) if may_overlap(value) else value


def may_overlap(value: Tensor) -> bool:
    """Whether one dim steps into the stretch of another, as after `expand` or `unfold`."""
    if type(value.numel()) is int and value.is_contiguous():
        return False
    reach, dims = 0, list(zip(value.stride(), value.shape, strict=True))
    examples = map_leaves(torch.SymInt, lambda size: private.example_of(size, 2), dims)
    # To compare symbols is to assume the outcome. `jit` checks that, but an export would refuse.
    dims = examples if private.is_faking() else dims
    for i in sorted(range(len(dims)), key=examples.__getitem__):
        step, n = dims[i]
        if n > 1 and step <= reach:
            return True
        reach += (n - 1) * step
    return False


def is_interleaved(lanes: Batched) -> bool:
    """Whether a step to the next lane is no longer than some step within a lane."""
    steps = steps_within(lanes)
    return bool(steps) and 0 < lanes.value.stride()[lanes.dim] <= max(steps)


def steps_within(lanes: Batched) -> list[int]:
    """List the strides of a lane's dims that have more than one element."""
    if lanes.value.layout is not torch.strided:
        return []
    sizes, strides = lanes.value.shape, lanes.value.stride()
    return [step for d, step in enumerate(strides) if d != lanes.dim and sizes[d] != 1]


def with_outer_lanes(lanes: Batched) -> Batched:
    """Lay interleaved lanes one after another. What is broadcast within a lane stays so."""
    if not is_interleaved(lanes):
        return lanes
    value = lanes.at(0)
    core = value[tuple(slice(None if step else 1) for step in value.stride())]
    return Batched(with_separate_lanes(Batched(core)).value.expand(value.shape))
