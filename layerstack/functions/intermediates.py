"""The derivatives of what `forward` computed and left on its ctx.

NOTE [Intermediates]
Autograd takes such a value for a constant, which makes a second derivative wrong. Before a rule is
differentiated, its intermediates therefore pass through a call that returns them as they are. Only
when the derivative of that call is needed does `forward` run again, with its ops recorded. A mask
then turns out to have no derivative, and a slope gets its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, is_differentiable, map_tensors, op_of, tensors_in
from layerstack.core.shape_dtype import ShapeDtype
from layerstack.core.stack import current_stack
from layerstack.core.wrapper import owns
from layerstack.errors import UnsupportedError
from layerstack.functions.cuts import UncutRun
from layerstack.functions.opaque import holds_everywhere
from layerstack.functions.protocol import CallResult, Direction, FunctionCall, process_call
from layerstack.interpreters.autodiff.recording import Recording

# Given the inputs, runs the user's code again. It returns the intermediates, and a list of the
# values on the ctx that have no position among the call tensors.
Repeat = Callable[[Args], tuple[list[Any], list[Any]]]
_FILL = op_of(torch.ops.aten.fill_.Scalar)
_DIFFERS = "It cannot be computed again: forward draws random numbers, or what it read has changed."


@dataclass(frozen=True)
class Intermediates(FunctionCall):
    """Takes the inputs of a call and then its intermediates. Returns those, and the number 1.

    Multiplying by that number makes a second derivative ask for this call's, and so raise if a
    value with no position depends on the inputs.
    """

    name: str
    # The ways to compute the intermediates again, cheapest first.
    repeats: Sequence[Repeat]
    input_count: int
    # Whether `forward` wrote an input, whose first value is then gone.
    has_written: bool
    # Set in the copy that serves as the `Rules` of one run.
    needs: tuple[bool, ...] = ()

    def attached(self, inputs: Args, values: Args) -> tuple[list[Any], Tensor]:
        *outputs, one = process_call(self, [*inputs, *values]).outputs
        return outputs, one

    def forward(self, inputs: Args, needs: Sequence[bool]) -> CallResult:
        like = next(x for x in inputs if is_differentiable(x))
        outputs = [*(x.detach() for x in inputs[self.input_count :]), like.new_ones(())]
        held, varying = frozenset(range(len(inputs))), frozenset(range(len(outputs)))
        rules = replace(self, needs=tuple(needs))
        return CallResult(outputs, rules, held=held, differentiable=varying)

    def run(self, direction: Direction, tensors: Args, seeds: Args) -> list[Any]:
        count, is_forward = self.input_count, direction == "jvp"
        inputs, values = tensors[:count], tensors[count : len(self.needs)]
        varies = [x is not None for x in seeds[:count]] if is_forward else self.needs[:count]
        if not any(varies):
            return [None] * (len(values) + 1 if is_forward else len(self.needs))
        again = Recording(lambda xs: self._again(xs, values), inputs, varies)
        if is_forward:
            return [*again.linearized()(seeds[:count]), None]
        return [*again.pull_back(seeds, False, torch.is_grad_enabled()), *[None] * len(values)]

    def fingerprint(self) -> Hashable:
        return id(self.repeats), self.needs

    def _again(self, inputs: Args, values: Args) -> list[Tensor | None]:
        """Return the intermediates as functions of the inputs, or None for those that are not."""
        for repeat in self.repeats:
            if not isinstance(found := self._try(repeat, inputs, values), str):
                return found
        raise UnsupportedError(
            f"{self.name} cannot be differentiated again, which is needed to differentiate twice.",
            f"Its derivative uses a value that forward left on the ctx. {found}",
            "Save only inputs and outputs, and compute the value from them in backward.",
        )

    def _try(self, repeat: Repeat, inputs: Args, values: Args) -> list[Tensor | None] | str:
        """Like `_again`, in one way. If that fails, return the reason."""

        def rule(inputs: Args, _: Args) -> list[Any]:
            results, loose = repeat(map_tensors(torch.clone, list(inputs)))
            for number in loose:
                if isinstance(number, float | complex):
                    torch.full((), number)  # As an op, so that `loses_numbers` sees it.
            return [*results, *tensors_in(loose)]

        run = _Undrawn(self.name, rule, spares=True)
        rerun = run.results(inputs, (), grad_mode=False)
        if rerun is None or run.loses_numbers(inputs, ()):
            return "NumPy, a kernel, .item() or a branch in forward hides how that varies."
        results, loose = rerun[: len(values)], rerun[len(values) :]
        with private.no_torch_function():
            if any(owns(current_stack()[-1], x) and x.requires_grad for x in loose):
                return "It is kept in a container, an object or a graph of its own."
            pairs = zip(results, values, strict=True)
            if any(y is None or ShapeDtype.of(y) != ShapeDtype.of(old) for y, old in pairs):
                return _DIFFERS
            found = [y if y.requires_grad else None for y in results]
        pairs = zip(found, values, strict=True)
        same = all(y is None or (not self.has_written and _is_close(y, old)) for y, old in pairs)
        return found if same else _DIFFERS


def _is_close(new: Tensor, old: Tensor) -> bool:
    if not old.numel() or private.is_faking() or private.is_making_fx():
        return True
    tolerance = math.sqrt(torch.finfo(old.dtype).eps)
    new, old = new.detach(), old.detach()
    bound = tolerance * old.abs().nan_to_num(0.0, 0.0).max()
    return holds_everywhere(((new - old).abs() <= bound) | (new == old) | old.isnan())


class _Undrawn(UncutRun):
    """A run that leaves the generators alone. What it would have drawn is all ones."""

    def process(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if op.is_composite or not op.draws(args, kwargs):
            return super().process(layer, op, args, kwargs)
        operands = list(tensors_in((args, kwargs)))
        if op.writes:
            return super().process(layer, _FILL, (args[0], 1), {})
        device = kwargs.get("device") or (operands[0].device if operands else None)
        metas, options = map_tensors(_on_meta, (args, {**kwargs}))
        options |= {"device": "meta"} if "device" in op.parameters else {}
        # The result of `normal` or dropout varies with an operand. A NaN gets that refused.
        passes_on = not op.name.endswith("_like") and op.name not in ("bernoulli", "poisson")
        sources = [x for x in operands if passes_on and is_differentiable(x)]

        def ones(like: Tensor) -> Tensor:
            result = torch.ones(like.shape, dtype=like.dtype, device=device)
            if sources and is_differentiable(like):
                return result * sum(x.sum() for x in sources) * math.nan
            return result

        return under(layer, map_tensors, ones, op.overload(*metas, **options))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
