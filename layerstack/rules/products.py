"""Matrix and vector products.

With one side shared, the lanes are folded into the free dim of the other: one large product, and
no copy of the shared side. Every result is contiguous with the lanes first.
"""

from __future__ import annotations

import string
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack.core.allocation import large_result
from layerstack.core.ops import is_differentiable
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched, Operand, batch_size_of, rank_of
from layerstack.rules.operands import aligned, broadcasts_to, reject
from layerstack.rules.registry import batching_rule, register_decomposition

aten = torch.ops.aten
Multiply = Callable[[Tensor, Tensor], Tensor]


def _check(op: OpOverload, left: Operand, right: Operand, left_rank: int, right_rank: int) -> None:
    a, b = left.shape, right.shape
    if len(a) != left_rank or len(b) != right_rank:
        reject(op, f"a {left_rank}-d and a {right_rank}-d factor", left, right)
    if a[-1] != b[-min(right_rank, 2)] or (left_rank == 3 and a[0] != b[0]):
        reject(op, "factors whose shapes can be multiplied", left, right)


def _is_outer(left: Operand, right: Operand) -> bool:
    """Whether nothing is summed, so that a broadcast multiply does the work, and faster."""
    return left.shape[-1] == 1 and left.dtype == right.dtype and _dense(left) and _dense(right)


def _dense(x: Operand) -> bool:
    return isinstance(x, Batched) or x.layout is torch.strided


def _outer(left: Tensor, right: Tensor) -> Tensor:
    out = large_result(lambda: torch.broadcast_tensors(left, right)[0].shape, left, right)
    return torch.mul(left, right).contiguous() if out is None else torch.mul(left, right, out=out)


def _stacked(left: Tensor, right: Tensor) -> Tensor:
    out = large_result(lambda: (*left.shape[:2], right.shape[2]), left, right)
    return torch.bmm(left, right) if out is None else torch.bmm(left, right, out=out)


def _fold_rows(multiply: Multiply, left: Batched, right: Tensor) -> Tensor:
    rows = left.at(0)
    lanes, n, k = rows.shape
    return multiply(rows.reshape(lanes * n, k), right).view(lanes, n, right.shape[1])


def _fold_columns(multiply: Multiply, left: Tensor, right: Batched) -> Tensor:
    """Return a result with lanes first that is not yet contiguous. Takes stacks of matrices too."""
    columns = right.at(left.ndim - 1)  # (..., k, lanes, m)
    result = multiply(left, columns.flatten(-2))
    return result.view(*result.shape[:-1], *columns.shape[-2:]).movedim(-2, 0)


def _shared_times_batched(left: Tensor, right: Batched) -> Tensor:
    if not _dense(left):
        return _fold_columns(torch.mm, left, right).contiguous()
    columns = right.at(0)
    lanes, k, m = columns.shape
    n = left.shape[0]
    # `bmm` reads an expanded `left` once a lane, and folding transposes the operand and the result.
    # Take whichever moves less. Symbolic sizes give no `bool`, and fold without adding a guard.
    if (n * k <= (n + k) * m) is True and m != 1:
        return torch.bmm(left.expand(lanes, n, k), columns)
    return _fold_rows(torch.mm, Batched(columns.mT), left.t()).mT.contiguous()


def _mm(left: Operand, right: Operand) -> Tensor:
    """Multiply matrices. The result has lanes first, or none if both sides are shared."""
    if _is_outer(left, right):
        return _outer(aligned(left, 2), aligned(right, 2))
    if isinstance(left, Batched):
        if isinstance(right, Batched):
            return _stacked(left.at(0), right.at(0))
        return _fold_rows(torch.mm, left, right)
    if isinstance(right, Batched):
        return _shared_times_batched(left, right)
    return torch.mm(left, right)


def _bmm(left: Operand, right: Operand) -> Tensor:
    """As `_mm`, for stacks of matrices."""
    if _is_outer(left, right):
        return _outer(aligned(left, 3), aligned(right, 3))
    if not isinstance(left, Batched):
        if isinstance(right, Batched):
            return _fold_columns(torch.bmm, left, right).contiguous()
        return torch.bmm(left, right)
    lanes, (stack, n, k), m = left.batch_size, left.shape, right.shape[2]
    if isinstance(right, Batched):
        result = torch.bmm(left.at(0).flatten(0, 1), right.at(0).flatten(0, 1))
        return result.view(lanes, stack, n, m)
    result = torch.bmm(left.at(1).reshape(stack, lanes * n, k), right)
    return result.view(stack, lanes, n, m).transpose(0, 1).contiguous()


def _mv(matrix: Operand, vector: Operand) -> Tensor:
    """As `_mm`, for a matrix and a vector."""
    if isinstance(vector, Batched):
        if isinstance(matrix, Batched) or not _dense(matrix):
            return _mm(matrix, Batched(vector.at(0).unsqueeze(2))).squeeze(2)
        return torch.mm(vector.at(0), matrix.t())
    if isinstance(matrix, Batched):
        rows = matrix.at(0)
        return torch.mv(rows.flatten(0, 1), vector).view(rows.shape[:2])
    return torch.mv(matrix, vector)


@batching_rule(aten.mm.default)
def batch_mm(op: OpOverload, left: Operand, right: Operand) -> Batched:
    _check(op, left, right, 2, 2)
    return Batched(_mm(left, right))


@batching_rule(aten.bmm.default)
def batch_bmm(op: OpOverload, left: Operand, right: Operand) -> Batched:
    _check(op, left, right, 3, 3)
    return Batched(_bmm(left, right))


@batching_rule(aten.mv.default)
def batch_mv(op: OpOverload, matrix: Operand, vector: Operand) -> Batched:
    _check(op, matrix, vector, 2, 1)
    return Batched(_mv(matrix, vector))


@batching_rule(aten.dot.default, aten.vdot.default)
def batch_dot(op: OpOverload, left: Operand, right: Operand) -> Batched:
    _check(op, left, right, 1, 1)
    a, b = aligned(left, 1), aligned(right, 1)
    if op is aten.vdot.default:
        a = a.conj()
    if a.ndim != b.ndim:
        return Batched(torch.mv(a, b) if b.ndim == 1 else torch.mv(b, a))
    return Batched(torch.bmm(a.unsqueeze(1), b.unsqueeze(2)).view(a.shape[0]))


@batching_rule(aten._int_mm.default)
def batch_int_mm(op: OpOverload, left: Operand, right: Operand) -> Batched:
    _check(op, left, right, 2, 2)
    if isinstance(left, Batched) and isinstance(right, Tensor):
        return Batched(_fold_rows(op, left, right))
    if isinstance(left, Tensor) and isinstance(right, Batched):
        return Batched(_fold_columns(op, left, right).contiguous())
    # No kernel takes stacks of int8 on every device, and float64 holds any int32 sum exactly.
    return Batched(torch.bmm(aligned(left, 2).double(), aligned(right, 2).double()).int())


# Products with a term added


def _check_term(op: OpOverload, term: Operand, left: Operand, shape: tuple[int, ...]) -> None:
    if term.dtype != left.dtype or not broadcasts_to(term.shape, shape):
        reject(op, f"a term of the product's dtype that broadcasts to {tuple(shape)}", term, left)


def _add(term: Operand, product: Tensor, rank: int, beta: Any = 1, alpha: Any = 1) -> Batched:
    """Return `beta * term + alpha * product`, given a product of `rank` dims after any lanes."""
    addend = aligned(term, rank)
    if not is_differentiable(product):
        beta, alpha = int(beta), int(alpha)  # The kernels truncate them, and do not promote.
    if beta == 0:  # The term is not read, so that a NaN in it does not spread.
        addend = torch.zeros_like(addend)
    scaled = product if alpha == 1 else product * alpha
    return Batched(torch.add(scaled, addend, alpha=beta).contiguous())


# NOTE [An alpha of 0]
# Some kernels then leave the factors unread, so that a NaN in them does not spread, and others
# multiply by 0. It depends on the op, the device, the dtype and, for `baddbmm`, the sizes. So the
# op's own kernel is left to apply that scale.


def _add_by_kernel(
    op: OpOverload, term: Operand, product: Tensor, rank: int, **scales: Any
) -> Batched:
    """As `_add`, by having `op` multiply the product, as one column, by 1."""
    addend, product = torch.broadcast_tensors(aligned(term, rank), product)
    one = torch.ones([1] * rank, dtype=product.dtype, device=product.device)
    total = op(addend.reshape(-1, *one.shape[1:]), product.reshape(-1, 1), one, **scales)
    return Batched(total.view(product.shape))


def _may_be_unread(left: Operand, right: Operand, alpha: Any = 1, beta: Any = 1) -> bool:
    """See NOTE [An alpha of 0]. Sparse kernels always multiply."""
    return bool(alpha == 0) and _dense(left) and _dense(right)


@batching_rule(aten.addmm.default)
def batch_addmm(
    op: OpOverload, term: Operand, left: Operand, right: Operand, **scales: Any
) -> Batched:
    _check(op, left, right, 2, 2)
    n, m = left.shape[0], right.shape[1]
    _check_term(op, term, left, (n, m))
    if _may_be_unread(left, right, **scales):
        return _add_by_kernel(op, term, _mm(left, right), 2, **scales)
    if isinstance(left, Batched):
        if isinstance(right, Batched):
            return Batched(torch.baddbmm(aligned(term, 2), left.at(0), right.at(0), **scales))
        if isinstance(term, Tensor) and (term.ndim < 2 or term.shape[0] == 1) and _dense(right):
            return Batched(_fold_rows(lambda a, b: torch.addmm(term, a, b, **scales), left, right))
    return _add(term, _mm(left, right), 2, **scales)


@batching_rule(aten.linear.default)
def batch_linear(op: OpOverload, x: Operand, weight: Operand, bias: Operand | None = None) -> Any:
    """With shared parameters the lanes are one more leading dim. Its parts would add four views."""
    if not isinstance(x, Batched) or isinstance(weight, Batched) or isinstance(bias, Batched):
        return NotImplemented
    if not x.rank or weight.ndim != 2 or not _dense(weight) or (bias is not None and bias.ndim > 1):
        return NotImplemented
    return Batched(op(x.at(0), weight, bias).contiguous())


@batching_rule(aten.baddbmm.default)
def batch_baddbmm(
    op: OpOverload, term: Operand, left: Operand, right: Operand, **scales: Any
) -> Batched:
    _check(op, left, right, 3, 3)
    shape = *left.shape[:2], right.shape[2]
    _check_term(op, term, left, shape)
    if _may_be_unread(left, right, **scales):  # A longer stack keeps the sizes of the matrices.
        lanes = batch_size_of(term, left, right)
        operands = zip((term, left, right), (shape, left.shape, right.shape), strict=True)
        stacks = (aligned(x, 3).expand(lanes, *sizes).flatten(0, 1) for x, sizes in operands)
        return Batched(op(*stacks, **scales).view(lanes, *shape))
    return _add(term, _bmm(left, right), 3, **scales)


@batching_rule(aten.addmv.default)
def batch_addmv(
    op: OpOverload, term: Operand, matrix: Operand, vector: Operand, **scales: Any
) -> Batched:
    _check(op, matrix, vector, 2, 1)
    _check_term(op, term, matrix, matrix.shape[:1])
    if _may_be_unread(matrix, vector, **scales):
        return _add_by_kernel(op, term, _mv(matrix, vector), 1, **scales)
    return _add(term, _mv(matrix, vector), 1, **scales)


@batching_rule(aten._sparse_addmm.default)
def batch_sparse_addmm(
    op: OpOverload, term: Operand, left: Operand, right: Operand, **scales: Any
) -> Any:
    """Unlike `mm`, `sparse.mm` gives its sparse factor a sparse gradient, so it is kept."""
    if isinstance(left, Batched) or not _dense(right):
        return batch_addmm(op, term, left, right, **scales)
    _check(op, left, right, 2, 2)
    _check_term(op, term, left, (left.shape[0], right.shape[1]))
    if isinstance(right, Batched):
        return _add(term, _fold_columns(torch.sparse.mm, left, right), 2, **scales)
    return _add(term, torch.sparse.mm(left, right), 2, **scales)


# Products that are others in disguise


def addbmm(op: OpOverload, term: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    """Summing over the stack is one product with a longer inner dim."""
    _check(op, left, right, 3, 3)
    return torch.addmm(term, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **scales)


def addr(
    op: OpOverload, term: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    dtype = torch.promote_types(term.dtype, torch.promote_types(left.dtype, right.dtype))
    outer = torch.outer(left.to(dtype), right.to(dtype))
    term = term.to(dtype).expand_as(outer)
    if beta != 1:
        term = (term * beta).to(dtype) if beta else torch.zeros_like(term)
    return torch.add(term, outer, alpha=alpha)


def addmm_activation(
    op: OpOverload, *operands: Tensor, use_gelu: bool = False, **scales: Any
) -> Any:
    """Torch's decomposition multiplies by any `alpha`. See NOTE [An alpha of 0]."""
    result = aten.addmm.default(*operands, **scales)
    if not use_gelu:
        return result.relu()
    return aten.gelu(result, approximate="tanh" if result.is_cuda else "none")


def in_out_dtype(op: OpOverload, *args: Any, **scales: Any) -> Any:
    """The overloads with `out_dtype` accumulate in it, and widening the factors to it is exact."""
    *operands, dtype = args
    return op.overloadpacket.default(*(x.to(dtype) for x in operands), **scales)


def trilinear(op: OpOverload, *args: Any) -> Tensor:
    """Three factors, each with the dims that it lacks, then the dims to sum over."""
    factors, lacking, summed = list(args[:3]), args[3:6], args[6]
    rank = rank_of(factors[0]) + len(lacking[0])
    for i, dims in enumerate(lacking):
        for dim in sorted(dim % rank for dim in dims):
            factors[i] = factors[i].unsqueeze(dim)
    letters = string.ascii_lowercase[:rank]
    dropped = {letters[dim] for dim in summed}
    kept = "".join(letter for letter in letters if letter not in dropped)
    return torch.einsum(f"{letters},{letters},{letters}->{kept}", *factors).contiguous()


register_decomposition(addbmm, aten.addbmm.default)
register_decomposition(addr, aten.addr.default)
register_decomposition(addmm_activation, aten._addmm_activation.default)
register_decomposition(
    in_out_dtype, aten.mm.dtype, aten.bmm.dtype, aten.addmm.dtype, aten.baddbmm.dtype
)
register_decomposition(trilinear, aten._trilinear.default)
