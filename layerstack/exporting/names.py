"""The names by which the program knows the tensors and modules that a function captures."""

from __future__ import annotations

import functools
import inspect
import re
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from layerstack.errors import LIBRARY_FOLDERS

MAX_OBJECTS = 100_000


def names_around(fn: Any) -> dict[int, str]:
    """Map the id of each tensor and module that `fn` can reach to its shortest dotted name."""
    names: dict[int, str] = {}
    seen: dict[int, Any] = {}
    pending = deque([("", fn)])
    while pending and len(seen) < MAX_OBJECTS:
        name, value = pending.popleft()
        if id(value) in seen or isinstance(value, str | int | float | types.ModuleType):
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor | nn.Module):
            names[id(value)] = name
        if not isinstance(value, Tensor):
            pending.extend(_neighbours(name, value))
    return names


def _neighbours(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        yield from _variables(value)
    elif isinstance(value, types.MethodType):
        yield from ((name, value.__self__), (name, value.__func__))
    elif isinstance(value, functools.partial):
        yield name, value.func
        yield from value.keywords.items()
        parameters = getattr(
            getattr(inspect.unwrap(value.func), "__code__", None), "co_varnames", ()
        )
        yield from zip(parameters, value.args, strict=False)
    else:
        for key, item in _entries(value):
            yield name if key == "__wrapped__" else f"{name}.{key}".lstrip("."), item
        if isinstance(value, nn.Module):
            yield name, inspect.getattr_static(type(value), "forward")


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    is_users = not code.co_filename.startswith(LIBRARY_FOLDERS)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield name if is_users and name != "self" else "", cell.cell_contents
    if is_users:
        defaults = function.__defaults__ or ()
        yield from zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
        scope = function.__globals__
        yield from ((name, scope[name]) for name in global_names(code) if name in scope)


def global_names(code: types.CodeType) -> Iterator[str]:
    """Yield the globals and attributes that a function names, with the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from global_names(constant)


def _entries(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, nn.Module):
        yield from value.named_parameters(recurse=False)
        yield from value.named_buffers(recurse=False)
        yield from value.named_children()
    if isinstance(value, dict):
        yield from list(dict.items(value))[:MAX_OBJECTS]  # A subclass's may load them all.
    elif isinstance(value, tuple | list):
        yield from zip(getattr(value, "_fields", range(MAX_OBJECTS)), value, strict=False)
    elif not isinstance(value, type):
        attributes: Mapping[str, Any] = getattr(value, "__dict__", {})
        yield from attributes.items()


def attach(root: nn.Module, name: str, tensor: Tensor, is_parameter: bool) -> str:
    """Register a weight under `name`, or as near to it as a module allows, and return that."""
    *folders, last = (re.sub(r"\W", "_", part, flags=re.ASCII) or "_" for part in name.split("."))
    owner, path = root, []
    for part in folders:
        while hasattr(owner, part) and not isinstance(getattr(owner, part), nn.Module):
            part += "_"
        if not hasattr(owner, part):
            owner.add_module(part, nn.Module())
        owner = getattr(owner, part)
        path.append(part)
    while hasattr(owner, last):
        last += "_"
    if is_parameter:
        owner.register_parameter(last, nn.Parameter(tensor, requires_grad=False))
    else:
        owner.register_buffer(last, tensor)
    return ".".join([*path, last])
