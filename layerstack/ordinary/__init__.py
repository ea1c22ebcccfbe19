"""Calls of torch's Python API that read a tensor before any op exists, rewritten into ops."""
