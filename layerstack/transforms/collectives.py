"""Named axes: `psum`, `pmean`, `all_gather` and `axis_index`, and how a vmap gets its axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack.core.requests import request
from layerstack.core.spelling import describe
from layerstack.core.stack import current_stack
from layerstack.errors import ArgumentError, ArgumentTypeError
from layerstack.interpreters.vmap.axes import Axis, axis_of
from layerstack.interpreters.vmap.collective_ops import collectives
from layerstack.interpreters.vmap.ranks import summing_dtype
from layerstack.interpreters.vmap.shards import Shard
from layerstack.transforms import meshes, trees


def psum(x: Any, axis_name: str) -> Any:
    """Sum each tensor in `x` over the examples of the vmap named `axis_name`."""
    total = meshes.reduce_at_once("psum", x, axis_name)
    return _psum(x, axis_name) if total is NotImplemented else total


def pmean(x: Any, axis_name: str) -> Any:
    """Average each tensor in `x` over the examples of the vmap named `axis_name`."""
    mean = meshes.reduce_at_once("pmean", x, axis_name)
    return _pmean(x, axis_name) if mean is NotImplemented else mean


@request()
def _psum(x: Any, axis_name: str) -> Any:
    return _each("psum", x, axis_name, collectives().psum)


@request()
def _pmean(x: Any, axis_name: str) -> Any:
    count = _each("pmean", 1, axis_name, collectives().psum)

    def mean(leaf: Tensor, what: str, name: str) -> Tensor:
        wide = summing_dtype(leaf)
        average: Tensor = collectives().psum(leaf.to(wide), what, name) / count.to(leaf.device)
        return average if wide == leaf.dtype else average.to(leaf.dtype)

    return _each("pmean", x, axis_name, mean)


@request()
def all_gather(x: Any, axis_name: str) -> Any:
    """Stack each tensor in `x` from all examples of the vmap named `axis_name`, along dim 0."""
    return _each("all_gather", x, axis_name, collectives().all_gather)


@request()
def axis_index(axis_name: str) -> Tensor:
    """Return this example's place among those of the vmap named `axis_name`, as a 0-d tensor."""
    _check_name("axis_index", axis_name)
    index: Tensor = collectives().axis_index(axis_name)
    return index


def _each(who: str, x: Any, axis_name: str, fn: Callable[[Tensor, str, str], Tensor]) -> Any:
    _check_name(who, axis_name)
    leaves, structure = trees.flatten(x)
    for i, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor | int | float | complex):
            raise ArgumentTypeError(
                f"{who} cannot use x{trees.paths(structure)[i]}.",
                f"It is {describe(leaf)}.",
                "Pass tensors or numbers, in containers if you like.",
            )
    tensors = [leaf if isinstance(leaf, Tensor) else torch.tensor(leaf) for leaf in leaves]
    axis = _axis_named(axis_name)
    if axis is None or axis.shard is None:
        return trees.unflatten(structure, [fn(tensor, who, axis_name) for tensor in tensors])
    # The ranks pair their tensors by path, since each may have filled a dict in its own order.
    paths, place = trees.paths(structure), axis.shard.ranks.place()
    for i in sorted(range(len(paths)), key=paths.__getitem__):
        what = f"{who} of x{paths[i]} ({tensors[i].dtype}){place}"
        tensors[i] = fn(tensors[i], what, axis_name)
    return trees.unflatten(structure, tensors)


def _axis_named(name: str) -> Axis | None:
    axes = filter(None, map(axis_of, current_stack()))
    return next((axis for axis in axes if axis.name == name), None)


def _check_name(who: str, axis_name: Any) -> None:
    if not isinstance(axis_name, str):
        raise ArgumentTypeError(
            f"{who} got axis_name={axis_name!r}.",
            "The name of an axis is a string.",
            'Pass one such as "batch", to both the vmap and its collectives.',
        )


def check_axis(axis_name: Any, mesh: Any) -> None:
    """Check the arguments of `vmap`."""
    if axis_name is not None:
        _check_name("vmap", axis_name)
    if mesh is None:
        return
    if not isinstance(mesh, torch.distributed.device_mesh.DeviceMesh):
        raise ArgumentTypeError(
            "vmap cannot use its mesh.",
            f"It is {describe(mesh)}, not a DeviceMesh.",
            "Make one with torch.distributed.device_mesh.init_device_mesh.",
        )
    if mesh.ndim > 1 and axis_name not in (mesh.mesh_dim_names or ()):
        raise ArgumentError(
            f"vmap cannot tell which of the mesh's {mesh.ndim} dims its axis spans.",
            f"They are named {mesh.mesh_dim_names}, and the axis {axis_name!r}.",
            'Name the axis after one of them, or pass a part of the mesh, such as mesh["dp"].',
        )


def new_axis(name: str | None, device: torch.device, shard: Shard | None) -> Axis:
    if name is not None and _axis_named(name):
        raise ArgumentError(
            f"vmap cannot use axis_name={name!r}.",
            "A vmap around it has the same name, so a collective could mean either.",
            "Give each of the nested vmaps its own name.",
        )
    return Axis(name, device, shard)
