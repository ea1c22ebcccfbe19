"""Dead code: calls whose results and writes nothing reads."""

from __future__ import annotations

from torch.fx import Graph, Node

from layerstack import private
from layerstack.core.ops import leaves_in
from layerstack.core.shape_dtype import SYMBOLIC
from layerstack.graphs.graph import Memory, has_effect, written_by


def remove_dead_code(graph: Graph) -> None:
    memory = Memory(graph)
    read_later: set[Node] = set(graph.find_nodes(op="placeholder"))
    for node in reversed(graph.nodes):
        if node.op == "placeholder":
            continue
        # What uses a symbolic number has that number among its arguments, and not its node.
        needed = node.users or node.op == "output" or "number" in node.meta or has_effect(node)
        if not needed and not any(memory.root(target) in read_later for target in written_by(node)):
            graph.erase_node(node)
        elif memory.written:
            read_later.update(map(memory.root, node.all_input_nodes))


def remove_unused_numbers(graph: Graph) -> None:
    """Drop each call that gives a symbolic number which no argument is made of."""
    arguments = [(node.args, node.kwargs) for node in graph.nodes]
    used = {symbol for n in leaves_in(SYMBOLIC, arguments) for symbol in private.symbols_in(n)}
    for node in graph.nodes:
        if "number" in node.meta and used.isdisjoint(private.symbols_in(node.meta["number"])):
            del node.meta["number"]
            node.meta["has_effect"] = False
    remove_dead_code(graph)
