"""The call that computes a result again if its contraction is in doubt. See NOTE [Doubts]."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from layerstack import private
from layerstack.core.ops import leaves_in, map_leaves
from layerstack.core.shape_dtype import TensorMeta
from layerstack.graphs.evaluate import evaluate
from layerstack.graphs.graph import add_call, line_of, meta_of
from layerstack.graphs.tensors import is_plain
from layerstack.passes.factored.doubts import Evidence, is_doubtful
from layerstack.passes.factored.reading import Reading
from layerstack.passes.factored.terms import Unfactorable
from layerstack.passes.sizes import Size, atoms_in, with_values


@dataclass(eq=False, frozen=True)
class _Step:
    """A call as it was recorded, with steps for operands. With no target it is an input."""

    place: int
    meta: dict[str, Any]
    target: Any = None
    arguments: Any = ()


class Fallback:
    """Returns the result that it is given, unless its evidence leaves a doubt."""

    __name__ = "redo_if_in_doubt"

    def __init__(
        self,
        last: _Step,
        inputs: Sequence[_Step],
        atoms: Sequence[Size],
        improve: Callable[[Graph], None],
    ) -> None:
        # The graph is made only when it is needed, for the sizes of that call.
        spell = functools.partial(_graph_of, last, inputs, atoms)

        def improved(*sizes: Any) -> Graph:
            improve(graph := spell(sizes))
            return graph

        self._as_written, self._improved = spell, functools.lru_cache(maxsize=2)(improved)

    def __call__(
        self, result: Tensor, evidence: Sequence[Any], inputs: Sequence[Tensor], *sizes: Any
    ) -> Tensor:
        if all(map(is_plain, (result, *inputs))):
            if not any(is_doubtful(Evidence(*each), Tensor.item) for each in evidence):
                return result
        elif torch.compiler.is_exporting():
            return self._as_branch(result, evidence, inputs, sizes)
        # A transform's tensors cannot be read, so they are always in doubt.
        is_static = all(isinstance(size, int | float) for size in sizes)
        return evaluate(self._improved(*sizes) if is_static else self._as_written(sizes), inputs)[0]

    def _as_branch(
        self, result: Tensor, evidence: Sequence[Any], inputs: Sequence[Tensor], sizes: Any
    ) -> Tensor:
        def redo(result: Tensor, *rest: Any) -> tuple[Tensor]:
            (again,) = evaluate(self._as_written(rest[len(inputs) :]), rest)
            return (torch.empty_like(result).copy_(again),)

        doubts = (is_doubtful(Evidence(*each), lambda x: x) for each in evidence)
        operands = result, *inputs, *sizes
        chosen: Tensor = private.cond_op(
            functools.reduce(operator.or_, doubts), redo, lambda x, *_: (x.clone(),), operands
        )[0]
        return chosen


def _graph_of(
    last: _Step, inputs: Sequence[_Step], atoms: Sequence[Size], sizes: Sequence[Any]
) -> Graph:
    graph, values = Graph(), dict(zip(atoms, sizes, strict=True))
    nodes = {step: graph.placeholder("operand") for step in inputs}
    calls, pending = set(), [last]
    while pending:
        if (step := pending.pop()) not in calls and step not in nodes:
            calls.add(step)
            pending += leaves_in(_Step, step.arguments)
    for step in sorted(calls, key=operator.attrgetter("place")):
        args, kwargs = map_leaves(_Step, nodes.__getitem__, with_values(step.arguments, values))
        nodes[step] = add_call(graph, step.target, args, kwargs, None)
    for step, node in nodes.items():
        node.meta.update(step.meta)
        if "tensor" in node.meta:
            node.meta["tensor"] = TensorMeta(*with_values(meta_of(node), values))
    graph.output((nodes[last],))
    return graph


class Fallbacks:
    """Adds the fallbacks of one graph. `improve` makes the recorded calls safe and cheap."""

    def __init__(self, readings: Mapping[Node, Reading], improve: Callable[[Graph], None]) -> None:
        self._improve, self._places = improve, itertools.count()
        self._inputs: dict[Node, _Step] = {}
        # For each node: its step, the nodes that are its inputs, and the atoms of its sizes.
        self._written: dict[Node, tuple[_Step, dict[Node, None], dict[Size, None]]] = {}
        self._readings = readings

    def add(self, reading: Reading, result: Node, evidence: Sequence[Evidence]) -> Node:
        """Add the fallback for another way to compute a call. It has no effect until it is kept."""
        step, inputs, atoms = self._as_written(reading.node)
        fallback = Fallback(step, [self._inputs[x] for x in inputs], list(atoms), self._improve)
        args = result, tuple(map(tuple, evidence)), (*inputs,), *atoms
        with result.graph.inserting_before(reading.node):
            node = add_call(result.graph, fallback, args, None, line_of(reading.node))
        node.meta.update(tensor=meta_of(result), aliases=0, has_effect=False)
        return node

    def _as_written(self, last: Node) -> tuple[_Step, dict[Node, None], dict[Size, None]]:
        pending = [last]
        while pending:
            reading = self._readings[pending[-1]]
            if missing := [node for node in reading.opened if node not in self._written]:
                pending += missing
            elif pending.pop() not in self._written:
                self._written[reading.node] = self._write(reading)
        return self._written[last]

    def _write(self, reading: Reading) -> tuple[_Step, dict[Node, None], dict[Size, None]]:
        inputs: dict[Node, None] = {}
        atoms: dict[Size, None] = {}

        def step_for(node: Node, *call: Any) -> _Step:
            meta = {"tensor": meta_of(node)._replace(offset=0)} if "tensor" in node.meta else {}
            atoms.update(atoms_in((meta, call)))
            if call and "aliases" in node.meta:
                meta["aliases"] = node.meta["aliases"]
            return _Step(next(self._places), meta, *call)

        def operand(node: Node) -> _Step:
            if node in reading.opened:
                step, more_inputs, more_atoms = self._written[node]
                inputs.update(more_inputs)
                atoms.update(more_atoms)
                return step
            if "tensor" not in node.meta or node.target is torch.ops.aten.expand.default:
                return call(node)
            kept = reading.tensor(node)
            if meta_of(kept).steps != meta_of(node).steps:  # The recorded views rely on them.
                raise Unfactorable
            inputs[kept] = None
            return self._inputs.setdefault(kept, step_for(kept))

        def call(node: Node) -> _Step:
            return step_for(node, node.target, map_leaves(Node, operand, (node.args, node.kwargs)))

        return call(reading.node), inputs, atoms
