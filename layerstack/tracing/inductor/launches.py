"""Calling the kernels of compiled code with nothing in between.

NOTE [Launches]
Inductor writes a Python function, its *wrapper*, that allocates buffers, takes views of them and
launches kernels. On small tensors the first two cost more than the kernels. If a wrapper does
nothing else, a dry run tells each launch with its buffers, and those can be used again and again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from layerstack import private
from layerstack.core.ops import map_tensors, tensors_in
from layerstack.core.shape_dtype import TensorMeta
from layerstack.graphs.graph import add_call, add_constant
from layerstack.tracing.replay import Program

# The most bytes of buffers that one compiled run keeps from call to call.
MAX_KEPT = 256 << 10


def with_kept_buffers(wrapper: private.Wrapper, likes: Sequence[TensorMeta]) -> Callable[..., Any]:
    """Return a function of the inputs that allocates only its results, if that pays."""

    def afresh(*inputs: Tensor) -> Any:
        return wrapper.call([*inputs])

    if not wrapper.only_launches:
        return afresh
    inputs = [like.example() for like in likes]
    calls, outputs = wrapper.dry_run(inputs)
    new = set(map(private.storage_id, (*inputs, *outputs)))
    made = {private.storage_id(x): x for x in tensors_in([call.result for call in calls])}
    if sum(x.untyped_storage().nbytes() for key, x in made.items() if key not in new) > MAX_KEPT:
        return afresh
    graph = Graph()
    nodes = {id(x): graph.placeholder(f"input_{i}") for i, x in enumerate(inputs)}

    def node_of(tensor: Tensor) -> Node:
        return nodes.get(id(tensor)) or add_constant(graph, tensor, None)

    for fn, args, kwargs, result, _ in calls:
        if result is None or private.storage_id(result) in new:
            values, options = map_tensors(node_of, (args, kwargs))
            nodes[id(result)] = add_call(graph, fn, values, options, None)
    graph.output(tuple(map(node_of, outputs)))
    # It is taken out while it runs, since another thread must not use the same buffers.
    idle = [Program(graph).run]

    def run(*inputs: Tensor) -> Any:
        try:
            program = idle.pop()
        except IndexError:
            return afresh(*inputs)
        try:
            return program(*inputs)
        finally:
            idle.append(program)

    return run
