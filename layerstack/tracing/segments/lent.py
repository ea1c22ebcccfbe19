"""Inputs whose memory torch does not own, so that NumPy may write it with no call to be heard."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from layerstack.core.sameness import have_same_bits
from layerstack.graphs.guards import overwrite

# A smaller tensor is copied in less time than it takes to look up its memory.
_WORTH_LOOKING_UP = 1 << 18
_MAPS = Path("/proc/self/maps")
# For each large storage that has been seen: whether it is a loaded file, or None if not yet known.
_loaded: weakref.WeakKeyDictionary[Any, bool | None] = weakref.WeakKeyDictionary()


class Loans:
    """Keeps the values that the steps so far have read, to notice if they change."""

    def __init__(self) -> None:
        self._copies: dict[str, tuple[Tensor, Tensor]] = {}

    def are_intact(self) -> bool:
        return all(map(self._is_intact, self._copies))

    def note_read(self, name: str, tensor: Tensor) -> bool:
        """Return False if an earlier step has read other values."""
        if name in self._copies:
            return self._is_intact(name)
        if not _is_loaded_file(tensor):
            alias = tensor.data  # Which has its own count of writes.
            self._copies[name] = alias, alias.clone(memory_format=torch.contiguous_format)
        return True

    def put_back(self) -> Callable[[], None]:
        """Write the values that were read, and return how to write the present ones again."""
        changed = [pair for name, pair in self._copies.items() if not self._is_intact(name)]
        present = [(tensor, tensor.clone()) for tensor, _ in changed]
        _write(changed)
        return lambda: _write(present)

    def _is_intact(self, name: str) -> bool:
        return have_same_bits(*self._copies[name])


def _write(pairs: list[tuple[Tensor, Tensor]]) -> None:
    while pairs:
        overwrite(*pairs.pop())


def _is_loaded_file(tensor: Tensor) -> bool:
    """Whether this is a private mapping of a file, as weights from safetensors are.

    Only a storage that comes a second time is looked up, since a batch comes once.
    """
    storage = tensor.untyped_storage()
    if storage.nbytes() < _WORTH_LOOKING_UP or not _MAPS.exists():
        return False
    if storage not in _loaded:
        _loaded[storage] = None
    elif _loaded[storage] is None:
        _loaded[storage] = any(_holds(row, storage.data_ptr()) for row in _private_files())
    return bool(_loaded[storage])


def _private_files() -> list[bytes]:
    rows = (row.split() for row in _MAPS.read_bytes().splitlines())
    return [span for span, flags, _, _, inode, *_ in rows if flags.endswith(b"p") and inode != b"0"]


def _holds(span: bytes, address: int) -> bool:
    start, end = (int(part, 16) for part in span.split(b"-"))
    return start <= address < end
