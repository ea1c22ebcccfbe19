"""`custom_root`: derivatives of a solution, by the implicit function theorem.

If F(z, c) = 0 defines z, then A dz = -(dF/dc) dc, where A is F's Jacobian in z. A `Tape` makes the
tensors c explicit. The derivative of z is written in terms of z itself, so it holds at any order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import layerstack
from layerstack.extend import Primals, find_lane, map_leaves, replayable
from layerstack.extras.leaves import joined, leaves_of
from layerstack.extras.linear_solvers import Matvec, dense, matrix_free, patternless
from layerstack.extras.tape import Tape, record

LinearSolve = Callable[[Matvec, Tensor], Tensor]
# Up to this many unknowns, the Jacobian is formed.
MAX_DENSE = 256
# The scale of an equation is measured along so many.
_DIRECTIONS = 4


def custom_root(
    fn: Callable[[Any], Any],
    guess: Any,
    solve: Callable[[Callable[[Any], Any], Any], Any],
    *,
    linear_solve: LinearSolve | None = None,
    tolerance: float | None = None,
) -> Any:
    """Return `solve(fn, guess)`, a root of `fn`, with derivatives by what `fn` closes over.

    `solve` may be any code, and is not differentiated. `fn` returns as many numbers as it takes.
    `linear_solve(matvec, b)` returns the vector x with `matvec(x) == b`, for `fn`'s Jacobian or
    its transpose. A solution that misses by more than the relative `tolerance` raises.
    """
    for name, given in {"fn": fn, "solve": solve, "linear_solve": linear_solve or solve}.items():
        if not callable(given):
            raise layerstack.ArgumentTypeError(
                f"custom_root cannot use its {name}.",
                f"It is a {type(given).__name__}, not a function.",
                "Write custom_root(fn, guess, solve), where solve(fn, guess) returns the root.",
            )
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance > 0):
        raise layerstack.ArgumentError(
            f"custom_root got tolerance={tolerance!r}.",
            "It bounds the size of an error.",
            "Pass a positive number, or None for the cube root of the dtype's precision.",
        )
    root = _searched(lambda start: solve(fn, start))(guess)
    return _implicit(fn, linear_solve, tolerance)(root)


def _as_tensor(x: Any) -> Any:
    """SciPy gives arrays and floats."""
    if isinstance(x, float):
        return torch.tensor(x, dtype=torch.float64)
    return torch.tensor(x) if hasattr(x, "__array__") and not isinstance(x, Tensor) else x


class RootSearch(torch.autograd.Function):
    """Hides `solve` from all derivatives. If it cannot be batched, vmap runs it for each lane."""

    @staticmethod
    def forward(ctx: Any, search: Callable[..., list[Tensor]], *guess: Tensor) -> Any:
        root = tuple(search(*(x.clone() for x in guess)))
        ctx.mark_non_differentiable(*root)
        return root


@replayable
def _searched(solve: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def search_from(guess: Any) -> Any:
        point = Primals("custom_root", (guess,))

        def search(*start: Tensor) -> list[Tensor]:
            root = map_leaves(_as_tensor, solve(*point.rebuild(start)))
            found = point.flatten_like("results of solve", (root,))
            return [z.to(x.device, x.dtype) for z, x in zip(found, start, strict=True)]

        return point.rebuild(_search(search, *point.tensors))[0]

    return search_from


@replayable
def _implicit(
    fn: Callable[[Any], Any], linear_solve: LinearSolve | None, tolerance: float | None
) -> Callable[[Any], Any]:
    def with_derivatives(root: Any) -> Any:
        point = Primals("custom_root", (root,))
        if not any(x.numel() for x in point.tensors):
            return root
        z = joined(point.tensors)
        limit = tolerance or max(torch.finfo(x.dtype).eps for x in point.tensors) ** (1 / 3)

        def unpacked(z: Tensor) -> Any:
            parts = zip(z.split([x.numel() for x in point.tensors]), point.tensors, strict=True)
            return point.rebuild(part.view(x.shape).to(x.dtype) for part, x in parts)[0]

        def residual(z: Tensor) -> Tensor:
            return _equations(fn(unpacked(z)), z)

        error, tape, captured = record(residual, z)
        if tape is None:
            raise _singular()
        _check_root(lambda z: tape(z, captured), z, error, limit)
        return unpacked(_attach(_System(tape, linear_solve, limit), z, *captured))

    return with_derivatives


def _equations(output: Any, z: Tensor) -> Tensor:
    tensors = leaves_of(Tensor, output)
    count = sum(y.numel() for y in tensors if y.is_floating_point())
    if count != len(z) or not all(y.is_floating_point() for y in tensors):
        raise layerstack.TransformError(
            "custom_root cannot use what fn returned.",
            f"It must be real tensors with one element for each of the {len(z)} unknowns, and has "
            f"{count} real elements of {sum(y.numel() for y in tensors)}.",
            "Return the residuals in the shape of the guess. For a minimum, return the gradient.",
        )
    return joined(tensors).to(z.dtype)


def _is_within_a_step(error: Tensor, slope: Matvec, step: Tensor) -> Tensor:
    """Whether a step of these sizes moves each equation by its error, whatever its units are."""
    # In any one direction, an equation's terms may happen to cancel.
    directions = patternless(step.expand(_DIRECTIONS, -1)).view(_DIRECTIONS, -1)
    moves = torch.stack([slope(direction * step) for direction in directions])
    return (error.abs() <= moves.abs().amax(0).nan_to_num(nan=0, posinf=0)).all()


def _check_root(fn: Matvec, z: Tensor, error: Tensor, tolerance: float) -> None:
    with torch.no_grad():
        step = tolerance * z.abs().clamp(min=1)
        is_near = _is_within_a_step(error, lambda v: layerstack.jvp(fn, (z,), (v,))[1], step)
        is_root = is_near & z.isfinite().all()
    if (lane := find_lane(~is_root)) is not None:
        raise layerstack.TransformError(
            f"custom_root got no root from solve{_in_example(lane)}.",
            f"An equation is further from zero than a relative step of {tolerance:.1e} moves it.",
            "Let solve run for longer or start nearer, or pass a larger tolerance.",
        )


@dataclass(frozen=True)
class _System:
    tape: Tape
    linear_solve: LinearSolve | None
    tolerance: float

    def solve(
        self, z: Tensor, captured: Sequence[Tensor], b: Tensor, is_transposed: bool
    ) -> Tensor:
        """Solve with the Jacobian at `z`, so that the result can be differentiated."""

        def residual(z: Tensor) -> Tensor:
            return self.tape(z, captured)

        if self.linear_solve is None and len(b) <= MAX_DENSE:
            matrix = layerstack.jacfwd(residual)(z)
            x, is_singular = dense(matrix.mT if is_transposed else matrix, b)
            if (lane := find_lane(is_singular)) is not None:
                raise _singular(lane)
            return x
        if is_transposed:
            pull = layerstack.vjp(residual, z)[1]
            return self._solve_by(lambda v: pull(v)[0], b)
        return self._solve_by(lambda v: layerstack.jvp(residual, (z,), (v,))[1], b)

    def _solve_by(self, matvec: Matvec, b: Tensor) -> Tensor:
        """The solution is a root too, so the solver itself needs no derivative."""
        x = _searched(functools.partial(self.linear_solve or matrix_free, matvec))(b)
        error, tape, captured = record(lambda x: matvec(x) - b, x)
        if tape is None:
            raise _singular()
        with torch.no_grad():
            is_near = _is_within_a_step(error, matvec, self.tolerance * x.abs().max().expand_as(x))
            is_small = error.abs().max() <= self.tolerance * b.abs().max()
            is_solved = (is_near & is_small) | ~b.isfinite().all()
        if (lane := find_lane(~is_solved)) is not None:
            raise layerstack.TransformError(
                f"custom_root cannot differentiate the root{_in_example(lane)}.",
                f"The linear solve with fn's Jacobian did not converge to {self.tolerance:.1e}.",
                "Pass a linear_solve that suits the system, or a larger tolerance.",
            )
        system = _System(tape, self.linear_solve, self.tolerance)
        return _attach(system, x, *captured)

    def at(self, z: Tensor, captured: Sequence[Tensor], moving: list[int]) -> Callable[..., Tensor]:
        """Return the residual at `z` as a function of the captured tensors that are `moving`."""

        def residual(*values: Tensor) -> Tensor:
            given = dict(zip(moving, values, strict=True))
            return self.tape(z, [given.get(i, x) for i, x in enumerate(captured)])

        return residual


class ImplicitRoot(torch.autograd.Function):
    """Gives the root again, as a function of the captured tensors."""

    @staticmethod
    def forward(ctx: Any, system: _System, root: Tensor, *captured: Tensor) -> Tensor:
        ctx.system, z = system, root.clone()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(z, *captured)
        ctx.save_for_forward(z, *captured)
        return z

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        system, (z, *captured) = ctx.system, ctx.saved_tensors
        moving = [i for i, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
        gradients = {}
        if moving and cotangent is not None:
            _, pull = layerstack.vjp(system.at(z, captured, moving), *(captured[i] for i in moving))
            weights = system.solve(z, captured, -cotangent, is_transposed=True)
            gradients = dict(zip(moving, pull(weights), strict=True))
        return None, None, *map(gradients.get, range(len(captured)))

    @staticmethod
    def jvp(ctx: Any, _system: None, _root: Tensor | None, *tangents: Tensor | None) -> Any:
        system, (z, *captured) = ctx.system, ctx.saved_tensors
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
        if not moving:
            return torch.zeros_like(z)
        point, steps = (tuple(each[i] for i in moving) for each in (captured, tangents))
        _, drift = layerstack.jvp(system.at(z, captured, moving), point, steps)
        return system.solve(z, captured, -drift, is_transposed=False)


_search: Callable[..., tuple[Tensor, ...]] = RootSearch.apply
_attach: Callable[..., Tensor] = ImplicitRoot.apply


def _singular(lane: tuple[int, ...] = ()) -> Exception:
    return layerstack.TransformError(
        f"custom_root cannot differentiate the root{_in_example(lane)}.",
        "The Jacobian of fn is singular there, so the equations do not fix how the root moves.",
        "Make the equations independent, and compute them from fn's argument with torch's ops.",
    )


def _in_example(lane: tuple[int, ...]) -> str:
    return f" in example {', '.join(map(str, lane))}" if lane else ""
