"""Errors that pass through a Vmap layer, and those of them that the mapped function catches.

An op that fails for one lane raises for all, and so sends all of them into the handler. That is
what a loop does only if every lane fails. So if the function returns, the op is tried on each lane.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from layerstack.core.interpreter import Interpreter
from layerstack.core.ops import Args, Kwargs, Op, map_leaves, op_of
from layerstack.core.stack import run_on
from layerstack.core.wrapper import watch_writes
from layerstack.errors import (
    DivergenceError,
    RandomnessError,
    Refusal,
    SharedWriteError,
    was_caught_outside,
)
from layerstack.interpreters.vmap.state import meta_of, operands_of, vmap_state
from layerstack.rules.batched import Batched, agreed

aten = torch.ops.aten
# The ops that merge a check over the lanes, each with the result on which torch raises.
CHECKS = {op_of(aten._is_all_true.default): False, op_of(aten._is_any_true.default): True}


def _may_depend_on_values(error: Exception | None) -> bool:
    """Checkpointing stops a recomputation with an exception, which is no failure."""
    is_signal = type(error).__module__ == "torch.utils.checkpoint"
    return not is_signal and not isinstance(error, Refusal | torch.OutOfMemoryError)


class Failure(NamedTuple):
    """A call that failed on the batch. One of `CHECKS` has no `error`."""

    error: Exception | None
    op: Op
    operands: Args
    options: Kwargs
    # Lists the operands that have been written since.
    written: Callable[[], list[Tensor]]

    def check(self, size: int) -> None:
        """From user code on the layer below, raise unless each lane fails by itself."""
        who = f"the handler of an error from {self.op}"
        if self.written():
            raise DivergenceError(
                f"vmap cannot run {who}.",
                "Its operands were written since, so there is no telling which examples failed.",
                "Test the values before the call, or have the handler write a clone.",
            )
        failed = [self._fails_in(lane) for lane in range(size)]
        all_fail = not size or agreed(who, torch.tensor(failed), "to know whether the op fails")
        # If none does, the fault lies with the batching, and no handler is meant for it.
        if not all_fail and self.error is not None and was_caught_outside(self.error):
            raise self.error

    def _fails_in(self, lane: int) -> bool:
        def operand(x: Batched | Tensor) -> Tensor:
            value = x.lane(lane) if isinstance(x, Batched) else x
            return value.detach().clone() if self.op.writes else value.detach()

        args, kwargs = map_leaves((Batched, Tensor), operand, (self.operands, self.options))
        try:
            result = self.op.overload(*args, **kwargs)
        except Exception:
            return True
        return self.op in CHECKS and bool(result) is CHECKS[self.op]


def note_error(
    layer: Interpreter, error: Exception | None, op: Op, args: Args, kwargs: Kwargs
) -> None:
    """Note that an op has raised, or with no `error`, that torch will raise after this check."""
    if isinstance(error, DivergenceError):
        claim(layer, error)
    elif isinstance(error, SharedWriteError | RandomnessError):
        error.refused_by = error.refused_by or layer.token
    elif not op.is_view and _may_depend_on_values(error):
        failures = vmap_state(layer).failures
        # A composite op fails because one of its parts did, which has been noted.
        if error is None or not failures or failures[-1].error is not error:
            operands, options, batched = operands_of(layer, op, args, kwargs)
            if batched:
                values = map_leaves(Batched, lambda x: x.value, (operands, options))
                failures.append(Failure(error, op, operands, options, watch_writes(values)))


def check_handled_errors(layer: Interpreter) -> None:
    """As the function returns, check that each error that it caught arose in every lane."""
    try:
        for failure in vmap_state(layer).failures:
            run_on(layer.below, functools.partial(failure.check, meta_of(layer).batch_size))
    except DivergenceError as error:
        claim(layer, error)
        raise


def claim(layer: Interpreter, error: DivergenceError) -> None:
    """If it was this layer's lanes that disagreed, let its vmap split them."""
    outcomes, error.outcomes = error.outcomes, None
    error.refused_by = error.refused_by or layer.token
    if outcomes is not None and (rerun := vmap_state(layer).rerun):
        run_on(layer.below, rerun.check_loans)
        rerun.split(outcomes, error)
