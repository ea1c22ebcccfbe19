"""A trace made ready to run: when it applies, and the state that it runs in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from layerstack import passes, private
from layerstack.core import keys
from layerstack.core.stack import with_grad_modes
from layerstack.graphs.cache_keys import pattern
from layerstack.graphs.graph import Memory, TensorMeta, is_foreign, meta_of, op_in, outputs_of
from layerstack.graphs.guards import GuardFailed, Undo
from layerstack.passes.recycling import recycle_results
from layerstack.tracing.replay import Program
from layerstack.tracing.trace import Trace

_VIEW_TRACKING = private.DispatchKeySet(private.DispatchKey.ADInplaceOrView)
# Turns a simplified graph into the one that `Program` runs.
Lowering = Callable[[Graph, bool], None]


def in_plain_state(fn: Callable[[], Any]) -> Any:
    """Call `fn` with the caller's modes off, since they are not meant for the passes' tensors."""
    with private.inference_mode(False), private.exclude_keys(keys.AUTOCAST):
        return private.with_no_modes(lambda: with_grad_modes(False, True, fn))


class Compiled:
    """One entry of the cache."""

    def __init__(
        self, trace: Trace, inputs: Sequence[Tensor], fits: Callable[..., bool], lower: Lowering
    ) -> None:
        graph, self.trace = trace.graph, trace
        self.fits, self.last_used = fits, 0
        self.captured = trace.captured
        self.captured_fit = private.tensor_guard(inputs[len(inputs) - len(self.captured) :])
        self.metas = [meta_of(node) for node in graph.find_nodes(op="placeholder")]
        self.outcomes = [outcome for outcome, _ in trace.outcomes]
        # Overlap between inputs matters only if one is written.
        self._overlap = _overlap(inputs) if trace.writes else None
        in_plain_state(lambda: passes.simplify(graph, trace.differentiable))
        self.has_effects = bool(trace.writes or trace.generators)
        self._offsets = _inputs_read_by_offset(graph)
        self._excluded = keys.AUTOCAST
        # Foreign code may use autograd inside, so it can only be asked to keep grad mode off.
        has_foreign = any(map(is_foreign, graph.nodes))
        if not trace.differentiable and not has_foreign:
            self._excluded |= keys.AUTOGRAD
            if trace.writes or _returns_view_of_input(graph):
                self._excluded -= _VIEW_TRACKING
        self._pools = [] if trace.differentiable else recycle_results(graph)
        self.program: Program = in_plain_state(lambda: _program(graph, trace, lower))
        self._result = _result_builder(trace)
        self._grad_mode = trace.differentiable
        self._changes_modes = (
            has_foreign or trace.differentiable
        ) and torch.is_grad_enabled() != trace.differentiable
        trace.graph = Graph()  # The program has all that it needs.

    def free_memory(self) -> None:
        for pool in self._pools:
            pool.clear()

    def is_alive(self) -> bool:
        return all(reference() is not None for reference in self.captured)

    def inputs_for(self, tensors: list[Tensor]) -> list[Any] | None:
        """Return the values of all placeholders, if the trace applies to these arguments."""
        if not self.fits(*tensors):
            return None
        inputs: list[Any] = tensors
        if self.captured:
            captured = [reference() for reference in self.captured]
            if not self.captured_fit(*captured):
                return None
            inputs = tensors + captured
        if self.trace.watched.change() is not None:
            return None
        if self._overlap is not None and self._overlap != _overlap(inputs):
            return None
        for position in self._offsets:
            if inputs[position].storage_offset() != self.metas[position].offset:
                return None
        return inputs

    def why_not(self, tensors: Sequence[Tensor]) -> str | None:
        """Say why `inputs_for` gives nothing, if it does."""
        captured = [reference() for reference in self.captured]
        for i, (tensor, was) in enumerate(zip([*tensors, *captured], self.metas, strict=True)):
            if tensor is None:
                return "a captured tensor was replaced"
            which = f"tensor argument {i}" if i < len(tensors) else "a captured tensor"
            for name, before, after in zip(
                TensorMeta._fields, was, TensorMeta.of(tensor), strict=True
            ):
                if before != after and (name != "offset" or i in self._offsets):
                    return f"the {name} of {which} changed from {before} to {after}"
        if (slot := self.trace.watched.change()) is not None:
            return f"`{slot}` changed"
        return None if self.inputs_for(list(tensors)) else "the inputs overlap or differ in class"

    def __call__(self, inputs: list[Tensor]) -> Any:
        """Run the trace. If a guard fails, it is as though it had not begun."""
        if self.trace.undone == (0, 0):
            return self._run(inputs)
        trace, (writes, draws) = self.trace, self.trace.undone
        undo = Undo([inputs[i] for i in trace.writes[:writes]], trace.generators[:draws])
        try:
            return self._run(inputs)
        except GuardFailed:
            undo()
            raise

    def _run(self, inputs: list[Tensor]) -> Any:
        with private.exclude_keys(self._excluded):
            if not self._changes_modes:
                return self._result(self.program.run(*inputs))
            run = functools.partial(self.program.run, *inputs)
            return self._result(with_grad_modes(self._grad_mode, True, run))


def _program(graph: Graph, trace: Trace, lower: Lowering) -> Program:
    lower(graph, trace.differentiable)
    return Program(graph)


def _overlap(inputs: Sequence[Tensor]) -> object:
    storages = pattern(map(private.storage_id, inputs))
    pairs = zip(inputs, storages, strict=True)
    return storages, [t.storage_offset() - inputs[first].storage_offset() for t, first in pairs]


def _inputs_read_by_offset(graph: Graph) -> list[int]:
    """List the inputs whose storage offset an op reads. Any other may begin anywhere."""
    memory = Memory(graph)
    roots = {
        memory.root(node.all_input_nodes[0])
        for node in graph.nodes
        if (op := op_in(node)) and op.bind(node.args, node.kwargs).get("storage_offset") is not None
    }
    return [i for i, node in enumerate(graph.find_nodes(op="placeholder")) if node in roots]


def _returns_view_of_input(graph: Graph) -> bool:
    memory = Memory(graph)
    return any(memory.root(node).op == "placeholder" for node in outputs_of(graph))


def _result_builder(trace: Trace) -> Callable[[Sequence[Tensor]], Any]:
    """Return `trace.result`, or something quicker for the usual shapes of result."""
    structure = trace.structure
    if all(leaf is Tensor for leaf in trace.leaves):
        if structure is None:
            return lambda outputs: outputs[0]
        if not any(structure.children):
            if structure.kind is tuple:
                return tuple
            if structure.kind is dict:
                return lambda outputs: dict(zip(structure.context, outputs, strict=True))
    return trace.result
