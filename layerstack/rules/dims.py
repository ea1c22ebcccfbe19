"""Translating logical dims and shapes into physical ones."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from layerstack.core.ops import Op
from layerstack.errors import DimensionError, TransformError
from layerstack.rules.batched import Batched, Operand, rank_of, wrap_dim
from layerstack.rules.registry import Rule, each_op, register


def physical_dim(op: object, x: Batched, dim: int) -> int:
    """Return where a logical dim lies in `x.value`. It must exist, so a 0-d example has none."""
    rank = x.value.ndim - 1
    if not -rank <= dim < rank:
        wrap_dim(op, dim, rank)
        raise DimensionError(
            f"{op} cannot be applied to a 0-d tensor.",
            "Each example is a single number; the mapped dim is hidden inside vmap.",
            "Give the examples a dim first, as with x.unsqueeze(0).",
        )
    dim %= rank
    return dim + 1 if dim >= x.dim else dim


def after_lanes(op: object, dims: Sequence[int], rank: int) -> list[int]:
    """Return where logical dims lie in a tensor whose lanes come first."""
    return [wrap_dim(op, dim, rank) + 1 for dim in dims]


def require_rank(op: object, rank: int, least: int, most: int | None = None) -> None:
    """Check an example's rank, since the kernel would take the lanes for one of its own dims."""
    if rank < least or (most is not None and rank > most):
        bound = f"at least {least}" if rank < least else f"at most {most}"
        raise TransformError(
            f"{op} expects a tensor with {bound} dims.",
            f"Each example has {rank}; the mapped dim is hidden inside vmap.",
            "Shape the argument as for a single example.",
        )


def padded(x: Batched, rank: int) -> Tensor:
    """Return `x` with lanes first, and leading dims of size 1 that bring each lane up to `rank`."""
    value = x.at(0)
    missing = rank + 1 - value.ndim
    if missing <= 0:
        return value
    if missing == 1:
        return value.unsqueeze(1)
    lanes, *shape = value.shape
    return value.view(lanes, *[1] * missing, *shape)


def flattened(x: Batched) -> Tensor:
    """Return `x` as a matrix with one row for each lane."""
    return padded(x, 1).flatten(1)


def is_channels_last(x: Operand) -> bool:
    """Tell whether kernels take each lane for images or volumes with the channels innermost.

    With one channel or one pixel only the strides of size-1 dims could tell, and a rule's may not
    be a loop's. Such a lane counts as contiguous, which allows every `view`.
    """
    if rank_of(x) not in (4, 5):
        return False
    strides = x.at(0).stride()[1:] if isinstance(x, Batched) else x.stride()
    if x.shape[1] < 2 or not strides[1]:
        return False
    pixels = [strides[dim] for dim in range(2, len(strides)) if x.shape[dim] > 1]
    steps = [strides[0], *pixels, strides[1]]
    return bool(pixels) and all(map(operator.gt, steps, steps[1:]))


def laid_out(value: Tensor, channels_last: bool) -> Batched:
    """Given lanes first, put them outermost in memory, each contiguous or else channels-last."""
    if channels_last:
        return Batched(value.movedim(2, -1).contiguous().movedim(-1, 2))
    return Batched(value.contiguous())


def lanes_at(dim: int, result: Any) -> Any:
    """Mark each tensor of an op's result as batched along `dim`."""
    if isinstance(result, Tensor):
        return Batched(result, dim)
    return type(result)([Batched(each, dim) for each in result])


def each_result(fn: Callable[[Tensor], Tensor], result: Any) -> Any:
    return fn(result) if isinstance(result, Tensor) else tuple(map(fn, result))


class Parameter:
    """Reads and replaces one argument of an op, whether it came by position, by name or not."""

    def __init__(self, op: Op, name: str) -> None:
        self.name, self.index, self.default = name, op.parameters.index(name), op.defaults.get(name)

    def get(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return args[self.index] if self.index < len(args) else kwargs.get(self.name, self.default)

    def set(self, args: list[Any], kwargs: dict[str, Any], value: Any) -> None:
        if self.index < len(args):
            args[self.index] = value
        else:
            kwargs[self.name] = value


def register_family(family: Callable[[Op], Rule], *ops: Any) -> None:
    """Batch each of `ops` with the rule that `family` makes from its schema."""
    for op in each_op(*ops):
        if not op.is_composite:
            register(family(op), op.overload)


def unchanged_dims(op: Any, x: Batched, *args: Any, **kwargs: Any) -> Any:
    """Batch an op of one tensor that treats all dims alike and keeps them."""
    return lanes_at(x.dim, op(x.value, *args, **kwargs))
