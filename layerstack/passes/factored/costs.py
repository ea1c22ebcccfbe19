"""What a call costs, in the time that it takes to read one float32."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torch.fx import Node

from layerstack.core.shape_dtype import TensorMeta
from layerstack.graphs.graph import call_of, is_tensor, meta_of, op_in, operands
from layerstack.passes.sizes import in_example

_CALL = 8000
_WRITE = 2
# A result costs this much more for each element past those that the caches hold.
_SPILL, _CACHED = 6, 1 << 20
# An element that waits in memory for a later call costs this much, though it takes no time.
_WAIT = 16
# A matrix product does this many multiply-adds in that time.
_ADDS_PER_READ = 12
# What each matrix product calls its left factor.
_LEFT_FACTORS = {"addmm": "mat1", "baddbmm": "batch1", "linear": "input"}
_LEFT_FACTORS |= dict.fromkeys(("mm", "bmm", "matmul"), "self")


def kernel_cost(read: float, written: float, multiply_adds: float = 0) -> float:
    read, written, multiply_adds = map(in_example, (read, written, multiply_adds))
    spilled = max(0, written - _CACHED)
    return read + _WRITE * written + _SPILL * spilled + multiply_adds / _ADDS_PER_READ


def cost_of(node: Node) -> float:
    call = call_of(node)
    op = op_in(call)
    if op is None or op.is_view or "aliases" in node.meta or not is_tensor(node):
        return 0
    inputs, result = [meta_of(n) for n in call.all_input_nodes if is_tensor(n)], meta_of(node)
    inner = 0
    if op.name in _LEFT_FACTORS:
        inner = meta_of(operands(call)[_LEFT_FACTORS[op.name]]).shape[-1]
    elif op.name == "convolution_backward":
        samples, _, *pixels = meta_of(operands(call)["grad_output"]).shape
        inner = samples * math.prod(pixels)
    return _CALL + kernel_cost(sum(map(_size, inputs)), _size(result), _size(result) * inner)


def cost_of_keeping(nodes: Iterable[Node]) -> float:
    return _WAIT * sum(_size(meta_of(node)) for node in nodes)


def _size(tensor: TensorMeta) -> float:
    stored = math.prod(n for n, step in zip(tensor.shape, tensor.stride, strict=True) if step)
    return in_example(stored) * tensor.dtype.itemsize / 4
