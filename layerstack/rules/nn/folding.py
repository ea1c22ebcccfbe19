"""Folding lanes into a dim of a kernel, and registering the rules that do so.

NOTE [Folding]
A layer's kernel already treats some dim as a list of independent problems: the samples of a
pooling, the groups of a convolution, the channels of a batch norm. To *fold* is to merge the lanes
into that dim, as its slower part, so that one call of the same kernel serves all of them. Ranks do
not change, and sizes that disagree in one lane still disagree, so the kernel's checks stay valid.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import map_leaves, map_tensors, op_of
from layerstack.errors import LayerstackError, RandomnessError
from layerstack.private import OpOverload
from layerstack.rules.batched import (
    Batched,
    BatchInfo,
    Operand,
    batch_size_of,
    lanes_first,
)
from layerstack.rules.dims import is_channels_last, laid_out
from layerstack.rules.registry import R, Rule, register, with_defaults


def call_sized(rule: Rule, op: OpOverload, size: int, *args: Any, **kwargs: Any) -> Any:
    """Call `rule(op, size, ...)` with all positional arguments and at least one lane."""
    args = with_defaults(op, args)
    if size != 0:
        return rule(op, size, *args, **kwargs)
    # Kernels refuse zero groups or channels. One lane of zeros gives the shapes, and summing the
    # empty batch to make it keeps the results attached to the inputs.
    args, kwargs = map_leaves(
        Batched,
        lambda x: Batched(x.value.sum(x.dim, keepdim=True, dtype=x.dtype), x.dim),
        (args, kwargs),
    )
    results = rule(op, 1, *args, **kwargs)
    return map_leaves(Batched, lambda x: Batched(x.value.narrow(x.dim, 0, 0), x.dim), results)


def _raise_as_one_lane(op: OpOverload, args: Any, kwargs: Any) -> None:
    """If the first lane fails by itself, raise that error, which speaks of the user's shapes."""
    args, kwargs = map_leaves(Batched, lambda x: x.lane(0), (args, kwargs))
    try:
        op(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError) as error:
        raise error from None


def sized_rule(*ops: Any) -> Callable[[R], R]:
    """Register a rule that takes the number of lanes after the op. See `call_sized`."""

    def decorate(rule: R) -> R:
        @functools.wraps(rule)
        def sized(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
            size = batch_size_of(args, kwargs)
            try:
                return call_sized(rule, op, size, *args, **kwargs)
            except (RuntimeError, IndexError, ValueError) as error:
                if size != 0 and op_of(op).is_pure and not isinstance(error, LayerstackError):
                    _raise_as_one_lane(op, args, kwargs)
                raise

        register(sized, *ops)
        return rule

    return decorate


def draws_by_lane(op: OpOverload, info: BatchInfo, dropout: float) -> bool | None:
    """Tell whether lanes drop different elements, or None if nothing is drawn."""
    if dropout in (0, 1):
        return None
    if info.randomness == "error":
        raise RandomnessError(
            f"vmap cannot run {op} with dropout in randomness error mode.",
            "Dropout is random, and vmap has not been told whether examples share its draws.",
            'Pass randomness="different" or randomness="same" to vmap, or call model.eval().',
        )
    return info.randomness == "different"


# Each op passes through all the layers below, even one that does nothing, and a composite passes
# twice. `reshaped` and `cast` spare that where they can.


def reshaped(x: Tensor, *shape: int) -> Tensor:
    return x.view(shape) if x.is_contiguous() else x.reshape(shape)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


def fold(x: Operand, size: int, dim: int = 0) -> Tensor:
    """Merge the lanes into logical `dim`. A shared tensor is repeated. See NOTE [Folding]."""
    if not isinstance(x, Batched):
        x = Batched(lanes_first(x, size))
    value = x.at(dim)
    shape = value.shape
    folded = reshaped(value, *shape[:dim], size * shape[dim + 1], *shape[dim + 2 :])
    # The stride of a lone sample counts too, as in `image.permute(2, 0, 1)[None]`, and is now gone.
    is_misread = not dim and is_channels_last(folded) and not is_channels_last(Batched(value))
    return folded.contiguous() if is_misread else folded


def fold_all(values: Any, size: int, dim: int = 0) -> Any:
    """Fold every tensor among some arguments."""
    return map_leaves((Batched, Tensor), lambda x: fold(x, size, dim), values)


def unfold(x: Tensor, size: int, dim: int = 0) -> Batched:
    """Split the lanes out of `dim` again."""
    shape = x.shape
    if not dim and is_channels_last(x) and shape[0] == size:
        # `view` would give a lone sample so short a stride that the next kernel leaves that format.
        return Batched(x.unsqueeze(0).transpose(0, 1))
    return Batched(x.view(*shape[:dim], size, shape[dim] // size, *shape[dim + 1 :]), dim)


def unfold_all(results: Any, size: int, dim: int = 0) -> Any:
    """Unfold every tensor among some results."""
    return map_tensors(lambda x: unfold(x, size, dim), results)


def per_channel(x: Operand, rank: int) -> Tensor:
    """Return a vector such that it broadcasts along the channels of lanes of `rank` dims."""
    value = x.at(0).unsqueeze(1) if isinstance(x, Batched) else x
    return value.view(*value.shape, *[1] * (rank - 2))


def laid_out_like(result: Batched, *inputs: Operand) -> Batched:
    """Put the lanes outermost, each channels-last if one of the inputs is, as kernels do."""
    return laid_out(result.at(0), any(map(is_channels_last, inputs)))


def summed(x: Tensor, dims: range | list[int]) -> Tensor:
    """Sum over `dims`. Unlike in `torch.sum`, none does not stand for all."""
    return x.sum(list(dims)) if dims else x.clone()


def lane_offsets(size: int, step: int, like: Tensor) -> Tensor:
    """Return where each lane starts in a folded dim, to be added to `like`."""
    starts = torch.arange(size, device=like.device) * step
    return starts.view(size, *[1] * (like.ndim - 1))


def within(indices: Tensor, bound: int) -> Tensor:
    """Return `indices` as int64, raising unless they lie in `range(bound)`.

    Once offset, an index out of range would land in another lane. A lookup checks it on any device
    and under any transform, with no value read into Python.
    """
    valid = torch.arange(bound, device=indices.device)
    return valid.index_select(0, indices.flatten()).view(indices.shape)
