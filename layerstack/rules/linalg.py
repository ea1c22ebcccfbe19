"""Factorisations, solvers and Fourier transforms.

Their kernels already loop over leading dims, so the lanes become one more of those. A solver whose
matrix is shared instead takes the lanes as more right-hand sides, and factorises once.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import op_of
from layerstack.private import OpOverload
from layerstack.rules.batched import (
    Batched,
    Operand,
    agreed,
    batch_size_of,
    lanes_first,
    rank_of,
    wrap_dim,
)
from layerstack.rules.dims import after_lanes, lanes_at, padded
from layerstack.rules.operands import aligned, reject
from layerstack.rules.registry import Rule, available, batching_rule, register

aten = torch.ops.aten


def _check_matrices(op: OpOverload, *operands: Operand) -> None:
    # Unchecked, the kernel would take the lanes for the rows of a matrix and succeed.
    if any(rank_of(x) < 2 for x in operands):
        reject(op, "matrices, of at least 2 dims", *operands)


def on_matrices(*optional: int) -> Rule:
    """Batch an op on a stack of matrices, and on any tensors that are stacked like it.

    The results at the `optional` places are matrices, or an empty vector when not asked for.
    """

    def rule(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        _check_matrices(op, args[0])
        lanes = batch_size_of(args)
        stacks = [lanes_first(x, lanes) if isinstance(x, Batched | Tensor) else x for x in args]
        results = op(*stacks, **kwargs)
        if isinstance(results, Tensor):
            return Batched(results)
        return tuple(
            result if place in optional and result.ndim == 1 else Batched(result)
            for place, result in enumerate(results)
        )

    return rule


register(
    on_matrices(),
    aten._linalg_eigvals,
    aten.cholesky_inverse,
    aten.geqrf,
    aten.linalg_cholesky_ex,
    aten.linalg_eig,
    aten.linalg_householder_product,
    aten.linalg_inv_ex,
    aten.linalg_ldl_factor_ex,
    aten.linalg_lu_factor_ex,
)
register(on_matrices(0), aten.linalg_lu, aten.linalg_qr)
register(on_matrices(1), aten._linalg_eigh)
register(on_matrices(0, 2), aten._linalg_svd)
register(on_matrices(0, 1, 2), aten.lu_unpack)
register(on_matrices(), *available("cholesky", "linalg_matrix_sqrth", "linalg_polar"))


@batching_rule(aten._linalg_det, aten._linalg_slogdet)
def batch_determinant(op: OpOverload, x: Batched) -> Any:
    """These read strides (`Op.reads_strides`), so the batch is contiguous if an example is."""
    _check_matrices(op, x)
    stack = x.at(0)
    if not stack.is_contiguous() and stack[0].is_contiguous():
        stack = stack.contiguous()
    return lanes_at(0, op(stack))


@batching_rule(aten.linalg_matrix_exp)
def batch_matrix_exp(op: OpOverload, x: Batched) -> Batched:
    """The kernel flattens its stack with `view`, which a moved lane dim does not allow."""
    _check_matrices(op, x)
    return Batched(op(x.at(0).contiguous()))


@batching_rule(aten.linalg_pinv.atol_rtol_tensor)
def batch_pinv(op: OpOverload, x: Operand, **options: Any) -> Batched:
    _check_matrices(op, x)
    stack = lanes_first(x, batch_size_of(x, options))
    for name, value in options.items():
        options[name] = aligned(value, rank_of(x) - 2)
    return Batched(op(stack, **options))


@batching_rule(aten.linalg_cross.default)
def batch_cross(op: OpOverload, left: Operand, right: Operand, *, dim: int = -1) -> Batched:
    lanes, dim = batch_size_of(left, right), wrap_dim(op, dim, rank_of(left))
    return Batched(op(lanes_first(left, lanes), lanes_first(right, lanes), dim=dim + 1))


# Solvers


def _solve(op: OpOverload, named: dict[str, Any], matrix: str, rhs: str) -> tuple[Any, ...]:
    """Run a solver, given its arguments by name and the names of the two that it relates.

    Returns the solution, lanes first, then the other results as they come. Those have lanes first
    too, unless all that describes the matrix is shared.
    """
    a, b = named[matrix], named[rhs]
    _check_matrices(op, a, b)
    rank, lanes = max(rank_of(a), rank_of(b)), batch_size_of(named)
    folds = _matrix_is_shared(named, rhs)
    physical = dict(named)
    if folds:
        left = named.get("left", True)
        sides = padded(b, rank).mT if left else padded(b, rank)  # (lanes, ..., count, size)
        count, sides = sides.shape[-2], sides.movedim(0, -3).flatten(-3, -2)
        physical[rhs] = sides.mT if left else sides
    else:
        for name, x in named.items():
            if isinstance(x, Batched | Tensor):
                missing = rank - rank_of(b if name == rhs else a)
                physical[name] = padded(Batched(lanes_first(x, lanes)), rank_of(x) + missing)
        if "pivots" in named:
            # These kernels step through the stack by the stride of its last dim, which is
            # arbitrary if that dim has size 1. A copy has the stride that they expect.
            physical[matrix] = physical[matrix].mT.clone(memory_format=torch.contiguous_format).mT
            physical["pivots"] = physical["pivots"].clone(memory_format=torch.contiguous_format)
    args, kwargs = op_of(op).unbind(physical)
    results = op(*args, **kwargs)
    solution, *others = (results,) if isinstance(results, Tensor) else results
    if folds:
        sides = (solution.mT if left else solution).unflatten(-2, (lanes, count)).movedim(-3, 0)
        solution = sides.mT if left else sides
    return solution, *others


def _matrix_is_shared(named: dict[str, Any], rhs: str) -> bool:
    return not any(isinstance(x, Batched) for name, x in named.items() if name != rhs)


def solver(matrix: str, rhs: str) -> Rule:
    """Batch an op that applies the inverse of `matrix`, or another linear map, to `rhs`."""

    def rule(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        named = op_of(op).bind(args, kwargs)
        solution, *others = _solve(op, named, matrix, rhs)
        if not others:
            return Batched(solution)
        shared = _matrix_is_shared(named, rhs)
        return Batched(solution), *(others if shared else map(Batched, others))

    return rule


register(solver("self", "B"), aten.linalg_solve_triangular)
register(solver("A", "self"), aten.triangular_solve, aten._cholesky_solve_helper)
register(solver("input2", "self"), aten.cholesky_solve)
register(solver("LU", "B"), aten.linalg_lu_solve)
register(solver("LD", "B"), aten.linalg_ldl_solve)
register(solver("self", "input3"), aten.ormqr)


def _as_columns(a: Operand, b: Operand) -> Operand | None:
    """Return `b` as one-column matrices if torch would read it as vectors.

    That is decided on one example. The batch, with equal ranks, can then only be read as matrices.
    """
    if rank_of(b) != 1 and b.shape != a.shape[:-1]:
        return None
    return Batched(b.value.unsqueeze(-1), b.dim) if isinstance(b, Batched) else b.unsqueeze(-1)


@batching_rule(aten._linalg_solve_ex)
def batch_solve(op: OpOverload, a: Operand, b: Operand, **options: bool) -> Any:
    columns = _as_columns(a, b)
    if columns is not None and not options.get("left", True):
        reject(op, "a matrix as its right-hand side when left=False", a, b)
    rhs = b if columns is None else columns
    solution, *factors = _solve(op, {"A": a, "B": rhs, **options}, "A", "B")
    if isinstance(a, Batched):
        # The factors describe `a` alone, so they drop the dims that it gained to match `b`.
        gained = tuple(range(1, 1 + rank_of(rhs) - a.rank))
        factors = [Batched(x.squeeze(gained) if gained else x) for x in factors]
    return Batched(solution if columns is None else solution.squeeze(-1)), *factors


@batching_rule(aten.linalg_lstsq)
def batch_lstsq(op: OpOverload, a: Operand, b: Operand, *args: Any, **kwargs: Any) -> Any:
    if rank_of(a) - rank_of(b) not in (0, 1):
        reject(op, "a right-hand side with as many dims as the matrix, or one fewer", a, b)
    columns = _as_columns(a, b)
    rhs = b if columns is None else columns
    if batch_size_of(a, b) == 0:  # Folded, no residuals would look like residuals for no lanes.
        a = Batched(lanes_first(a, 0))
    named = op_of(op).bind((a, rhs, *args), kwargs)
    solution, residuals, ranks, spectrum = _solve(op, named, "self", "b")
    # Each of the last three is an empty vector if the driver does not compute it.
    computes_ranks = (kwargs.get("driver") or ("gelsy" if ranks.is_cpu else "gels")) != "gels"
    if isinstance(a, Batched):
        if spectrum.ndim > 1 and a.shape[-2] > a.shape[-1] and a.batch_size:
            full = (ranks == a.shape[-1]).unsqueeze(-1).flatten(1).all(1)
            agreed(op, full, "to know if the rank is full, which decides if there are residuals")
        ranks = Batched(ranks) if computes_ranks else ranks
        residuals, spectrum = (Batched(x) if x.ndim > 1 else x for x in (residuals, spectrum))
    elif residuals.numel():
        residuals = residuals.unflatten(-1, (solution.shape[0], solution.shape[-1]))
        residuals = Batched(residuals, residuals.ndim - 2)
    solution = solution if columns is None else solution.squeeze(-1)
    return Batched(solution), residuals, ranks, spectrum


@batching_rule(aten._fft_r2c, aten._fft_c2r, aten._fft_c2c)
def batch_fft(op: OpOverload, x: Batched, dims: list[int], *args: Any) -> Batched:
    signals, dims = x.at(0), after_lanes(op, dims, x.rank)
    if x.batch_size == 0:  # The kernels refuse an empty batch, so they get one blank lane.
        return Batched(op(signals.sum(0, keepdim=True), dims, *args)[:0])
    return Batched(op(signals, dims, *args))
