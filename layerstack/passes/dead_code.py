"""Dead code: calls whose results and writes nothing reads."""

from __future__ import annotations

from torch.fx import Graph, Node

from layerstack.graphs.graph import Memory, has_effect, written_by


def remove_dead_code(graph: Graph) -> None:
    memory = Memory(graph)
    read_later: set[Node] = set(graph.find_nodes(op="placeholder"))
    for node in reversed(graph.nodes):
        if node.op == "placeholder":
            continue
        needed = node.users or node.op == "output" or has_effect(node)
        if not needed and not any(memory.root(target) in read_later for target in written_by(node)):
            graph.erase_node(node)
        elif memory.written:
            read_later.update(map(memory.root, node.all_input_nodes))
