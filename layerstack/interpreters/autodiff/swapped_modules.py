"""Giving a module back the tensors that `functional_call` had put into it.

A checkpoint runs its region again in the backward pass, by when the module has its own tensors.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from layerstack.private import STATELESS_CALL, tensor_tables

# Torch's version offers no hook, so both are found by their frames.
_SWAPPING = {
    ("layerstack.transforms.functional_call", "functional_call"),
    STATELESS_CALL,
    (__name__, "run"),
}
Entries = list[tuple[dict[str, Any], str, Any]]


class Swap(NamedTuple):
    """The tensors that a module had during one call, and the lock which that call held."""

    module: nn.Module
    entries: Entries
    lock: Any

    def run(self, body: Callable[[], None]) -> None:
        module, entries, lock = self  # noqa: RUF059  # `running_swaps` reads these names.
        with lock:
            own = [(table, name, table.get(name)) for table, name, _ in entries]
            try:
                _enter(entries)
                body()
            finally:
                _enter(own)


def _enter(entries: Entries) -> None:
    for table, name, tensor in entries:
        table[name] = tensor


def running_swaps() -> list[Swap]:
    """List the `functional_call`s that this thread is inside, innermost first."""
    swaps, frame = [], inspect.currentframe()
    while frame is not None:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _SWAPPING:
            module, lock = frame.f_locals["module"], frame.f_locals.get("lock")
            swaps.append(Swap(module, _entries(module), lock or contextlib.nullcontext()))
        frame = frame.f_back
    return swaps


def _entries(root: nn.Module) -> Entries:
    return [
        (table, name, value)
        for module in root.modules()
        for table in tensor_tables(module)
        for name, value in table.items()
        if isinstance(value, Tensor) or (value is None and table is not vars(module))
    ]
