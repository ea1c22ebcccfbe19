"""What the layers ask of torch.func in order to run inside it. It does none of their work."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from layerstack.private.lookup import find

# The depth of its stack, or None.
functorch_level: Callable[[], int | None] = find("_C._functorch.maybe_current_level")
is_functorch_wrapper: Callable[[Any], bool] = find("_C._functorch.is_functorch_wrapped_tensor")
functorch_value = find("_C._functorch.get_unwrapped")
_PERMISSIONS = [
    (find(f"_C._functorch.get_{name}_allowed"), find(f"_C._functorch.set_{name}_allowed"))
    for name in ("inplace_requires_grad", "single_level_autograd_function")
]


def with_plain_autograd(fn: Callable[[], Any]) -> Any:
    """Let `fn` set `requires_grad` and apply Functions, though torch.func's stack is not empty."""
    before = [get() for get, _ in _PERMISSIONS]
    try:
        for _, allow in _PERMISSIONS:
            allow(True)
        return fn()
    finally:
        for (_, allow), was_allowed in zip(_PERMISSIONS, before, strict=True):
            allow(was_allowed)
