"""Giving large results the memory of earlier ones that the caller has let go of.

The system maps a large block afresh on each allocation, and the page faults cost more than a simple
kernel does. Accelerators have caching allocators, so this is for the CPU alone.
"""

from __future__ import annotations

from collections import deque

import torch
from torch import Tensor
from torch.fx import Graph, Node

from layerstack import private
from layerstack.core.allocation import MIN_BYTES
from layerstack.core.ops import Op
from layerstack.core.shape_dtype import TensorMeta
from layerstack.graphs.graph import (
    Memory,
    add_call,
    alias_chain,
    line_of,
    meta_of,
    op_in,
    outputs_of,
)
from layerstack.passes.checks import open_demands
from layerstack.passes.in_place import write_into, writing_twin
from layerstack.passes.sizes import is_static


class Pool:
    """Two blocks for one result, since a loop holds the last result while it makes the next."""

    def __init__(self, like: TensorMeta) -> None:
        self._like = like
        self._blocks: deque[Tensor] = deque(maxlen=2)

    def take(self) -> Tensor:
        """Return a tensor whose memory nothing else refers to."""
        for _ in range(len(self._blocks)):
            try:
                block = self._blocks.popleft()  # So that no other thread can take it too.
            except IndexError:
                break
            if private.is_only_owner(block):
                return self._lend(block)
            self._blocks.append(block)
        like = self._like
        return self._lend(
            torch.empty_strided(like.shape, like.stride, dtype=like.dtype, device="cpu")
        )

    def _lend(self, block: Tensor) -> Tensor:
        tensor = block.data
        self._blocks.append(block)
        return tensor

    def clear(self) -> None:
        self._blocks.clear()


def recycle_results(graph: Graph) -> list[Pool]:
    """Compute each large result last, into a pool's memory. Autograd must not be on."""
    memory, output, pools = Memory(graph), graph.output_node(), []
    writes_inputs = any(root.op == "placeholder" for root in memory.written)
    for result in dict.fromkeys(outputs_of(graph)):
        chain = alias_chain(result)
        root, like = chain[-1], meta_of(chain[-1])
        is_large = is_static(like) and like.numel * like.dtype.itemsize >= MIN_BYTES
        if not is_large or like.device.type != "cpu" or (twin := out_twin(root)) is None:
            continue
        if writes_inputs and open_demands(root):  # Its error must come before those writes.
            continue
        if all(len(node.users) == 1 and op_in(node) and memory.is_pure(node) for node in chain):
            pools.append(Pool(like))
            with graph.inserting_before(output):
                block = add_call(graph, pools[-1].take, (), None, line_of(root))
            write_into(root, twin, block)
            for node in reversed(chain):
                output.prepend(node)
    return pools


def out_twin(node: Node) -> Op | None:
    """Return the `out=` overload, if it is a kernel and does not just copy a new result."""
    op = op_in(node)
    twin = writing_twin(op, op.name) if op and op.is_builtin and op.is_pure and op.flat else None
    return twin if twin and private.has_kernel(twin.overload, "CPU") else None
