"""Noticing memory that native code filled with no op, which a replay would leave uninitialised."""

from __future__ import annotations

import re

from torch.fx import Graph, Node

from layerstack.graphs.graph import meta_of, op_in, written_by
from layerstack.graphs.tensors import Untraceable

_ALLOCATES = re.compile(r"(new_)?empty(_like|_strided|_permuted)?")
# The ops that take from an operand only its shape, or that may overwrite all of it.
_TEMPLATES = re.compile(
    r"new_.*|.*_like|.*scatter|.*index_put.*|(?!_to_copy).*_copy|copy|fill|zero|clone"
)


def check_all_written(graph: Graph) -> None:
    for node in graph.nodes:
        op = op_in(node)
        if op is None or not _ALLOCATES.fullmatch(op.name) or 0 in meta_of(node).shape:
            continue
        if not any(_may_write(user, node) for user in node.users) and any(map(_reads, node.users)):
            raise Untraceable(f"it reads the result of {op}, which no op has written")


def _may_write(user: Node, node: Node) -> bool:
    op = op_in(user)
    return node in written_by(user) or (op is not None and op.is_view)


def _reads(user: Node) -> bool:
    op = op_in(user)
    return op is None or not (op.is_random or _TEMPLATES.fullmatch(op.name))
