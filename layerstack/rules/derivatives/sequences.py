"""Packed sequences. Torch reads `batch_sizes` from memory, and a differentiating layer wraps it."""

from __future__ import annotations

from layerstack.rules.derivatives.registry import register
from layerstack.rules.nn import recurrent

register(recurrent.unroll, *(network.data for network in recurrent.NETWORKS))
