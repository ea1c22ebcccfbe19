"""Packed sequences. Torch reads `batch_sizes` from memory, and a differentiating layer wraps it."""

from __future__ import annotations

import torch

from layerstack.rules.derivatives.registry import decomposition, register
from layerstack.rules.nn import packing, recurrent

aten = torch.ops.aten

register(recurrent.unroll, *(network.data for network in recurrent.NETWORKS))
decomposition(aten._pad_packed_sequence)(packing.pad_packed)
decomposition(aten._pack_padded_sequence_backward)(packing.pack_backward)
