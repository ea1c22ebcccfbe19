"""`vmap`: from `in_dims` to lanes, and from lanes to `out_dims`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from layerstack.core.interpreter import RandomnessType
from layerstack.core.ops import leaves_in
from layerstack.core.requests import replayable
from layerstack.core.spelling import describe
from layerstack.core.subclasses import Look
from layerstack.core.wrapper import watch_writes
from layerstack.errors import ArgumentError, ArgumentTypeError, DimensionError, UnsupportedError
from layerstack.interpreters.vmap.batched_tensor import as_stacked
from layerstack.interpreters.vmap.shards import Shard
from layerstack.rules.batched import Batched, lanes_first
from layerstack.transforms import batches, trees
from layerstack.transforms.arguments import (
    Function,
    as_randomness,
    check_choice,
    check_chunk_size,
    named_after,
)
from layerstack.transforms.collectives import check_axis, new_axis
from layerstack.transforms.lanes import SharedByRun, VmapCall, with_own_memory
from layerstack.transforms.meshes import with_shard

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@replayable
def vmap(
    func: Function,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: RandomnessType | str = "error",
    *,
    chunk_size: int | None = None,
    divergence: str = "error",
    axis_name: str | None = None,
    mesh: DeviceMesh | None = None,
) -> Function:
    """Map `func` over a dim of its inputs: the stacked results of a loop, computed at once.

    Args:
        in_dims: The dim to map in each positional argument, or `None` to share it. One int, or a
            tuple whose containers mirror the arguments'. Keyword arguments are always shared.
        out_dims: Where the mapped dim goes in each result, in the same form.
        randomness: Whether a random op is an "error", or draws the "same" or "different" numbers
            for each example.
        chunk_size: Run at most this many examples at a time, to bound memory.
        divergence: What to do if Python reads a value on which the examples disagree: raise an
            "error", or "split" them into groups that agree and rerun `func` on each.
        axis_name: The name by which `psum` and the other collectives reach the examples.
        mesh: The processes that the axis spans. Each makes the same call, on its own examples.
    """
    mode = as_randomness("vmap", randomness)
    check_chunk_size("vmap", chunk_size)
    check_choice("vmap", "divergence", divergence, ("error", "split"))
    check_axis(axis_name, mesh)
    options = in_dims, out_dims, mode, chunk_size, divergence == "split", axis_name
    if mesh is None:
        return _mapped(func, *options, None)

    def over_mesh(*args: Any, **kwargs: Any) -> Any:
        inputs, _, size = _split_arguments(in_dims, args, [])

        def run(shard: Shard) -> Any:
            return _replayed(func, *options, shard)(*args, **kwargs)

        tensors = [x.value for x in inputs if isinstance(x, Batched)]
        return with_shard(mesh, axis_name, tensors, size, mode, run)

    named = named_after(func)(over_mesh)
    vars(named)["makes_requests"] = True  # See NOTE [Talk is never replayed].
    return named


def _mapped(
    func: Function,
    in_dims: Any,
    out_dims: Any,
    randomness: RandomnessType,
    chunk_size: int | None,
    may_split: bool,
    axis_name: str | None,
    shard: Shard | None,
) -> Function:
    def mapped(*args: Any, **kwargs: Any) -> Any:
        copies: list[Tensor] = []
        inputs, rebuild, size = _split_arguments(in_dims, args, copies)

        def on_leaves(leaves: list[Any]) -> Any:
            return func(*rebuild(leaves), **kwargs)

        axis = None
        if axis_name is not None or shard is not None:
            axis = new_axis(axis_name, next(leaves_in(Batched, inputs)).device, shard)
        written = watch_writes(copies) if copies else list
        leaves, structure = VmapCall(on_leaves, randomness, chunk_size, may_split, axis).run(
            inputs, size
        )
        if written():
            raise UnsupportedError(
                "vmap cannot write into a container that keeps its examples apart.",
                "It runs on a stacked copy of their tensors.",
                "Pass a dense container, such as the result of contiguous().",
            )
        return _place_results(out_dims, with_own_memory(leaves, inputs), structure, size)

    return mapped


_replayed = replayable(_mapped)


def _split_arguments(
    in_dims: Any, args: tuple[Any, ...], copies: list[Tensor]
) -> tuple[list[Any], Function, int]:
    """Return the leaves of the mapped arguments, how to rebuild all from them, and the size."""
    if not isinstance(in_dims, int | tuple):
        raise _bad_in_dims(in_dims, "It must be an int, or a tuple with one entry per argument.")
    per_argument = (in_dims,) * len(args) if isinstance(in_dims, int) else in_dims
    if len(per_argument) != len(args):
        raise _bad_in_dims(in_dims, f"The call has {len(args)} positional arguments.")
    # Shared arguments are not even looked into: the function gets the very objects.
    chosen = tuple(None if d is None else arg for arg, d in zip(args, per_argument, strict=True))
    leaves, structure = trees.flatten(chosen, plain=True)
    try:
        dims = trees.broadcast(tuple(per_argument), structure)
    except trees.Mismatch as mismatch:
        raise _bad_in_dims(in_dims, f"It does not mirror the arguments: {mismatch}.") from None
    flat = batches.of_one_example(batches.Flat(leaves, dims, structure), copies)
    leaves, dims, structure = list(flat.leaves), list(flat.dims), flat.structure

    def name(i: int) -> str:
        return f"args{trees.paths(structure)[i]}"

    sizes = {}
    for i, (leaf, dim) in enumerate(zip(leaves, dims, strict=True)):
        if dim is None:
            continue
        if isinstance(dim, bool):
            raise ArgumentTypeError(
                f"vmap got in_dims={in_dims!r}.", "A bool is not a dim.", "Pass an int or None."
            )
        if not isinstance(leaf, Tensor) or not -leaf.ndim <= dim < leaf.ndim:
            raise _bad_in_dims(in_dims, f"{name(i)} is {describe(leaf)}, which has no dim {dim}.")
        if leaf.is_nested:
            if dim % leaf.ndim:
                raise _bad_in_dims(in_dims, f"{name(i)} is nested, so only its dim 0 is mapped.")
        elif leaf.layout is not torch.strided:
            raise _bad_in_dims(in_dims, f"{name(i)} is sparse, and only dense tensors are mapped.")
        leaves[i] = Batched(leaf, dim % leaf.ndim)
        sizes[i] = leaf.size(dim)
    if not sizes:
        raise _bad_in_dims(in_dims, "No tensor is mapped, so there is no number of examples.")
    first, size = next(iter(sizes.items()))
    for i, other in sizes.items():
        if other != size:
            cause = f"{name(first)} has {size} examples, but {name(i)} has {other}."
            raise _bad_in_dims(in_dims, cause)

    def rebuild(leaves: list[Any]) -> list[Any]:
        rebuilt = zip(args, per_argument, trees.unflatten(structure, leaves), strict=True)
        return [batches.unshared(arg) if d is None else new for arg, d, new in rebuilt]

    return leaves, rebuild, size


def _bad_in_dims(in_dims: Any, cause: str) -> ArgumentError:
    return ArgumentError(
        f"vmap cannot use in_dims={in_dims!r}.",
        cause,
        "Give each tensor to map a dim of one common size, and everything else None.",
    )


def _place_results(
    out_dims: Any, leaves: Sequence[Any], structure: trees.Structure, size: int
) -> Any:
    is_one = structure is None or structure.kind in (Look, trees.BATCH)
    lone = is_one and isinstance(out_dims, tuple) and len(out_dims) == 1
    try:
        dims: Sequence[Any] = trees.broadcast(out_dims[0] if lone else out_dims, structure)
    except trees.Mismatch as mismatch:
        raise ArgumentError(
            f"vmap cannot use out_dims={out_dims!r}.",
            f"It does not mirror the result: {mismatch}.",
            "Pass one int, or containers of ints and None that mirror the result's.",
        ) from None
    leaves, dims, structure = batches.of_all_examples(batches.Flat(leaves, dims, structure), size)
    placed = []
    for i, (leaf, dim) in enumerate(zip(leaves, dims, strict=True)):
        if isinstance(leaf, SharedByRun) and dim is None and leaf.runs_agree():
            leaf = leaf.runs[0]
        elif isinstance(leaf, Batched) and dim is None:
            raise ArgumentError(
                f"vmap cannot use out_dims=None for result{trees.paths(structure)[i]}.",
                "That result differs between the examples.",
                "Give it an int, the dim along which to stack them.",
            )
        elif isinstance(leaf, Batched | Tensor) and dim is not None:
            lanes = leaf if isinstance(leaf, Batched) else Batched(lanes_first(leaf, size))
            rank = lanes.value.ndim
            if not -rank <= dim < rank:
                raise DimensionError(
                    f"vmap cannot use out_dims={dim} for result{trees.paths(structure)[i]}.",
                    f"Stacked, that result has {rank} dims.",
                    f"Pass a dim from {-rank} to {rank - 1}.",
                )
            stacked = lanes.at(dim % rank)
            if lanes is leaf:
                leaf = as_stacked(stacked)
            else:  # Even with one example, a write to it must not reach the shared tensor.
                leaf = stacked.clone(memory_format=torch.contiguous_format)
        placed.append(leaf)
    return trees.unflatten(structure, placed)
