"""Work that a user's transform does on the side, such as finding indices, unseen by layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.entries import Entries, built
from layerstack.core.requests import interrupt
from layerstack.core.stack import on_floor, with_grad_modes
from layerstack.core.wrapper import Wrapper, read
from layerstack.interpreters.vmap.queries import is_mapped, read_lanes

T = TypeVar("T")


def unseen(fn: Callable[[], T]) -> T:
    """Run `fn` where no layer, trace or mode sees it. It may use only tensors of its own."""

    def run() -> T:
        with private.no_torch_function(), private.no_dispatch(), private.inference_mode(False):
            return with_grad_modes(True, False, fn)

    return on_floor(run)


def read_all_lanes(tensor: Tensor) -> Tensor:
    """Return a copy on the CPU for `unseen` code, with one leading dim for the lanes of all vmaps.

    That dim has size 1 if the tensor is not mapped. `jit` traces again when the values change.
    """
    interrupt("it calls read_all_lanes")
    shape = tensor.shape

    def copy(plain: Tensor) -> Tensor:
        count = plain.shape[: plain.ndim - len(shape)].numel()
        return unseen(lambda: plain.detach().to("cpu", copy=True).reshape(count, *shape))

    return read_lanes(tensor, copy) if is_mapped(tensor) else read(tensor, "read_all_lanes", copy)


def constant(tensor: Tensor, device: torch.device) -> Tensor:
    """Bring a copy of a tensor that `unseen` code has made into the program, as `torch.tensor`."""
    copy = unseen(lambda: tensor.to(device, copy=True, memory_format=torch.contiguous_format))
    lifted: Tensor = torch.ops.aten.lift_fresh.default(copy)
    return lifted


def sparse_result(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """Make a COO tensor from sorted, distinct indices, so that the layers around can use it."""
    return (Entries.of if isinstance(values, Wrapper) else built)(indices, values, shape, True)
