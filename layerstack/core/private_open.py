"""The private names of torch that watching the stack needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.autograd.graph import Node

from layerstack.core.private import _find

current_autograd_node: Callable[[], Node | None] = _find("_C._current_autograd_node")


def function_of(node: Node | None) -> Any:
    """Return the `autograd.Function` that made a node, or None."""
    return getattr(node, "_forward_cls", None)
