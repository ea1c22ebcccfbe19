"""A layer with no tensors of its own, which shows an observer what a Function's method does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from layerstack.core.interpreter import CustomInterpreterMeta, Interpreter, Traits
from layerstack.core.mode_stack import with_function_mode
from layerstack.core.ops import Args, Kwargs, Op
from layerstack.core.stack import run_on, seat
from layerstack.core.user_patches import unpatched
from layerstack.functions.protocol import FunctionCall, process_call

T = TypeVar("T")
# The calls that start a backward pass.
_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class Observer(TorchFunctionMode):
    """Hears of each way in which code can compute with a tensor. This class ignores them all."""

    def step(self, layer: Interpreter, op: Op | None, operands: Any, run: Callable[[Any], T]) -> T:
        """Return `run(operands)`, where those of an op are `(args, kwargs)`.

        `op` is None for another Function or for control flow, whose own ops are not shown.
        """
        return run(operands)

    def before_pass(self, outputs: Any, creates_graph: bool) -> None:
        """Hear of a backward pass, whose ops may run beneath the observer."""

    def before_read(self, tensor: Tensor) -> None:
        """Hear that Python reads a tensor's memory."""

    def before_assignment(self, tensor: Tensor, data: Tensor) -> None:
        """Hear of `tensor.data = data`, which is not an op."""

    def observe(self, fn: Callable[[], T]) -> T:
        layer = Interpreter.custom(
            CustomInterpreterMeta("Function"),
            process=self._process,
            process_call=self._process_call,
            process_construct=self._process_construct,
            before_read=self.before_read,
            traits=Traits(follows_ops=True, needs_calls=True),
            new_state=lambda: self,
        )
        return seat(layer, lambda _: with_function_mode(self, fn))

    def _process(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        below = layer.below
        return self.step(layer, op, (args, kwargs), lambda x: below.handlers.process(below, op, *x))

    def _process_call(self, layer: Interpreter, call: FunctionCall, inputs: Args) -> Any:
        return self.step(
            layer, None, inputs, lambda x: run_on(layer.below, lambda: process_call(call, x))
        )

    def _process_construct(self, layer: Interpreter, construct: Any, operands: Args) -> Any:
        return self.step(
            layer, None, operands, lambda x: run_on(layer.below, lambda: construct(*x))
        )

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        func = unpatched(func)
        if func in _PASSES:
            self.before_pass(args[0], bool(kwargs and kwargs.get("create_graph")))
        return func(*args, **(kwargs or {}))


def observer_of(layer: Interpreter) -> Observer | None:
    return layer.token.state if isinstance(layer.token.state, Observer) else None
