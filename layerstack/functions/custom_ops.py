"""Ops from `torch.library` whose derivative is written in Python: they are run as Functions.

Left to its own autograd kernel, such an op would drop tangents, and its writes would go unrecorded.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from torch.autograd import Function

from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op
from layerstack.errors import UnsupportedError
from layerstack.functions.protocol import listed, process_call
from layerstack.functions.user_call import UserCall
from layerstack.interpreters.autodiff.tracked import TrackedTensor
from layerstack.private import registered_autograd

# For each value, its length if it is a list of tensors, or else None.
Lengths = list[int | None]


def _flat(values: Args) -> tuple[list[Any], Lengths]:
    lengths = [
        len(x) if isinstance(x, list | tuple) and any(isinstance(t, Tensor) for t in x) else None
        for x in values
    ]
    return _spread(values, lengths), lengths


def _spread(values: Args, lengths: Lengths) -> list[Any]:
    pairs = zip(values, lengths, strict=False)
    return [leaf for x, n in pairs for leaf in ([x] if n is None else x or [None] * n)]


def _nested(leaves: Args, lengths: Lengths) -> tuple[Any, ...]:
    each = iter(leaves)
    return tuple(next(each) if n is None else [next(each) for _ in range(n)] for n in lengths)


class OpFunction:
    """One call of an op, with the methods of a Function. Lists of tensors are spread out."""

    vjp, jvp, vmap = map(staticmethod, (Function.vjp, Function.jvp, Function.vmap))

    def __init__(
        self, op: Op, registered: Any, inputs: Lengths, keywords: Kwargs, written: Args
    ) -> None:
        self.op, self.inputs, self.keywords, self.written = op, inputs, keywords, written
        self.outputs: Lengths = []
        self.formula, self.setup_context = registered
        # Wrapping lets a `once_differentiable` on the formula be seen.
        self.backward = functools.wraps(self.formula)(functools.partial(self._backward))

    def forward(self, ctx: Any, *leaves: Any) -> Any:
        args, op = _nested(leaves, self.inputs), self.op
        result = op.overload(*args, **self.keywords)
        if self.setup_context is not None:
            extra = {"keyword_only_inputs": self.keywords} if op.parameters[op.positional :] else {}
            self.setup_context(ctx=ctx, inputs=args, output=result, **extra)
        outputs, self.outputs = _flat(result if op.returns > 1 else [result][: op.returns])
        dirty = [leaves[i] for i in self.written]
        ctx.mark_dirty(*dirty)
        return *outputs, *(x for x in dirty if not any(x is y for y in outputs))

    def _backward(self, ctx: Any, *cotangents: Any) -> Any:
        if self.formula is None:
            raise UnsupportedError(
                f"{self.op} cannot be differentiated.",
                "No autograd formula was registered for it.",
                "Give it one with register_autograd. That needs an op that writes no argument.",
            )
        ctx.needs_input_grad = _nested(ctx.needs_input_grad, self.inputs)
        grads = listed(self.formula(ctx, *_nested(cotangents, self.outputs)))
        # Arguments that were left at their defaults may have been left out.
        return tuple(_spread([*grads, *[None] * len(self.inputs)], self.inputs))


def run_as_function(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    registered = None if op.out_parameters else registered_autograd(op.overload)
    if registered is None:
        return NotImplemented
    positional, keywords = op.unbind(op.bind(args, kwargs))
    leaves, lengths = _flat(positional)
    # What is written into a tensor from outside, such as statistics, has no derivative anyway.
    targets = {
        id(x) for x in op.written(args, kwargs) if isinstance(x, TrackedTensor) and not x.captured
    }
    written = [i for i, x in enumerate(leaves) if id(x) in targets]
    function = OpFunction(op, registered, lengths, keywords, written)
    outcome = under(layer, process_call, UserCall(function, str(op), None, {}), leaves)
    results = _nested(outcome.outputs, function.outputs)
    return results if op.returns > 1 else next(iter(results), None)
