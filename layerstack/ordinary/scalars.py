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

from layerstack.core.interpreter import Interpreter, RandomnessType
from layerstack.core.keys import LocalKeys
from layerstack.core.mode_stack import swap_mode
from layerstack.core.modes import Front, Rewrites
from layerstack.core.ops import Args, Kwargs, Op, map_tensors, tensors_in
from layerstack.core.stack import current_stack, run_on, top
from layerstack.core.wrapper import memory_of
from layerstack.errors import LoopWarning, warn
from layerstack.interpreters.vmap.layer import meta_of
from layerstack.interpreters.vmap.queries import is_mapped_number
from layerstack.ordinary.autograd.flags import make_leaf
from layerstack.ordinary.autograd.levels import value_of
from layerstack.ordinary.moving_numbers import constant, unrecorded

aten = torch.ops.aten
_READS = (aten.item.default, aten._local_scalar_dense.default)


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


class _Unanswered(BaseException):
    """The call reads a number that it has not been given yet."""


class _Unsuited(BaseException):
    """Running the call several times would not give each lane what it gets in a loop."""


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
    try:
        result = _Cases(func, args, kwargs, numbers, writes).run({}, None)
    except _Unsuited:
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
        self._numbers = {id(t) for t in numbers}
        modes = [meta_of(layer).randomness for layer in current_stack() if layer.traits.has_lanes]
        self._may_draw = RandomnessType.SAME not in modes

    def run(self, answers: dict[int, Any], lanes: Tensor | None) -> Any:
        try:
            return self._attempt(answers, lanes)
        except _Unanswered as read:
            number = read.args[0]
        result = None
        for value in _distinct(constant(number), lanes):
            has_it = number == value if value == value else number.isnan()
            part = self.run(
                {**answers, id(number): value}, has_it if lanes is None else has_it & lanes
            )
            result = part if result is None else _choose(has_it, part, result)
        if result is None:
            raise _Unsuited
        return result

    def _attempt(self, answers: dict[int, Any], lanes: Tensor | None) -> Any:
        def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
            if op.overload in _READS and id(args[0]) in answers:
                return answers[id(args[0])]
            if op.overload in _READS and id(args[0]) in self._numbers:
                raise _Unanswered(args[0])
            if (op.is_random and not self._may_draw) or "running_mean" in op.parameters:
                raise _Unsuited
            return layer.handlers.process(layer, op, args, kwargs)

        def shielded(tensor: Tensor) -> Tensor:
            # Another lane's number may give an infinite slope, and zero times that is NaN.
            if lanes is None or id(tensor) in self._numbers or not tensor.is_floating_point():
                return tensor
            return torch.where(lanes, tensor, tensor.detach())

        args, kwargs = map_tensors(shielded, (list(self._args), self._kwargs))
        if self._writes:
            args[0] = args[0].clone()
        inputs = {memory_of(t) for t in tensors_in((args[1:] if self._writes else args, kwargs))}
        layer: Any = top()
        result = swap_mode(
            Front(layer, process), LocalKeys.current, lambda: self._func(*args, **kwargs)
        )
        parts = result if isinstance(result, tuple | list) else [result]
        if not all(isinstance(t, Tensor) and memory_of(t) not in inputs for t in parts):
            raise _Unsuited  # A view, or a Python value.
        return result


def _choose(condition: Tensor, this: Any, other: Any) -> Any:
    if isinstance(this, Tensor):
        if (this.shape, this.dtype) != (other.shape, other.dtype):
            raise _Unsuited
        return torch.where(condition, this, other)
    if len(this) != len(other):
        raise _Unsuited
    return type(this)([_choose(condition, a, b) for a, b in zip(this, other, strict=True)])


def _distinct(number: Tensor, lanes: Tensor | None) -> list[Any]:
    """List the values that `number` has in the chosen lanes of all vmaps."""
    if lanes is None:
        values = _of_all_lanes(number)
    else:  # The two differ just where a lane is not chosen.
        low, high = (_of_all_lanes(number.masked_fill(~lanes, fill)) for fill in (0, 1))
        values = [a for a, b in zip(low, high, strict=True) if repr(a) == repr(b)]
    return list({repr(value): value for value in values}.values())


def _of_all_lanes(tensor: Tensor) -> list[Any]:
    layer = top()
    if layer is None:
        return tensor.flatten().tolist()
    if layer.traits.has_lanes:
        value = value_of(layer, tensor)
        return run_on(layer.below, lambda: _of_all_lanes(value))
    return run_on(layer.below, lambda: _of_all_lanes(layer.unwrap_for_read(tensor)))


REWRITES: Rewrites = {
    **dict.fromkeys((torch.full, torch.full_like), functools.partial(_full, 1)),
    Tensor.new_full: functools.partial(_full, 2),
}
