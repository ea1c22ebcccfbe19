"""What is known of a tensor without its memory."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Outline(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> Outline:
        return Outline(tensor.shape, tensor.dtype, tensor.device)

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)
