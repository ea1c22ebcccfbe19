"""Batching rules for the layers of neural networks. Most keep the fused kernel: see `folding`."""
