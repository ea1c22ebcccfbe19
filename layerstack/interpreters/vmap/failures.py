"""Errors that a mapped function catches.

An op that fails for one lane raises for all, and so sends all of them into the handler. That is
what a loop does only if every lane fails. So if the function returns, the op is tried on each lane.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.ops import Args, Kwargs, Op, leaves_in, map_leaves, op_of
from layerstack.core.wrapper import innermost
from layerstack.errors import DivergenceError, Refusal, was_caught_outside
from layerstack.rules.batched import Batched, agreed

aten = torch.ops.aten
# The ops that merge a check over the lanes, each with the result on which torch raises.
CHECKS = {op_of(aten._is_all_true.default): False, op_of(aten._is_any_true.default): True}


def may_depend_on_values(error: Exception | None) -> bool:
    """Checkpointing stops a recomputation with an exception, which is no failure."""
    is_signal = type(error).__module__ == "torch.utils.checkpoint"
    return not is_signal and not isinstance(error, Refusal | torch.OutOfMemoryError)


class Failure(NamedTuple):
    """A call that failed on the batch. One of `CHECKS` has no `error`."""

    error: Exception | None
    op: Op
    operands: Args
    options: Kwargs
    versions: list[int]

    @staticmethod
    def of(error: Exception | None, op: Op, operands: Args, options: Kwargs) -> Failure:
        return Failure(error, op, operands, options, _versions((operands, options)))

    def check(self, size: int) -> None:
        """From user code on the layer below, raise unless each lane fails by itself."""
        who = f"the handler of an error from {self.op}"
        if _versions((self.operands, self.options)) != self.versions:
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
            value = x.value.select(x.dim, lane) if isinstance(x, Batched) else x
            return value.detach().clone() if self.op.writes else value.detach()

        args, kwargs = map_leaves((Batched, Tensor), operand, (self.operands, self.options))
        try:
            result = self.op.overload(*args, **kwargs)
        except Exception:
            return True
        return self.op in CHECKS and bool(result) is CHECKS[self.op]


def _value(x: Batched) -> Tensor:
    return x.value


def _versions(operands: Any) -> list[int]:
    with private.no_torch_function():
        tensors = leaves_in(Tensor, map_leaves(Batched, _value, operands))
        return [private.version_of(innermost(t)) for t in tensors]
