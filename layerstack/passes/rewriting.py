"""What the passes share: one walk through a graph that replaces nodes as it goes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from layerstack.core.shape_dtype import TensorMeta
from layerstack.graphs.graph import Memory, alias_source, is_tensor, meta_of, op_in
from layerstack.passes.builder import Builder
from layerstack.passes.layouts import all_row_major, has_two_formats, is_contiguous, is_row_major

aten = torch.ops.aten
# Returns what a call can be replaced by. It may add nodes with the builder.
Rule = Callable[["Sweep", Builder, Node], Node | None]

# These give a contiguous result whatever the strides of their operands.
_LAYOUT_BLIND = frozenset(("mm", "bmm", "addmm", "baddbmm", "mv", "dot", "sum", "mean"))
# These depend on where in its storage a tensor lies.
_ADDRESSING = ("as_strided", "view_as_complex", "resize")


class Sweep:
    """Iterates over a graph's nodes in order, each with the replacements so far applied to it.

    Replacing at once would take quadratic time in the operands of a long `stack`.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.memory = graph, Memory(graph)
        self._replacements: dict[Node, Node] = {}
        # The nodes that take one which has been replaced.
        self._stale: set[Node] = set()
        # How far in its storage each node has moved, which its views must follow.
        self._shifts: dict[Node | None, int] = {}

    @functools.cached_property
    def is_differentiable(self) -> bool:
        return any(is_tensor(node) and meta_of(node).requires_grad for node in self.graph.nodes)

    @functools.cached_property
    def _addresses(self) -> bool:
        return any(map(_addresses_memory, {id(n.target): n for n in self.graph.nodes}.values()))

    def __iter__(self) -> Iterator[Node]:
        for node in self.graph.nodes:
            if self._shifts and (base := alias_source(node)) in self._shifts:
                shift = self._shifts[base]
                node.meta["tensor"] = meta_of(node)._replace(offset=meta_of(node).offset + shift)
                self._shifts[node] = shift
            if node in self._stale:
                redirect(node, self._replacements)
            yield node

    def apply(self, rule: Rule, *overloads: Any) -> None:
        """Replace each pure call by what `rule` gives for it, and for that in turn.

        With `overloads`, only calls of those are begun with.
        """
        wanted = set(map(id, overloads))
        for node in self:
            if "tensor" not in node.meta or (wanted and id(node.target) not in wanted):
                continue
            latest, build = node, Builder(node)
            while op_in(latest) and is_tensor(latest) and self.memory.is_pure(latest):
                made = node.prev
                better = rule(self, build, latest)
                if better is None or not self.replace(node, better):
                    break
                if node.prev is made:  # It is an older node, to which the rule was already applied.
                    break
                latest = better

    def replace(self, old: Node, new: Node) -> bool:
        """Have the users of `old` take `new`, of equal value, unless its layout matters."""
        if is_tensor(old):
            was, now = meta_of(old), meta_of(new)
            if not self._passes_for(now, was, old):
                return False
            shift = self._shifts.get(old, 0) + now.offset - was.offset
            if shift:
                self._shifts[old] = shift
            if now.offset != was.offset:
                old.meta["tensor"] = was._replace(offset=now.offset)
        self._replacements[old] = new
        self._stale.update(old.users)
        return True

    def _passes_for(self, now: TensorMeta, was: TensorMeta, old: Node) -> bool:
        if now.shape != was.shape or now[3:] != was[3:]:
            return False
        if (now.stride, now.offset) == (was.stride, was.offset):
            return True
        if now.steps == was.steps and not self._addresses and not has_two_formats(was):
            return True
        return all(self._ignores_layout(user, now) for user in old.users)

    def _ignores_layout(self, user: Node, operand: TensorMeta) -> bool:
        """Whether a call's result would be laid out as it is now with such an operand."""
        op = op_in(user)
        if op is None or not op.is_pure or not is_tensor(user):
            return False
        if op.name in _LAYOUT_BLIND or (
            op.name in ("cat", "stack") and len(meta_of(user).shape) < 4
        ):
            return is_contiguous(meta_of(user))
        return op.is_pointwise and is_row_major(operand) and all_row_major(user)


def redirect(node: Node, replacements: Mapping[Node, Node]) -> None:
    """Give a node the replacements of its operands."""
    found = [source for source in node.all_input_nodes if source in replacements]
    if len(found) == 1:  # This is twice as quick.
        node.replace_input_with(found[0], replacements[found[0]])
    elif found:
        node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda n: replacements.get(n, n))


def _addresses_memory(node: Node) -> bool:
    op = op_in(node)
    return op is not None and (op.name.startswith(_ADDRESSING) or op.overload is aten.view.dtype)


def is_uniform(node: Node) -> bool:
    """Whether all the tensors of a call have the dtype and the device of its result."""
    kind = meta_of(node).dtype, meta_of(node).device
    return all((meta_of(n).dtype, meta_of(n).device) == kind for n in node.all_input_nodes)


def calls(value: Any, *overloads: Any) -> bool:
    return isinstance(value, Node) and id(value.target) in map(id, overloads)
