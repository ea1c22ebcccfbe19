"""The `_foreach_*` ops, each written as its ordinary op on one entry of the lists at a time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.ops import op_of
from layerstack.errors import TransformError
from layerstack.private import OpOverload
from layerstack.rules.registry import register_decomposition

aten = torch.ops.aten

_PREFIX = "_foreach_"
# Where the ordinary op has another name. Unlike `maximum`, `clamp_min` also takes a number.
_ORDINARY_NAMES = {
    "norm": "linalg_vector_norm",
    "powsum": "linalg__powsum",
    "maximum": "clamp_min",
    "minimum": "clamp_max",
    "maximum_": "clamp_min_",
    "minimum_": "clamp_max_",
}


def _entry_by_entry(op: OpOverload, *args: Any, **kwargs: Any) -> list[Tensor] | None:
    facts = op_of(op)
    columns = [
        x.unbind() if name == "scalars" and isinstance(x, Tensor) else x
        for name, x in zip(facts.parameters, args, strict=False)
    ]
    lengths = {len(x) for x in columns if isinstance(x, list | tuple)}
    if len(lengths) != 1:
        raise TransformError(
            f"{op} needs lists of one length.",
            f"Their lengths are {sorted(lengths)}.",
            "Give one entry in each list for each tensor.",
        )
    name = facts.name.removeprefix(_PREFIX)
    results = [
        _ordinary(name, [x[i] if isinstance(x, list | tuple) else x for x in columns], kwargs)
        for i in range(lengths.pop())
    ]
    return results if facts.returns else None


def _ordinary(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call the ordinary op, which takes a few of the same arguments in another way."""
    if name.startswith("addc") and len(args) == 4:
        x, first, second, factor = args
        if isinstance(factor, Tensor):
            return getattr(aten, name)(x, first * factor, second)
        return getattr(aten, name)(x, first, second, value=factor)
    if name in ("norm", "powsum") and len(args) == 3:
        args, kwargs = args[:2], {"dtype": args[2]}
    if name not in ("maximum", "minimum") or not isinstance(args[1], Tensor):
        name = _ORDINARY_NAMES.get(name, name)
    return getattr(aten, name)(*args, **kwargs)


def _foreach_packets() -> list[Any]:
    names = {name.partition(".")[0].removeprefix("aten::") for name in private.all_op_names()}
    return [getattr(aten, name) for name in sorted(names) if name.startswith(_PREFIX)]


register_decomposition(_entry_by_entry, *_foreach_packets())
