"""The recorded graph: what its nodes carry, and how to add one.

NOTE [The graph]
A trace is a `torch.fx.Graph` whose nodes must run in order, since some write or draw.

- Placeholders are the tensor arguments, then the captured tensors. The output is a flat tuple.
- A `get_attr` node is a constant, held in `meta["constant"]`. Nothing writes it.
- A call's target is a primitive `OpOverload`, `operator.getitem` on one with several results, or a
  Python function, which counts as an effect. `meta["has_effect"]`, if it is set, decides that.
- Each node that is a strided tensor has a `TensorMeta` in `meta["tensor"]`. Later `view` calls rely
  on its strides, so a pass keeps them (`passes.rewriting.Sweep.replace` sees to that).
- Sizes, in a `TensorMeta` or among a call's arguments, may be torch's symbolic numbers. Their
  symbols are those of the placeholders, and those that a call returns, in `meta["number"]`.

A graph that is to run under other layers has two more entries, which only `evaluate` reads:
`meta["grad_modes"]` tells whether reverse and forward AD were on, and `meta["whole"]` is the
`WholeCall` that an op is a part of. In a graph of `jit`, grad mode is on throughout, and what ran
under `no_grad` takes its operands through `detach`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from layerstack import private
from layerstack.core.ops import KNOWN_OPS, Kwargs, Op, leaves_in, op_of
from layerstack.core.shape_dtype import TensorMeta
from layerstack.errors import SourceLine


class WholeCall(NamedTuple):
    """A call of a composite op. Layers get it in place of its parts, as they may have a rule."""

    target: Any
    args: Any
    kwargs: Any
    grad_modes: tuple[bool, bool]
    parts: list[Node]
    # The node, after the call, of each tensor among its arguments and then its results.
    tensors: list[Node]


def meta_of(node: Node) -> TensorMeta:
    found: TensorMeta = node.meta["tensor"]
    return found


def is_tensor(value: Any) -> bool:
    """Whether an argument is a node that stands for one tensor."""
    return isinstance(value, Node) and "tensor" in value.meta


def op_in(node: Node) -> Op | None:
    """Return the op that a node calls, if it calls one."""
    target: Any = node.target
    return KNOWN_OPS.get(id(target)) or (op_of(target) if private.is_overload(target) else None)


def call_of(node: Node) -> Node:
    """Return the call that gives a node: itself, unless it is one of several results."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def bodies_of(node: Node) -> Sequence[Any]:
    """Return the staged functions of a `cond` or a loop. Any other node has none."""
    return getattr(node.target, "bodies", ())


def line_of(node: Node) -> SourceLine | None:
    return node.meta.get("line")


def operands(node: Node) -> Kwargs:
    """Name every argument of a call of an op."""
    op = op_in(node)
    assert op is not None
    return op.bind(node.args, node.kwargs)


def outputs_of(graph: Graph) -> Sequence[Node]:
    outputs: Any = graph.output_node().args[0]
    return tuple(outputs)


def results_of(node: Node) -> Iterator[Node]:
    """Yield the nodes of the tensors that a call returns."""
    if is_tensor(node):
        yield node
    else:
        for user in node.users:
            if user.target is operator.getitem:
                yield from results_of(user)


def written_by(node: Node) -> list[Node]:
    """List the operands that a call writes."""
    op = op_in(node)
    if op is None:
        return list(node.all_input_nodes) if node.meta.get("writes") else []
    return op.written(node.args, node.kwargs, Node) if op.writes else []


def has_effect(node: Node) -> bool:
    """Whether a call does anything but return results and write its operands."""
    if "has_effect" in node.meta:
        return bool(node.meta["has_effect"])
    op = op_in(node)
    if op is None:
        return node.op == "call_function" and node.target is not operator.getitem
    if op.is_random:
        return op.draws(node.args, node.kwargs)
    return not op.is_builtin or not (op.returns or op.writes)


def is_foreign(node: Node) -> bool:
    """Whether a call runs code that is not torch's, and that may use autograd inside."""
    op = op_in(node)
    return bool(node.meta.get("foreign")) if op is None else not op.is_builtin


def draws(node: Node) -> bool:
    op = op_in(node)
    return bool(node.meta.get("draws")) if op is None else op.draws(node.args, node.kwargs)


def alias_source(node: Node) -> Node | None:
    """Return the operand whose memory a node shares."""
    position = node.meta.get("aliases")
    if position is None:
        return None
    call = call_of(node)
    sources = call.all_input_nodes if position == 0 else leaves_in(Node, (call.args, call.kwargs))
    source: Node = list(sources)[position]
    return source


def alias_chain(node: Node) -> list[Node]:
    """List a node, the operand whose memory it shares, and so on down to their root."""
    chain = [node]
    while (source := alias_source(chain[-1])) is not None:
        chain.append(source)
    return chain


class Memory:
    """Which nodes of a graph share memory, and which memory is written.

    Nodes that are added afterwards count as never written.
    """

    def __init__(self, graph: Graph) -> None:
        self._roots: dict[Node, Node] = {}
        self.written: set[Node] = set()
        # Every pass asks this, so each target is looked at once.
        ops = {key: op_in(node) for key, node in {id(n.target): n for n in graph.nodes}.items()}
        writing = {key for key, op in ops.items() if op and op.writes}
        for node in [n for n in graph.nodes if id(n.target) in writing or "writes" in n.meta]:
            self.written.update(map(self.root, written_by(node)))
        for node in graph.nodes if self.written else ():
            self.root(node)  # As they are now, since a pass may take a write away.
        self.writes_input = any(root.op == "placeholder" for root in self.written)
        if self.writes_input:  # Any two inputs may overlap on a later call.
            self.written.update(graph.find_nodes(op="placeholder"))

    def root(self, node: Node) -> Node:
        """Return the node that brought this one's memory into the graph."""
        views = []
        while "aliases" in node.meta and node not in self._roots:
            if (source := alias_source(node)) is None:
                break
            views.append(node)
            node = source
        root = self._roots.get(node, node) if "aliases" in node.meta else node
        for view in views:
            self._roots[view] = root
        return root

    def is_stable(self, node: Node) -> bool:
        """Whether all that a node stands for keeps its value for the rest of the graph."""
        return not self.written or all(self.root(r) not in self.written for r in results_of(node))

    def has_aliased(self, results: Iterable[Node]) -> bool:
        """Whether one of these shares memory with an input, or with another of them."""
        roots = list(map(self.root, results))
        return len(set(roots)) < len(roots) or any(root.op == "placeholder" for root in roots)

    def is_pure(self, node: Node) -> bool:
        """Whether a call may be moved, merged or replaced by anything of equal value."""
        if node.op != "call_function" or has_effect(node):
            return False
        return not self.written or all(map(self.is_stable, (node, *node.all_input_nodes)))


def add_call(
    graph: Graph,
    target: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Kwargs | None,
    line: SourceLine | None,
) -> Node:
    """Add a call at the graph's insertion point. The caller says what it returns."""
    name = getattr(target, "__name__", "call").partition(".")[0].strip("_")
    # Given the arguments, `create_node` would search them as a pytree, which triples its cost.
    node = graph.create_node("call_function", target, name=name)
    private.set_arguments(node, tuple(args), kwargs or {})
    set_line(node, line)
    return node


def copy_into(graph: Graph, node: Node, copies: dict[Node, Node]) -> Node:
    """Add a copy of a node, and note it in `copies`. Torch's own copy warns of symbolic sizes."""
    copy = copies[node] = graph.create_node(node.op, node.target, name=node.name)
    private.set_arguments(copy, *map_arg((node.args, node.kwargs), copies.__getitem__))
    # A whole call would refer to the other graph's nodes.
    copy.meta = {key: value for key, value in node.meta.items() if key != "whole"}
    return copy


def extract(inputs: Iterable[Node], nodes: Iterable[Node]) -> tuple[Graph, dict[Node, Node]]:
    """Copy some nodes into a new graph that takes `inputs`. Return it, and each node's copy."""
    graph, copies = Graph(), dict[Node, Node]()
    for node in inputs:
        copies[node] = graph.placeholder(f"input_{len(copies)}")
        copies[node].meta = {key: value for key, value in node.meta.items() if key != "aliases"}
    for node in nodes:
        if node not in copies:
            copy_into(graph, node, copies)
    return graph, copies


def add_constant(graph: Graph, value: Tensor, line: SourceLine | None) -> Node:
    node = graph.create_node("get_attr", "constant")
    node.target = node.name
    node.meta.update(constant=value, tensor=TensorMeta.of(value))
    set_line(node, line)
    return node


def set_line(node: Node, line: SourceLine | None) -> None:
    node.meta["line"] = line
    if line is not None:
        node.meta["stack_trace"] = _spelled(line)


@functools.lru_cache(maxsize=256)
def _spelled(line: SourceLine) -> str:
    return f"{line}\n"
