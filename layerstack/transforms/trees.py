"""Nested containers of tensors.

Containers are whatever torch's pytree registry knows, and *records* that hold a tensor:
dataclasses, namespaces, and the user's own kinds of dict and list. `None` is a container with
nothing in it, dicts match by key whatever their order, and a cycle is an error.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, UserDict, UserList, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Size, Tensor, nn

from layerstack import private
from layerstack.core.ops import each_tensor
from layerstack.core.records import record_attributes
from layerstack.core.requests import note_unrepeatable
from layerstack.core.subclasses import Look, look_of, with_look, without_look
from layerstack.core.wrapper import without_dead_wrappers
from layerstack.errors import ArgumentError

MAX_NESTING = 100


class Node(NamedTuple):
    """The structure of a container. That of a leaf is `None`."""

    kind: Any
    context: Any
    children: tuple[Structure, ...]


Structure = Node | None


class Record(NamedTuple):
    """The context of a record. Its children are the named attributes, then its items if any."""

    cls: type
    names: tuple[str, ...]
    # Attributes that hold no tensor belong to the structure.
    settings: tuple[tuple[str, Any], ...]
    # Attributes that repeat the item of the same name, as in the outputs of Hugging Face models.
    mirrors: tuple[str, ...]


# The kind of a node whose one child is a container that knows its batch dims. See `is_batch`.
# Its context is their number.
BATCH = object()
# The classes of those that have been met. Until the first, a vmap need not look for them.
BATCH_CLASSES: set[type] = set()
_BUILTIN = {tuple, list, dict, type(None)}
_ATOMS = {bool, int, float, str, type(None)}
_RECORDS = (dict, list, UserDict, UserList, SimpleNamespace)


class Mismatch(Exception):
    """Two trees differ. The caller knows which error the user should get."""


def flatten(tree: Any, plain: bool = False) -> tuple[list[Any], Structure]:
    """With `plain`, a Python subclass is a container of one plain tensor. See NOTE [Subclasses]."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, 0, plain)


def _flatten(tree: Any, leaves: list[Any], depth: int, plain: bool) -> Structure:
    if type(tree) is Tensor:
        leaves.append(tree)
        return None
    if isinstance(tree, Tensor):
        tensor = without_dead_wrappers(tree)
        look = look_of(tensor) if plain else None
        leaves.append(tensor if look is None else without_look(tensor))
        return None if look is None else Node(Look, look, (None,))
    has_batch_dims = type(tree) not in _BUILTIN and is_batch(tree)
    if has_batch_dims:
        BATCH_CLASSES.add(type(tree))
    has_batch_dims &= plain
    opened = open_container(_openable(tree) if has_batch_dims else tree, depth)
    if opened is None:
        leaves.append(tree)
        return None
    kind, context, children = opened
    node = Node(kind, context, tuple([_flatten(x, leaves, depth + 1, plain) for x in children]))
    return Node(BATCH, len(tree.batch_size), (node,)) if has_batch_dims else node


def is_batch(tree: Any) -> bool:
    """Whether a container knows its batch dims: the leading dims that its tensors share.

    Its `batch_size` is then a `torch.Size`, and it takes an index and `expand` in those dims,
    as a tensor of that shape would.
    """
    cls = type(tree)
    if not (hasattr(cls, "expand") and hasattr(cls, "__getitem__")):
        return False
    return not isinstance(tree, Tensor) and isinstance(getattr(tree, "batch_size", None), Size)


def _openable(batch: Any) -> Any:
    """A `TensorDictParams` is a module, but a view of it is a container."""
    if open_container(batch) is not None:
        return batch
    note_unrepeatable(f"it passes a {type(batch).__name__} to a transform")
    return batch.expand(batch.batch_size)


def without_looks(structure: Structure) -> Structure:
    """Return the structure of a derivative, whose tensors are plain, as a `.grad` is."""
    if structure is None or structure.kind is Look:
        return None
    if not any(structure.children):
        return structure
    return structure._replace(children=tuple(map(without_looks, structure.children)))


def open_container(tree: Any, depth: int = 0) -> tuple[Any, Any, Sequence[Any]] | None:
    """Return a container's kind, context and children."""
    if depth > MAX_NESTING:
        raise ArgumentError(
            f"A {type(tree).__name__} cannot be searched for tensors.",
            f"It contains itself, or is nested more than {MAX_NESTING} deep.",
            "Pass the tensors in a container with no cycle, and close over the rest.",
        )
    kind = type(tree)
    if kind is tuple or kind is list or kind is Size:
        return kind, None, tree
    if kind is dict:
        return kind, tuple(tree), tuple(tree.values())
    if tree is None:
        return kind, None, ()
    registered = private.pytree_node_type(tree)
    if registered in private.PYTREE_NODES:
        children, context = private.PYTREE_NODES[registered].flatten_fn(tree)
        return registered, context, children
    return _open_record(tree, depth) if _may_be_record(tree) else None


def _may_be_record(tree: Any) -> bool:
    is_of_that_kind = isinstance(tree, _RECORDS) or dataclasses.is_dataclass(type(tree))
    return is_of_that_kind and not isinstance(tree, nn.Module)


def _open_record(tree: Any, depth: int) -> tuple[Any, Any, Sequence[Any]] | None:
    items = _items_of(tree)
    holding: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    mirrors = []
    for name, value in record_attributes(tree).items():
        if isinstance(tree, dict) and name in items[0] and items[0][name] is value:
            mirrors.append(name)
        else:
            (holding if _holds_tensor(value, depth + 1) else settings)[name] = value
    if not holding and not _holds_tensor(items, depth):
        return None
    context = Record(type(tree), tuple(holding), tuple(settings.items()), tuple(mirrors))
    return Record, context, (*holding.values(), *items)


def _items_of(tree: Any) -> tuple[Any, ...]:
    if isinstance(tree, dict):
        return (dict(tree.items()),)
    return (list(tree),) if isinstance(tree, list) else ()


def _holds_tensor(tree: Any, depth: int) -> bool:
    if isinstance(tree, Tensor):
        return True
    kind, _, children = open_container(tree, depth) or (None, None, ())
    return kind is Record or any(_holds_tensor(c, depth + 1) for c in children)


def _close_record(record: Record, children: list[Any]) -> Any:
    """Rebuild a record without calling `__init__`, which has already run on the original."""
    builtins = (OrderedDict, dict, list, SimpleNamespace, object)
    base: Any = next(each for each in builtins if issubclass(record.cls, each))
    instance = base.__new__(record.cls)
    if base is list:
        list.extend(instance, children[-1])
    elif issubclass(base, dict):
        for key, item in children[-1].items():
            base.__setitem__(instance, key, item)
    mirrored = [(name, children[-1][name]) for name in record.mirrors]
    for name, value in (*zip(record.names, children, strict=False), *record.settings, *mirrored):
        object.__setattr__(instance, name, value)
    return instance


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    children = [_unflatten(child, leaves) for child in structure.children]
    return close_container(structure.kind, structure.context, children)


def close_container(kind: Any, context: Any, children: list[Any]) -> Any:
    """Undo `open_container`."""
    if kind is tuple or kind is list or kind is Size:
        return kind(children)
    if kind is dict:
        return dict(zip(context, children, strict=True))
    if kind is type(None):
        return None
    if kind is Record:
        return _close_record(context, children)
    if kind is Look:
        return with_look(context, children[0])
    if kind is BATCH:
        return children[0]
    return private.PYTREE_NODES[kind].unflatten_fn(children, context)


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `fn` to each leaf of nested containers, as the built-in transforms see them."""
    leaves, structure = flatten(tree)
    return unflatten(structure, [fn(leaf) for leaf in leaves])


def map_tensors(fn: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `fn` to each tensor, and keep the other leaves."""
    leaves, structure = flatten(tree)
    return unflatten(structure, each_tensor(fn, leaves))


def tensors_within(tree: Any) -> Iterator[Tensor]:
    """Yield the tensors of a value that is only passed on, and so may be anything, even cyclic."""
    pending, seen = [tree], {}
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor):
            yield item
        elif type(item) not in _ATOMS and id(item) not in seen:
            seen[id(item)] = item  # Held, so that no other part gets its id.
            pending += _parts_of(item)


def _parts_of(tree: Any) -> Iterable[Any]:
    if type(tree) is dict:
        return tree.values()
    if isinstance(tree, tuple) or type(tree) is list:
        return tree
    if _may_be_record(tree):
        return *record_attributes(tree).values(), *_items_of(tree)
    try:
        opened = open_container(tree)
    except Exception:  # A registered class may refuse some of its instances.
        return ()
    return () if opened is None else opened[2]


def leaf_count(structure: Structure) -> int:
    return 1 if structure is None else sum(map(leaf_count, structure.children))


def leaves_like(structure: Structure, tree: Any) -> list[Any]:
    """List the parts of `tree` that lie where `structure` has leaves."""
    if structure is None or structure.kind is Look:
        return [without_dead_wrappers(tree)]
    pairs = zip(structure.children, _matching_children(structure, tree), strict=True)
    return [leaf for child, subtree in pairs for leaf in leaves_like(child, subtree)]


def broadcast(prefix: Any, structure: Structure) -> list[Any]:
    """Give each leaf of `structure` the int or `None` that stands above it in `prefix`."""
    if prefix is None or isinstance(prefix, int):
        return [prefix] * leaf_count(structure)
    if structure is None or structure.kind in (Look, BATCH):
        raise Mismatch(f"{prefix!r} stands where an int or None should")
    pairs = zip(_matching_children(structure, prefix), structure.children, strict=True)
    return [leaf for subtree, child in pairs for leaf in broadcast(subtree, child)]


def _matching_children(node: Node, tree: Any) -> Sequence[Any]:
    if node.kind is BATCH:
        return [_openable(tree) if is_batch(tree) else tree]
    if node.kind is Record and type(tree) is node.context.cls:
        return [*(getattr(tree, name) for name in node.context.names), *_items_of(tree)]
    if node.kind is Record and type(tree) in (dict, list) and len(node.children) == 1:
        return [tree]  # A plain dict or list can stand for one of the user's.
    keys = _keys(node)
    if keys is not None and isinstance(tree, dict):
        if set(keys) != set(tree):
            raise Mismatch(f"the keys {list(tree)} stand where {list(keys)} should")
        return [tree[key] for key in keys]
    kind, context, children = open_container(tree) or (type(tree), None, ())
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
    cls = context.cls if kind is Record else kind
    return f"a {cls.__name__}" + (f" of length {len(children)}" if children else "")


def paths(structure: Structure, prefix: str = "") -> list[str]:
    """Spell the way to each leaf, such as `[0]['pos']`."""
    if structure is None or structure.kind is Look:
        return [prefix]
    if structure.kind is BATCH:
        steps = [""]
    elif structure.kind is Record:
        steps = [*(f".{name}" for name in structure.context.names), ""][: len(structure.children)]
    elif hasattr(structure.context, "_fields"):
        steps = [f".{name}" for name in structure.context._fields]
    else:
        steps = [f"[{key!r}]" for key in _keys(structure) or range(len(structure.children))]
    pairs = zip(steps, structure.children, strict=True)
    return [path for step, child in pairs for path in paths(child, prefix + step)]
