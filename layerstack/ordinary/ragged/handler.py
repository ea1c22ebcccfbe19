"""Running an op on ragged tensors, and the calls that make one. See NOTE [Ragged tensors]."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.modes import Front, Rewrites
from layerstack.core.ops import Args, Kwargs, Op, map_leaves, op_of, tensors_in
from layerstack.core.ragged import Ragged, refusal_of_change
from layerstack.core.scoped import variable, with_value
from layerstack.core.stack import current_stack
from layerstack.errors import LoopWarning, warn
from layerstack.interpreters.vmap.collective_ops import NAMESPACE
from layerstack.interpreters.vmap.queries import lanes_draw_alike
from layerstack.interpreters.vmap.state import vmap_state
from layerstack.ordinary.ragged import elementwise, indexing, products
from layerstack.ordinary.ragged.loop import once_per_shape, view_per_shape
from layerstack.ordinary.ragged.padding import RULES, WRITES, NoRule, drop_dead_wrappers, require
from layerstack.rules.op_algebra import is_elementwise

__all__ = ["REWRITES", "products"]  # Importing a family registers its rules.
# The ops by which native code asks about a ragged tensor's sizes.
_ASK_SIZES = (
    *("size", "numel", "stride", "storage_offset"),
    *("is_strides_like_format", "is_non_overlapping_and_dense"),
)
_IN_KERNEL = variable("in a composite kernel", default=False)


def process(front: Front, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Called by the front mode, in place of the top layer."""
    op = op_of(func)
    with private.no_torch_function():
        if op.is_builtin and op.name == "dim":
            return args[0].ndim
        if op.is_builtin and op.name.endswith("is_contiguous"):
            layout = args[1] if len(args) > 1 else torch.contiguous_format
            return args[0].padded.is_contiguous(memory_format=layout)
        drop_dead_wrappers(args if op.flat else tensors_in((args, kwargs)))
        send = functools.partial(front.handler or front.layer.handlers.process, front.layer)
        if (result := elementwise.if_aligned(send, op, args, kwargs)) is not None:
            return result
        with private.force_keys(*front.layer.saved_keys.front):
            private.push_mode(front)
            try:
                return _run(op, args, kwargs)
            finally:
                private.pop_mode(None)


def _run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    if op.is_builtin and op.name.removeprefix("sym_") in _ASK_SIZES:
        if _IN_KERNEL.get():
            raise NoRule
    elif _has_meaning_padded(op, args, kwargs):
        for way in (_by_rule, _by_kernel, _by_loop):
            try:
                result = way(op, args, kwargs)
            except NoRule:
                continue
            finally:
                if op.writes and type(args[0]) is Ragged:
                    WRITES[0] += 1
            return op.hand_back(args, kwargs, result) if op.writes else result
    values, options = map_leaves(Ragged, Ragged.dense, (args, kwargs))  # The lanes diverge here.
    if op.is_inplace_view:
        raise refusal_of_change(op)
    result = op.overload(*values, **options)
    return op.hand_back(args, kwargs, result) if op.writes else result


def _has_meaning_padded(op: Op, args: Args, kwargs: Kwargs) -> bool:
    if op.is_inplace_view or op.out_parameters or op.namespace == NAMESPACE:
        return False
    if not op.draws(args, kwargs) or op.bind(args, kwargs).get("train") is False:
        return True
    # Lanes that draw different amounts cannot go on to draw the same numbers.
    return not lanes_draw_alike()


def _by_rule(op: Op, args: Args, kwargs: Kwargs) -> Any:
    rule = RULES.get(op) or (elementwise.pointwise if is_elementwise(op.overload) else None)
    if rule is None:
        raise NoRule
    return rule(op, *args, **kwargs)


def _by_kernel(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run a composite op as other ops, unless its kernel asks for a size."""
    require(op.is_composite)
    return with_value(_IN_KERNEL, True, lambda: op.run_composite(*args, **kwargs))


def _by_loop(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """The loop works on copies, so it can write back only one target."""
    named = op.bind(args, kwargs)
    is_training = named.get("training", named.get("use_input_stats", True))
    keeps_statistics = named.get("running_mean") is not None and is_training
    require(not keeps_statistics and op.writes in ((), ("self",)))
    require(not op.writes or isinstance(args[0], Tensor))
    result = (view_per_shape if op.is_view else once_per_shape)(op, args, kwargs)
    looped = vmap_state(next(layer for layer in current_stack() if layer.traits.has_lanes)).looped
    if (name := f"ragged {op}") not in looped:
        looped.add(name)
        warn(
            f"{op} has no batching rule for this call on sizes that differ between examples, so "
            "vmap runs it once for each size. The result is right, but slow.",
            LoopWarning,
        )
    return result


# The calls that make a ragged tensor. Indexing is in `ordinary/indexing.py`.


def _nonzero(func: Any, *args: Any, **kwargs: Any) -> Any:
    options = dict(kwargs)
    as_tuple = options.pop("as_tuple", func is torch.where)
    given = (*args, *options.values())
    if len(given) != 1 or not indexing.may_be_uneven(given[0]):
        return func(*args, **kwargs)
    if not as_tuple:
        return indexing.nonzero(given[0])
    return tuple(indexing.positions(given[0] if given[0].ndim else given[0][None]))


def _masked_select(func: Any, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip(("input", "mask"), args, strict=False)) | kwargs
    if named.keys() == {"input", "mask"} and indexing.may_be_uneven(named["mask"]):
        with contextlib.suppress(NoRule):
            return indexing.selected(named["input"], named["mask"])
    return func(*args, **kwargs)


REWRITES: Rewrites = {
    Ragged: process,
    **dict.fromkeys((torch.nonzero, Tensor.nonzero, torch.argwhere, Tensor.argwhere), _nonzero),
    torch.where: _nonzero,
    **dict.fromkeys((torch.masked_select, Tensor.masked_select), _masked_select),
}
