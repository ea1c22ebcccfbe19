"""Sparse tensors in a graph of `jit`.

Each op that takes or gives one is recorded as a plain function, which no pass looks into. A sparse
tensor and its parts share memory in ways that a graph does not follow. So a replay copies each
part on its way in or out, and a recording in which one is written is refused.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from layerstack.core.ops import Op, map_tensors


def is_sparse(tensor: Tensor) -> bool:
    """Whether a tensor is sparse, and no subclass. Block layouts are not followed."""
    layouts = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout in layouts


def takes_parts(op: Op) -> bool:
    return op.name.lstrip("_").startswith("sparse_") and "tensor" in op.name


class Opaque:
    """The call of an op on sparse tensors."""

    def __init__(self, op: Op, given_up: Collection[int] = ()) -> None:
        """`given_up` are the positions of operands that nothing else sees, and so need no copy."""
        self.op, self._given_up = op, given_up
        self.copies_operands = takes_parts(op)
        self.__name__ = self.__qualname__ = op.name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.copies_operands:
            args = tuple(x if i in self._given_up else _copied(x) for i, x in enumerate(args))
        result = self.op.call(*args, **kwargs)
        return map_tensors(_copied, result) if self.op.is_view else result


def _copied(x: Any) -> Any:
    return x.clone() if isinstance(x, Tensor) and x.layout is torch.strided else x


def memories(tensors: list[Tensor]) -> list[Any]:
    return [x.untyped_storage() for x in tensors if x.layout is torch.strided]
