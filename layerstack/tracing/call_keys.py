"""The part of a call that must be equal for a trace to apply, apart from the tensors' metadata."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from layerstack.core.sameness import SCALARS, frozen
from layerstack.private import function_mode_count, is_any_autocast_enabled, storage_id
from layerstack.tracing.segments import settings
from layerstack.transforms import trees

_Parameter = nn.Parameter
_ONLY_STRINGS = {str}
# What the first parts of a key stand for.
_STATE = "grad mode", "inference mode", "the default dtype", "autocast or the default device"


def key_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Tensor]]:
    """Describe a call with the state that it is made in, and list its tensors."""
    parts, tensors = split_call(args, kwargs)
    if len(tensors) > 1 and len(set(map(id, tensors))) < len(tensors):
        parts.append(pattern(map(id, tensors)))
    modes = _modes() if is_any_autocast_enabled() or function_mode_count() else None
    grad_mode, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return (grad_mode, is_inference, torch.get_default_dtype(), modes, *parts), tensors


def split_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], list[Tensor]]:
    """Split arguments into their tensors, in the order of `trees.flatten`, and the rest."""
    parts: list[Any] = []
    tensors: list[Tensor] = []
    _describe(args, parts, tensors, 0)
    if kwargs:
        parts.append(tuple(kwargs))
        _describe(kwargs.values(), parts, tensors, 0)
    return parts, tensors


def _modes() -> tuple[Any, ...]:
    return tuple(settings.current({**settings.OF_MODES, **settings.OF_KEYS}).values())


def pattern(items: Any) -> tuple[int, ...]:
    """Tell which of some items are equal to which, without keeping the items."""
    first: dict[Any, int] = {}
    return tuple([first.setdefault(item, i) for i, item in enumerate(items)])


def overlap_of(inputs: Sequence[Tensor]) -> object:
    """Tell which tensors share memory, and how far apart they begin in it."""
    storages = pattern(map(storage_id, inputs))
    pairs = zip(inputs, storages, strict=True)
    return storages, [t.storage_offset() - inputs[first].storage_offset() for t, first in pairs]


def _describe(values: Any, parts: list[Any], tensors: list[Tensor], depth: int) -> None:
    """The common containers are opened here, since a key is made on every call."""
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is _Parameter:
            tensors.append(value)
            parts.append(Tensor)
        elif kind is dict and depth < 8 and set(map(type, value)) <= _ONLY_STRINGS:
            parts += (kind, tuple(value))
            _describe(value.values(), parts, tensors, depth + 1)
        elif (kind is tuple or kind is list) and depth < 8:
            parts += (kind, len(value))
            _describe(value, parts, tensors, depth + 1)
        elif isinstance(value, SCALARS):
            parts.append(frozen(value))
        else:
            leaves, structure = trees.flatten(value)
            tensors += [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            others = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            parts.append(Tensor if isinstance(value, Tensor) else frozen((structure, others)))


def difference(old: tuple[Any, ...], new: tuple[Any, ...]) -> str:
    """Say why two keys are not equal."""
    for name, before, after in zip(_STATE, old, new, strict=False):
        if before != after:
            return f"{name} changed"
    for before, after in zip(old, new, strict=False):
        if before != after and all(_is_frozen_leaf(part) for part in (before, after)):
            return "a number or a string among the arguments changed"
    return "the structure of the arguments or a non-tensor argument changed"


def _is_frozen_leaf(part: Any) -> bool:
    return (
        isinstance(part, tuple)
        and len(part) == 2
        and isinstance(part[0], type)
        and issubclass(part[0], SCALARS)
    )
