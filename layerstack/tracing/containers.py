"""Repeating on the caller's containers what a traced function did to its copies of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from layerstack.transforms import trees


def write_back(mine: Any, copy: Any, original: Callable[[Any], Any]) -> Any:
    """Make the lists, dicts and dataclasses of a tree like their copies, and return the tree."""
    before, after = _items(mine), _items(copy)
    if copy is mine or type(copy) is not type(mine) or before is None or after is None:
        return original(copy) if isinstance(copy, Tensor) else trees.map_tensors(original, copy)
    items = {key: write_back(before.get(key), value, original) for key, value in after.items()}
    if isinstance(mine, list):
        mine[:] = items.values()
    elif not isinstance(mine, tuple):
        before.clear()
        before.update(items)
    elif items.keys() != before.keys() or any(items[i] is not before[i] for i in items):
        return trees.map_tensors(original, copy)
    return mine


def _items(container: Any) -> dict[Any, Any] | None:
    if isinstance(container, list | tuple):
        return dict(enumerate(container))
    if dataclasses.is_dataclass(container):
        container = getattr(container, "__dict__", None)
    return container if isinstance(container, dict) else None
