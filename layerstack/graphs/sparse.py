"""Sparse tensors in a graph of `jit`.

Each op that takes or gives one is recorded as a plain function, which no pass looks into. A sparse
tensor and its parts share memory in ways that a graph does not follow. So a replay copies each
part on its way in or out, and a recording in which one is written is refused.
"""

from __future__ import annotations

from collections.abc import Callable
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


def opaque(op: Op) -> Callable[..., Any]:
    def copied(x: Any) -> Any:
        return x.clone() if isinstance(x, Tensor) and x.layout is torch.strided else x

    def call(*args: Any, **kwargs: Any) -> Any:
        result = op.call(*(map(copied, args) if copies_operands else args), **kwargs)
        return map_tensors(copied, result) if op.is_view else result

    copies_operands = takes_parts(op)
    call.__name__ = call.__qualname__ = op.name
    return call


def memories(tensors: list[Tensor]) -> list[Any]:
    return [x.untyped_storage() for x in tensors if x.layout is torch.strided]
