"""Ragged rules for ops that act along some dims of one tensor."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack.core.ops import Op, map_tensors, tensors_in
from layerstack.core.ragged import Dim, Ragged, count_of
from layerstack.core.shape_dtype import wide_dtype
from layerstack.ordinary.ragged.padding import (
    RULES,
    NoRule,
    anywhere,
    fill,
    guard,
    is_uneven,
    is_zeroed,
    place_of,
    ragged,
    require,
)
from layerstack.rules.registry import each_op

aten = torch.ops.aten


class Call(NamedTuple):
    """A call on `x` that acts along the dims at `places`."""

    op: Op
    named: dict[str, Any]
    x: Ragged
    places: list[int]

    def run(self, padded: Tensor, **changes: Any) -> Any:
        args, kwargs = self.op.unbind({**self.named, self.op.parameters[0]: padded, **changes})
        return self.op.overload(*args, **kwargs)

    def filled(self, value: Any) -> Tensor:
        if value == 0 and is_zeroed(self.x):
            return self.x.padded
        return fill(self.x.padded, self.x.dims, value, self.places)

    def counts(self) -> Any:
        """Count the elements that each lane reduces to one."""
        return functools.reduce(operator.mul, (count_of(self.x.dims[i]) for i in self.places))

    def wrap(self, results: Any) -> Any:
        """The results have lost those dims, or have even ones in their place."""

        def one(y: Tensor) -> Tensor:
            width = 1 + (y.ndim - self.x.ndim) // len(self.places)
            parts = ([1] * width if i in self.places else [d] for i, d in enumerate(self.x.dims))
            dims: list[Dim] = [dim for part in parts for dim in part]
            return ragged(y, dims)

        return map_tensors(one, results)


Uneven = Callable[[Call], Any]


def _refuse(call: Call) -> Any:
    raise NoRule


def along(uneven: Uneven, op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """Run an op on the padded tensor, unless it acts along an uneven dim."""
    x, named = args[0], op.bind(args, kwargs)
    require(type(x) is Ragged and len(list(tensors_in(named))) == 1)
    given = named.get("dim", named.get("dims"))
    require(given != [] or op.name not in ("any", "all", "flip"))  # To these it means no dim.
    dims = [given] if isinstance(given, int) else given or range(x.ndim)
    call = Call(op, named, x, [place_of(dim, x) for dim in dims])
    if any(is_uneven(x.dims[place]) for place in call.places):
        return uneven(call)
    return call.wrap(call.run(x.padded))


def along_rule(*ops: Any) -> Callable[[Uneven], Uneven]:
    """Say how to run `ops` along an uneven dim. A packet's composite overloads call its others."""

    def decorate(uneven: Uneven) -> Uneven:
        for given in ops:
            for op in each_op(given):
                if op.overload is given or not op.is_composite:
                    RULES[op] = functools.partial(along, uneven)
        return uneven

    return decorate


along_rule(
    *(aten.sort, aten.topk, aten.kthvalue, aten.median, aten.nanmedian, aten.mode, aten.aminmax),
    *(aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp, aten.flip, aten.roll, aten.glu),
    *(aten.var_mean, aten.std_mean, aten.unbind, aten.split, aten.split_with_sizes),
    *(aten.chunk.default, aten.unflatten.int, aten.narrow.default),
)(_refuse)


@along_rule(aten.sum, aten.nansum, aten.any, aten.count_nonzero, aten.all, aten.prod)
def _with_neutral(call: Call) -> Any:
    return call.wrap(call.run(call.filled(int(call.op.name in ("all", "prod")))))


def _wide(dtype: torch.dtype) -> torch.dtype:
    """Kernels add up low precision in float32, and round once."""
    require(dtype.is_floating_point or dtype.is_complex)
    return wide_dtype(dtype)


@along_rule(aten.mean)
def _mean(call: Call) -> Any:
    dtype, count = call.named.get("dtype") or call.x.dtype, call.counts()
    total = call.filled(0).sum(call.places, call.named.get("keepdim", False), dtype=_wide(dtype))
    return call.wrap((total / count.clamp(min=1)).masked_fill(count == 0, math.nan).to(dtype))


@along_rule(aten.var, aten.std)
def _spread(call: Call) -> Any:
    correction, keepdim = call.named["correction"], call.named["keepdim"]
    x, count = call.x.to(_wide(call.x.dtype)), call.counts()
    correction = 1 if correction is None else correction
    require(x.is_floating_point() and not anywhere(count <= max(correction, 0)))
    freedom, deviations = count.to(x.dtype) - correction, x - x.mean(call.places, keepdim=True)
    if call.op.name == "var":
        result = deviations.square().sum(call.places, keepdim) / freedom
    else:  # Like `std`, a norm has the slope 0 at 0.
        result = torch.linalg.vector_norm(deviations, 2, call.places, keepdim) / freedom.sqrt()
    return result.to(call.x.dtype)


def _unless_empty(call: Call, neutral: float) -> Any:
    """Reduce to `neutral` in an empty lane. The kernel gets ones there, for finite derivatives."""
    is_empty = call.counts() == 0
    result = call.run(call.filled(neutral).masked_fill(is_empty, 1))
    return call.wrap(result.masked_fill(is_empty, neutral))


@along_rule(aten.logsumexp)
def _logsumexp(call: Call) -> Any:
    require(call.x.is_floating_point())
    return _unless_empty(call, -math.inf)


@along_rule(aten.linalg_vector_norm, aten.norm)
def _norm(call: Call) -> Any:
    # For other orders a zero is not neutral, or has no second derivative.
    require(call.named.get("ord", call.named.get("p")) in (None, 1, 2))
    return _unless_empty(call, 0)


@along_rule(aten.max, aten.amax, aten.argmax, aten.min, aten.amin, aten.argmin)
def _extreme(call: Call) -> Any:
    x, is_max = call.x, "max" in call.op.name
    require(x.dtype is not torch.bool and not x.is_complex())
    if "arg" in call.op.name and len(call.places) > 1:  # The position would count the padding.
        require(not any(map(is_uneven, x.dims[1:])))
    if x.is_floating_point():
        worst = -math.inf if is_max else math.inf
    else:
        worst = torch.iinfo(x.dtype).min if is_max else torch.iinfo(x.dtype).max
    values = call.filled(worst)
    # If padding ties for the best, it takes a share of the gradient, or the lane is empty.
    others = [place for place in range(x.ndim) if place not in call.places]
    require(not anywhere(fill((values == worst).all(call.places, True), x.dims, False, others)))
    return call.wrap(call.run(values))


@along_rule(aten._softmax, aten._log_softmax, aten.cumsum)
def _keeping_dims(call: Call) -> Any:
    require(call.op.name == "cumsum" or call.x.is_floating_point())
    result = call.run(call.filled(0 if call.op.name == "cumsum" else -math.inf))
    return ragged(guard(result, call.x.dims, call.places), call.x.dims)
