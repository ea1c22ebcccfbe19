"""A trace as a `torch.fx.GraphModule`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.fx import Graph, GraphModule, Node

from layerstack.core.ops import map_leaves
from layerstack.core.shape_dtype import TensorMeta
from layerstack.errors import ArgumentError
from layerstack.graphs.tensors import is_plain
from layerstack.tracing.call_keys import overlap_of, pattern, split_call
from layerstack.tracing.trace import Trace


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


def module_of(trace: Trace, args: Any, kwargs: Any) -> GraphModule:
    """Make a module that is called like the traced function. Its `forward` is flat."""
    traced, examples = split_call(args, kwargs)
    likes, twins = list(map(TensorMeta.of, examples)), pattern(map(id, examples))
    overlap = overlap_of(examples) if trace.writes else None

    def flatten(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
        described, tensors = split_call(args, kwargs)
        if described != traced:
            raise _unfit("other containers or non-tensor values")
        if any(x is not tensors[first] for x, first in zip(tensors, twins, strict=True)):
            raise _unfit("arguments that were one tensor")
        if trace.writes and all(map(is_plain, tensors)) and overlap_of(tensors) != overlap:
            raise _unfit("arguments that overlapped in another way")
        for tensor, like in zip(tensors, likes, strict=True):
            _check_tensor(tensor, like)
        return tuple(tensors), {}

    module = flat_module(trace.graph, [reference() for reference in trace.captured])
    module.register_forward_pre_hook(flatten, with_kwargs=True)
    module.register_forward_hook(lambda module, args, outputs: trace.result(outputs))
    return module


def _check_tensor(tensor: Tensor, like: TensorMeta) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (like.shape, like.dtype, like.device):
        raise _unfit("other shapes, dtypes or devices")
    if tensor.requires_grad and torch.is_grad_enabled() and not like.requires_grad:
        raise _unfit("tensors that did not require grad")
    if TensorMeta.of(tensor).steps != like.steps:
        raise _unfit("other strides")


def _unfit(how: str) -> ArgumentError:
    return ArgumentError(
        "This graph cannot run on these arguments.",
        f"It was traced with {how}, and holds those as constants.",
        "Call the jitted function, which traces again, or ask it for a graph of these arguments.",
    )
