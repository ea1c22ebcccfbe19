"""Comparing hand-written derivatives with finite differences, one lane at a time.

For a random direction v and a random cotangent u, three numbers must agree: <u, slope along v> by
finite differences, <backward(u), v>, and <u, jvp(v)>.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import is_differentiable, map_tensors, tensors_in
from layerstack.core.stack import current_stack, on_floor, with_grad_modes
from layerstack.core.wrapper import is_recorded
from layerstack.debugging.unwrapping import lane_counts
from layerstack.debugging.watch import in_lane, name_of
from layerstack.errors import ArgumentError, RuleMismatchError
from layerstack.interpreters.vmap.axes import axis_of
from layerstack.interpreters.vmap.queries import read_lanes
from layerstack.interpreters.watch import Step
from layerstack.private import function_of
from layerstack.transforms.forward import jvp

Outputs = Callable[[Tensor], list[Tensor]]


def check_derivatives(step: Step) -> None:
    """From user code at the step's layer, raise if a derivative of its op is wrong in any lane."""
    operands = list(tensors_in((step.args, step.kwargs)))
    if any(x.layout is not torch.strided or x.is_meta for x in operands):
        return
    sizes = lane_counts()
    plain = [read_lanes(x, Tensor.detach) for x in operands]
    required = [is_recorded(x) for x in operands]
    varied = [i for i, x in enumerate(operands) if is_differentiable(x) and x.numel()]

    def check_lanes() -> None:
        for lane in itertools.product(*map(range, sizes)):
            values = _widened(step, [x[lane] for x in plain])
            for i in varied:
                _check_operand(step, lane, values, i, required[i])

    def leaving_no_trace() -> None:
        devices = {x.device for x in plain if x.device.type != "cpu"}
        kind = next((device.type for device in devices), "cpu")
        with torch.random.fork_rng(devices, device_type=kind), torch.inference_mode(False):
            with_grad_modes(True, True, check_lanes)

    # A Function that calls a collective cannot run in one lane alone.
    has_axis = any(axis_of(layer) for layer in current_stack())
    with contextlib.suppress(*[ArgumentError] * has_axis):
        on_floor(leaving_no_trace)


def _call(step: Step, values: list[Tensor]) -> list[Tensor]:
    """Run the op on copies, which it may write."""
    copies = (value.clone() for value in values)
    args, kwargs = map_tensors(lambda _: next(copies), (step.args, step.kwargs))
    call = getattr(step.op, "apply", step.op)
    return [y for y in tensors_in(call(*args, **kwargs)) if is_differentiable(y)]


def _widened(step: Step, values: list[Tensor]) -> list[Tensor]:
    """Work in double precision if the op can: finite differences lose a third of the digits."""
    try:
        wide = [
            x.to(torch.promote_types(x.dtype, torch.float64), copy=True)
            if is_differentiable(x)
            else x.clone()
            for x in values
        ]
        if all(torch.finfo(y.dtype).bits == 64 for y in _call(step, wide)):
            return wide
    except (RuntimeError, TypeError, AssertionError):
        pass
    return [x.clone() for x in values]


def _check_operand(
    step: Step, lane: tuple[int, ...], values: list[Tensor], i: int, is_required: bool
) -> None:
    def outputs(x: Tensor) -> list[Tensor]:
        return _call(step, [*values[:i], x, *values[i + 1 :]])

    generator = torch.Generator().manual_seed(i)

    def random_like(x: Tensor) -> Tensor:
        return torch.randn(x.shape, dtype=x.dtype, device="cpu", generator=generator).to(x.device)

    x = values[i].requires_grad_()
    results = outputs(x)
    # An output that is marked as not differentiable gets no weight.
    weights = [random_like(y) * y.requires_grad for y in results]
    if not any(y.requires_grad for y in results) or not all(map(torch.equal, results, outputs(x))):
        x.requires_grad_(False)
        return  # Nothing to check: no derivative, or random.
    direction = random_like(x) * _scale_of(x.detach())
    slopes = list(_claimed_slopes(outputs, x, results, weights, direction, is_required))
    x.requires_grad_(False)
    expected, tolerance = _finite_difference(outputs, x, weights, direction)
    for rule, slope in slopes:
        if abs(slope - expected) > tolerance or (slope != slope and tolerance == tolerance):
            error = RuleMismatchError(
                f"The {rule} of {name_of(step.op)} disagrees with finite differences"
                f"{in_lane(lane)}.",
                f"Along a random change of its tensor argument {i}, the {rule} gives a slope of "
                f"{slope:.6g}, but the op's values change by {expected:.6g}.",
                f"Correct the {rule}. If it is meant to differ, as a straight-through estimator "
                "is, check the rest of the function without it.",
                step.line,
            )
            error.op, error.lane = step.op, lane
            raise error


def _scale_of(x: Tensor) -> Tensor:
    """Move each element in proportion to its size, so that few leave the op's domain."""
    sizes = x.abs().nan_to_num(0.0, 0.0)
    return sizes + 0.01 * sizes.mean() if sizes.any() else sizes + 1


def _claimed_slopes(
    outputs: Outputs,
    x: Tensor,
    results: list[Tensor],
    weights: list[Tensor],
    direction: Tensor,
    is_required: bool,
) -> Iterator[tuple[str, float]]:
    """Yield the slope by each rule that the op has."""
    tracked = [(y, u) for y, u in zip(results, weights, strict=True) if y.requires_grad]
    try:
        ys, us = zip(*tracked, strict=True)
        (gradient,) = torch.autograd.grad(ys, x, us, allow_unused=True)
        # A backward may return None for a tensor that is only ever a constant.
        if gradient is not None or is_required:
            yield "backward", 0.0 if gradient is None else _inner([gradient], [direction])
    except RuntimeError as error:
        if not _says_no_rule(error):
            raise
    if _has_jvp(results):
        yield "jvp", _inner(jvp(outputs, (x.detach(),), (direction,))[1], weights)


def _says_no_rule(error: RuntimeError) -> bool:
    return isinstance(error, NotImplementedError) or "no autograd formula" in str(error)


def _has_jvp(results: list[Tensor]) -> bool:
    node = next(y.grad_fn for y in results if y.requires_grad)
    function = function_of(node)
    return function is not None and function.jvp is not torch.autograd.Function.jvp


def _finite_difference(
    outputs: Outputs, x: Tensor, weights: list[Tensor], direction: Tensor
) -> tuple[float, float]:
    """Return the slope, and how far off it can be."""
    eps = max(torch.finfo(t.dtype).eps for t in (x, *weights))
    h = eps ** (1 / 3)
    before, here, after = (outputs(x + t * direction) for t in (-h, 0.0, h))
    slopes, errors = [], []
    for a, b, c in zip(before, here, after, strict=True):
        slopes.append((c - a) / (2 * h))
        # The slopes on the two sides differ at a kink, where any between them is right.
        errors.append((a - 2 * b + c).abs() / h + 4 * eps / h * b.abs() + h * slopes[-1].abs())
    return _inner(slopes, weights), _inner(errors, [u.abs() for u in weights])


def _inner(left: list[Any], right: list[Tensor]) -> float:
    return sum(float((a.conj() * b).sum().real) for a, b in zip(left, right, strict=True))
