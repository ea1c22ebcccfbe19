"""Turning a function of one tensor into a pure function of that and all that it closes over."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack.extend import Paired, Transform
from layerstack.extras.families import name_of
from layerstack.extras.leaves import has_derivatives, leaves_of, replaced, values_of

_TAPING = Transform("custom_root", payloads=True, differentiates=True)


class _Slot:
    """Stands for a tensor in a call that has been written down."""


class _Call(NamedTuple):
    op: Any
    arguments: Any
    results: list[_Slot]


class _Mark(NamedTuple):
    """The payload of a tensor that depends on the argument."""

    slot: _Slot
    calls: list[_Call]
    # Each other operand, by its id, with its slot.
    captured: dict[int, tuple[_Slot, Tensor]]


class Tape(NamedTuple):
    """The ops between a function's argument and its result, on the path that one call took."""

    calls: list[_Call]
    inputs: list[_Slot]
    output: _Slot

    def __call__(self, x: Tensor, captured: Sequence[Tensor]) -> Tensor:
        values = dict(zip(self.inputs, (x, *captured), strict=True))
        for op, arguments, results in self.calls:
            operands: Iterable[Tensor] = map(values.__getitem__, leaves_of(_Slot, arguments))
            if "batch_norm" in name_of(op):  # The running statistics have had their update.
                operands = map(torch.clone, operands)
            args, kwargs = replaced(_Slot, arguments, operands)
            values.update(zip(results, leaves_of(Tensor, op(*args, **kwargs)), strict=True))
        return values[self.output]


def record(fn: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tape | None, list[Tensor]]:
    """Return `fn(x)`, its tape, and the tensors that the tape needs besides `x`.

    Those are computed as they always are, so the layers below know their derivatives.
    There is no tape if the result does not depend on `x`.
    """
    start = _Mark(_Slot(), [], {})
    y = _TAPING(fn)(Paired(x, start))
    if not isinstance(y, Paired):
        return y, None, []
    captured = start.captured.values()
    tape = Tape(start.calls, [start.slot, *(slot for slot, _ in captured)], y.payload.slot)
    return y.value, tape, [tensor for _, tensor in captured]


@_TAPING.fallback
def _write_down(op: Any, *args: Any, **kwargs: Any) -> Any:
    mark: _Mark = leaves_of(Paired, (args, kwargs))[0].payload
    given, options = values_of((args, kwargs))
    results = op(*given, **options)
    tensors = leaves_of(Tensor, results)
    if not any(map(has_derivatives, tensors)):
        return results

    def slot_of(x: Paired | Tensor) -> _Slot:
        known = (
            x.payload if isinstance(x, Paired) else mark.captured.setdefault(id(x), (_Slot(), x))
        )
        slot: _Slot = known[0]
        return slot

    operands = map(slot_of, leaves_of(Paired | Tensor, (args, kwargs)))
    slots = [_Slot() for _ in tensors]
    mark.calls.append(_Call(op, replaced(Paired | Tensor, (args, kwargs), operands), slots))
    pairs = zip(tensors, slots, strict=True)
    marked = (Paired(y, mark._replace(slot=slot)) if has_derivatives(y) else y for y, slot in pairs)
    return replaced(Tensor, results, marked)
