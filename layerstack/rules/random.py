"""Ops that draw random numbers, under each `randomness` of vmap.

Under "different" a rule draws once for the whole batch, lanes first. Under "same" it draws once
for a single example and shares the result, or the noise if each lane has its own parameters. Either
draw is itself a random op, so each enclosing vmap adds or shares a dim in its turn.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerstack.core.ops import op_of
from layerstack.errors import RandomnessError
from layerstack.private import OpOverload
from layerstack.rules import shared_noise
from layerstack.rules.batched import Batched, BatchInfo, Operand, any_batched, lanes_first, rank_of
from layerstack.rules.dims import lanes_at, require_rank
from layerstack.rules.factories import batch_like
from layerstack.rules.pointwise import broadcastable, expanded
from layerstack.rules.registry import register_random, with_defaults

aten = torch.ops.aten


def lanes_differ(op: OpOverload, info: BatchInfo, *parameters: Any) -> bool:
    """Tell whether each lane draws its own numbers from a distribution with these parameters."""
    if info.randomness == "error":
        raise RandomnessError(
            f'vmap cannot run the random op {op} with randomness="error".',
            "It cannot tell whether the examples should share their random numbers.",
            'Pass randomness="different" or randomness="same" to vmap, or draw the numbers outside '
            "it. For dropout, model.eval() turns the draws off.",
        )
    if info.randomness == "same" and any(isinstance(x, Batched) for x in parameters):
        raise RandomnessError(
            f'vmap cannot run {op} on a mapped tensor with randomness="same".',
            "Each example has its own distribution, and how this op uses the generator depends "
            "on the distribution, so the examples have no noise to share.",
            'Pass randomness="different", or apply an inverse CDF to numbers from torch.rand.',
        )
    return info.randomness == "different"


def _shares_noise(info: BatchInfo, *parameters: Any) -> bool:
    return info.randomness == "same" and any_batched(*parameters)


def _in_every_lane(x: Operand, info: BatchInfo) -> Batched:
    return Batched(lanes_first(x, info.batch_size))


# Draws of a given size


def draw_of_size(op: OpOverload, info: BatchInfo, *args: Any, **options: Any) -> Any:
    if not lanes_differ(op, info):
        return op(*args, **options)
    *parameters, size = args
    return Batched(op(*parameters, [info.batch_size, *size], **options))


def draw_permutation(op: OpOverload, info: BatchInfo, length: int, **options: Any) -> Any:
    """No kernel draws several permutations. One call for each lane keeps a seed's meaning."""
    if not lanes_differ(op, info):
        return op(length, **options)
    if info.batch_size == 0:
        return Batched(op(0, **options).view(0, length))
    return Batched(torch.stack([op(length, **options) for _ in range(info.batch_size)]))


register_random(draw_of_size, aten.rand, aten.randn, aten.randint, aten.normal.float_float)
register_random(draw_permutation, aten.randperm)


# Draws that take only a shape from their first argument


def draw_like(op: OpOverload, info: BatchInfo, x: Operand, *args: Any, **options: Any) -> Any:
    if op is aten.bernoulli.Tensor and _shares_noise(info, *args):
        target = torch.empty_like(lanes_first(x, info.batch_size))
        return draw_in_place(aten.bernoulli_.Tensor, info, Batched(target), *args, **options)
    if lanes_differ(op, info, *args):
        if op is aten.bernoulli.Tensor:
            return Batched(op(*expanded(op, [_in_every_lane(x, info), *args]), **options))
        if any(isinstance(each, Batched) for each in args):
            return NotImplemented
        return batch_like(op, _in_every_lane(x, info), *args, **options)
    if not isinstance(x, Batched):
        return op(x, *args, **options)
    # Batched like any tensor made from `x`, so that each example can write into its own.
    return _in_every_lane(op(x.lane(0), *args, **options), info)


def draw_in_place(op: OpOverload, info: BatchInfo, x: Operand, *args: Any, **kwargs: Any) -> Any:
    if op is aten.bernoulli_.Tensor and _shares_noise(info, *args):
        target, p = broadcastable(op, [x, *args])
        return Batched(target.copy_(shared_noise.coins(p.to(x.device), x.shape, **kwargs)))
    if lanes_differ(op, info, *args):
        return Batched(op(*broadcastable(op, [x, *args]), **kwargs))
    if not isinstance(x, Batched):
        return op(x, *args, **kwargs)
    return Batched(x.at(0).copy_(op(x.value.new_empty(x.shape), *args, **kwargs)))


register_random(
    draw_like,
    *(aten.rand_like, aten.randn_like, aten.randint_like),
    # What functionalization calls in place of the ops below.
    *(aten.bernoulli.p, aten.bernoulli.Tensor, aten.cauchy, aten.exponential, aten.geometric),
    *(aten.log_normal, aten.normal_functional, aten.random, aten.uniform),
)
register_random(
    draw_in_place,
    *(aten.bernoulli_, aten.cauchy_, aten.exponential_, aten.geometric_),
    *(aten.log_normal_, aten.normal_, aten.random_, aten.uniform_),
)


# Draws from distributions whose parameters are tensors


def draw_elementwise(op: OpOverload, info: BatchInfo, *args: Any, **kwargs: Any) -> Any:
    if op is aten.bernoulli.default and _shares_noise(info, *args):
        p = args[0].at(0)
        return Batched(shared_noise.coins(p, p.shape[1:], **kwargs).to(p.dtype))
    if op.overloadpacket is aten.normal and _shares_noise(info, *args):
        return Batched(shared_noise.normal(*expanded(op, with_defaults(op, args)), **kwargs))
    if not lanes_differ(op, info, *args):
        return op(*args, **kwargs)
    operands = [_in_every_lane(x, info) if isinstance(x, Tensor) else x for x in args]
    return lanes_at(0, op(*expanded(op, operands), **kwargs))


def draw_from_rows(op: OpOverload, info: BatchInfo, x: Operand, *args: Any, **kwargs: Any) -> Any:
    """Batch a draw from one distribution for each row, of which the lanes add more."""
    if op is aten.multinomial.default and _shares_noise(info, x):
        require_rank(op, rank_of(x), 1, 2)
        weights = lanes_first(x, info.batch_size)
        return Batched(shared_noise.categories(*with_defaults(op, (weights, *args)), **kwargs))
    if not lanes_differ(op, info, x):
        return op(x, *args, **kwargs)
    require_rank(op, rank_of(x), 1, 2 if op is aten.multinomial.default else None)
    rows = lanes_first(x, info.batch_size)
    if rows.ndim == 2:
        return Batched(op(rows, *args, **kwargs))
    return Batched(op(rows.flatten(0, -2), *args, **kwargs).unflatten(0, rows.shape[:-1]))


register_random(
    draw_elementwise,
    *(aten.bernoulli.default, aten.poisson, aten.binomial, aten._standard_gamma),
    *(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor),
)
register_random(draw_from_rows, aten.multinomial, aten._sample_dirichlet)


# Layers that draw only in training. The other dropouts decompose into `bernoulli_`.


def draw_dropout(op: OpOverload, info: BatchInfo, x: Operand, p: float, train: bool | None) -> Any:
    is_certain = train is False or p in (0, 1)
    # What CUDA's kernel draws depends on whether its input is dense and aligned.
    if not is_certain and lanes_differ(op, info):
        lanes = lanes_first(x, info.batch_size)
        return lanes_at(0, op(lanes if isinstance(x, Batched) else lanes.contiguous(), p, train))
    if not isinstance(x, Batched):
        return op(x, p, train)
    if is_certain:
        return lanes_at(0, op(x.at(0), p, train))
    _, mask = op(x.lane(0).detach().clone(memory_format=torch.contiguous_format), p, train)
    return Batched(x.at(0) * mask * (1 / (1 - p))), _in_every_lane(mask, info)


def draw_rrelu(op: OpOverload, info: BatchInfo, *args: Any, **kwargs: Any) -> Any:
    """The op records the slope of each element in `noise`, for its backward."""
    facts = op_of(op)
    named = facts.bind(args, kwargs)
    x, noise, *settings = (named[name] for name in facts.parameters)
    lower, upper, training, generator = settings
    differ = training and lanes_differ(op, info)
    if not differ and not any(isinstance(each, Batched) for each in (x, noise)):
        return op(*args, **kwargs)
    x, noise = lanes_first(x, info.batch_size), lanes_first(noise, info.batch_size)
    # The kernel reads and writes memory as if it were contiguous.
    slopes = torch.empty_like(x, memory_format=torch.contiguous_format)
    if differ or not training:
        result = aten.rrelu_with_noise.default(x.contiguous(), slopes, *settings)
    else:
        shared = x.new_empty(x.shape[1:]).uniform_(lower, upper, generator=generator)
        slopes = torch.where(x <= 0, shared, 1)
        result = x * slopes
    if not facts.writes:
        return Batched(result), Batched(slopes)
    if training:
        noise.copy_(slopes)
    return Batched(x.copy_(result) if "self" in facts.writes else result)


register_random(draw_dropout, aten.native_dropout)
register_random(
    draw_rrelu, aten.rrelu_with_noise, aten.rrelu_with_noise_, aten.rrelu_with_noise_functional
)
