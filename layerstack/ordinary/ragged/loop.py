"""The fallback for ragged operands: run an op once for each shape that the lanes have.

The layers above a vmap must see the op, so it runs on all lanes each time. Those of another shape
get a donor's operands. See NOTE [Donors].
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import Args, Kwargs, Op, is_differentiable, map_tensors, tensors_in
from layerstack.core.ragged import Dim, Ragged, count_of
from layerstack.core.sameness import is_same
from layerstack.interpreters.vmap.divergence import group_by_outcome, mask_lanes
from layerstack.interpreters.vmap.queries import across_lanes, is_mapped, read_lanes
from layerstack.ordinary.picks import pick
from layerstack.ordinary.ragged.padding import dims_of, padded_of, padding, ragged, require

aten = torch.ops.aten
# The views that only choose and arrange elements, whatever their dtype and strides.
_REARRANGEMENTS = (
    *("chunk", "diagonal", "narrow", "split", "split_with_sizes", "tensor_split"),
    *("reshape", "unflatten", "unfold", "view"),
)


def once_per_shape(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Raise `NoRule` if the results cannot be merged."""
    operands = [x for x in tensors_in((args, kwargs)) if type(x) is Ragged]
    uneven = {id(dim): dim for x in operands for dim in tensors_in(x.dims)}
    counts = torch.stack([torch.as_tensor(count_of(dim)) for dim in uneven.values()])
    rows = read_lanes(counts, lambda lanes: lanes.reshape(-1, len(uneven)).tolist())
    require(rows)
    choices, results = [], []
    for donor, *_ in group_by_outcome(rows):
        chosen = (counts == torch.tensor(rows[donor], device=counts.device)).all()
        sizes = dict(zip(uneven, rows[donor], strict=True))
        operand = functools.partial(_operand, chosen, donor, sizes)
        values, options = map_tensors(operand, (list(args), kwargs))
        if op.writes:
            values[0] = values[0].clone()
        try:
            result = op.overload(*values, **options)
        except Exception:
            # The donor has made all lanes fail. This tells the vmap which would, if it is caught.
            aten._is_all_true(~chosen)
            raise
        choices.append(chosen)
        results.append(values[0] if op.writes else result)
    merged = _merged(choices, results)
    return args[0].copy_(merged) if op.writes else merged


def view_per_shape(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Take the view of the elements' numbers, and then pick those elements."""
    x = args[0]
    require(op.name in _REARRANGEMENTS and len(list(tensors_in((args, kwargs)))) == 1)
    padded = x.padded
    require(padded.numel() and (op.name not in ("view", "reshape") or padded.is_contiguous()))
    numbers = torch.arange(padded.numel(), device=x.device).view(padded.shape)

    def picked(chosen: Tensor) -> Tensor:
        indices, dims = torch.unravel_index(padded_of(chosen), padded.shape), dims_of(chosen)
        return ragged(pick(padded, indices, padding(dims)), dims)

    return map_tensors(picked, once_per_shape(op, (Ragged(numbers, x.dims), *args[1:]), kwargs))


def _operand(chosen: Tensor, donor: int, sizes: dict[int, int], x: Tensor) -> Tensor:
    if type(x) is Ragged:
        x = x.padded[tuple(slice(sizes.get(id(dim))) for dim in x.dims)].contiguous()
    if x.layout is not torch.strided or not (is_mapped(x) or is_differentiable(x)):
        return x
    shape = x.shape

    def donated(lanes: Tensor) -> Tensor:
        return lanes.flatten(0, lanes.ndim - len(shape) - 1)[donor]

    return mask_lanes(chosen, x, across_lanes(x.detach(), donated) if is_mapped(x) else x.detach())


def _merged(choices: list[Tensor], results: list[Any]) -> Any:
    """Give each lane the result of its own run."""
    first = results[0]
    if isinstance(first, list | tuple):
        require(len(set(map(len, results))) == 1)
        return type(first)(_merged(choices, list(each)) for each in zip(*results, strict=True))
    if not isinstance(first, Tensor):
        require(all(is_same(result, first) for result in results))
        return first
    require(len({(y.ndim, y.dtype) for y in results}) == 1 and first.layout is torch.strided)
    columns = list(zip(*(y.shape for y in results), strict=True))
    dims: list[Dim] = []
    for sizes in columns:
        count = sum(chosen * size for chosen, size in zip(choices, sizes, strict=True))
        is_even = len(set(sizes)) == 1
        dims.append(1 if is_even else torch.arange(max(sizes), device=choices[0].device) >= count)
    merged = None
    for chosen, y in zip(choices, results, strict=True):
        lacks = [max(sizes) - size for sizes, size in zip(columns, y.shape, strict=True)]
        y = aten.constant_pad_nd(y, [n for k in lacks[::-1] for n in (0, k)]) if any(lacks) else y
        merged = y if merged is None else mask_lanes(chosen, y, merged)
    assert merged is not None
    return ragged(merged, dims)
