"""A graph in words, to tell whether a function has done the same twice."""

from __future__ import annotations

from torch.fx import Graph, Node, map_arg

from layerstack.core.sameness import digest
from layerstack.graphs.graph import bodies_of, op_in


def outline(graph: Graph) -> list[str]:
    return [spelled(node) for node in graph.nodes if node.op != "placeholder"]


def spelled(node: Node) -> str:
    if node.op == "get_attr":
        return f"a constant with the digest {digest(node.meta['constant'].tolist())}"
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: _Name(x.name))
    arguments = [*map(repr, args), *(f"{name}={x!r}" for name, x in kwargs.items())]
    # A `cond`, a loop and a staged Function have graphs of their own.
    bodies = *bodies_of(node), *filter(None, [node.meta.get("forward")])
    arguments += [digest(outline(body.graph)) for body in bodies]
    if not all(modes := node.meta.get("grad_modes", ())):
        arguments.append(f"grad_modes={modes}")
    return f"{op_in(node) or getattr(node.target, '__name__', node.op)}({', '.join(arguments)})"


class _Name(str):
    __repr__ = str.__str__
