"""How values are written in messages and reports."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.shape_dtype import ShapeDtype


def describe(value: Any) -> str:
    if isinstance(value, Tensor | ShapeDtype):
        return f"a {spell_dtype(value.dtype)} tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list | dict):
        return f"a {type(value).__name__} of length {len(value)}"
    return "None" if value is None else f"a Python {type(value).__name__}"


def spell_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def spell_bytes(count: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count} B"
