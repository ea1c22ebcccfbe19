"""Whether a backward is linear in its cotangents: proved from its ops, or else put to the test."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.frames import is_known_module, with_tracer
from layerstack.core.interpreter import CustomInterpreterMeta, Interpreter
from layerstack.core.ops import Args, Kwargs, Op, is_differentiable, leaves_in, tensors_in
from layerstack.core.requests import note_unrepeatable
from layerstack.core.shape_dtype import widened
from layerstack.core.stack import seat, with_grad_modes
from layerstack.core.wrapper import innermost, owns
from layerstack.functions.opaque import holds_everywhere
from layerstack.interpreters.autodiff.forward_ops import NUMBERS
from layerstack.interpreters.vmap.divergence import Unwind
from layerstack.rules.op_algebra import linear_groups

Backward = Callable[[Args], list[Any]]

_ZEROS = ("zeros", "zeros_like", "new_zeros")


class Proof:
    """Follows the ops of a backward under a layer in which only the cotangents require grad."""

    def __init__(self) -> None:
        self._holds = True
        # The memory that holds zeros wherever no cotangent has reached, and a tensor of each.
        self._zeros: dict[int, Tensor] = {}

    def note(
        self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs, run: Callable[[], Any]
    ) -> Any:
        """Call `run`, which computes the op."""
        varying = [x for x in tensors_in((args, kwargs)) if _varies(layer, x)]
        is_computed = bool(varying) and not (op.is_view or op.takes_only_shape)
        if is_computed:
            self._holds = self._holds and self._is_linear(op, args, varying)
        elif op.writes:
            # A constant in known zeros ends the proof, since they would still count as zeros.
            for target in op.written(args, kwargs):
                self._holds = self._holds and not self._is_zero(target)
        result = run()
        # An integer or bool result is not linear in the cotangents.
        if is_computed and not all(map(is_differentiable, tensors_in(result))):
            self._holds = False
        if op.name in _ZEROS and result.layout is torch.strided:
            self._zeros[_memory(result)] = result
        return result

    def give_up(self) -> None:
        self._holds = False

    def covers(self, layer: Interpreter, results: Args) -> bool:
        with private.no_torch_function():
            tensors = tensors_in(results)
            return self._holds and all(_varies(layer, y) or self._is_zero(y) for y in tensors)

    def _is_linear(self, op: Op, args: Args, varying: Args) -> bool:
        """Tell whether the cotangents enter by one group of arguments, with no constant added."""
        ids = set(map(id, varying))

        def is_term(x: Any) -> bool:
            return (id(x) in ids or self._is_zero(x)) if isinstance(x, Tensor) else x == 0

        for group in linear_groups(op):
            given = [arg for i, arg in enumerate(args) if i in group]
            terms = list(leaves_in((Tensor, *NUMBERS), given))
            if sum(id(x) in ids for x in terms) == len(varying) and all(map(is_term, terms)):
                return not op.writes or is_term(args[0])
        return False

    def _is_zero(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and _memory(tensor) in self._zeros


def _varies(layer: Interpreter, tensor: Tensor) -> bool:
    return owns(layer, tensor) and tensor.requires_grad


def _memory(tensor: Tensor) -> int:
    return private.storage_id(innermost(tensor))


def generic(likes: Args, number: int) -> list[Any]:
    """Return cotangents with no pattern and a norm near 1. Each `number` gives others."""

    def values(like: Any, place: int) -> Tensor:
        count = math.prod(like.shape)
        real = like.dtype.to_real() if like.dtype.itemsize > 2 else torch.float32
        steps = torch.arange(count, dtype=real, device=like.device)
        angles = (steps * (1.2345 + 0.7 * number) + 0.9 * place).sin() * 43.7 + 0.6 + 0.5 * number
        waves = (
            torch.polar(torch.ones_like(angles), angles) if like.dtype.is_complex else angles.sin()
        )
        scaled: Tensor = waves / torch.sym_max(count, 1) ** 0.5
        return scaled.to(like.dtype).view(like.shape)

    return [None if like is None else values(like, i) for i, like in enumerate(likes)]


class Trial:
    """Runs a backward on three cotangents that add up to zero, and on huge and tiny ones."""

    def __init__(self, backward: Backward, likes: Args) -> None:
        self._backward, self._likes = backward, likes
        # The dtypes that it computes in.
        self._formats = {torch.finfo(x.dtype).dtype: torch.finfo(x.dtype) for x in likes if x}
        self.cotangents = generic(likes, 1)
        self._ops, self._is_limited = 0, False
        self.grads, self._lines = self._run(self.cotangents)
        # A staged loop runs no line of the user's, so its ops are counted too.
        self._max_ops = 8 * self._ops + 1000
        self.eps = max(each.eps for each in self._formats.values())

    def fault(self) -> str | None:
        """Say in what way the backward is not linear, if it is not."""
        others = generic(self._likes, 2)
        opposite = [
            None if a is None else -a - b for a, b in zip(self.cotangents, others, strict=True)
        ]
        (second, lines), (third, more_lines) = self._run(others), self._run(opposite)
        # A solver that stops when it is close enough is linear only up to its tolerance.
        is_steady = lines == more_lines == self._lines
        tolerance = max(1e-3 if is_steady else 3e-2, 8 * self.eps)
        noise = min(100 * self.eps, 1e-3)  # All that is left where the true result is zero.
        if not self._cancel([self.grads, second, third], tolerance, noise):
            return "Its result for a sum of gradients is not the sum of its results."
        top = min(each.max for each in self._formats.values())
        # In float16 the largest may overflow, which shows nothing.
        for power in (40, -30) if top > 2**100 else (12, 9, -5):
            scale, word = 2.0**power, "large" if power > 0 else "small"
            try:
                grads, lines = self._run(_times(self.cotangents, scale), 8 * self._lines + 1000)
            except (Unwind, Exception) as error:  # An overflow, or a solver that gives up.
                if isinstance(error, Unwind) and error.target is not self:
                    raise
                continue
            # On a tiny cotangent a solver stops early, with a rough result of the same size.
            is_rough = scale < 1 and lines != self._lines
            bounds = (10.0, 10.0) if is_rough else (2 * tolerance, 0.0)
            if not self._cancel([self.grads, _times(grads, -1 / scale)], *bounds, measured=1):
                return f"It treats {word} gradients differently from others."
        return None

    def _cancel(
        self, results: list[Args], tolerance: float, slack: float, measured: int = 3
    ) -> bool:
        """Tell whether results add up to zero wherever they are finite.

        The tolerance is relative to the first `measured` of them.
        """
        for column in zip(*results, strict=True):
            terms = [widened(y.to_dense()) for y in column if y is not None]
            if terms:
                total = sum(terms[1:], terms[0])
                is_finite = total.isfinite()
                error, *sizes = (y.where(is_finite, 0).abs().norm() for y in (total, *terms))
                if not holds_everywhere(error <= tolerance * sum(sizes[:measured]) + slack):
                    return False
        return True

    def _run(self, cotangents: Args, limit: float = math.inf) -> tuple[list[Any], int]:
        """Return the results, and how many lines of the user's code it took to get them."""
        lines, collects = 0, gc.isenabled()
        self._ops, self._is_limited = 0, limit < math.inf

        def count(frame: FrameType, event: str, value: Any) -> Any:
            nonlocal lines
            if is_known_module(frame.f_globals.get("__name__", "")):
                return None
            lines += 1
            if lines > limit:  # A solver may never reach its tolerance on a huge cotangent.
                raise Unwind(self)
            return count

        def counted(layer: Interpreter) -> list[Any]:
            try:
                gc.disable()  # The lines of its callbacks would pass for a solver's extra steps.
                return with_tracer(count, lambda: self._backward(cotangents))
            finally:
                if collects:
                    gc.enable()

        layer = Interpreter.custom(CustomInterpreterMeta("the test"), process=self._process)
        return with_grad_modes(False, False, lambda: seat(layer, counted)), lines

    def _process(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        self._ops += 1
        if self._is_limited and self._ops > self._max_ops:
            raise Unwind(self)
        results = layer.below.handlers.process(layer.below, op, args, kwargs)
        if self._is_limited and not isinstance(results, Tensor | tuple | list):
            # A replay counts no lines, so nothing would stop such a loop there.
            note_unrepeatable("a backward that reads values is tested for linearity")
        for result in filter(is_differentiable, tensors_in(results)):
            self._formats[torch.finfo(result.dtype).dtype] = torch.finfo(result.dtype)
        return results


def _times(leaves: Args, scale: float) -> list[Any]:
    return [None if x is None else x * scale for x in leaves]
