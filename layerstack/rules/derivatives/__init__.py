"""Decompositions for the ops whose derivatives PyTorch lacks, or gets right only at low order."""
