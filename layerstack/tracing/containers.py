"""The function gets copies of the caller's containers, and what it does to them must still show."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from layerstack.core.wrapper import without_dead_wrappers
from layerstack.transforms import trees

_MISSING = object()


def write_back(mine: Any, copy: Any, original: Callable[[Any], Any]) -> bool:
    """Make the lists, dicts and dataclasses of a tree like their copies. Return if any differed."""
    changes: list[bool] = []

    def merged(old: Any, new: Any) -> Any:
        if isinstance(old, Tensor):
            if original(new) is without_dead_wrappers(old):
                return old
        elif new is old or (type(new) is type(old) and _items(old) is not None):
            changes.append(new is not old and write_back(old, new, original))
            return old
        elif type(new) is type(old) and trees.flatten(old)[1] is not None:
            return old  # A registered class, of which only its own functions know the fields.
        changes.append(True)
        return trees.map_tensors(original, new)

    before, after = _items(mine), _items(copy)
    assert before is not None and after is not None
    items = {key: merged(before.get(key, _MISSING), value) for key, value in after.items()}
    if items.keys() != before.keys() or any(items[key] is not before[key] for key in items):
        changes.append(True)
        if isinstance(mine, list):
            mine[:] = items.values()
        elif not isinstance(mine, tuple):
            before.clear()
            before.update(items)
    return any(changes)


def _items(container: Any) -> dict[Any, Any] | None:
    if isinstance(container, list | tuple):
        return dict(enumerate(container))
    if dataclasses.is_dataclass(container):
        container = getattr(container, "__dict__", None)
    return container if isinstance(container, dict) else None
