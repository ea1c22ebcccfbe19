"""`copy.deepcopy` of tensors, done with ops. Views that overlap stay views of one memory."""

from __future__ import annotations

from copy import deepcopy
from typing import Any, NamedTuple

from torch import Tensor

from layerstack import private
from layerstack.core.modes import Rewrites
from layerstack.core.shape_dtype import extent
from layerstack.core.stack import run_on, top
from layerstack.core.subclasses import attributes_of, look_of, set_attributes
from layerstack.core.wrapper import Wrapper, memory_of
from layerstack.errors import UnsupportedError
from layerstack.ordinary.autograd.data import assign_data


class Copied(NamedTuple):
    """A tensor, its copy, and the bytes of storage from its first element to its last."""

    original: Tensor
    copy: Tensor
    start: int
    end: int


def _deep_copy(func: Any, tensor: Tensor, memo: dict[Any, Any]) -> Any:
    if top() is None and not isinstance(tensor, Wrapper):
        return func(tensor, memo)
    if id(tensor) not in memo:
        copy = memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        if top() is not None and private.has_storage(tensor):
            _share_with_overlapping(tensor, copy, memo.setdefault((Copied, memory_of(tensor)), []))
        run_on(top(), lambda: _copy_state(tensor, copy, memo))
    return memo[id(tensor)]


def _copy_state(tensor: Tensor, copy: Tensor, memo: dict[Any, Any]) -> None:
    """Copy the `.grad` and the attributes, which torch does for any tensor but a Parameter."""
    attributes = attributes_of(tensor)
    if attributes.get(private.IS_PARAMETER) is True and look_of(tensor) is None:
        set_attributes(copy, {private.IS_PARAMETER: True})
        return
    if tensor.is_leaf and (grad := tensor.grad) is not None:
        copy.grad = deepcopy(grad, memo)
    set_attributes(copy, deepcopy(attributes, memo))


def _share_with_overlapping(tensor: Tensor, copy: Tensor, groups: list[list[Copied]]) -> None:
    """Add a copy to those of the same memory, which are grouped so that no two groups overlap."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    end = start + extent(tensor.shape, tensor.stride()) * tensor.itemsize
    joined, apart = [Copied(tensor, copy, start, end)], []
    for group in groups:
        if any(other.start < end and start < other.end for other in group):
            joined += group
        else:
            apart.append(group)
    groups[:] = [*apart, joined]
    if len(joined) > 1:
        _move_together(joined)


def _move_together(group: list[Copied]) -> None:
    first = group[0].original
    if any(each.original.dtype is not first.dtype for each in group):
        raise UnsupportedError(
            "A transform cannot deep-copy these tensors together.",
            "They show the same memory in different dtypes.",
            "Copy one of them, and take the other from the copy with view(dtype).",
        )
    start, end = min(each.start for each in group), max(each.end for each in group)
    memory = first.detach().new_zeros((end - start) // first.itemsize)
    for original, copy, place, _ in group:
        view = memory.as_strided(
            original.shape, original.stride(), (place - start) // first.itemsize
        )
        # An expanded dim has one element to write.
        distinct = tuple(slice(None if step else 1) for step in original.stride())
        view[distinct].copy_(original.detach()[distinct])
        assign_data(copy, view)


REWRITES: Rewrites = {Tensor.__deepcopy__: _deep_copy}
