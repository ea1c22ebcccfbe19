"""Which ops are copies, linear, bilinear or elementwise.

An op that is missing here is only treated with more work, so the table need not be complete.

Linear means over the complex numbers too, as the proofs of linearity assume, so `_conj` and
`view_as_real` do not belong here. Nor do `view` and `as_strided`, which depend on strides.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch

from layerstack.core.ops import Op, op_of
from layerstack.private import OpOverload, is_overload
from layerstack.rules.registry import each_op

aten = torch.ops.aten
# Groups of positions. The op is linear in each group of arguments, if the others are constant.
Groups = tuple[tuple[int, ...], ...]
_BILINEAR = (0,), (1,)

# The linear ops for which each element of a result is one element of the group, or a constant.
_COPIES = {
    ((0,),): (
        *(aten.alias, aten.clone, aten._unsafe_view, aten.expand, aten.expand_copy, aten.repeat),
        *(aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze, aten.flip, aten.roll),
        *(aten.select, aten.slice, aten.diagonal, aten.unfold, aten.tril, aten.triu),
        *(aten.select_backward, aten.slice_backward, aten.diagonal_backward, aten.diag_embed),
        *(aten.split, aten.split_with_sizes, aten.unbind, aten.cat, aten.stack),
        *(aten.index.Tensor, aten._unsafe_index.Tensor, aten.index_select, aten.gather),
        *(aten.take, aten.embedding, aten.masked_select),
        *(aten.im2col, aten.pixel_shuffle, aten.pixel_unshuffle),
        *(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d),
        *(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d),
        *(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d),
    ),
    ((0, 1),): (aten.copy, aten.select_scatter, aten.slice_scatter, aten.diagonal_scatter),
    ((0, 2),): (aten.masked_fill, aten.masked_scatter, aten.constant_pad_nd),
    ((0, 3),): (aten.index_fill,),
    ((1, 2),): (aten.where.self,),
}
# The other linear ops.
_ARITHMETIC = {
    ((0,),): (
        *(aten._to_copy, aten.neg, aten._neg_view, aten.div.Tensor, aten.div.Scalar),
        *(aten.sum, aten.mean, aten.cumsum, aten.trace, aten._fft_c2c),
        *(aten.unfold_backward, aten.col2im),
        *(aten.avg_pool2d, aten.avg_pool3d, aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d),
        *(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d),
        aten.upsample_bicubic2d,
    ),
    ((0, 1),): (aten.add, aten.sub, aten.rsub),
    ((0, 2),): (aten.index_put,),
    ((0, 3),): (
        *(aten.index_add, aten.index_copy),
        *(aten.scatter_add, aten.scatter.src, aten.scatter.value),
    ),
    _BILINEAR: (aten.mul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot),
}

# The elementwise ops that torch has not tagged as pointwise.
_UNTAGGED_ELEMENTWISE = (
    *(aten.abs_, aten.copysign_, aten.floor_divide, aten.floor_divide_, aten.gcd_, aten.lcm_),
    *(aten.eq_, aten.ne_, aten.ge_, aten.gt_, aten.le_, aten.lt_, aten.__irshift__),
    *(aten.heaviside_, aten.rsub.Tensor, aten.xlogy_.Scalar_Other, aten.complex, aten.polar),
    *(aten.gelu_, aten.hardswish, aten.hardswish_, aten.mish_, aten.threshold_),
    *(aten.elu_backward, aten.hardshrink_backward, aten.hardsigmoid_backward),
    *(aten.hardswish_backward, aten.hardtanh_backward, aten.leaky_relu_backward),
    *(aten.mish_backward, aten.softplus_backward, aten.softshrink_backward),
    *(aten.masked_fill_.Scalar, aten._prelu_kernel),
)


@functools.cache
def linear_ops() -> Mapping[OpOverload, Groups]:
    """Map ops to the groups of positional arguments in which they are linear.

    An op is linear in the arguments of one group together, while all others are constant. So `add`
    has `((0, 1),)`, and the bilinear `mm` has `((0,), (1,))`. A cast to integers is the exception.
    """
    rows = *_COPIES.items(), *_ARITHMETIC.items()
    return MappingProxyType({op.overload: groups for groups, ops in rows for op in each_op(*ops)})


@functools.cache
def linear_groups(op: Op) -> Groups:
    """Look an op up in `linear_ops`. One that writes has the groups of its pure form."""
    return linear_ops().get((op.functional or op).overload, ())


@functools.cache
def _copies() -> frozenset[Op]:
    return frozenset(op for ops in _COPIES.values() for op in each_op(*ops))


def is_copy(op: Any) -> bool:
    """Tell whether `op` is one of the `linear_ops` that only move elements or fill in constants."""
    return is_overload(op) and op_of(op) in _copies()


@functools.cache
def _untagged() -> frozenset[Op]:
    return frozenset(each_op(*_UNTAGGED_ELEMENTWISE))


def is_elementwise(op: Any) -> bool:
    """Tell whether `op` is an overload that broadcasts, and treats each element on its own."""
    return is_overload(op) and (op_of(op).is_pointwise or op_of(op) in _untagged())
