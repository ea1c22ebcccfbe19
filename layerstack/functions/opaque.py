"""User code that leaves PyTorch, for NumPy or a kernel of its own.

NOTE [Opaque code]
Nothing declares it, so the code is simply tried, and stopped when it asks for the memory of a
tensor that it cannot have. A vmap then runs a `forward` once for each lane. A `backward` or `jvp`
is *sealed*: made a call of its own, which gets plain tensors like any other, and has no derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from layerstack.core.interpreter import Token
from layerstack.core.ops import Args, is_differentiable
from layerstack.core.stack import current_stack, run_on, top
from layerstack.core.wrapper import Wrapper, watch_writes
from layerstack.errors import DivergenceError, UnsupportedError
from layerstack.functions.protocol import CallResult, Direction, FunctionCall, process_call
from layerstack.interpreters.ties import settle_loans
from layerstack.interpreters.vmap.batched_tensor import BatchedTensor
from layerstack.interpreters.vmap.divergence import Unwind
from layerstack.private import TorchMessage

T = TypeVar("T")
Rule = Callable[[Args, Args], list[Any]]
LEAVES_TORCH = "It reads its tensors outside PyTorch, or its examples take different paths."


def attempt(
    name: str,
    fn: Callable[[], T],
    operands: Args,
    token: Token | None,
    hidden: Callable[[Any], bool],
) -> T | None:
    """Return `fn()`, or None if it reads a `hidden` tensor, or one that the lanes disagree on."""
    layer = top()
    assert layer is not None
    handlers = layer.handlers

    def before_read(tensor: Tensor) -> None:
        if hidden(tensor):
            raise Unwind(token)
        if handlers.before_read is not None:
            handlers.before_read(tensor)

    watching = layer.with_handlers(before_read=before_read)
    written = watch_writes(operands)
    try:
        result = run_on(watching, fn)
        settle_loans(watching)  # Now, since only `watching` knows what it has lent.
        return result
    except Unwind as signal:
        if signal.target is not token:
            raise
    except RuntimeError as error:
        if not isinstance(error, DivergenceError) and not TorchMessage.NO_POINTER.is_in(error):
            raise
    if written():
        raise UnsupportedError(
            f"{name} cannot be run again on plain tensors.",
            f"{LEAVES_TORCH} By then it had written one of them, which a second run would repeat.",
            "Make the write after the read, or write a clone.",
        )
    return None


def holds_everywhere(condition: Tensor) -> bool:
    """Tell whether all elements are true, in all the lanes of every vmap."""
    return bool(torch.ops.aten._is_all_true.default(condition))


def run_or_seal(name: str, rule: Rule, tensors: Args, seeds: Args) -> list[Any]:
    """Run a derivative rule where the layers see its ops, or else on plain tensors."""
    if top() is None:
        return rule(tensors, seeds)
    results = attempt(name, lambda: rule(tensors, seeds), (tensors, seeds), None, is_transformed)
    return sealed(name, LEAVES_TORCH, rule, tensors, seeds) if results is None else results


def is_transformed(tensor: Tensor) -> bool:
    """Whether the memory alone would leave out a derivative, or other lanes."""
    while isinstance(tensor, Wrapper):
        if isinstance(tensor, BatchedTensor) or is_differentiable(tensor):
            return True
        tensor = tensor.value
    # A trace could not follow the memory, but it can repeat a call.
    is_traced = any(layer.traits.traces for layer in current_stack()[:1])
    return is_traced and is_differentiable(tensor)


def sealed(name: str, reason: str, rule: Rule, tensors: Args, seeds: Args) -> list[Any]:
    """Run a derivative rule as a call. `reason` says why that has no derivative."""
    return process_call(Sealed(name, reason, rule, len(tensors)), [*tensors, *seeds]).outputs


@dataclass(frozen=True)
class Sealed(FunctionCall):
    """A rule as a call. It is its own `Rules`, which refuse."""

    name: str
    reason: str
    rule: Rule
    tensor_count: int

    def forward(self, inputs: Args, needs: Sequence[bool]) -> CallResult:
        outputs = self.rule(inputs[: self.tensor_count], inputs[self.tensor_count :])
        varying = frozenset(i for i, y in enumerate(outputs) if is_differentiable(y))
        return CallResult(outputs, self, differentiable=varying)

    def run(self, direction: Direction, tensors: Args, seeds: Args) -> list[Any]:
        raise UnsupportedError(
            f"{self.name} cannot be differentiated, which is needed to differentiate twice.",
            self.reason,
            "Write it with differentiable torch ops, or as another Function with its own backward.",
        )

    def fingerprint(self) -> Hashable:
        return self.name, self.reason
