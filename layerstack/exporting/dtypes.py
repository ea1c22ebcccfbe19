"""Writing the default dtype into the ops that rely on it, as a file may be run under another."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import Args, Kwargs, Op, is_differentiable, leaves_in, tensors_in
from layerstack.core.shape_dtype import TensorMeta

_FRACTIONS: Any = (float, complex, torch.SymFloat)
# These promote their operands as pointwise ops do, but lack the tag.
_PROMOTING = ("logsumexp", "floor_divide", "div", "rsub", "pow", "ldexp")


def with_explicit_dtype(
    op: Op, args: Args, kwargs: Kwargs, result: TensorMeta
) -> tuple[Args, Kwargs]:
    """Return arguments with which the op gives `result`'s dtype, whatever the default is."""
    if not op.is_builtin or op.writes:
        return args, kwargs
    if any(map(is_differentiable, tensors_in((args, kwargs)))):
        return args, kwargs
    if "dtype" in op.parameters[op.positional :]:
        is_open = result.is_differentiable and kwargs.get("dtype") is None
        return args, {**kwargs, "dtype": result.dtype} if is_open else kwargs
    if not op.is_pointwise and op.name not in _PROMOTING:
        return args, kwargs
    if result.is_differentiable:
        dtype = result.dtype
    elif op.name in ("eq", "ne", "lt", "le", "gt", "ge") and any(
        True for _ in leaves_in(_FRACTIONS, args)
    ):
        dtype = torch.get_default_dtype()
    else:
        return args, kwargs
    cast = torch.ops.aten._to_copy.default
    return [
        cast(x, dtype=dtype) if isinstance(x, Tensor) and name != "condition" else x
        for name, x in zip(op.parameters, args, strict=False)
    ], kwargs
