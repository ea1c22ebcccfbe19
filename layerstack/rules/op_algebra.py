"""Which ops are linear, bilinear or elementwise.

An op that is missing here is only treated with more work, so the table need not be complete.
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

_LINEAR = {
    ((0,),): (
        *(aten.alias, aten.clone, aten._to_copy, aten._unsafe_view, aten.expand, aten.expand_copy),
        *(aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze, aten.flip, aten.roll),
        *(aten.select, aten.slice, aten.diagonal, aten.unfold, aten.tril, aten.triu, aten.repeat),
        *(aten.select_backward, aten.slice_backward, aten.diag_embed),
        *(aten.split, aten.split_with_sizes, aten.unbind, aten.cat, aten.stack),
        *(aten.index.Tensor, aten.index_select, aten.gather),
        *(aten.neg, aten.div.Tensor, aten.div.Scalar, aten.sum, aten.mean, aten.cumsum, aten.trace),
        *(aten.avg_pool2d, aten.avg_pool3d, aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d),
    ),
    ((0, 1),): (
        *(aten.add, aten.sub, aten.rsub, aten.copy),
        *(aten.select_scatter, aten.slice_scatter, aten.diagonal_scatter),
    ),
    ((0, 2),): (aten.masked_fill, aten.masked_scatter, aten.constant_pad_nd, aten.index_put),
    ((0, 3),): (aten.index_add, aten.scatter_add, aten.index_fill),
    ((1, 2),): (aten.where.self,),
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
    aten.masked_fill_.Scalar,
)


@functools.cache
def linear_ops() -> Mapping[OpOverload, Groups]:
    """Map ops to the groups of positional arguments in which they are linear.

    An op is linear in the arguments of one group together, while all others are constant. So `add`
    has `((0, 1),)`, and the bilinear `mm` has `((0,), (1,))`. A cast to integers is the exception.
    """
    entries = {op.overload: groups for groups, ops in _LINEAR.items() for op in each_op(*ops)}
    return MappingProxyType(entries)


@functools.cache
def linear_groups(op: Op) -> Groups:
    """Look an op up in `linear_ops`. One that writes has the groups of its pure form."""
    return linear_ops().get((op.functional or op).overload, ())


@functools.cache
def _untagged() -> frozenset[Op]:
    return frozenset(each_op(*_UNTAGGED_ELEMENTWISE))


def is_elementwise(op: Any) -> bool:
    """Tell whether `op` is an overload that broadcasts, and treats each element on its own."""
    return is_overload(op) and (op_of(op).is_pointwise or op_of(op) in _untagged())
