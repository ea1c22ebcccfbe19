"""Which node of the graph each tensor stands for. No tensor is kept alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from layerstack import private
from layerstack.core.shape_dtype import TensorMeta
from layerstack.errors import user_line
from layerstack.graphs.graph import add_call, alias_chain, meta_of, set_line
from layerstack.graphs.hollow import Hollow
from layerstack.graphs.sparse import is_sparse
from layerstack.graphs.symbols import in_formulas

aten = torch.ops.aten


class Untraceable(Exception):
    """The recording cannot go on, for the reason given."""


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter, Hollow)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and private.has_storage(tensor)  # A tensor of torch.func's has none.
    )


def is_followed(tensor: Tensor) -> bool:
    """Whether a graph of `jit` can take or give a tensor."""
    return is_plain(tensor) or is_sparse(tensor)


def set_requires_grad(tensor: Tensor) -> Tensor:
    return tensor.requires_grad_()


class TensorTable:
    """Knows tensors by identity, and leaves autograd out. That is all that fake tensors need."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # The placeholders, with the tensor that each stood for.
        self.inputs: dict[Node, weakref.ref[Tensor]] = {}
        # By the tensor's id. It gets one more node each time that it is written.
        self.known: dict[int, tuple[weakref.ref[Tensor], list[Node]]] = {}
        self._inputs_by_memory: dict[int, list[Node]] = {}

    def check(self, tensor: Tensor) -> None:
        """Raise for a kind of tensor that the table cannot follow."""

    def describe(self, tensor: Tensor, node: Node) -> None:
        if tensor.layout is torch.strided:
            node.meta["tensor"] = TensorMeta.of(tensor)._replace(requires_grad=False)

    def add_input(self, tensor: Tensor, name: str) -> Node:
        self.check(tensor)
        graph, last = self._graph, next(reversed(self.inputs), None)
        with graph.inserting_after(last) if last else graph.inserting_before(None):
            node = graph.placeholder(name)
        node.target = node.name
        self.describe(tensor, node)
        set_line(node, user_line())
        self.inputs[node] = weakref.ref(tensor)
        self._inputs_by_memory.setdefault(private.storage_id(tensor), []).append(node)
        return self.assign(tensor, node)

    def inputs_sharing(self, tensor: Tensor) -> list[Node]:
        """List the placeholders whose memory this tensor is in."""
        return self._inputs_by_memory.get(private.storage_id(tensor), [])

    def lookup(self, tensor: Tensor) -> Node | None:
        entry = self.known.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            return None
        nodes = entry[1]
        while nodes and "erased" in nodes[-1].meta:
            nodes.pop()
        return nodes[-1] if nodes else None

    def assign(self, tensor: Tensor, node: Node) -> Node:
        if self.lookup(tensor) is None:
            self.known[id(tensor)] = weakref.ref(tensor), [node]
        else:
            self.known[id(tensor)][1].append(node)
        return node

    def note_result(self, tensor: Tensor, node: Node) -> None:
        self.describe(tensor, node)
        self.assign(tensor, node)

    def node_of(self, tensor: Tensor) -> Node:
        return self.lookup(tensor) or self.add_input(tensor, "captured")

    def operand(self, tensor: Tensor) -> Node:
        """Return the node that a call is to get for a tensor."""
        return self.node_of(tensor)


class AutogradTable(TensorTable):
    """Also follows what autograd does to real tensors with no op, which a replay must repeat."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        # For each storage that a recorded op has made, its views by their geometry.
        self._made: weakref.WeakKeyDictionary[Any, dict[object, Node]] = weakref.WeakKeyDictionary()
        # Whether any tensor so far has required grad.
        self.has_history = False

    def check(self, tensor: Tensor) -> None:
        if not is_followed(tensor):
            raise Untraceable(
                "it uses a block-sparse, nested or quantized tensor, or a tensor subclass"
            )

    def describe(self, tensor: Tensor, node: Node) -> None:
        node.meta["tensor"] = TensorMeta.of(tensor)
        self.has_history |= tensor.requires_grad

    def is_outside(self, tensor: Tensor) -> bool:
        """Whether a tensor is itself an argument, or is captured."""
        if self.lookup(tensor) is None:
            return not is_plain(tensor) or not self.is_in_made_memory(tensor)
        return self.known[id(tensor)][1][0].op == "placeholder"

    def is_in_made_memory(self, tensor: Tensor) -> bool:
        return not is_sparse(tensor) and tensor.untyped_storage() in self._made

    def note_result(self, tensor: Tensor, node: Node) -> None:
        self.describe(tensor, node)
        node.meta["no_grad"] = not torch.is_grad_enabled()
        node.meta["is_normal"] = not tensor.is_inference()
        if tensor.requires_grad and not torch.is_grad_enabled():
            node.meta["tensor"] = meta_of(node)._replace(requires_grad=False)
            if self.lookup(tensor) is not None:
                return  # It was written, but keeps its history and so its node.
        self.assign(tensor, node)
        if is_sparse(tensor):
            return
        is_new_memory = "aliases" not in node.meta
        memory = tensor.untyped_storage()
        aliases = self._made.setdefault(memory, {}) if is_new_memory else self._made.get(memory)
        if aliases is not None:
            geometry = _geometry(meta_of(node))
            if (
                tensor.requires_grad
                or geometry not in aliases
                or "erased" in aliases[geometry].meta
            ):
                aliases[geometry] = node

    def node_of(self, tensor: Tensor) -> Node:
        node = self.lookup(tensor) or self._meet(tensor)
        if tensor.requires_grad != meta_of(node).requires_grad:
            node = self.assign(tensor, self._with_new_history(tensor, node))
        return node

    def operand(self, tensor: Tensor) -> Node:
        node = self.node_of(tensor)
        return node if torch.is_grad_enabled() else self._detached(node)

    def _meet(self, tensor: Tensor) -> Node:
        """Find the node for a tensor that no op has returned."""
        self.check(tensor)
        aliases = None if is_sparse(tensor) else self._made.get(tensor.untyped_storage())
        if aliases is None:
            return self.add_input(tensor, "captured")
        # Autograd hands back a saved result, and `nn.Parameter` its data, as a new object.
        node = aliases.get(_geometry(TensorMeta.of(tensor)))
        if node is None or "erased" in node.meta:
            raise Untraceable("it gets at a tensor's memory with no op")
        return self.assign(tensor, self._detached(node) if tensor.is_leaf else node)

    def _with_new_history(self, tensor: Tensor, node: Node) -> Node:
        """Catch up with a tensor that began or ceased to require grad with no op."""
        if not tensor.requires_grad:
            return self._detached(node)
        _refuse_sparse(node)
        # If it is no leaf, a value that requires grad was written through another view.
        is_set = tensor.is_leaf
        target: Any = set_requires_grad if is_set else aten.alias.default
        node = add_call(self._graph, target, (node,), None, user_line())
        self.describe(tensor, node)
        node.meta.update(aliases=0, writes=is_set, foreign=is_set)
        node.meta["stands_in"] = not is_set
        return node

    def _detached(self, node: Node) -> Node:
        if not meta_of(node).requires_grad:
            return node
        _refuse_sparse(node)
        detached = add_call(self._graph, aten.detach.default, (node,), None, user_line())
        detached.meta.update(tensor=meta_of(node)._replace(requires_grad=False), aliases=0)
        return detached


def _refuse_sparse(node: Node) -> None:
    if meta_of(node).is_sparse:
        raise Untraceable("it changes whether autograd follows a sparse tensor")


def check_relations(results: Iterable[Node]) -> None:
    """A view that stands in for a tensor is not the base of that tensor's views, as it is."""
    chains: dict[Node, list[list[Node]]] = {}
    for result in {node for node in results if meta_of(node).requires_grad}:
        chain = alias_chain(result)
        chains.setdefault(chain[-1], []).append(chain)
    for sharers in chains.values():
        if len(sharers) > 1 and any(n.meta.get("stands_in") for each in sharers for n in each):
            raise Untraceable("it keeps a tensor and a view of it, whose history changed in place")


def _geometry(tensor: TensorMeta) -> object:
    try:
        hash(tensor)
    except TypeError:  # It has symbolic sizes.
        tensor = in_formulas(tensor)
    return tensor.shape, tensor.stride, tensor.offset, tensor.dtype, tensor.is_conj, tensor.is_neg
