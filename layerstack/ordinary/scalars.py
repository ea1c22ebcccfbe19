"""Mapped 0-d tensors passed where torch takes a number, as in `torch.full(size, a)`.

Torch reads such an argument with `item()`. If the lanes disagree on it, common calls are respelt
with tensors, and any other runs once for each distinct value.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack.core.interpreter import Interpreter
from layerstack.core.keys import LocalKeys
from layerstack.core.mode_stack import swap_mode
from layerstack.core.modes import Front, Rewrites
from layerstack.core.ops import Args, Kwargs, Op, map_tensors, tensors_in
from layerstack.core.sameness import is_same, same_elements
from layerstack.core.shape_dtype import ShapeDtype
from layerstack.core.stack import top
from layerstack.core.wrapper import memory_of
from layerstack.errors import LoopWarning, warn
from layerstack.interpreters.vmap.divergence import Unwind, group_by_outcome, mask_lanes, merge
from layerstack.interpreters.vmap.queries import is_mapped_number, lanes_draw_alike, read_lanes
from layerstack.ordinary.autograd.flags import make_leaf
from layerstack.ordinary.moving_numbers import constant, unrecorded


def _full(place: int, func: Any, *args: Any, **kwargs: Any) -> Any:
    value = args[place] if len(args) > place else kwargs.get("fill_value")
    if not is_mapped_number(value):
        return make_leaf(func, *args, **kwargs)
    like: Any = value
    # Only the kind of number decides the dtype.
    kind = complex if like.is_complex() else float if like.is_floating_point() else int
    zero = False if like.dtype is torch.bool else kind()

    def fill(**options: Any) -> Any:
        return func(*args[:place], **{**options, "fill_value": zero}).copy_(unrecorded(like))

    return make_leaf(fill, **kwargs)


def _scaled(option: str, func: Any, *args: Any, **kwargs: Any) -> Any:
    """For `x + alpha * y` and `x + value * y * z`, scale `y` first."""
    scale = kwargs.pop(option, None)
    if len(args) < 2 or not isinstance(args[1], Tensor) or not isinstance(scale, Tensor):
        return NotImplemented
    dtype = torch.result_type(args[0], args[1])
    if not torch.can_cast(scale.dtype, dtype):
        return NotImplemented
    return func(args[0], args[1] * unrecorded(scale).to(dtype), *args[2:], **kwargs)


_RESPELT: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("add", "sub"), functools.partial(_scaled, "alpha")),
    **dict.fromkeys(("addcmul", "addcdiv"), functools.partial(_scaled, "value")),
}


def once_per_value(func: Any, args: Args, kwargs: Kwargs) -> Any:
    numbers = [t for t in tensors_in((args, kwargs)) if is_mapped_number(t)]
    name = getattr(func, "__name__", "")
    if not numbers or name.startswith("__") or name in ("item", "is_nonzero"):
        return NotImplemented
    if kwargs.get("out") is not None:
        return NotImplemented
    if (respell := _RESPELT.get(name.removesuffix("_"))) is not None:
        result = respell(func, *args, **kwargs)
        if result is not NotImplemented:
            return result
    writes = bool(args) and (name.endswith("_") or kwargs.get("inplace", False))
    result = _Cases(func, args, kwargs, numbers, writes).run({}, None)
    if result is NotImplemented:
        return NotImplemented
    warn(
        f"{name} has no batching rule for a number that differs between examples, so vmap runs "
        "it once for each value. The result is right, but slow; tensor arithmetic is faster.",
        LoopWarning,
    )
    return args[0].copy_(result) if writes else result


class _Cases:
    """Runs a call on all lanes for each value of its numbers, and keeps each lane's own result."""

    def __init__(
        self, func: Any, args: Args, kwargs: Kwargs, numbers: list[Tensor], writes: bool
    ) -> None:
        self._func, self._args, self._kwargs, self._writes = func, args, kwargs, writes
        self._numbers, self._may_draw = {id(t) for t in numbers}, not lanes_draw_alike()

    def run(self, answers: dict[int, Any], lanes: Tensor | None) -> Any:
        """Return NotImplemented if several runs would not give each lane what a loop does."""
        try:
            return self._attempt(answers, lanes)
        except Unwind as signal:  # It read a number, or ran an op that must not be repeated.
            if signal.target is self:
                return NotImplemented
            number: Any = signal.target
            if id(number) not in self._numbers:
                raise
        result = NotImplemented
        for value in _distinct(constant(number), lanes):
            has_it = same_elements(number, number.new_full((), value))
            chosen = has_it if lanes is None else has_it & lanes
            part = self.run({**answers, id(number): value}, chosen)
            result = part if result is NotImplemented else _choose(has_it, part, result)
            if result is NotImplemented:
                break
        return result

    def _attempt(self, answers: dict[int, Any], lanes: Tensor | None) -> Any:
        def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
            if op.reads_number and id(args[0]) in answers:
                return answers[id(args[0])]
            if op.reads_number and id(args[0]) in self._numbers:
                raise Unwind(args[0])
            if (op.is_random and not self._may_draw) or "running_mean" in op.parameters:
                raise Unwind(self)
            return layer.handlers.process(layer, op, args, kwargs)

        def shielded(tensor: Tensor) -> Tensor:
            # Another lane's number may give an infinite slope, and zero times that is NaN.
            if lanes is None or id(tensor) in self._numbers or not tensor.is_floating_point():
                return tensor
            return mask_lanes(lanes, tensor, tensor.detach())

        args, kwargs = map_tensors(shielded, (list(self._args), self._kwargs))
        if self._writes:
            args[0] = args[0].clone()
        inputs = {memory_of(t) for t in tensors_in((args[1:] if self._writes else args, kwargs))}
        layer: Any = top()
        result = swap_mode(
            Front(layer, process), LocalKeys.current, lambda: self._func(*args, **kwargs)
        )
        is_new = all(isinstance(t, Tensor) and memory_of(t) not in inputs for t in _parts(result))
        return result if is_new else NotImplemented  # A view or a Python value cannot be merged.


def _parts(result: Any) -> Args:
    return result if isinstance(result, tuple | list) else [result]


def _choose(mask: Tensor, this: Any, other: Any) -> Any:
    ours, theirs = _parts(this), _parts(other)
    if this is NotImplemented or [*map(ShapeDtype.of, ours)] != [*map(ShapeDtype.of, theirs)]:
        return NotImplemented
    merged = merge(mask, ours, theirs)
    return merged[0] if isinstance(this, Tensor) else type(this)(merged)


def _distinct(number: Tensor, lanes: Tensor | None) -> list[Any]:
    """List the values that `number` has in the chosen lanes of all vmaps."""
    if lanes is None:
        values = _of_all_lanes(number)
    else:  # Fill the other lanes with 0, then with 1: only the chosen ones stay the same.
        low, high = (_of_all_lanes(number.masked_fill(~lanes, fill)) for fill in (0, 1))
        values = [a for a, b in zip(low, high, strict=True) if is_same(a, b)]
    return [values[group[0]] for group in group_by_outcome(values)]


def _of_all_lanes(tensor: Tensor) -> list[Any]:
    return read_lanes(tensor, lambda plain: plain.flatten().tolist())


REWRITES: Rewrites = {
    **dict.fromkeys((torch.full, torch.full_like), functools.partial(_full, 1)),
    Tensor.new_full: functools.partial(_full, 2),
}
