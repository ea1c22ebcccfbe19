"""Calls of layers whose kernels cannot work under a transform, or lose a derivative."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn import functional

from layerstack.core.modes import Rewrites
from layerstack.core.ops import op_of
from layerstack.core.stack import top
from layerstack.core.wrapper import is_recorded
from layerstack.interpreters.autodiff.grad_mode import may_have_tangent
from layerstack.interpreters.vmap.queries import is_mapped
from layerstack.rules.derivatives.normalization import statistics
from layerstack.rules.derivatives.registry import register_derivation, with_value

aten = torch.ops.aten


def _unchunked(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Compute the whole logits.

    The chunked kernel works out its gradients during the forward call, for the tensors that seem to
    require them. It cannot see the layers below, which would get zeros.
    """
    return func(*args, **({**kwargs, "options": None} if top() else kwargs))


def _with_statistics(overload: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Differentiate a norm's mean and deviation, which only a direct call of its kernel shows."""
    named = op_of(overload).bind(args, kwargs)
    x, results = named["input"], func(*args, **kwargs)
    if not (named.get("training", True) and (is_recorded(x) or may_have_tangent(x))):
        return results
    if "normalized_shape" in named:
        dims = tuple(range(-len(named["normalized_shape"]), 0))
    elif "group" in named:
        x, dims = x.unflatten(1, (named["group"], -1)), tuple(range(2, x.ndim + 1))
    else:
        dims = (0, *range(2, x.ndim))
    pairs = zip(results[1:], statistics(x, dims, named["eps"]), strict=True)
    return results[0], *(with_value(y.detach(), z.reshape(y.shape).to(y.dtype)) for y, z in pairs)


def register_rules() -> None:
    # A sparse gradient has no fixed size to batch, so a vmap beneath the layer gets a dense one.
    register_derivation(
        lambda op, *args: aten.embedding_dense_backward(*args[:5]),
        aten.embedding_backward,
        when=lambda grad, indices, *rest: rest[-1] and (is_mapped(grad) or is_mapped(indices)),
    )


REWRITES: Rewrites = {
    spelling: functools.partial(_with_statistics, getattr(aten, name).default)
    for name in ("native_layer_norm", "native_group_norm", "native_batch_norm")
    for spelling in (getattr(torch, name), getattr(aten, name), getattr(aten, name).default)
}
if hasattr(functional, "linear_cross_entropy"):
    REWRITES[functional.linear_cross_entropy] = _unchunked
