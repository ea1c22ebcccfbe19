"""The containers of a program's arguments and results, in a form that JSON can hold.

A file must open where the user's classes do not exist, so the saved program sees only tuples, lists
and dicts. An object with fields becomes a dict of them, and its form remembers the class.
"""

from __future__ import annotations

import dataclasses
import json
import sys
from collections import namedtuple
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from layerstack.core.records import record_attributes
from layerstack.core.spelling import describe
from layerstack.errors import ArgumentError, UnsupportedError
from layerstack.transforms.trees import MAX_NESTING, flatten

# {"kind": "tensor"}, {"kind": "constant", "value": ...}, or a container: {"kind": "tuple", "list",
# "dict" or "object", "keys": [...], "items": [...]}, with a "class" unless it is the built-in one.
Form = dict[str, Any]
_CONSTANTS = (type(None), bool, int, float, str)
OUTPUT = "output"


def _open(tree: Any, keys: list[Any] | None = None) -> tuple[str, dict[Any, Any]] | None:
    if isinstance(tree, Mapping):
        return "dict", dict(tree)
    if dataclasses.is_dataclass(type(tree)):
        return "object", _attributes(tree, keys)
    if isinstance(tree, SimpleNamespace):
        return "object", vars(tree)
    if isinstance(tree, tuple) and hasattr(tree, "__match_args__"):
        return "object", dict(zip(tree.__match_args__, tree, strict=True))
    if isinstance(tree, tuple | list):
        return "tuple" if isinstance(tree, tuple) else "list", dict(enumerate(tree))
    return None


def _attributes(tree: Any, keys: list[Any] | None) -> dict[str, Any]:
    """Give a dataclass's fields, and its other attributes that are among a saved form's `keys`.

    For a new form, those are all that a file can hold.
    """
    fields = [field.name for field in dataclasses.fields(tree)]
    if keys is not None:  # By `getattr`, since one may be cached only when it is first read.
        names = (name for name in (*fields, *map(str, keys)) if hasattr(tree, name))
        return {name: getattr(tree, name) for name in names}
    return {
        name: value
        for name, value in record_attributes(tree).items()
        if name in fields or all(isinstance(x, (Tensor, *_CONSTANTS)) for x in flatten(value)[0])
    }


def step(kind: str, key: Any) -> str:
    return f".{key}" if kind == "object" else f"[{json.dumps(key, ensure_ascii=False)}]"


def form_of(tree: Any, path: str, depth: int = 0) -> Form:
    if isinstance(tree, Tensor):
        return {"kind": "tensor"}
    if isinstance(tree, _CONSTANTS):
        return {"kind": "constant", "value": tree}
    opened = _open(tree) if depth < MAX_NESTING else None
    if opened is None or not all(isinstance(key, str | int) for key in opened[1]):
        raise UnsupportedError(
            f"export cannot save {path[:200]}.",
            f"It is {describe(tree)}. A file holds tensors, numbers, strings and None, in tuples, "
            "lists, named tuples, dataclasses, and dicts whose keys are strings or ints.",
            "Use one of those, or have the function close over it.",
        )
    kind, children = opened
    items = [form_of(item, path + step(kind, key), depth + 1) for key, item in children.items()]
    form: Form = {"kind": kind, "keys": list(children), "items": items}
    if type(tree) not in (tuple, list, dict):
        form["class"] = f"{type(tree).__module__}:{type(tree).__qualname__}"
    return form


def leaves(form: Form, path: str) -> Iterator[tuple[str, Form]]:
    """Yield each tensor and constant, with its path."""
    if "items" not in form:
        yield path, form
        return
    for key, item in zip(form["keys"], form["items"], strict=True):
        yield from leaves(item, path + step(form["kind"], key))


def tensor_paths(form: Form, path: str) -> list[str]:
    return [name for name, leaf in leaves(form, path) if leaf["kind"] == "tensor"]


def parts(form: Form, tree: Any, path: str) -> Iterator[tuple[str, Form, Any]]:
    """Yield the path, form and value of each child of `tree`, matching them by key."""
    keys = form["keys"]
    opened = _open(tree, keys)
    children = opened[1] if opened else {}
    if opened and form["kind"] == "object" and opened[0] in ("tuple", "list"):
        children = dict(zip(keys, tree, strict=True)) if len(tree) == len(keys) else children
    if opened is None or set(children) != set(keys):
        found = f"It has the keys {list(children)}" if opened else f"It is {describe(tree)}"
        raise mismatch(path, f"{found}, but the program has the keys {keys} there.")
    for key, item in zip(keys, form["items"], strict=True):
        yield path + step(form["kind"], key), item, children[key]


def tensors_of(form: Form, tree: Any, path: str) -> list[Tensor]:
    """List the tensors of a tree in the order of `form`, which it must fit."""
    if "items" in form:
        found = parts(form, tree, path)
        return [x for name, item, child in found for x in tensors_of(item, child, name)]
    if form["kind"] == "tensor":
        if not isinstance(tree, Tensor):
            raise mismatch(path, f"It is {describe(tree)}, not a tensor.")
        return [tree]
    if json.dumps(form["value"]) != (json.dumps(tree) if isinstance(tree, _CONSTANTS) else None):
        shown = repr(tree) if isinstance(tree, _CONSTANTS) else describe(tree)
        raise mismatch(path, f"It is {shown}, but the program holds only for {form['value']!r}.")
    return []


def mismatch(path: str, cause: str) -> ArgumentError:
    return ArgumentError(
        f"The exported program cannot take {path}.",
        cause,
        "Pass arguments like those that it was exported with, or export it again.",
    )


def plain(form: Form, tensors: Iterator[Any], constants: bool = True) -> Any:
    """Build the tree of built-in containers that the saved program sees."""
    if "items" not in form:
        return next(tensors) if form["kind"] == "tensor" else form["value"] if constants else None
    return _container(form, [plain(item, tensors, constants) for item in form["items"]])


def _container(form: Form, items: list[Any]) -> Any:
    if form["kind"] in ("dict", "object"):
        return dict(zip(form["keys"], items, strict=True))
    return tuple(items) if form["kind"] == "tuple" else items


def original(form: Form, tensors: Iterator[Any]) -> Any:
    """Build the tree with its own classes, where this process has them."""
    if "items" not in form:
        return plain(form, tensors)
    built = _container(form, [original(item, tensors) for item in form["items"]])
    cls = _imported_class(form.get("class", ":"))
    if form["kind"] != "object":
        is_simple = cls is not None and not hasattr(cls, "default_factory")
        return cls(built) if cls and is_simple else built
    if cls is None:
        return _stand_in(built)
    if issubclass(cls, tuple):
        return getattr(cls, "_make", cls)(built.values())
    instance = cls.__new__(cls)  # The fields are those that its `__init__` already computed.
    for name, value in built.items():
        object.__setattr__(instance, name, value)
    return instance


def _stand_in(fields: dict[str, Any]) -> Any:
    """A named tuple can be read by name, as a dataclass is, and unpacked too."""
    cls: Any = namedtuple("Fields", list(fields), rename=True)  # type: ignore[misc]
    return cls(*fields.values())


def _imported_class(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None
