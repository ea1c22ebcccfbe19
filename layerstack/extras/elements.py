"""Which elements of its operands an op uses for each element of its results.

The answers take *labels*: integer tensors in the shapes of the `Paired` operands, with 0 for an
element that depends on nothing. They are for `unseen` code.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack.extend import Paired, is_copy, is_elementwise, linear_ops, map_leaves
from layerstack.extras.families import Family, name_of
from layerstack.extras.leaves import leaves_of, values_of

Dims = tuple[int, ...]

_RESHAPES = Family("view _unsafe_view _reshape_alias view_copy")
# These mix no elements, but `is_elementwise` leaves them out: a rule for all elementwise ops would
# be wrong for a cast, a view, a draw or a kernel's buffer.
_ALSO_ELEMENTWISE = Family(
    "_to_copy _conj _neg_view native_dropout log_sigmoid_forward log_sigmoid_backward"
)
# These take each slice along some dims on its own: the position of those dims, and their default.
_ALONG_DIMS = {
    Family(
        "sum nansum mean prod amax amin max min median var std var_mean std_mean logsumexp",
        "_softmax _log_softmax _safe_softmax cumsum cumprod logcumsumexp cummax cummin",
        "_fft_r2c _fft_c2r _fft_c2c",
    ): (1, None),
    Family("sort glu mode view_as_complex"): (1, -1),
    Family("linalg_vector_norm"): (2, None),
    Family("topk kthvalue linalg_cross _softmax_backward_data _log_softmax_backward_data"): (2, -1),
}
# These take each matrix of a batch on its own.
_BY_MATRIX = Family(
    "_linalg_det _linalg_slogdet linalg_inv_ex linalg_cholesky_ex _linalg_eigh _linalg_svd",
    "linalg_qr linalg_matrix_exp linalg_lu_factor_ex linalg_lu_solve linalg_solve_triangular",
)
# For each argument of a product, the dim that is summed over.
_CONTRACTED: dict[str, tuple[Dims, ...]] = {
    **dict.fromkeys(("mm", "bmm"), ((-1,), (-2,))),
    **dict.fromkeys(("mv", "dot"), ((-1,), (-1,))),
    "addmm": ((), (-1,), (-2,)),
    "linear": ((-1,),),
}


def first_labels(x: Tensor, start: int) -> Tensor:
    """Number the elements of an input, after the `start` elements of those before it."""
    return torch.arange(start + 1, start + 1 + x.numel()).view(x.shape)


def mixed_dims(op: Any, args: Any, kwargs: Any) -> list[Dims] | None:
    """For each `Paired` operand, list the dims along which the op mixes elements, from the end.

    Along the others it broadcasts. The answer is None for an op that is not known to be so.
    """
    operands = leaves_of(Paired, (args, kwargs))
    if is_elementwise(op) or _ALSO_ELEMENTWISE.has(op):
        return [()] * len(operands)
    if _BY_MATRIX.has(op):
        return [(-2, -1)] * len(operands)
    if contracted := _CONTRACTED.get(name_of(op)):
        dims = [each for x, each in zip(args, contracted, strict=False) if isinstance(x, Paired)]
        return dims if len(dims) == len(operands) else None
    for family, (position, default) in _ALONG_DIMS.items():
        if family.has(op):
            dim = args[position] if len(args) > position else kwargs.get("dim", default)
            ndim = operands[0].value.ndim
            given = [dim] if isinstance(dim, int) else dim or range(ndim)
            return [tuple(sorted(d % ndim - ndim for d in given if ndim))] * len(operands)
    return None


def as_in_result(shape: Sequence[int], dims: Iterable[int], result: Tensor) -> list[int]:
    """Drop as many of the mixed `dims` from a shape as a result has lost. They have size 1."""
    lost = sorted(set(dims))[: max(len(shape) - result.ndim, 0)]
    return [size for d, size in enumerate(shape, -len(shape)) if d not in lost]


def is_copy_or_reshape(op: Any) -> bool:
    return is_copy(op) or (_RESHAPES.has(op) and str(op).endswith(".default"))


def data_positions(op: Any) -> Dims:
    """List the arguments that a copy takes its elements from."""
    return linear_ops().get(op, ((0,),))[0]


def selectors(op: Any, args: Any) -> list[Any]:
    """List the indices and masks of a copy."""
    others = [arg for i, arg in enumerate(args) if i not in data_positions(op)]
    return leaves_of(Paired | Tensor, others)


def copied(
    op: Any, args: Any, kwargs: Any, labels: Iterable[Tensor], selected: Iterable[Tensor] = ()
) -> list[Tensor]:
    """Return the labels of the results of a copy, given the values of its `selectors`."""
    labels, selected = iter(labels), iter(selected)

    def data(x: Any) -> Any:
        if not isinstance(x, Paired | Tensor):
            return 0
        label = next(labels) if isinstance(x, Paired) else torch.zeros(())
        return label.double().expand(values_of(x).shape)  # Some kernels take no integers.

    def other(x: Any) -> Any:
        if isinstance(x, Paired):  # A selector that is computed from the inputs has labels too.
            next(labels)
        return next(selected) if isinstance(x, Paired | Tensor) else x

    positions = data_positions(op)
    given = [map_leaves(data if i in positions else other, arg) for i, arg in enumerate(args)]
    results = given[0].reshape(args[1]) if _RESHAPES.has(op) else op(*given, **kwargs)
    return [result.long() for result in leaves_of(Tensor, results)]
