"""The `inductor` back end: runs of ops become calls of compiled code, and the rest is replayed.

Guards, draws, opaque calls and writes to inputs stay outside, so they behave as under `replay`.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.fx import Graph, Node

from layerstack import private
from layerstack.core.stack import with_grad_modes
from layerstack.errors import UnsupportedError
from layerstack.graphs import guards
from layerstack.graphs.graph import (
    Memory,
    add_call,
    has_effect,
    is_tensor,
    line_of,
    meta_of,
    op_in,
    results_of,
    written_by,
)
from layerstack.tracing.graph_module import flat_module


def check_compiler(tensors: Sequence[Tensor], what: str, without: str) -> None:
    """Raise unless code can be compiled for these tensors. `without` is the option to use then."""
    if tensors and all(tensor.device.type != "cpu" for tensor in tensors):
        return
    try:
        private.find_cpp_compiler()
    except Exception as error:
        raise UnsupportedError(
            what,
            f"Inductor needs a C++ compiler, and found none: {error}",
            f"Install one (or point CXX at it), or use {without}, which needs none.",
        ) from error


def lower(graph: Graph, differentiable: bool) -> None:
    """Replace each run of ops that is worth compiling by one call."""
    for run in list(_runs(graph)):
        if sum(bool((op := op_in(node)) and not op.is_view) for node in run) > 1:
            _compile(graph, run, differentiable)


def _runs(graph: Graph) -> Iterator[list[Node]]:
    memory = Memory(graph)
    calls = [node for node in graph.nodes if node.op == "call_function"]
    outside = {node for node in calls if _must_be_replayed(node)}
    # Compiled code keeps its writes to itself, so it may have them only if it has all the graph.
    if outside or any(root.op == "placeholder" for root in memory.written):
        outside.update(n for n in calls if written_by(n) or not memory.is_stable(n))
    run: list[Node] = []
    for node in calls:
        if node in outside or (node.target is operator.getitem and node.args[0] in outside):
            outside.add(node)
            yield run
            run = []
        else:
            run.append(node)
    yield run


def _must_be_replayed(node: Node) -> bool:
    parts = (node, *(user for user in node.users if user.target is operator.getitem))
    if has_effect(node) or any(user.target is guards.guard for n in parts for user in n.users):
        return True
    if (op := op_in(node)) and op.is_composite:  # Inductor would unroll a network of cuDNN's.
        return True
    if op and op.reads_strides and meta_of(node.all_input_nodes[0]).requires_grad:
        return True  # Inductor would choose other strides than its backward pass assumes.
    if any(is_tensor(source) and meta_of(source).lazy for source in node.all_input_nodes):
        return True
    return any(
        meta_of(result).lazy or any(user.target is guards.shape_of for user in result.users)
        for result in results_of(node)
    )


def _compile(graph: Graph, run: list[Node], differentiable: bool) -> None:
    members = set(run)
    sources = dict.fromkeys(n for node in run for n in node.all_input_nodes if n not in members)
    inputs = [node for node in sources if node.op != "get_attr" or meta_of(node).numel > 1]
    outputs = [node for node in run if any(user not in members for user in node.users)]
    part = Graph()
    copies: dict[Node, Node] = {}
    for node in inputs:
        copies[node] = part.placeholder(f"input_{len(copies)}")
    for node in (*(n for n in sources if n not in copies), *run):
        copies[node] = part.node_copy(node, copies.__getitem__)
    part.output(tuple(copies[node] for node in outputs))
    examples = [meta_of(n).example().requires_grad_(meta_of(n).requires_grad) for n in inputs]
    module = flat_module(part)
    compiled = with_grad_modes(
        differentiable, False, lambda: private.compile_with_inductor(module, examples)
    )
    with graph.inserting_before(run[-1].next):
        call = add_call(graph, compiled, inputs, None, line_of(run[0]))
        for i, node in enumerate(outputs):
            result = add_call(graph, operator.getitem, (call, i), None, line_of(node))
            result.meta["tensor"] = meta_of(node)
            node.replace_all_uses_with(result)
    for node in reversed(run):
        graph.erase_node(node)
