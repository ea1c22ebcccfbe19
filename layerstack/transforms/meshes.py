"""The parts of a vmap over a mesh that talk to the other ranks.

NOTE [Talk is never replayed]
One rank may replay a call while another runs the layers, so no graph holds a message. The ranks
exchange their sizes and seeds in plain Python around the vmap, which `jit` replays like any other.
A sum that needs no derivative is a read of this rank's part, one message, and a new input. Any
other collective is an op, which the layers must run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter, RandomnessType
from layerstack.core.mimics import Mimic, has_own_kernels
from layerstack.core.requests import THREAD, request
from layerstack.core.stack import current_stack, run_on, unheard, value_now
from layerstack.core.wrapper import is_recorded
from layerstack.errors import UnsupportedError
from layerstack.interpreters.autodiff.grad_mode import may_have_tangent
from layerstack.interpreters.vmap.axes import axis_of, sum_of_lanes
from layerstack.interpreters.vmap.ranks import BY_KEY, ranks_of, summing_dtype
from layerstack.interpreters.vmap.shards import Shard, Visit
from layerstack.interpreters.vmap.state import lanes_of, meta_of
from layerstack.transforms import trees

T = TypeVar("T")


def with_shard(
    mesh: Any,
    name: str | None,
    mapped: Sequence[Tensor],
    size: int,
    randomness: RandomnessType,
    run: Callable[[Shard], T],
) -> T:
    """Call `run` with this rank's part of the axis, in step with the other ranks."""
    if private.is_making_fx():
        raise UnsupportedError(
            "A vmap over a mesh cannot be exported.",
            "Each call begins by asking the other ranks for their sizes and seed, and a trace "
            "would keep the first answer for ever.",
            "Export the part of the program that needs no mesh.",
        )
    _stop_traces()
    ranks = ranks_of(mesh.get_group(name if mesh.ndim > 1 else None), mesh.device_type)
    visit = Visit(ranks, size, randomness)
    devices = [x.device for x in mapped]
    return ranks.together(lambda: visit.seeded(devices, lambda: run(visit.shard)))


def _own_layers() -> tuple[Interpreter, ...]:
    """From inside a request, list the layers but for that of a `jit` that runs Python each time."""
    layers = current_stack()  # That one leaves the stack once it has given up recording.
    is_recorded = THREAD.on_unrepeatable is not None and layers and layers[0].traits.traces
    return layers[1:] if is_recorded else layers


@request()
def _stop_traces() -> None:
    """Any other trace would keep the first answer of the ranks."""
    for layer in current_stack() if _own_layers() else ():
        layer.handlers.stop_recording(layer, "it maps over a mesh (make that vmap the outermost)")


def reduce_at_once(who: str, x: Any, axis_name: str) -> Any:
    """Do a `psum` or `pmean` with one message for each dtype, or return NotImplemented."""
    if not any(ranks.visits for ranks in list(BY_KEY.values())):
        return NotImplemented
    found = _own_parts(x, axis_name)
    if found is None:
        return NotImplemented
    key, described, parts = found
    ranks = BY_KEY[key]
    what = f"{who} of {described}{ranks.place()}"

    def reduced(part: Tensor) -> Tensor:
        total = ranks.add_up(part, what)
        return total / ranks.visits[-1].total if who == "pmean" else total

    return _unpacked(x, [unheard(functools.partial(reduced, value_now(part))) for part in parts])


@request()
def _own_parts(x: Any, axis_name: str) -> tuple[str, str, list[Tensor]] | None:
    """Return the key of the ranks, a description of `x`, and this rank's sums in flat buffers."""
    layers, (leaves, structure) = _own_layers(), trees.flatten(x)
    axis = axis_of(layers[0]) if len(layers) == 1 else None
    if axis is None or axis.shard is None or axis.name != axis_name or axis.partial:
        return None
    if not all(isinstance(leaf, int | float | complex) or _is_constant(leaf) for leaf in leaves):
        return None
    layer, paths = layers[0], trees.paths(structure)
    tensors = [torch.as_tensor(leaf) for leaf in leaves]
    lanes = [lanes_of(layer, tensor) for tensor in tensors]

    def packed(places: list[int]) -> Tensor:
        size, device = meta_of(layer).batch_size, axis.shard and axis.shard.ranks.device_type
        sums = [sum_of_lanes(lanes[i], size, summing_dtype(lanes[i])) for i in places]
        return torch.cat([each.reshape(-1).to(device) for each in sums])

    groups = _by_dtype(tensors, paths)
    shapes = [tuple(map(int, each.shape)) for each in tensors]
    named = (f"x{paths[i]} ({tensors[i].dtype}, shape {shapes[i]})" for g in groups for i in g)
    return axis.shard.key, ", ".join(named), run_on(layer.below, lambda: list(map(packed, groups)))


def _is_constant(leaf: Any) -> bool:
    if not isinstance(leaf, Tensor) or isinstance(type(leaf), Mimic) or has_own_kernels(type(leaf)):
        return False
    is_tracked = (torch.is_grad_enabled() and is_recorded(leaf)) or may_have_tangent(leaf)
    return leaf.layout is torch.strided and not is_tracked


def _by_dtype(tensors: Sequence[Tensor], paths: Sequence[str]) -> list[list[int]]:
    """The ranks pair their tensors by path, since each may have filled a dict in its own order."""
    groups: dict[torch.dtype, list[int]] = {}
    for i in sorted(range(len(paths)), key=paths.__getitem__):
        groups.setdefault(tensors[i].dtype, []).append(i)
    return list(groups.values())


@request()
def _unpacked(x: Any, totals: list[Tensor]) -> Any:
    leaves, structure = trees.flatten(x)
    likes = [torch.as_tensor(leaf) for leaf in leaves]
    for places, total in zip(_by_dtype(likes, trees.paths(structure)), totals, strict=True):
        for i, part in zip(places, total.split([likes[i].numel() for i in places]), strict=True):
            dtype = likes[i].dtype if likes[i].is_floating_point() else part.dtype
            leaves[i] = part.view(likes[i].shape).to(likes[i].device, dtype, copy=True)
    return trees.unflatten(structure, leaves)
