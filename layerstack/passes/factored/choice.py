"""Choosing which results to compute from factors.

A large product goes only if all its users can do without it, so they are weighed together.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from layerstack.graphs.graph import alias_chain, alias_source, meta_of
from layerstack.passes.factored.contraction import compute
from layerstack.passes.factored.costs import cost_of, cost_of_keeping
from layerstack.passes.factored.doubts import Evidence
from layerstack.passes.factored.fallback import Fallbacks
from layerstack.passes.factored.reading import Reading
from layerstack.passes.factored.terms import Unfactorable
from layerstack.passes.factored.values import factors_in
from layerstack.passes.sizes import UnknownSize

# The costs are rough, so another way must be clearly cheaper.
MARGIN = 0.9


class _Alternative(NamedTuple):
    node: Node
    cost: float


class Choice:
    def __init__(
        self,
        nodes: Sequence[Node],
        readings: Mapping[Node, Reading],
        fallbacks: Callable[[Node], Fallbacks | None],
    ) -> None:
        self._recorded, self._readings, self._fallbacks = set(nodes), readings, fallbacks
        self._costs = {node: cost_of(node) for node in readings}
        # The values that wait for a later operand. So must their factors, if they take their place.
        self._waiting: set[Node] = set()
        starts: dict[Node, Node] = {}
        for node, reading in readings.items():
            starts[node] = min((starts[n] for n in reading.opened), default=node)
            if not self._waiting.isdisjoint(reading.opened):
                self._waiting.add(node)
            elif any(starts[node] < n for n in node.all_input_nodes if n not in readings):
                self._waiting.add(node)
                self._costs[node] += cost_of_keeping(reading.opened)
        self._alternatives: dict[Node, _Alternative | None] = {}
        self._used_whole = {
            source
            for node in nodes
            for source in node.all_input_nodes
            if source in readings and (node not in readings or source not in readings[node].opened)
        }

    def replacements(self) -> dict[Node, Node]:
        # First assume that no product is needed. Then choose again, with the needed ones as free.
        _, needed = self._choose(free=())
        chosen, needed = self._choose(free=needed)
        groups = self._groups()
        gains: dict[Node, float] = collections.defaultdict(float)
        for node, cost in self._costs.items():
            if node in chosen or node not in needed:
                gains[groups[node]] += MARGIN * cost - (chosen[node].cost if node in chosen else 0)
        return {node: other.node for node, other in chosen.items() if gains[groups[node]] > 0}

    def _choose(self, free: Collection[Node]) -> tuple[dict[Node, _Alternative], set[Node]]:
        """Return the alternatives that beat a result and its operands, and all that is computed."""
        totals: dict[Node, float] = {}
        for node, reading in self._readings.items():
            totals[node] = self._costs[node] + sum(
                totals[n] for n in reading.opened if n not in free
            )
        chosen, needed = {}, set(self._used_whole)
        for node in reversed(totals):
            if node in needed:
                other = self._alternative(node)
                if other is not None and other.cost < MARGIN * totals[node]:
                    chosen[node] = other
                else:
                    needed.update(self._readings[node].opened)
        return chosen, needed

    def _groups(self) -> dict[Node, Node]:
        """Group the results that share products. Each maps to one member of its group."""
        neighbours = {node: list(reading.opened) for node, reading in self._readings.items()}
        for node, reading in self._readings.items():
            for operand in reading.opened:
                neighbours[operand].append(node)
        groups: dict[Node, Node] = {}
        for first in neighbours:
            pending = [first]
            while pending:
                if (node := pending.pop()) not in groups:
                    groups[node] = first
                    pending += neighbours[node]
        return groups

    def _alternative(self, node: Node) -> _Alternative | None:
        if node not in self._alternatives:
            self._alternatives[node] = self._write_out(self._readings[node])
        return self._alternatives[node]

    def _write_out(self, reading: Reading) -> _Alternative | None:
        if not reading.opened or alias_source(reading.node) is not None:
            return None
        fallbacks = self._fallbacks(reading.node)
        for each in (fallbacks, None) if fallbacks else (None,):
            with contextlib.suppress(Unfactorable, UnknownSize):
                result = self._computed(reading, each)
                kept = factors_in(reading.value) if reading.node in self._waiting else ()
                return _Alternative(result, self._cost_of_new_calls(result) + cost_of_keeping(kept))
        return None

    def _computed(self, reading: Reading, fallbacks: Fallbacks | None) -> Node:
        build, wanted = reading.build, meta_of(reading.node)
        evidence: list[Evidence] | None = [] if fallbacks else None
        result = compute(build, reading.value, wanted.dtype, reading.is_root, evidence)
        # The result may be written, so it has to be memory of its own.
        if not build.has_made(alias_chain(result)[-1]) or meta_of(result).steps != wanted.steps:
            result = build.copy_as(result, wanted)
        return fallbacks.add(reading, result, evidence) if fallbacks and evidence else result

    def _cost_of_new_calls(self, result: Node) -> float:
        costs: dict[Node, float] = {}
        pending = [result]
        while pending:
            if (node := pending.pop()) not in costs and node not in self._recorded:
                costs[node] = cost_of(node)
                pending += node.all_input_nodes
        return sum(costs.values())
