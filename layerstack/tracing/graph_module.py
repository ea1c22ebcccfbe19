"""A trace as a `torch.fx.GraphModule`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Generator, Tensor, nn
from torch.fx import Graph, GraphModule, Node

from layerstack.core.ops import map_leaves
from layerstack.errors import ArgumentError
from layerstack.graphs.cache_keys import frozen
from layerstack.tracing.trace import Trace
from layerstack.transforms import trees


def flat_module(graph: Graph, captured: Sequence[Any] = ()) -> GraphModule:
    """Make a module of a graph, which it takes over. The last placeholders become `captured`."""
    root = nn.Module()
    inputs = graph.find_nodes(op="placeholder")
    for placeholder, tensor in zip(inputs[len(inputs) - len(captured) :], captured, strict=True):
        with graph.inserting_after(inputs[-1]):
            node = graph.create_node("get_attr", placeholder.name)
        node.meta = {**placeholder.meta, "constant": tensor}
        placeholder.replace_all_uses_with(node)
    for placeholder in inputs[len(inputs) - len(captured) :]:
        graph.erase_node(placeholder)
    for node in graph.nodes:
        if node.op == "get_attr":
            setattr(root, node.target, node.meta["constant"])
        elif node.op == "call_function":
            _spell_out_generators(root, node)
    return GraphModule(root, graph)


def _spell_out_generators(root: nn.Module, node: Node) -> None:
    def attribute(generator: Generator) -> Node:
        with node.graph.inserting_before(node):
            made = node.graph.create_node("get_attr", "generator")
        made.target = made.name
        made.meta.update(line=node.meta["line"], stack_trace=node.stack_trace)
        setattr(root, made.name, generator)
        return made

    node.args, node.kwargs = map_leaves(Generator, attribute, (node.args, node.kwargs))


def _split(args: Any, kwargs: Any) -> tuple[tuple[Tensor, ...], Hashable]:
    """Return a call's tensors, and the part of it that a graph holds as constants."""
    leaves, structure = trees.flatten((args, kwargs))
    fixed = [leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return tuple(leaf for leaf in leaves if isinstance(leaf, Tensor)), frozen((structure, fixed))


def module_of(trace: Trace, args: Any, kwargs: Any) -> GraphModule:
    """Make a module that is called like the traced function. Its `forward` is flat."""
    traced = _split(args, kwargs)[1]

    def flatten(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
        tensors, fixed = _split(args, kwargs)
        if fixed != traced:
            raise ArgumentError(
                "This graph cannot run on these arguments.",
                "It was traced with other shapes, containers or non-tensor values, and holds "
                "those as constants.",
                "Call the jitted function, which traces again, or ask it for another graph.",
            )
        return tensors, {}

    module = flat_module(trace.graph, [reference() for reference in trace.captured])
    module.register_forward_pre_hook(flatten, with_kwargs=True)
    module.register_forward_hook(lambda module, args, outputs: trace.result(outputs))
    return module
