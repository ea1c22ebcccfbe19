"""Layers of `torch.nn` that choose a kernel which cannot work under a transform."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from layerstack.core.modes import REWRITES
from layerstack.core.stack import top
from layerstack.interpreters.calls.mapped import is_mapped
from layerstack.rules.derivatives.registry import register

aten = torch.ops.aten


def _unchunked(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Compute the whole logits.

    The chunked kernel works out its gradients during the forward call, for the tensors that seem to
    require them. It cannot see the layers below, which would get zeros.
    """
    return func(*args, **({**kwargs, "options": None} if top() else kwargs))


if hasattr(functional, "linear_cross_entropy"):
    REWRITES[functional.linear_cross_entropy] = _unchunked


# A sparse gradient has no fixed size to batch, so a vmap beneath the layer gets a dense one.
register(
    lambda op, *args: aten.embedding_dense_backward(*args[:5]),
    aten.embedding_backward,
    when=lambda grad, indices, *options: options[-1] and (is_mapped(grad) or is_mapped(indices)),
)
