"""Cutting a graph into the runs of calls that Inductor may compile.

NOTE [One run, one set of results]
Autograd sees a compiled run as one node, whose backward goes through all of it. So a run ends
wherever the next call leads to another set of the graph's results. Then a result that the loss does
not use takes no part in the backward pass, an input that only it needs gets no gradient, and one
result has a gradient by another, all as without the compiler.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterator

from torch import Tag
from torch.fx import Graph, Node

from layerstack.core.ops import MASK_DTYPES, leaves_in
from layerstack.graphs import guards
from layerstack.graphs.graph import (
    Memory,
    alias_source,
    has_effect,
    is_tensor,
    meta_of,
    op_in,
    operands,
    outputs_of,
    results_of,
    written_by,
)
from layerstack.passes.checks import Check
from layerstack.passes.layouts import LARGE
from layerstack.passes.sizes import in_example, is_static

# A run's own autograd node costs about as much as 24 small ops, so lesser runs beside the
# largest are replayed.
MIN_TRACKED_WORK = 24 * LARGE


class Runs:
    def __init__(self, graph: Graph, differentiable: bool) -> None:
        self._memory, self._is_differentiable = Memory(graph), differentiable
        self._calls = [node for node in graph.nodes if node.op == "call_function"]
        self._outside = {node for node in self._calls if must_be_replayed(node)}
        # For each node that autograd may go back through, the results that it may come from.
        self._sources = _gradient_sources(graph) if differentiable else {}
        self.owed_gradients = set(self._sources)
        self._writers: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in self._calls:
            for target in written_by(node):
                self._writers[self._memory.root(target)].append(node)

    def worth_compiling(self) -> list[list[Node]]:
        while True:
            runs, count = list(self._cut()), len(self._outside)
            self._leave_out_writes(runs)
            if len(self._outside) == count:
                break
        runs = list(filter(_is_worth_compiling, runs))
        least = min(MIN_TRACKED_WORK, max(map(_work, runs), default=0))
        return [run for run in runs if self.owed_gradients.isdisjoint(run) or _work(run) >= least]

    def _cut(self) -> Iterator[list[Node]]:
        run: list[Node] = []
        sources = None
        for node in self._calls:
            is_part = node.target is operator.getitem
            if node in self._outside or (is_part and node.args[0] in self._outside):
                self._outside.add(node)
                yield run
                run, sources = [], None
                continue
            if not is_part and node in self._sources:
                if sources not in (None, self._sources[node]):
                    yield run
                    run = []
                sources = self._sources[node]
            run.append(node)
        yield run

    def _leave_out_writes(self, runs: list[list[Node]]) -> None:
        """Compiled code keeps its writes to itself, so it may write only memory that it made."""
        places = {node: i for i, run in enumerate(runs) for node in run}
        last_writes = {}
        for root, writers in self._writers.items():
            is_inside = root in places and all(places.get(n) == places[root] for n in writers)
            is_written_twice = len(set(writers)) < len(writers)  # By one call, as `foreach` may.
            if not is_inside or is_written_twice or any(map(_is_tracked, (root, *writers))):
                self._outside.update(writers)
                # The next call may write an input again before this one's backward.
                is_input = root.op == "placeholder"
                last_writes[root] = root.graph.output_node() if is_input else writers[-1]
        # A compiled backward may need any operand again, also one that autograd would not save.
        for node in self._calls if self._is_differentiable and last_writes else ():
            writes = (last_writes.get(self._memory.root(n)) for n in node.all_input_nodes)
            if _computes(node) and any(write is not None and node < write for write in writes):
                self._outside.add(node)


def must_be_replayed(node: Node) -> bool:
    parts = (node, *(user for user in node.users if user.target is operator.getitem))
    if op_in(node) is None and node.target is not operator.getitem:
        return True
    if has_effect(node) or any(user.target is guards.guard for n in parts for user in n.users):
        return True
    if (op := op_in(node)) and op.is_composite:  # Inductor would unroll a network of cuDNN's.
        return True
    if op and op.name == "index_select" and any(map(_is_sparse, node.users)):
        return True  # Inductor would compute the source anew for each entry, with no vector ops.
    if op and op.name.startswith("convolution") and not is_static(operands(node).get("groups")):
        return True  # Inductor would fix the number of groups, which is the size of a batch.
    if op and op.reads_strides and meta_of(node.all_input_nodes[0]).requires_grad:
        return True  # Inductor would choose other strides than its backward pass assumes.
    if _is_tracked(node) and not any(map(_is_tracked, node.all_input_nodes)):
        return True  # It has its history from a write through another view.
    if op and op.writes and (op.is_inplace_view or any(map(_is_resized, results_of(node)))):
        return True
    if op and Tag.dynamic_output_shape in op.overload.tags:
        indices = map(meta_of, leaves_in(Node, node.args[1:]))
        if op.name != "index" or any(x.dtype in MASK_DTYPES for x in indices):
            return True
    tensors = filter(is_tensor, (*node.all_input_nodes, *results_of(node)))
    return any(meta_of(tensor).lazy or _is_sparse(tensor) for tensor in tensors)


def _is_sparse(node: Node) -> bool:
    return is_tensor(node) and meta_of(node).is_sparse


def _is_resized(result: Node) -> bool:
    """Whether a result is an `out=` tensor that had another shape before."""
    source = alias_source(result)
    return source is not None and meta_of(source).shape != meta_of(result).shape


def _is_tracked(node: Node) -> bool:
    return any(meta_of(n).requires_grad for n in results_of(node))


def _computes(node: Node) -> bool:
    op = op_in(node)
    return op is not None and not op.is_view


def _work(run: list[Node]) -> int:
    results = (result for node in filter(_computes, run) for result in results_of(node))
    return sum(int(in_example(meta_of(result).numel)) + LARGE for result in results)


def _is_worth_compiling(run: list[Node]) -> bool:
    if sum(map(_computes, run)) < 2:
        return False
    # A few ops on labels before their check cost less than a call of compiled code.
    has_floats = any(meta_of(n).is_differentiable for n in filter(is_tensor, run))
    return has_floats or not isinstance(run[-1].next.target, Check)


def _gradient_sources(graph: Graph) -> dict[Node, int]:
    """Give each result a bit, and each node those of the results that it is differentiated for.

    A write counts as a result, since a gradient reaches it by way of any view of its memory.
    """
    writes = [node for node in graph.nodes if written_by(node)]
    own = {node: 1 << i for i, node in enumerate((*outputs_of(graph), *writes))}
    sources: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        if _is_tracked(node) or (node in own and not is_tensor(node)):
            bits = own.get(node, 0)
            for user in node.users:
                bits |= sources.get(user, 0)
            if bits:
                sources[node] = bits
    return sources


def hoist_checks(graph: Graph) -> None:
    """Move each check, with the calls that it needs, up to the last call that could be seen.

    It then cuts no run in two.
    """
    memory = Memory(graph)
    since: dict[Node, None] = {}
    for node in list(graph.nodes):
        if isinstance(node.target, Check) or _guards_an_input(node):
            moved = [*sorted(_needed_by(node, since)), node]
            roots = {memory.root(source) for each in moved for source in each.all_input_nodes}
            # Any write to an input has come before `since`.
            if all(root.op == "placeholder" for root in roots & memory.written):
                for each in moved:
                    since.pop(each, None)
                for each in moved if since else ():
                    next(iter(since)).prepend(each)
                continue
        writes_input = any(memory.root(n).op == "placeholder" for n in written_by(node))
        if node.op == "placeholder" or has_effect(node) or writes_input:
            since = {}
        else:
            since[node] = None


def _guards_an_input(node: Node) -> bool:
    read = node.all_input_nodes[0] if node.target is guards.guard else node
    return (
        read.target is guards.values_of
        and read.all_input_nodes[0].op == "placeholder"
        and read is not node
    )


def _needed_by(check: Node, among: dict[Node, None]) -> set[Node]:
    needed, pending = set(), list(check.all_input_nodes)
    while pending:
        if (node := pending.pop()) in among and node not in needed:
            needed.add(node)
            pending += node.all_input_nodes
            pending += [user for user in node.users if user.target is operator.getitem]
    return needed
