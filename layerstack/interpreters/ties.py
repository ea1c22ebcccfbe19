"""Copies that stand for aliases, kept equal to their sources.

NOTE [Ties]
Some aliases cannot be views: a position that differs between lanes, the memory that `resize_` has
left behind, a NumPy array of all lanes. Each is a copy, *tied* to its source. From its first tie
on, a layer watches writes, and repeats one to either end on the other. These are ordinary ops, so
every layer sees them and derivatives come out as for a real view.

A copy that Python holds as raw memory is a *loan*. No op tells of a write to it, so it is compared
with its last known values before each use of its source.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.aliases import AliasTable, annotate, notes_of
from layerstack.core.interpreter import Handlers, Interpreter, OpHandler
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, op_of, tensors_in
from layerstack.core.reshaping import reshape_in_place
from layerstack.core.sameness import have_same_values
from layerstack.core.stack import current_stack, run_on
from layerstack.core.wrapper import data_of, innermost, memory_of, room_of
from layerstack.errors import UnsupportedError

aten = torch.ops.aten


class Tie(NamedTuple):
    """A copy stands for the view `source[indices]`, while it or a view of it is held."""

    source: Tensor
    # None if the view is all of `source`, in any shape.
    indices: Sequence[Tensor] | None = None
    # Marks the indices that stand for nothing. See NOTE [Ragged tensors].
    padding: Tensor | None = None

    def read(self, like: Tensor | None = None) -> Tensor:
        if self.indices is None:
            return self.source if like is None else self.source.reshape(like.shape)
        values: Tensor = aten.index.Tensor(self.source, self.indices)
        if self.padding is None:
            return values
        return values.masked_fill(
            self.padding[(..., *[None] * (values.ndim - self.indices[0].ndim))], 0
        )

    def write(self, copy: Tensor) -> None:
        if self.indices is None:
            self.source.copy_(copy.reshape(self.source.shape))
        elif self.padding is None:
            aten.index_put_.default(self.source, self.indices, copy)
        else:  # The padding goes to a spare row.
            first, *rest = self.indices
            longer = torch.cat([self.source, self.source[:1]])
            self.source.copy_(
                longer.index_put((first.masked_fill(self.padding, -1), *rest), copy)[:-1]
            )


class Loan(NamedTuple):
    """Python has the memory of `copy`. That and `known` are tensors of the layer below."""

    source: Tensor
    copy: Tensor
    known: Tensor

    def is_returned(self) -> bool:
        with private.no_torch_function():
            return private.is_only_owner(innermost(self.copy))


class Ties:
    """A layer's tied copies, and the handlers that keep them up to date. See NOTE [Ties]."""

    def __init__(self, handlers: Handlers) -> None:
        self._process = handlers.process
        self._unwrap = handlers.unwrap_for_read or handlers.unwrap
        self._ties = AliasTable[Tie]()
        self._loans: list[Loan] = []
        self._is_busy = False
        # The tensor from which Python took each storage, if that is not the tensor's own memory.
        self.storages = AliasTable[Tensor]()

    def tie(self, copy: Tensor, tie: Tie) -> None:
        self._ties.note(copy, tie)

    def lend(self, layer: Interpreter, source: Tensor, value: Tensor) -> Tensor:
        """From user code, make a copy of `value`, whose memory is to act as that of `source`."""
        self.settle(layer, ())
        copy, known = run_on(layer.below, lambda: [value.detach().clone() for _ in range(2)])
        self._loans.append(Loan(self._while_busy(lambda: data_of(source)), copy, known))
        return run_on(layer.below, copy.detach)

    def settle(self, layer: Interpreter, used: Iterable[Tensor] | None = None) -> None:
        """Take in what Python wrote to returned loans, and to those of `used` or else of all."""
        if self._loans and not self._is_busy:
            self._while_busy(lambda: run_on(layer, lambda: self._settle(layer, used)))

    def unwrap_for_read(self, layer: Interpreter, tensor: Tensor) -> Tensor:
        self.settle(layer, (tensor,))
        return self._unwrap(layer, tensor)

    def process(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if self._is_busy:
            return self._process(layer, op, args, kwargs)
        if self._loans:
            under(layer, self.settle, layer, tensors_in((args, kwargs)))
        results = self._process(layer, op, args, kwargs)
        if op.is_view and not op.is_composite and self._ties:
            copies = (args[0],) if id(args[0]) in self._ties else notes_of(args[0]).tied_copies
            for view in tensors_in(results) if copies else ():
                annotate(view).tied_copies = copies  # A write through the view will need them.
        if op.writes and not op.is_inplace_view and (self._ties or self._loans):
            written = op.written(args, kwargs)
            with private.no_torch_function():
                self._while_busy(lambda: under(layer, self._after_write, layer, written))
        return results

    def _while_busy(self, fn: Callable[[], Any]) -> Any:
        """Run `fn`, whose own writes are not to be repeated."""
        was_busy = self._is_busy
        try:
            self._is_busy = True
            return fn()
        finally:
            self._is_busy = was_busy

    def _after_write(self, layer: Interpreter, written: Sequence[Tensor]) -> None:
        changed = self._spread(written)
        for loan in self._loans:
            if memory_of(loan.source) in changed and not loan.is_returned():
                run_on(layer.below, lambda: self._refresh(layer, loan))  # noqa: B023

    def _spread(self, written: Sequence[Tensor]) -> set[int]:
        """Repeat a write across the ties. Return all the memory that has changed."""
        changed = {memory_of(tensor) for tensor in written}
        others = []
        for copy, tie in reversed(self._ties.pairs()):  # Copies before their sources.
            if memory_of(copy) in changed:
                tie.write(copy)
                changed.add(memory_of(tie.source))
            else:
                others.append((copy, tie))
        for copy, tie in reversed(others):
            if memory_of(tie.source) in changed:
                copy.copy_(tie.read(copy))
                changed.add(memory_of(copy))
        return changed

    def _refresh(self, layer: Interpreter, loan: Loan) -> None:
        loan.known.copy_(loan.copy.copy_(self._unwrap(layer, loan.source)))

    def _settle(self, layer: Interpreter, used: Iterable[Tensor] | None) -> None:
        memories = None if used is None else set(map(memory_of, used))
        for loan in list(self._loans):
            is_returned = loan.is_returned()
            if is_returned or memories is None or memory_of(loan.source) in memories:
                self._take_in(layer, loan)
            if is_returned:
                self._loans = [other for other in self._loans if other is not loan]

    def _take_in(self, layer: Interpreter, loan: Loan) -> None:
        if run_on(layer.below, lambda: have_same_values(loan.copy, loan.known)):
            return
        loan.source.copy_(run_on(layer.below, lambda: loan.known.copy_(loan.copy)))
        changed = self._spread([loan.source])
        for other in self._loans:
            if other is not loan and memory_of(other.source) in changed:
                run_on(layer.below, lambda: self._check_unchanged(layer, other))  # noqa: B023

    def _check_unchanged(self, layer: Interpreter, loan: Loan) -> None:
        if not have_same_values(self._unwrap(layer, loan.source), loan.known):
            raise UnsupportedError(
                f"{layer.name} cannot follow a write to a NumPy array.",
                "A second array showed the same elements of the tensor, and each is a copy here.",
                "Take one array from the tensor, and slice that.",
            )


def ties_of(layer: Interpreter) -> Ties:
    """Return a seated layer's ties. Only a layer that has some pays for watching them."""
    if (ties := layer.handlers.ties) is None:
        ties = Ties(layer.own_handlers)
        layer.change_handlers(ties=ties, process=ties.process, unwrap_for_read=ties.unwrap_for_read)
    return ties


def tensor_behind(storage: object) -> Tensor | None:
    """Return the transform's tensor from which Python took a storage, if there is one."""
    for layer in reversed(current_stack()):
        if (ties := layer.handlers.ties) is not None and id(storage) in ties.storages:
            return ties.storages[id(storage)]
    return None


def settle_loans(layer: Interpreter) -> None:
    """From user code, as the function returns, take in what Python wrote to the loans."""
    if (ties := layer.handlers.ties) is not None:
        ties.settle(layer)


def reshape_keeping_views(
    layer: Interpreter, op: Op, args: Args, kwargs: Kwargs, run: OpHandler
) -> Tensor:
    """Like `reshape_in_place`. If the tensor moves to more memory, its old views follow it."""
    target: Tensor = args[0]
    room = room_of(target) if op.name.startswith("resize") else 0

    def start() -> Tensor:
        flat: Tensor = run(layer, op_of(aten.as_strided.default), (target, [room], [1]), {})
        return flat

    old = start() if room else None
    reshape_in_place(layer, op, args, kwargs, run)
    if old is not None and target.numel() > room:
        annotate(target).tied_copies += (old,)
        ties_of(layer).tie(old, Tie(start()))
    return target
