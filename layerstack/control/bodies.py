"""A branch or a loop's body as a graph that captures nothing, and what its results depend on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import getitem
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from layerstack import passes
from layerstack.core.shape_dtype import ShapeDtype
from layerstack.graphs.evaluate import evaluate
from layerstack.graphs.graph import (
    Memory,
    draws,
    extract,
    is_foreign,
    is_tensor,
    meta_of,
    op_in,
    outputs_of,
    results_of,
    written_by,
)
from layerstack.tracing import inductor
from layerstack.tracing.executable import in_plain_state
from layerstack.tracing.replay import Program

aten = torch.ops.aten
# Stands among a result's sources for the random numbers that went into it.
DRAWS = -1
# With views and pointwise ops, the parts of a composite op that always have its derivative.
_PLAIN_PARTS = frozenset(
    ("mm", "bmm", "addmm", "mv", "dot", "sum", "mean", "cat", "_to_copy", "_unsafe_view")
)


class Sources(NamedTuple):
    """The positions of the inputs on which a tensor's value, and its derivative, may depend."""

    value: frozenset[int] = frozenset()
    derivative: frozenset[int] = frozenset()


class Body:
    """A staged function. Calling it evaluates its graph, under whatever layers are seated."""

    def __init__(self, graph: Graph, sources: Sequence[Sources]) -> None:
        self.graph, self.sources = graph, sources
        self.inputs = len(graph.find_nodes(op="placeholder"))
        metas = map(meta_of, outputs_of(graph))
        self.returns = [ShapeDtype(torch.Size(y.shape), y.dtype, y.device) for y in metas]
        self.draws = any(map(draws, graph.nodes))
        self.generators = [g for node in graph.nodes for g in node.meta.get("generators", ())]
        self.is_foreign = any(map(is_foreign, graph.nodes))
        self._suits_autograd = all(map(_suits_autograd, graph.nodes))
        self._programs: dict[object, Callable[..., Sequence[Tensor]]] = {}
        _swap_views_for_reshapes(graph)

    def __call__(self, *args: Tensor) -> list[Tensor]:
        return evaluate(self.graph, [dense(x) for x in args])

    def on_floor(self, is_tracked: bool, is_compiled: bool) -> Callable[..., Sequence[Tensor]]:
        """Return the fastest way to call this where no layer, tracer or forward AD is following.

        That takes just `inputs` tensors, which are `dense`, and needs autocast to be off.
        """
        if self.is_foreign or (is_tracked and not self._suits_autograd):
            return self
        key = is_tracked, is_compiled and not is_tracked
        if key not in self._programs:
            self._programs[key] = in_plain_state(
                lambda: _program(self.simplified(is_tracked), *key)
            )
        return self._programs[key]

    def simplified(self, is_tracked: bool) -> Graph:
        """Run jit's passes on a copy. With `is_tracked`, any input may require grad."""
        graph, _ = extract(self.graph.find_nodes(op="placeholder"), self.graph.nodes)
        tracked = set(graph.find_nodes(op="placeholder") if is_tracked else ())
        memory = Memory(graph)
        for node in graph.nodes:
            if node.target is aten.reshape.default:  # The passes want primitive ops.
                node.target = aten.view.default
            # Written memory may get a history through any of its views.
            is_reached = any(n in tracked or not memory.is_stable(n) for n in node.all_input_nodes)
            if is_tracked and is_reached and node.target is not aten.detach.default:
                tracked.add(node)
        for node in filter(is_tensor, tracked):
            node.meta["tensor"] = meta_of(node)._replace(
                requires_grad=meta_of(node).is_differentiable
            )
        passes.simplify(graph, is_tracked)
        return graph

    def returns_alias(self) -> bool:
        """Whether a result shares memory with an input or with another result."""
        return Memory(self.graph).has_aliased(outputs_of(self.graph))

    def reached_from(self, inputs: Iterable[int], by: str) -> set[int]:
        """Return the outputs whose "value" or "derivative" may depend on these inputs."""
        given = set(inputs)
        return {i for i, sources in enumerate(self.sources) if given & getattr(sources, by)}

    def reaching(self, outputs: Iterable[int]) -> set[int]:
        """Return the inputs that may get a gradient from these outputs."""
        return {i for output in outputs for i in self.sources[output].derivative}


def _suits_autograd(node: Node) -> bool:
    """Whether plain autograd is right on a node as it stands, with no `evaluate` around it.

    Nothing requires grad during staging, so a composite op may have chosen a forward-only kernel.
    """
    op, (grad_mode, _) = op_in(node), node.meta.get("grad_modes", (True, True))
    if not grad_mode:
        return False
    if op is None or "whole" not in node.meta:
        return True
    return op.is_view or op.is_pointwise or op.name in _PLAIN_PARTS


def _program(graph: Graph, is_tracked: bool, is_compiled: bool) -> Callable[..., Sequence[Tensor]]:
    if is_compiled:
        inductor.lower(graph, is_tracked)
    else:
        _swap_views_for_reshapes(graph)
        passes.tune_for_replay(graph, is_tracked)
    return Program(graph, is_predicted=is_compiled).run


def _swap_views_for_reshapes(graph: Graph) -> None:
    """Turn `view` of unwritten memory into `reshape`: real strides may differ from fake ones."""
    memory = Memory(graph)
    for node in graph.nodes:
        is_view = node.target is aten.view.default or node.target is aten._unsafe_view.default
        if is_view and memory.is_stable(node):
            node.target = aten.reshape.default


def find_sources(graph: Graph) -> dict[Node, Sources]:
    """Work out the sources of each tensor of a graph, as they are once it has run."""
    memory, by_root = Memory(graph), dict[Node, Sources]()

    def note(tensor: Node, value: frozenset[int], derivative: frozenset[int]) -> None:
        kept = derivative if meta_of(tensor).is_differentiable else frozenset()
        by_root[memory.root(tensor)] = Sources(value, kept)

    for i, node in enumerate(graph.find_nodes(op="placeholder")):
        note(node, frozenset([i]), frozenset([i]))
    for node in graph.nodes:
        op = op_in(node)
        if node.op == "call_function" and node.target is not getitem and not (op and op.is_view):
            known = [by_root[memory.root(source)] for source in node.all_input_nodes]
            value = frozenset([DRAWS] if draws(node) else []).union(*(s.value for s in known))
            derivative = frozenset[int]().union(*(s.derivative for s in known))
            for tensor in (*results_of(node), *written_by(node)):
                note(tensor, value, derivative)
    return {node: by_root[memory.root(node)] for node in graph.nodes if is_tensor(node)}


def dense(tensor: Tensor) -> Tensor:
    """Lay a tensor out as a body's fake inputs were, since the views in its graph rely on that."""
    return (tensor.resolve_conj() if tensor.dtype.is_complex else tensor).contiguous()


def spread(grow: Callable[[set[int]], set[int]], start: Iterable[int], carries: int) -> set[int]:
    """Add the carries that `grow` finds to a set of a loop's inputs, until there are no more."""
    found = set(start)
    while more := {i for i in grow(found) if i < carries} - found:
        found |= more
    return found
