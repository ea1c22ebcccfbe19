"""The strides that a functionalized program sees.

A `*_copy` op, or the pure form of a write, lays its result out anew. But strides decide whether
`reshape` and `contiguous` alias or copy, and what `as_strided` reads. So a wrapper shows those of
the plain program, whatever its value has, and meta tensors work them out.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.ops import Args, Kwargs, Op, map_tensors, tensors_in


class Layout(NamedTuple):
    """Where a tensor's elements lie, in the order that `as_strided` takes it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]

    @property
    def sizes(self) -> tuple[int, ...]:
        return *self.shape, *self.strides, self.offset

    def differs_from(self, tensor: Tensor) -> bool:
        """Symbolic sizes go by their spelling, since comparing them would add guards."""
        ours, theirs = (
            [n if type(n) is int else private.expression_of(n) for n in layout.sizes]
            for layout in (self, Layout.of(tensor))
        )
        return ours != theirs


def plain_layouts(op: Op, args: Args, kwargs: Kwargs) -> list[Layout]:
    """Lay out the op's results from its operands' strides. Empty if meta tensors cannot tell."""
    layouts = {
        id(t): Layout.of(t) if t.layout is torch.strided else None
        for t in tensors_in((args, kwargs))
    }
    if not op.is_builtin or not all(layouts.values()):
        return []
    sizes = [n for layout in layouts.values() if layout for n in layout.sizes]

    def on_meta(tensor: Tensor) -> Tensor:
        layout = layouts[id(tensor)]
        assert layout is not None
        reach = sum(n * step for n, step in zip(layout.shape, layout.strides, strict=True))
        memory = torch.empty(layout.offset + reach + 1, dtype=tensor.dtype, device="meta")
        return memory.as_strided(*layout)

    with private.no_torch_function(), private.no_dispatch(), private.kernels_for(*sizes):
        operands, options = map_tensors(on_meta, (args, kwargs))
        if options.get("device") is not None:
            options = {**options, "device": "meta"}
        try:
            return [Layout.of(t) for t in tensors_in(op.call(*operands, **options))]
        except (RuntimeError, TypeError):  # No meta kernel, or the shape depends on the values.
            return []
