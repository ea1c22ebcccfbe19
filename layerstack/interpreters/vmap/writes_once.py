"""Having a write to an outside tensor happen once, though a vmap runs in chunks.

Without chunks, such a write (to running statistics, say) is the same in all lanes and runs once.
So every chunk but the last has its writes taken back, and the next starts from the same values.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.sameness import have_same_values
from layerstack.core.shape_dtype import copy_over
from layerstack.core.stack import with_grad_modes
from layerstack.core.wrapper import data_of, is_recorded, memory_of
from layerstack.errors import SharedWriteError


class Write(NamedTuple):
    writer: object
    target: Tensor
    before: Tensor
    grad_mode: bool
    # Python was given the memory, and may only have read it.
    is_loan: bool = False

    @staticmethod
    def of(writer: object, target: Tensor, is_loan: bool = False) -> Write:
        """Keep the values of a tensor that is about to be written."""
        return Write(writer, target, target.clone(), torch.is_grad_enabled(), is_loan)

    def has_happened(self) -> bool:
        if not self.is_loan:
            return True
        return not (self.target.is_meta or have_same_values(self.target, self.before))


class WritesOnce:
    """The writes of one vmap's chunks. Its methods run on the layer below the vmap."""

    def __init__(self) -> None:
        self._writes: dict[Hashable, Write] = {}
        # What the first chunk wrote, and the values that it left there.
        self._first: list[tuple[Write, Tensor]] | None = None

    def note(self, writer: object, target: Tensor, is_loan: bool = False) -> None:
        place = _place_of(target)
        if place not in self._writes:
            self._writes[place] = Write.of(writer, target, is_loan)
        elif not is_loan:
            self._writes[place] = self._writes[place]._replace(is_loan=False)

    def end_chunk(self, is_last: bool) -> None:
        writes, self._writes = [w for w in self._writes.values() if w.has_happened()], {}
        if self._first is None:
            self._first = [(write, write.target.detach().clone()) for write in writes]
        else:
            self._check_like_first(self._first, writes)
        for write in () if is_last else reversed(writes):
            _take_back(write)

    @staticmethod
    def _check_like_first(first: list[tuple[Write, Tensor]], writes: list[Write]) -> None:
        then, now = {_place_of(w.target) for w, _ in first}, {_place_of(w.target) for w in writes}
        unlike = [write for write in writes if _place_of(write.target) not in then]
        unlike += [
            write
            for write, values in first
            if _place_of(write.target) not in now or not _are_close(write.target.detach(), values)
        ]
        if not unlike:
            return
        for write, values in first:  # Leave what the first chunk wrote: it may be a set-up.
            copy_over(data_of(write.target), values)
        raise SharedWriteError(
            f"vmap cannot run {unlike[0].writer} in chunks.",
            "It writes a tensor from outside the function, and the chunks disagree on what that "
            "should hold.",
            "Return the value instead. If the write sets something up, call the function once "
            "beforehand.",
        )


def _place_of(tensor: Tensor) -> Hashable:
    with private.no_torch_function():
        return memory_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _take_back(write: Write) -> None:
    if write.grad_mode and is_recorded(write.target):
        with_grad_modes(True, True, lambda: copy_over(write.target, write.before))
    else:  # Unseen by autograd, which may have saved the tensor and will find the same values.
        copy_over(data_of(write.target), write.before.detach())


def _are_close(one: Tensor, other: Tensor) -> bool:
    """Some kernels round differently from call to call. Fake tensors have no values to differ."""
    return private.is_faking() or one.is_meta or torch.allclose(one, other, equal_nan=True)
