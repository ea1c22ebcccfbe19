"""Nested containers of tensors.

Containers are whatever torch's pytree registry knows, and dataclasses. `None` is a container with
nothing in it, dicts match by key whatever their order, and a cycle is an error.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from layerstack.core import private
from layerstack.core.wrapper import without_dead_wrappers
from layerstack.errors import ArgumentError

MAX_NESTING = 100


class Node(NamedTuple):
    """The structure of a container. That of a leaf is `None`."""

    kind: Any
    context: Any
    children: tuple[Structure, ...]


Structure = Node | None


class Mismatch(Exception):
    """Two trees differ. The caller knows which error the user should get."""


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, 0)


def _flatten(tree: Any, leaves: list[Any], depth: int) -> Structure:
    if isinstance(tree, Tensor):
        leaves.append(tree if type(tree) is Tensor else without_dead_wrappers(tree))
        return None
    opened = _open(tree, depth)
    if opened is None:
        leaves.append(tree)
        return None
    kind, context, children = opened
    return Node(kind, context, tuple([_flatten(child, leaves, depth + 1) for child in children]))


def _open(tree: Any, depth: int) -> tuple[Any, Any, Sequence[Any]] | None:
    """Return a container's kind, context and children."""
    if depth > MAX_NESTING:
        raise ArgumentError(
            f"A {type(tree).__name__} cannot be searched for tensors.",
            f"It contains itself, or is nested more than {MAX_NESTING} deep.",
            "Pass the tensors in a container with no cycle, and close over the rest.",
        )
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind, None, tree
    if kind is dict:
        return kind, tuple(tree), tuple(tree.values())
    if tree is None:
        return kind, None, ()
    registered = private.pytree_node_type(tree)
    if registered in private.PYTREE_NODES:
        children, context = private.PYTREE_NODES[registered].flatten_fn(tree)
        return registered, context, children
    if dataclasses.is_dataclass(kind) and not isinstance(tree, nn.Module):
        return _open_dataclass(tree, depth)
    return None


def _open_dataclass(tree: Any, depth: int) -> tuple[Any, Any, Sequence[Any]] | None:
    """Attributes that hold no tensor are settings, and belong to the structure."""
    names = [f.name for f in dataclasses.fields(tree) if hasattr(tree, f.name)]
    holding: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for name in dict.fromkeys([*names, *getattr(tree, "__dict__", ())]):
        value = getattr(tree, name)
        (holding if _holds_tensor(value, depth + 1) else settings)[name] = value
    if not holding:
        return None
    context = type(tree), tuple(holding), tuple(settings.items())
    return dataclasses.dataclass, context, tuple(holding.values())


def _holds_tensor(tree: Any, depth: int) -> bool:
    if isinstance(tree, Tensor):
        return True
    kind, _, children = _open(tree, depth) or (None, None, ())
    return kind is dataclasses.dataclass or any(_holds_tensor(c, depth + 1) for c in children)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, context, _ = structure
    children = [_unflatten(child, leaves) for child in structure.children]
    if kind is tuple or kind is list:
        return kind(children)
    if kind is dict:
        return dict(zip(context, children, strict=True))
    if kind is type(None):
        return None
    if kind is dataclasses.dataclass:
        cls, names, settings = context
        instance = object.__new__(cls)  # `__post_init__` has had its turn.
        for name, value in (*zip(names, children, strict=True), *settings):
            object.__setattr__(instance, name, value)
        return instance
    return private.PYTREE_NODES[kind].unflatten_fn(children, context)


def map_tensors(fn: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `fn` to each tensor, and keep the other leaves."""
    leaves, structure = flatten(tree)
    return unflatten(structure, [fn(x) if isinstance(x, Tensor) else x for x in leaves])


def leaf_count(structure: Structure) -> int:
    return 1 if structure is None else sum(map(leaf_count, structure.children))


def leaves_like(structure: Structure, tree: Any) -> list[Any]:
    """List the parts of `tree` that lie where `structure` has leaves."""
    if structure is None:
        return [without_dead_wrappers(tree)]
    pairs = zip(structure.children, _matching_children(structure, tree), strict=True)
    return [leaf for child, subtree in pairs for leaf in leaves_like(child, subtree)]


def broadcast(prefix: Any, structure: Structure) -> list[Any]:
    """Give each leaf of `structure` the int or `None` that stands above it in `prefix`."""
    if prefix is None or isinstance(prefix, int):
        return [prefix] * leaf_count(structure)
    if structure is None:
        raise Mismatch(f"{prefix!r} stands where an int or None should")
    pairs = zip(_matching_children(structure, prefix), structure.children, strict=True)
    return [leaf for subtree, child in pairs for leaf in broadcast(subtree, child)]


def _matching_children(node: Node, tree: Any) -> Sequence[Any]:
    if node.kind is dataclasses.dataclass and type(tree) is node.context[0]:
        return [getattr(tree, name) for name in node.context[1]]
    keys = _keys(node)
    if keys is not None and isinstance(tree, dict):
        if set(keys) != set(tree):
            raise Mismatch(f"the keys {list(tree)} stand where {list(keys)} should")
        return [tree[key] for key in keys]
    kind, context, children = _open(tree, 0) or (type(tree), None, ())
    if (kind, context, len(children)) != (node.kind, node.context, len(node.children)):
        found, wanted = _describe(kind, context, children), _describe(*node)
        raise Mismatch(f"{found} stands where {wanted} should")
    return children


def _keys(node: Node) -> Sequence[Any] | None:
    """Return the keys of a dict of any registered class, whose context lists them."""
    if not (isinstance(node.kind, type) and issubclass(node.kind, dict)):
        return None
    keys = node.context[1] if node.kind is defaultdict else node.context
    return keys if isinstance(keys, list | tuple) and len(keys) == len(node.children) else None


def _describe(kind: Any, context: Any, children: Sequence[Any]) -> str:
    cls = context[0] if kind is dataclasses.dataclass else kind
    return f"a {cls.__name__}" + (f" of length {len(children)}" if children else "")


def paths(structure: Structure, prefix: str = "") -> list[str]:
    """Spell the way to each leaf, such as `[0]['pos']`."""
    if structure is None:
        return [prefix]
    if structure.kind is dataclasses.dataclass:
        steps = [f".{name}" for name in structure.context[1]]
    elif hasattr(structure.context, "_fields"):
        steps = [f".{name}" for name in structure.context._fields]
    else:
        steps = [f"[{key!r}]" for key in _keys(structure) or range(len(structure.children))]
    pairs = zip(steps, structure.children, strict=True)
    return [path for step, child in pairs for path in paths(child, prefix + step)]
