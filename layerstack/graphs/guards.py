"""Checks inside a trace, and undoing what a trace did before one of them failed."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from layerstack.core.generators import saved_state
from layerstack.core.shape_dtype import copy_over
from layerstack.core.stack import with_grad_modes

_MOST_SPELLED = 64


class GuardFailed(Exception):
    """Python would have seen `outcome` at the guard numbered `position`."""

    def __init__(self, position: int, outcome: str) -> None:
        super().__init__(f"The graph holds for another value than {outcome}.")
        self.position, self.outcome = position, outcome


def guard(value: Any, expected: Any, position: int) -> None:
    """Check a value that Python read. By spelling, so that NaN is itself and -0.0 is not 0.0."""
    if repr(value) != repr(expected):
        raise GuardFailed(position, repr(value))


def shape_of(tensor: Tensor) -> list[int]:
    return list(tensor.shape)


def values_of(tensor: Tensor) -> Any:
    """Many values are given by a digest, which is quicker to make and to compare."""
    if tensor.numel() <= _MOST_SPELLED:
        return tensor.tolist()
    dense = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    memory = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
    return f"values with the digest {hashlib.sha256(memory).hexdigest()}"


class Undo:
    """Puts tensors and generators back as they were when they were given to it."""

    def __init__(self, tensors: Iterable[Tensor], generators: Iterable[torch.Generator]) -> None:
        self._rewinds = [saved_state(generator) for generator in generators]
        self._copies: list[tuple[Tensor, Tensor]] = []
        for tensor in tensors:
            self.save(tensor)

    def save(self, tensor: Tensor) -> None:
        # Where a write joins the tensor's history, so must the one that undoes it.
        self._copies.append((tensor, with_grad_modes(not tensor.is_leaf, False, tensor.clone)))

    def save_generator(self, generator: torch.Generator) -> None:
        self._rewinds.append(saved_state(generator))

    def __call__(self) -> None:
        while self._rewinds:
            self._rewinds.pop()()
        for tensor, copy in reversed(self._copies):
            overwrite(tensor, copy)


def overwrite(tensor: Tensor, copy: Tensor) -> None:
    with_grad_modes(not tensor.is_leaf, False, lambda: copy_over(tensor, copy))
