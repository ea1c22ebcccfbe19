"""Keeping a Jacobian short where each element depends on few inputs, as on one particle's.

Such a Jacobian has a few *slots* in place of a row for every input, and its `owners` tell which
input each slot of each element stands for. Before an op, its operands are given the same owners
wherever it mixes them. Its rule can then take the slots for all the directions that there are.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack.extend import Paired, constant, unseen
from layerstack.extras.elements import (
    as_in_result,
    copied,
    first_labels,
    is_copy_or_reshape,
    mixed_dims,
    selectors,
)
from layerstack.extras.families import Family, name_of
from layerstack.extras.forward_rules import Rule, aligned
from layerstack.extras.leaves import leaves_of, of_operands, values_of

_SUMS = Family("sum mean")
# With fewer inputs than this, slots cost more than they save.
MIN_INPUTS = 12


class Slots(NamedTuple):
    # It broadcasts with the value, but for a last dim of slots. Inputs count from 1, and 0 marks a
    # slot that holds zero. No element has an input twice. It is for `unseen` code.
    owners: Tensor
    input_count: int


def first_slots(x: Tensor, start: int, input_count: int) -> Slots:
    """Each element of an input depends on itself alone."""
    return Slots(unseen(lambda: first_labels(x, start)[..., None]), input_count)


def with_slots(rule: Rule) -> Rule:
    """Make a rule for dense Jacobians take any."""

    def handler(op: Any, *args: Any, **kwargs: Any) -> Any:
        operands = leaves_of(Paired, (args, kwargs))
        known = [x.payload.slots for x in operands if x.payload.slots]
        if not known:
            return rule(op, *args, **kwargs)
        call, count = of_operands(functools.partial(rule, op), args, kwargs), known[0].input_count
        shapes = [tuple(x.shape) for x in leaves_of(Tensor, values_of((args, kwargs)))]
        if len(known) == len(operands) and not leaves_of(torch.SymInt, (args, kwargs, shapes)):
            if (dims := mixed_dims(op, args, kwargs)) is not None:
                return _mixing(op, call, operands, sorted(set(sum(dims, ()))), count)
            if is_copy_or_reshape(op) and not selectors(op, args):
                return _copying(op, args, kwargs, call, count)
        return call(*(_moved(x, None, count) for x in operands))

    return handler


def _copying(op: Any, args: Any, kwargs: Any, call: Rule, count: int) -> Any:
    operands = leaves_of(Paired, (args, kwargs))
    owners = [x.payload.slots.owners for x in operands]
    width = max(each.shape[-1] for each in owners)

    def find() -> list[Tensor]:
        padded = [torch.nn.functional.pad(o, (0, width - o.shape[-1])).unbind(-1) for o in owners]
        by_slot = [copied(op, args, kwargs, labels) for labels in zip(*padded, strict=True)]
        return [_compact(torch.stack(each, -1)) for each in zip(*by_slot, strict=True)]

    def widened(x: Paired) -> Paired:
        jacobian = x.payload.parts[0]
        if len(jacobian) < width:
            blank = _zeros(jacobian, width - len(jacobian), *x.value.shape)
            jacobian = torch.cat([jacobian, blank])
        return _with_jacobian(x, x.value, jacobian)

    results = call(*map(widened, operands))
    for y, found in zip(leaves_of(Paired, results), unseen(find), strict=False):
        y.payload.slots = Slots(found, count)
    return results


def _mixing(op: Any, call: Rule, operands: list[Paired], dims: list[int], count: int) -> Any:
    owners = unseen(lambda: _union([x.payload.slots.owners for x in operands], dims))
    shapes = [x.value.shape for x in operands]
    # Only an elementwise op allows an operand to be expanded, and a 0-d one promotes differently.
    fits = all(_broadcast(s, owners) == s or (s and not dims) for s in shapes)
    target = owners if fits and 2 * owners.shape[-1] <= count else None
    is_sum = _SUMS.has(op) and operands[0].value.numel()
    results = _summed(op, call, operands[0], target, dims) if is_sum else None
    if results is None:
        results = call(*(_moved(x, target, count) for x in operands))
    for y in leaves_of(Paired, results) if target is not None else ():
        shape = *as_in_result(owners.shape[:-1], dims, y.value), owners.shape[-1]
        y.payload.slots = Slots(unseen(functools.partial(owners.reshape, shape)), count)
    return results


def _broadcast(shape: Sequence[int], owners: Tensor) -> torch.Size:
    return torch.Size(torch.broadcast_shapes(shape, owners.shape[:-1]))


def _compact(owners: Tensor) -> Tensor:
    """Leave one element of each dim along which the owners are the same."""
    for d in range(owners.ndim - 1):
        if owners.shape[d] > 1 and bool((owners == owners.narrow(d, 0, 1)).all()):
            owners = owners.narrow(d, 0, 1)
    return owners.contiguous()


def _union(operands: list[Tensor], dims: list[int]) -> Tensor:
    """Return the owners that serve all operands, and all elements along `dims`."""
    first = operands[0]
    is_mixed = any(d - 1 >= -first.ndim and first.shape[d - 1] != 1 for d in dims)
    if not is_mixed and all(torch.equal(first, each) for each in operands[1:]):
        return first
    for d in dims:
        operands = [
            x.movedim(d - 1, -1).flatten(-2).unsqueeze(d - 1) if -d < x.ndim else x
            for x in operands
        ]
    shape = torch.broadcast_shapes(*(each.shape[:-1] for each in operands))
    owners = torch.cat([each.expand(*shape, -1) for each in operands], -1).sort().values
    owners[..., 1:] *= owners[..., 1:] != owners[..., :-1]
    width = max(int(owners.count_nonzero(-1).max()), 1) if owners.numel() else 1
    padded = torch.nn.functional.pad(owners, (1, 0))
    return _compact(padded.sort().values[..., -width:])


def _places(owners: Tensor, target: Tensor | None) -> Tensor | None:
    """Find the slot of `target` for each of `owners`, slots first. None means the same slots."""
    if target is None:
        return (owners - 1).clamp(min=0).movedim(-1, 0)
    if owners.shape[-1] == target.shape[-1] and bool(((owners == target) | (owners == 0)).all()):
        return None
    shape = torch.broadcast_shapes(owners.shape[:-1], target.shape[:-1])
    table, wanted = (each.expand(*shape, -1).contiguous() for each in (target, owners))
    return torch.searchsorted(table, wanted).movedim(-1, 0)


def _zeros(like: Tensor, *shape: int) -> Tensor:
    """Unlike `new_zeros`, this is the same for all the examples of a vmap."""
    return torch.zeros(shape, dtype=like.dtype, device=like.device)


def _with_jacobian(x: Paired, value: Tensor, jacobian: Tensor) -> Paired:
    paired: Paired = x.payload.paired(value, (jacobian, x.payload.parts[1]))
    return paired


def _moved(x: Paired, target: Tensor | None, count: int) -> Paired:
    """Give an operand the owners `target`, or with None a row for every input."""
    places = x.payload.slots and unseen(lambda: _places(x.payload.slots.owners, target))
    if places is None:
        return x
    shape = x.value.shape if target is None else _broadcast(x.value.shape, target)
    value = x.value if shape == x.value.shape else x.value.expand(shape)
    parts = x.payload.parts[0], constant(places, value.device)
    jacobian, index = (aligned(part, value).expand(-1, *shape) for part in parts)
    blank = _zeros(jacobian, count if target is None else target.shape[-1], *shape)
    return _with_jacobian(x, value, blank.scatter_add(0, index, jacobian))


def _summed(op: Any, call: Rule, x: Paired, target: Tensor | None, dims: list[int]) -> Any:
    """Add each slot straight into the result, so that the operand's Jacobian never grows."""
    jacobian, (owners, count) = x.payload.parts[0], x.payload.slots
    places = unseen(lambda: _places(owners, target))
    y = None if places is None else call(_with_jacobian(x, x.value, jacobian[:0]))
    if places is None or not isinstance(y, Paired):
        return y
    index = aligned(constant(places, jacobian.device), x.value).expand_as(jacobian)
    front = list(range(1, len(dims) + 1))
    index, jacobian = (
        part.movedim(dims, front).flatten(0, len(dims)) for part in (index, jacobian)
    )
    width = count if target is None else target.shape[-1]
    total = _zeros(jacobian, width, *jacobian.shape[1:]).scatter_add(0, index, jacobian)
    total = total * (y.value.numel() / x.value.numel()) if name_of(op) == "mean" else total
    return _with_jacobian(y, y.value, total.view(width, *y.value.shape))
