"""A recorded graph made ready to run, and the state that it runs in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from layerstack import passes, private
from layerstack.core import keys
from layerstack.core.stack import with_grad_modes
from layerstack.graphs.graph import Memory, is_foreign, meta_of, op_in, operands, outputs_of
from layerstack.passes.exact import simplify_exactly, tune_exactly
from layerstack.passes.recycling import recycle_results
from layerstack.tracing.replay import Program

_VIEW_TRACKING = private.DispatchKeySet(private.DispatchKey.ADInplaceOrView)
# What one cache of graphs may hold, by `size_of`.
MAX_BYTES = 256 << 20
# Turns a simplified graph into the one that `Program` runs.
Lowering = Callable[[Graph, bool], None]


def in_plain_state(fn: Callable[[], Any]) -> Any:
    """Call `fn` with the caller's modes off, since they are not meant for the passes' tensors."""
    with private.inference_mode(False), private.exclude_keys(keys.AUTOCAST):
        return private.with_no_modes(lambda: with_grad_modes(False, True, fn))


class Executable:
    """It takes the graph over. If it is `differentiable`, autograd sees its ops."""

    def __init__(
        self, graph: Graph, differentiable: bool, lower: Lowering, is_predicted: bool = False
    ) -> None:
        is_exact = lower is tune_exactly
        simplify = simplify_exactly if is_exact else passes.simplify
        # `grad` gives normal tensors even in inference mode, and autograd may go on to save them.
        self._leaves_inference = torch.is_inference_mode_enabled() and _gives_normal_tensors(graph)
        in_plain_state(lambda: simplify(graph, differentiable))
        memory, inputs = Memory(graph), graph.find_nodes(op="placeholder")
        # The inputs whose storage offset an op reads. Any other may begin anywhere.
        roots = {memory.root(n.all_input_nodes[0]) for n in graph.nodes if _reads_offset(n)}
        self.offsets = [(i, meta_of(n).offset) for i, n in enumerate(inputs) if n in roots]
        self._excluded = keys.AUTOCAST
        # Foreign code may use autograd inside, so it can only be asked to keep grad mode off.
        needs_autograd = differentiable or any(map(is_foreign, graph.nodes))
        self._grad_mode = differentiable if needs_autograd else None
        if not needs_autograd:
            self._excluded |= keys.AUTOGRAD
            # An exact graph names the calls that need it, since kernels make views of their own.
            if not is_exact and _shows_views(graph, memory):
                self._excluded -= _VIEW_TRACKING
        self._pools = [] if differentiable or is_exact else recycle_results(graph)
        in_plain_state(lambda: lower(graph, differentiable))
        self.program: Program = in_plain_state(lambda: Program(graph, is_predicted))
        self.nbytes, self.is_predicted = size_of(graph), is_predicted

    def takes(self, inputs: Sequence[Tensor]) -> bool:
        return all(inputs[i].storage_offset() == offset for i, offset in self.offsets)

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
        if self._leaves_inference and torch.is_inference_mode_enabled():
            with private.inference_mode(False), torch.no_grad():
                return self(inputs)
        with private.exclude_keys(self._excluded):
            if self._grad_mode in (None, torch.is_grad_enabled()):
                return self.program.run(*inputs)
            return with_grad_modes(bool(self._grad_mode), True, lambda: self.program.run(*inputs))

    def free_memory(self) -> None:
        for pool in self._pools:
            pool.clear()


def size_of(graph: Graph) -> int:
    """Estimate the bytes that a graph holds: its constants, and 2 KiB for each node."""
    constants = (node.meta["constant"] for node in graph.nodes if node.op == "get_attr")
    return 2048 * len(graph.nodes) + sum(x.untyped_storage().nbytes() for x in constants)


def _gives_normal_tensors(graph: Graph) -> bool:
    """Whether some result is no inference tensor. A graph that writes an input needs the mode."""
    memory = Memory(graph)
    if memory.writes_input:
        return False
    return any(memory.root(node).meta.get("is_normal") for node in outputs_of(graph))


def _shows_views(graph: Graph, memory: Memory) -> bool:
    """A view must know its base if the caller can reach that."""
    return memory.writes_input or memory.has_aliased(set(outputs_of(graph)))


def _reads_offset(node: Any) -> bool:
    op = op_in(node)
    takes_one = op is not None and "storage_offset" in op.parameters
    return takes_one and operands(node)["storage_offset"] is not None
