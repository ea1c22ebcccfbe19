"""Reading the objects that hold a program's data by name, such as dataclasses."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import Any


def record_attributes(tree: Any) -> dict[str, Any]:
    """Give the fields in their order, and then every other attribute."""
    fields = dataclasses.fields(tree) if dataclasses.is_dataclass(tree) else ()
    names = [f.name for f in fields if hasattr(tree, f.name)]
    names += ["default_factory"] if isinstance(tree, defaultdict) else []
    return {name: getattr(tree, name) for name in (*names, *getattr(tree, "__dict__", ()))}
