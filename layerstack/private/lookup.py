"""Finding a private name of torch, and reporting those that have moved."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch

from layerstack.errors import UnsupportedError

SUPPORTED_TORCH = "2.11 to 2.16"
moved: list[str] = []


def check_torch() -> None:
    """Raise if this torch lacks any of the private names."""
    if moved:
        _refuse_torch()


def _refuse_torch(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        f"layerstack cannot run on torch {torch.__version__}.",
        f"It relies on private names that this release does not have: {', '.join(moved)}.",
        f"Install a torch from {SUPPORTED_TORCH}, or a newer layerstack.",
    )


def find(path: str) -> Any:
    """Return `torch.<path>`, or note that it has moved."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        moved.append(f"torch.{path}")
        return _refuse_torch
