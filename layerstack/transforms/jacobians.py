"""Whole Jacobians: a vjp or a jvp, mapped over a basis."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.core.interpreter import RandomnessType
from layerstack.core.requests import replayable
from layerstack.core.structural import structural
from layerstack.errors import ArgumentError, TransformError
from layerstack.interpreters.vmap.batched_tensor import as_stacked
from layerstack.ordinary.distributed_tensors import placed_like
from layerstack.rules.batched import Batched, lanes_first
from layerstack.transforms import trees
from layerstack.transforms.arguments import (
    Argnums,
    Function,
    as_randomness,
    check_chunk_size,
    flatten_primals,
    named_after,
    of_chosen,
    split_aux,
)
from layerstack.transforms.forward import push
from layerstack.transforms.lanes import Results, SharedByRun, VmapCall
from layerstack.transforms.reverse import RecordedForward, check_outputs


@replayable
def jacrev(
    func: Function,
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    _preallocate_and_copy: bool = False,
) -> Function:
    """Return a function that gives the Jacobian of `func` by reverse mode, a row for each output.

    The result has the output's structure, with the structure of the chosen arguments inside it,
    and blocks of shape `output.shape + input.shape`. `chunk_size` bounds the rows computed at once.
    """
    check_chunk_size("jacrev", chunk_size)

    def jacobian_of(*args: Any) -> Any:
        recorded = RecordedForward(
            "jacrev", *of_chosen("jacrev", func, argnums, args, {}), has_aux, args
        )
        check_outputs("jacrev", recorded)
        outputs = [leaf for leaf in recorded.outputs if isinstance(leaf, Tensor)]
        check_real("jacrev", "input or output", [*recorded.primals, *outputs])
        create_graph = torch.is_grad_enabled()

        def pull(basis: list[Tensor]) -> list[Tensor]:
            return recorded.pull_tensors(basis, chunk_size is not None, create_graph)

        # A backward pass draws only to replay the forward one, as checkpointing does.
        rows, _ = _over_basis(VmapCall(pull, RandomnessType.SAME, chunk_size), outputs)
        blocks = zip(*(_blocks(row, outputs, first=True) for row in rows), strict=True)
        structures = recorded.output_structure, recorded.primal_structure
        jacobian = _nest(recorded.outputs, blocks, *structures, argnums)
        return (jacobian, recorded.aux) if has_aux else jacobian

    return jacobian_of


@replayable
def jacfwd(
    func: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: RandomnessType | str = "error",
    chunk_size: int | None = None,
) -> Function:
    """Like `jacrev`, by forward mode, a column for each input: better if there are fewer of those.

    `func` runs under a vmap with the given `randomness`, once for each chunk of columns.
    """
    mode = as_randomness("jacfwd", randomness)
    check_chunk_size("jacfwd", chunk_size)

    def jacobian_of(*args: Any) -> Any:
        restricted, chosen = of_chosen("jacfwd", func, argnums, args, {})
        primals, structure = flatten_primals("jacfwd", chosen, ArgumentError, ArgumentError)
        check_real("jacfwd", "input", primals)

        def push_column(basis: list[Tensor]) -> Any:
            pushed = push("jacfwd", restricted, structure, primals, basis, has_aux, args)
            pairs = zip(pushed.dense_tangents(), pushed.outputs, strict=True)
            leaves = [output if tangent is None else tangent for tangent, output in pairs]
            return trees.unflatten(pushed.structure, leaves), pushed.aux

        leaves, both = _over_basis(VmapCall(push_column, mode, chunk_size), primals)
        assert both is not None
        output_structure, aux_structure = both.children
        count = trees.leaf_count(output_structure)
        columns = [leaf for leaf in leaves[:count] if isinstance(leaf, Batched | Tensor)]
        blocks = (_blocks(column, primals, first=False) for column in columns)
        jacobian = _nest(leaves[:count], blocks, output_structure, structure, argnums)
        if not has_aux:
            return jacobian
        return jacobian, trees.unflatten(aux_structure, map(_of_any_lane, leaves[count:]))

    return jacobian_of


@replayable
def hessian(
    func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """Return a function that gives the second derivatives of `func`, by forward over reverse."""

    @named_after(func)
    def with_aux(*args: Any) -> Any:
        """Check the pair here, so that the error names the transform that the user called."""
        return split_aux("hessian", func(*args), has_aux)

    slopes = jacrev(with_aux if has_aux else func, argnums, has_aux=has_aux)
    return jacfwd(slopes, argnums, has_aux, chunk_size=chunk_size)


def _of_any_lane(leaf: Any) -> Any:
    if isinstance(leaf, SharedByRun):
        return leaf.runs[0]
    return leaf.value.select(leaf.dim, 0) if isinstance(leaf, Batched) else leaf


def _over_basis(call: VmapCall, tensors: Sequence[Tensor]) -> Results:
    """Map over a lane for each element of `tensors`, in which that element is 1 and the rest 0."""
    *offsets, total = itertools.accumulate((t.numel() for t in tensors), initial=0)

    def chunk(start: int, count: int) -> list[Batched]:
        pairs = zip(tensors, offsets, strict=True)
        bases = [(structural(_basis, t, count, start - offset), t) for t, offset in pairs]
        return [Batched(placed_like(*pair)) for pair in bases]

    return call.run_chunks(chunk, total)


def _basis(like: Tensor, count: int, first: int) -> Tensor:
    """Return `count` lanes, of which lane i has a 1 at element `first + i`, if there is one."""
    if first == 0:
        rows = torch.eye(count, like.numel(), dtype=like.dtype, device=like.device)
    else:
        hot = torch.arange(first, first + count, device=like.device)
        rows = (hot[:, None] == torch.arange(like.numel(), device=like.device)).to(like.dtype)
    return rows if like.ndim == 1 else rows.view(count, *like.shape)


def _blocks(lanes: Batched | Tensor, tensors: Sequence[Tensor], first: bool) -> list[Tensor]:
    """Cut up the lanes of `_over_basis` by tensor, whose dims then come first or last."""
    sizes = [t.numel() for t in tensors]
    joined = as_stacked(lanes_first(lanes, sum(sizes)))
    dim = 0 if first else joined.ndim - 1
    joined = joined.movedim(0, dim) if dim else joined
    parts = joined.split(sizes, dim) if len(sizes) > 1 else [joined]
    return [
        part if t.ndim == 1 else part.view((*part.shape[:dim], *t.shape, *part.shape[dim + 1 :]))
        for part, t in zip(parts, tensors, strict=True)
    ]


def _nest(
    outputs: Sequence[Any],
    blocks: Iterator[Sequence[Tensor]],
    output_structure: trees.Structure,
    input_structure: trees.Structure,
    argnums: Argnums,
) -> Any:
    """Put each tensor output's blocks, in the inputs' structure, where that output was."""

    def by_input() -> Any:
        tree = trees.unflatten(trees.without_looks(input_structure), next(blocks, ()))
        return tree[0] if isinstance(argnums, int) else tree

    leaves = [by_input() if isinstance(leaf, Batched | Tensor) else leaf for leaf in outputs]
    return trees.unflatten(trees.without_looks(output_structure), leaves)


def check_real(who: str, role: str, tensors: Sequence[Tensor]) -> None:
    if any(tensor.dtype.is_complex for tensor in tensors):
        raise TransformError(
            f"{who} cannot take a complex {role}.",
            "One complex matrix does not hold the derivative unless the function is holomorphic.",
            "Work on the real and imaginary parts, with torch.view_as_real and view_as_complex.",
        )
