"""Composite ops whose C++ kernels read or fill a tensor's memory with no op.

A layer's wrapper has no memory, and a trace would record the allocation but miss the filling. So
every layer runs these versions in place of torch's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import op_of
from layerstack.core.private import OpOverload
from layerstack.rules.registry import R

aten = torch.ops.aten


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
