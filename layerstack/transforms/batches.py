"""Containers that know their batch dims, such as TensorDict, passing through a vmap or a scan.

Such a container counts `in_dims` and `out_dims` among its batch dims, and has one fewer inside.
Only it knows what else changes, so its own methods show the new structure: indexing that of an
example, and `expand` that of a stack. `trees.is_batch` has the protocol.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack.core.ops import tensors_in
from layerstack.errors import DimensionError, DivergenceError, UnsupportedError
from layerstack.rules.batched import Batched
from layerstack.transforms import trees


class Flat(NamedTuple):
    """A tree, with the dim of each leaf."""

    leaves: Sequence[Any]
    dims: Sequence[Any]
    structure: trees.Structure


def of_one_example(flat: Flat, copies: list[Tensor]) -> Flat:
    """Give arguments the structure of one example. `copies` gets the leaves that were stacked."""

    def index(flat: Flat, dim: int) -> Flat:
        batch = trees.unflatten(flat.structure, flat.leaves)
        dim = _batch_dim("in_dims", batch, dim, len(batch.batch_size))

        def example(lane: int) -> tuple[list[Any], trees.Structure]:
            return trees.flatten(batch[_at(dim, lane)], plain=True)

        leaves, structure = example(0)
        if _is_dense(flat.structure) and all(isinstance(x, Tensor) for x in flat.leaves):
            pairs = zip(leaves, flat.leaves, strict=True)  # Some may have no batch dims.
            return Flat(
                flat.leaves, [dim if x.ndim < y.ndim else None for x, y in pairs], structure
            )
        rows = [example(lane) for lane in range(batch.batch_size[dim])]
        columns = list(zip(*(row for row, _ in rows), strict=False))
        if any(other != structure for _, other in rows):
            raise DivergenceError(
                f"vmap cannot map this {type(batch).__name__}.",
                "Its examples differ in their keys, or in values that are not tensors.",
                "Leave those entries out of the argument.",
            )
        dims = [0 if isinstance(x, Tensor) else None for x in leaves]
        stacked = [
            each[0] if d is None else torch.stack(each)
            for each, d in zip(columns, dims, strict=True)
        ]
        copies.extend(tensors_in(stacked))
        return Flat(stacked, dims, structure)

    return _each_batch(index, flat)


def of_all_examples(flat: Flat, size: int) -> Flat:
    """Give results the structure that they have once they are stacked."""

    def stack(flat: Flat, dim: int) -> Flat:
        blanks = [_blank(x) if isinstance(x, Batched) else x for x in flat.leaves]
        example = trees.unflatten(flat.structure, blanks)
        sizes = list(example.batch_size)
        dim = _batch_dim("out_dims", example, dim, len(sizes) + 1)

        def expanded(count: int) -> tuple[list[Any], trees.Structure]:
            shape = torch.Size([*sizes[:dim], count, *sizes[dim:]])
            return trees.flatten(example[_at(dim, None)].expand(shape), plain=True)

        # A size that no dim has shows where each tensor gets the new one, if it does.
        odd = 2 + max((n for x in tensors_in(blanks) for n in x.shape), default=0)
        shapes = [x.shape for x in tensors_in(expanded(odd)[0])]
        results = [x for x in flat.leaves if isinstance(x, Batched | Tensor)]
        if len(results) != len(shapes):
            raise UnsupportedError(
                f"vmap cannot stack this {type(example).__name__}.",
                "It would keep the examples apart.",
                "Return a dense container, such as the result of contiguous().",
            )
        places = (shape.index(odd) if odd in shape else None for shape in shapes)
        tensors, (leaves, structure) = zip(results, places, strict=True), expanded(size)
        pairs = [next(tensors) if isinstance(x, Tensor) else (x, None) for x in leaves]
        return Flat([x for x, _ in pairs], [place for _, place in pairs], structure)

    return _each_batch(stack, flat)


def of_one_step(xs: Any, dim: int) -> tuple[list[Any], trees.Structure]:
    """Flatten what a `scan` steps through, with the structure of one slice."""
    leaves, structure = trees.flatten(xs)
    if not _holds_batch(structure):
        return leaves, structure
    leaves, structure = trees.flatten(xs, plain=True)
    flat = of_one_example(Flat(leaves, [dim] * len(leaves), structure), [])
    if any(each != dim for each in flat.dims):
        raise UnsupportedError(
            "scan cannot step through this container.",
            "Its tensors do not all have the steps in that dim.",
            "Pass a dense container that holds only tensors, and count dim from the front.",
        )
    return list(flat.leaves), flat.structure


def of_all_steps(rebuild: Callable[[Any], Any], ys: Sequence[Tensor], dim: int, count: int) -> Any:
    """Rebuild the stacked results of a `scan`, given a function that rebuilds those of one step."""
    stacked = rebuild(ys)
    if not trees.BATCH_CLASSES or not _holds_batch(trees.flatten(stacked)[1]):
        return stacked
    lanes = [Batched(y, dim if dim < y.ndim else 0) for y in ys]
    _, structure = trees.flatten(rebuild(list(map(_blank, lanes))), plain=True)
    flat = of_all_examples(Flat(lanes, [dim] * len(lanes), structure), count)
    leaves = [x.value if isinstance(x, Batched) else x for x in flat.leaves]
    return trees.unflatten(flat.structure, leaves)


def _holds_batch(node: trees.Structure) -> bool:
    if node is None or not trees.BATCH_CLASSES:
        return False
    cls = node.context.cls if node.kind is trees.Record else node.kind
    return cls in trees.BATCH_CLASSES or any(map(_holds_batch, node.children))


def unshared(argument: Any) -> Any:
    """Copy a shared container, not its tensors, so that mapped results can be stored in it."""
    if trees.is_batch(argument) and trees.open_container(argument) is not None:
        return trees.map_leaves(lambda leaf: leaf, argument)
    return argument


def _each_batch(change: Callable[[Flat, int], Flat], flat: Flat) -> Flat:
    """Change each outermost container that has a dim."""
    node = flat.structure
    if node is None or not trees.BATCH_CLASSES:
        return flat
    if node.kind is trees.BATCH:
        dim = flat.dims[0] if flat.dims else 0
        return flat if dim is None else change(flat, dim)
    parts, start = [], 0
    for child in node.children:
        end = start + trees.leaf_count(child)
        parts.append(_each_batch(change, Flat(flat.leaves[start:end], flat.dims[start:end], child)))
        start = end
    return Flat(
        [leaf for part in parts for leaf in part.leaves],
        [dim for part in parts for dim in part.dims],
        node._replace(children=tuple(part.structure for part in parts)),
    )


def _at(dim: int, index: int | None) -> tuple[Any, ...]:
    return *[slice(None)] * dim, index


def _batch_dim(name: str, container: Any, dim: int, count: int) -> int:
    if not -count <= dim < count:
        raise DimensionError(
            f"vmap cannot use {name}={dim} for a {type(container).__name__}.",
            f"Its batch_size is {list(container.batch_size)}, and only batch dims are mapped.",
            "Give it a batch_size that has the dim, or pass None for it.",
        )
    return dim % count


def _is_dense(structure: trees.Structure, rank: int = 0) -> bool:
    """Whether all parts have the container's batch dims. Those of a lazy stack have fewer."""
    if structure is None:
        return True
    own = structure.context if structure.kind is trees.BATCH else rank
    return own >= rank and all(_is_dense(child, own) for child in structure.children)


def _blank(lanes: Batched) -> Tensor:
    return torch.empty((), dtype=lanes.dtype, device=lanes.device).expand(lanes.shape)
