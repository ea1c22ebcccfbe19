"""The methods of DTensor that move a tensor between ranks, and in and out of its class.

Torch's own reach for the local tensor and name dims by number, which would pass by a derivative and
mistake a vmap's lanes for a dim. Each is linear, so one Function with a vmap rule does for all.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.stack import on_floor
from layerstack.core.wrapper import read

Placements = tuple[Any, ...]


def api() -> Any:
    return sys.modules.get("torch.distributed.tensor")


@dataclass(frozen=True)
class Route:
    mesh: Any
    # The placements of the result, or of the DTensor whose local part that is.
    placements: Placements
    takes_local: bool = False
    gives_local: bool = False
    # For a local input: the shape of the whole, unless the shards are even, and whether to check.
    shape: tuple[int, ...] | None = None
    run_check: bool = False

    def follow(self, x: Tensor) -> Any:
        if self.takes_local:
            options: dict[str, Any] = {"run_check": self.run_check}
            if self.shape is not None:
                whole = torch.empty(self.shape, device="meta")
                x, options = (
                    x.contiguous(),
                    options | {"shape": whole.shape, "stride": whole.stride()},
                )
            return api().DTensor.from_local(x, self.mesh, self.placements, **options)
        moved = api().DTensor.redistribute(x, self.mesh, self.placements)
        return (moved.to_local() if self.gives_local else moved).detach()

    def with_lanes(self, count: int) -> Route:
        placements = private.moved_placements(self.placements, lambda dim: dim + 1)
        shape = None if self.shape is None else (count, *self.shape)
        return replace(self, placements=placements, shape=shape)


class Move(torch.autograd.Function):
    """Takes a tensor along one route, and its gradient along another."""

    @staticmethod
    def forward(x: Tensor, there: Route, back: Route) -> Any:
        return read(x, "DTensor", there.follow)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.there, ctx.back = inputs[1:]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        # The gradient of a gradient is placed as the tensor was.
        there = replace(ctx.there, run_check=False)
        return None if grad is None else _move(grad, ctx.back, there), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _move(tangent, ctx.there, ctx.back)

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor, *routes: Route) -> Any:
        routes = tuple(route.with_lanes(info.batch_size) for route in routes)
        return _move(x.movedim(dims[0], 0), *routes), 0


_move: Any = Move.apply


def _of_gradient(placements: Placements, given: Any = None) -> Placements:
    """Each term of a sum that is still spread over the ranks gets the whole gradient."""
    if given is not None:
        return tuple(given)
    return tuple(api().Replicate() if each.is_partial() else each for each in placements)


def _counted_from_zero(placements: Any, ndim: int) -> Placements:
    return private.moved_placements(placements, lambda dim: dim % ndim)


def from_local(
    original: Any,
    local_tensor: Tensor,
    device_mesh: Any = None,
    placements: Any = None,
    *,
    run_check: bool = False,
    shape: Any = None,
    stride: Any = None,
    grad_placements: Any = None,
) -> Any:
    mesh = device_mesh or on_floor(lambda: original(torch.empty(0)).device_mesh)
    placements = placements or [api().Replicate()] * mesh.ndim
    placements = _counted_from_zero(placements, local_tensor.ndim)
    there = Route(mesh, placements, True, False, shape and tuple(shape), run_check)
    back = Route(mesh, _of_gradient(placements, grad_placements), gives_local=True)
    is_elsewhere = local_tensor.device.type not in (mesh.device_type, "meta")
    return _move(local_tensor.to(mesh.device_type) if is_elsewhere else local_tensor, there, back)


def to_local(original: Any, x: Any, *, grad_placements: Any = None) -> Any:
    mesh, placements = x.device_mesh, tuple(x.placements)
    back = Route(mesh, _of_gradient(placements, grad_placements), True, shape=tuple(x.shape))
    return _move(x, Route(mesh, placements, gives_local=True), back)


def redistribute(
    original: Any, x: Any, device_mesh: Any = None, placements: Any = None, **options: Any
) -> Any:
    if placements is None:
        return original(x, device_mesh, placements, **options)  # It raises.
    mesh, dtype = device_mesh or x.device_mesh, options.get("forward_dtype")
    there = Route(mesh, _counted_from_zero(placements, x.ndim))
    back = Route(mesh, _of_gradient(tuple(x.placements)))
    return _move(x if dtype is None else x.to(dtype), there, back)


def full_tensor(original: Any, x: Any, *, grad_placements: Any = None) -> Any:
    replicated = x.redistribute(placements=[api().Replicate()] * x.device_mesh.ndim)
    return replicated.to_local(grad_placements=grad_placements)


def placed_like(tensor: Tensor, like: Any) -> Any:
    """If `like` is a DTensor, make one of a tensor that is the same on every rank."""
    is_distributed = api() is not None and isinstance(like, api().DTensor)
    return api().DTensor.from_local(tensor, like.device_mesh) if is_distributed else tensor
