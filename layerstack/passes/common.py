"""Common subexpressions: a call that repeats an earlier one takes its result."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch.fx import Graph, Node

from layerstack.graphs.graph import meta_of
from layerstack.passes.rewriting import Sweep

_COMMUTATIVE = ("mul.Tensor", "add.Tensor")
# Constants of up to this many elements are compared by value.
_MAX_COMPARED = 256


def merge_common_calls(graph: Graph) -> None:
    sweep = Sweep(graph)
    first: dict[Hashable, Node] = {}
    for node in sweep:
        if node.op == "get_attr" and meta_of(node).numel <= _MAX_COMPARED:
            key: Hashable = meta_of(node), _contents(node)
        elif sweep.memory.is_pure(node):
            key = key_of(node)
        else:
            continue
        earlier = first.setdefault(key, node)
        if earlier is not node:
            sweep.replace(node, earlier)


def key_of(call: Node) -> Hashable:
    return call.target, _operands(call), _key(sorted(call.kwargs.items()))


def _contents(constant: Node) -> Hashable:
    value = constant.meta["constant"]
    return id(value) if value.is_meta else repr(value.tolist())


def _operands(node: Node) -> Hashable:
    keys = tuple(map(_key, node.args))
    swappable = getattr(node.target, "__name__", None) in _COMMUTATIVE and not node.kwargs
    return frozenset(keys) if swappable else keys


def _key(value: Any) -> Hashable:
    if type(value) is int or isinstance(value, Node):
        return value
    # By spelling, because 1, 1.0 and True are equal in Python, and so are 0.0 and -0.0.
    return tuple(map(_key, value)) if isinstance(value, list | tuple) else repr(value)
