"""A sparse tensor whose values belong to a layer, and which is built only if it has to be.

PyTorch's sparse tensors hold no tangent, have no second derivative and cannot be batched. The usual
uses of one need only its indices and values, and so are done by dense ops that every layer takes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.ops import Args, Kwargs, map_leaves

_METADATA = frozenset(("shape", "dtype", "device", "ndim", "layout", "is_sparse", "size", "dim"))


def built(indices: Tensor, values: Tensor, shape: Sequence[int], is_coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, tuple(shape), check_invariants=False, is_coalesced=is_coalesced
    )


class Entries(Tensor):
    """Stands for `built(*parts)`."""

    parts: tuple[Tensor, Tensor, Sequence[int], bool]
    _built: Tensor | None = None

    @staticmethod
    def of(indices: Tensor, values: Tensor, shape: Sequence[int], is_coalesced: bool) -> Entries:
        made: Entries = private.make_wrapper(
            Entries, shape, dtype=values.dtype, device=values.device, layout=torch.sparse_coo
        )
        made.parts = indices, values, shape, is_coalesced
        return made

    def build(self) -> Tensor:
        if self._built is None:
            self._built = built(*self.parts)
        return self._built

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a sparse tensor with the indices {self.parts[0]!r} and values {self.parts[1]!r}"

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if name in _METADATA:
            return private.DISABLED_TORCH_FUNCTION(func, types, args, kwargs or {})
        # One that has been built may have been written since.
        if name in _SHORTCUTS and not kwargs and type(args[0]) is cls and args[0]._built is None:
            result = _SHORTCUTS[name](*args[0].parts, *args[1:])
            if result is not NotImplemented:
                return result
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        given, options = map_leaves(Entries, Entries.build, (args, kwargs or {}))
        return func(*given, **options)


def _to_dense(indices: Tensor, values: Tensor, shape: Any, _: bool, *options: Any) -> Any:
    if options or not shape:
        return NotImplemented if options else values.sum()
    return values.new_zeros(shape).index_put(indices.unbind(), values)


def _times(indices: Tensor, values: Tensor, shape: Any, _: bool, other: Any) -> Any:
    is_dense = isinstance(other, Tensor) and other.layout is torch.strided and other.ndim in (1, 2)
    if not is_dense or len(shape) != 2 or (other.shape[0], other.dtype) != (shape[1], values.dtype):
        return NotImplemented
    terms = other[indices[1]] * (values if other.ndim == 1 else values[:, None])
    return terms.new_zeros(shape[0], *other.shape[1:]).index_add(0, indices[0], terms)


def _transposed(indices: Tensor, values: Tensor, shape: Any, _: bool) -> Any:
    is_matrix = len(shape) == 2
    return Entries.of(indices.flip(0), values, shape[::-1], False) if is_matrix else NotImplemented


_SHORTCUTS: dict[str, Callable[..., Any]] = {
    "to_dense": _to_dense,
    "indices": lambda indices, values, shape, is_sorted: indices if is_sorted else NotImplemented,
    "values": lambda indices, values, shape, is_sorted: values if is_sorted else NotImplemented,
    "coalesce": lambda *parts: Entries.of(*parts) if parts[-1] else NotImplemented,
    **dict.fromkeys(("matmul", "__matmul__"), _times),
    **dict.fromkeys(("t", "T", "mT"), _transposed),
}
