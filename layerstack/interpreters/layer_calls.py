"""Functions of `torch.nn` whose Python code makes a choice that is wrong under a transform."""

from __future__ import annotations

from typing import Any

from torch.nn import functional

from layerstack.core.modes import REWRITES
from layerstack.core.stack import top


def _unchunked(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Compute the whole logits.

    The chunked kernel works out its gradients during the forward call, for the tensors that seem to
    require them. It cannot see the layers below, which would get zeros.
    """
    return func(*args, **({**kwargs, "options": None} if top() else kwargs))


if hasattr(functional, "linear_cross_entropy"):
    REWRITES[functional.linear_cross_entropy] = _unchunked
