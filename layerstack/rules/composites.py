"""Composite ops whose C++ kernels read or fill a tensor's memory with no op, or read its flags.

A layer's wrapper has no memory, nor the `requires_grad` of the layers below, and a trace would
record the allocation but miss the filling. So every layer runs these versions in place of
torch's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import op_of
from layerstack.core.wrapper import is_recorded, read
from layerstack.private import OpOverload, composite_kernel
from layerstack.rules.registry import R

aten = torch.ops.aten
_ATTEND = composite_kernel(aten.scaled_dot_product_attention.default)


def composite(op: OpOverload) -> Callable[[R], R]:
    """Write `op` in terms of other ops by a function that takes all of its arguments."""
    facts = op_of(op)

    def decorate(function: R) -> R:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            positional, keywords = facts.unbind(facts.bind(args, kwargs))
            return function(*positional, **keywords)

        facts.run_composite = run
        return function

    return decorate


@composite(aten._shape_as_tensor.default)
def shape_as_tensor(x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int64, device="cpu")


@composite(aten.sparse_coo_tensor.indices)
def sparse_of_least_size(indices: Tensor, values: Tensor, **options: Any) -> Tensor:
    size = (indices.amax(1) + 1).tolist() if indices.numel() else [0] * len(indices)
    return sparse_of_size(indices, values, [*size, *values.shape[1:]], **options)


@composite(aten.sparse_coo_tensor.indices_size)
def sparse_of_size(indices: Tensor, values: Tensor, size: list[int], **options: Any) -> Tensor:
    values = torch.atleast_1d(values)

    def validate(plain: Tensor) -> None:
        blank = plain.new_zeros(()).expand(values.shape)
        aten._validate_sparse_coo_tensor_args(plain, blank, size, options["is_coalesced"])

    if torch.sparse.check_sparse_tensor_invariants.is_enabled():
        read(indices, "sparse_coo_tensor", validate)
    dims = len(indices), values.ndim - 1
    result: Tensor = aten._sparse_coo_tensor_with_dims_and_tensors(
        *dims, size, indices, values, **options
    )
    return result


@composite(aten.scaled_dot_product_attention.default)
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *args: Any, **options: Any
) -> Any:
    """Some fused kernels have no derivative in the mask, so torch asks if it needs one."""
    if mask is not None and not mask.requires_grad and is_recorded(mask):
        return aten._scaled_dot_product_attention_math(query, key, value, mask, *args, **options)[0]
    return _ATTEND(query, key, value, mask, *args, **options)
