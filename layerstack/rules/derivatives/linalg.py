"""Determinants, linear systems and factorizations.

PyTorch's forward formulas reuse an LU factorization that carries no derivative, and those of `det`
divide by singular values or by their differences.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from layerstack.core.stack import top
from layerstack.rules.derivatives.registry import (
    ANY,
    decomposition,
    formula,
    register_derivation,
    with_value,
)

aten = torch.ops.aten

# The fewest rows that `det` multiplies out in full. With n of them, its derivatives are accurate
# up to order n, and at every order for a matrix that lacks no more than n in rank.
_EXPANDED = 4


def _parity(permutation: tuple[int, ...]) -> int:
    inversions = sum(a > b for a, b in itertools.combinations(permutation, 2))
    return -1 if inversions % 2 else 1


def _multiplied_out(matrix: Tensor) -> Tensor:
    """The determinant of a small matrix as a sum over permutations, which divides by nothing."""
    size = matrix.shape[-1]
    permutations = list(itertools.permutations(range(size)))
    places = [row * size + each[row] for row in range(size) for each in permutations]
    factors = matrix.flatten(-2).index_select(-1, torch.tensor(places, device=matrix.device))
    signs = torch.tensor([_parity(each) for each in permutations], device=matrix.device)
    return functools.reduce(torch.mul, factors.chunk(size, -1), signs).sum(-1)


def _largest(matrix: Tensor, dim: int) -> Tensor:
    largest = matrix.detach().abs().amax(dim, keepdim=True)
    return largest.masked_fill(largest == 0, 1)


def _by_blocks(matrix: Tensor, expanded: int) -> Any:
    """The determinant of a large matrix, dividing only by its larger singular values.

    Constant rotations make the matrix diagonal, with the directions in which it may be singular
    last. Those are multiplied out, as the Schur complement of the rest.
    """
    rows = _largest(matrix, -1)
    columns = _largest(matrix / rows, -2)
    matrix = matrix / rows / columns
    fixed = matrix.detach()
    left, singular, right = torch.linalg.svd(fixed.masked_fill(~fixed.isfinite(), 0))
    rotated = torch.diag_embed(singular) + left.mH @ (matrix - fixed) @ right.mH
    split = matrix.shape[-1] - expanded
    upper, bottom = rotated[..., :split, :], rotated[..., split:, :]

    # A change within rounding error keeps the leading block invertible whatever the rank.
    leading = singular[..., :split]
    pivots = leading.clamp(min=torch.finfo(singular.dtype).eps)
    block = upper[..., :split] + torch.diag_embed(pivots - leading)
    factors, swaps, _ = torch.linalg.lu_factor_ex(block)
    eliminated = bottom[..., :split] @ torch.linalg.lu_solve(factors, swaps, upper[..., split:])
    logarithms = factors.diagonal(0, -2, -1).log(), rows.log()[..., 0], columns.log()[..., 0, :]
    scale = torch.linalg.det(left @ right) * torch.cat(logarithms, -1).sum(-1).exp()
    return scale * _multiplied_out(bottom[..., split:] - eliminated)


@decomposition(aten._linalg_det, when=lambda matrix: matrix.numel() > 0)
def det(matrix: Tensor) -> tuple[Tensor, ...]:
    value, *factorization = aten._linalg_det(matrix.detach())
    layer: Any = top()
    expanded = max(_EXPANDED, layer.order)
    is_small = matrix.shape[-1] <= expanded
    derived = _multiplied_out(matrix) if is_small else _by_blocks(matrix, expanded)
    return with_value(value, derived), *factorization


@formula(aten._linalg_slogdet, reverse=ANY, forward=1)
def slogdet(A: Tensor) -> tuple[Tensor, Tensor]:
    diagonal = torch.linalg.lu_factor_ex(A)[0].diagonal(0, -2, -1)
    sign = torch.linalg.slogdet(A.detach())[0]
    if A.is_complex():
        phase = diagonal.angle().sum(-1)
        sign = sign * torch.exp(1j * (phase - phase.detach()))
    return sign, diagonal.abs().log().sum(-1)


@formula(aten._linalg_solve_ex, reverse=ANY, forward=1)
def solve(A: Tensor, B: Tensor, left: bool, **_: Any) -> Any:
    factors, swaps, _info = torch.linalg.lu_factor_ex(A)
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return torch.linalg.lu_solve(factors, swaps, B.unsqueeze(-1), left=left).squeeze(-1)
    return torch.linalg.lu_solve(factors, swaps, B, left=left)


def _has_singular_values(A: Tensor, *rest: Any, driver: str | None = None) -> bool:
    return driver in ("gelsd", "gelss") and A.numel() > 0


@decomposition(aten.linalg_lstsq, when=_has_singular_values)
def lstsq(A: Tensor, *rest: Any, driver: str) -> tuple[Tensor, ...]:
    """PyTorch takes the singular values for constants."""
    *others, singular = aten.linalg_lstsq(A, *rest, driver=driver)
    return *others, with_value(singular.detach(), torch.linalg.svdvals(A))


def _is_dense(b: Tensor, matrix: Tensor, *options: bool) -> bool:
    return matrix.layout is torch.strided


@formula(aten.triangular_solve, reverse=ANY, when=_is_dense)
def triangular_solve(
    self: Tensor, A: Tensor, upper: bool, transpose: bool, unitriangular: bool
) -> tuple[Tensor, Tensor]:
    """PyTorch's forward formula also reads the triangle that the kernel ignores."""
    solution = torch.linalg.solve_triangular(
        A.mT if transpose else A, self, upper=upper != transpose, unitriangular=unitriangular
    )
    return solution, A.expand(*solution.shape[:-2], -1, -1).clone()


@formula(aten.cholesky_inverse, reverse=ANY)
def cholesky_inverse(self: Tensor, upper: bool) -> Tensor:
    identity = torch.eye(self.shape[-1], dtype=self.dtype, device=self.device)
    inverse = torch.linalg.solve_triangular(self.mH if upper else self, identity, upper=False)
    product: Tensor = inverse.mH @ inverse
    return product


def _reflected(reflectors: Tensor, tau: Tensor, x: Tensor, adjoint: bool = False) -> Tensor:
    """Multiply `x` by a product of Householder reflections, all at once, or by its adjoint."""
    rows, count = reflectors.shape[-2], tau.shape[-1]
    ones = torch.eye(rows, count, dtype=x.dtype, device=x.device)
    vectors, tau = reflectors[..., :count].tril(-1) + ones, tau.unsqueeze(-1)
    coupling = (tau * (vectors.mH @ vectors)).triu(1)
    weighted = torch.linalg.solve_triangular(
        coupling, tau * vectors.mH, upper=True, unitriangular=True
    )
    result: Tensor = x - (weighted.mH @ (vectors.mH @ x) if adjoint else vectors @ (weighted @ x))
    return result


@formula(aten.linalg_householder_product, reverse=1)
def householder_product(input: Tensor, tau: Tensor) -> Tensor:
    identity = torch.eye(*input.shape[-2:], dtype=input.dtype, device=input.device)
    return _reflected(input, tau, identity)


@formula(aten.ormqr, reverse=1)
def ormqr(self: Tensor, input2: Tensor, input3: Tensor, left: bool, transpose: bool) -> Tensor:
    if left:
        return _reflected(self, input2, input3, transpose)
    return _reflected(self, input2, input3.mH, not transpose).mH.resolve_conj()


# Their forward formulas divide by 0 and then overwrite the result, which a gradient cannot undo.
register_derivation(None, aten._linalg_eigh, aten.linalg_eig, reverse=ANY, forward=1)
