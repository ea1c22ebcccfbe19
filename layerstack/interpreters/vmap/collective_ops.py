"""The ops through which lanes and ranks talk to each other.

A collective is an op, so that it passes through whatever lies between the call and its vmap, and
each layer on the way treats it as it treats any other. The ops are defined on first use.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from layerstack import private
from layerstack.errors import ArgumentError
from layerstack.interpreters.vmap.ranks import BY_KEY
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched
from layerstack.rules.registry import register

NAMESPACE = "layerstack_axes"
_lock = threading.Lock()


class Collectives(NamedTuple):
    """Each takes the name of an axis last, or between ranks the key of a process group.

    Before that comes `what`, by which ranks compare it. See NOTE [Keeping the ranks in step].
    """

    psum: OpOverload
    all_gather: OpOverload
    axis_index: OpOverload
    sum_ranks: OpOverload
    join_ranks: OpOverload
    # The ops live as long as this does.
    library: torch.library.Library


def collectives() -> Collectives:
    with _lock:
        return _define()


@functools.cache
def _define() -> Collectives:
    library = torch.library.Library(NAMESPACE, "DEF")

    def define(name: str, parameters: str, kernel: Callable[..., Any]) -> OpOverload:
        library.define(f"{name}({parameters}) -> Tensor")
        library.impl(name, kernel, "CompositeExplicitAutograd")
        overload: OpOverload = getattr(getattr(torch.ops, NAMESPACE), name).default
        return overload

    def linear(name: str, kernel: Any, transpose: Any, rule: Any, parameters: str = "") -> Any:
        op = define(name, f"Tensor x, {parameters}str what, str name", kernel)
        library.impl(name, _autograd_kernel(op, transpose), "Autograd")
        register(rule, op)
        return op

    def own_lane(grad: Tensor, what: str, name: str) -> Tensor:
        index = axis_index(name).to(grad.device)
        return torch.index_select(psum(grad, what, name), 0, index.view(1)).squeeze(0)

    def own_rows(grad: Tensor, start: int, count: int, what: str, key: str) -> Tensor:
        return torch.narrow(sum_ranks(grad, what, key), 0, start, count)

    axis_index = define("axis_index", "str name", _unbound)
    psum: OpOverload = linear("psum", _unbound, lambda *a: psum(*a), _rule(0, 0))
    all_gather = linear("all_gather", _unbound, own_lane, _rule(0, 1))
    sum_ranks: OpOverload = linear("sum_ranks", _sum_ranks, lambda *a: sum_ranks(*a), _rule(0, 0))
    join_ranks = linear("join_ranks", _join_ranks, own_rows, _rule(1, 1), "int start, int count, ")
    return Collectives(psum, all_gather, axis_index, sum_ranks, join_ranks, library)


def _rule(dim: int, result_dim: int) -> Callable[..., Batched]:
    """Another vmap's lanes go to a fixed dim, since each rank may have them in a different one."""
    return lambda op, x, *rest: Batched(op(x.at(dim), *rest), result_dim)


def _sum_ranks(x: Tensor, what: str, key: str) -> Tensor:
    return BY_KEY[key].add_up(x, what)


def _join_ranks(x: Tensor, start: int, count: int, what: str, key: str) -> Tensor:
    return BY_KEY[key].join(x, what)


def _autograd_kernel(op: OpOverload, transpose: Callable[..., Tensor]) -> Callable[..., Any]:
    """A linear op is its own forward derivative, and its transpose is the backward."""

    class Collective(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, *rest: Any) -> Any:
            ctx.rest = rest
            with private.below_autograd():
                return op(x, *rest)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            *sizes, what, name = ctx.rest
            result = transpose(grad, *sizes, f"the gradient of {what}", name)
            return result, *(None for _ in ctx.rest)

        @staticmethod
        def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
            *sizes, what, name = ctx.rest
            return op(tangent, *sizes, f"the tangent of {what}", name)

    return Collective.apply


def _unbound(*args: Any) -> NoReturn:
    raise ArgumentError(
        f"A collective cannot use the axis {args[-1]!r}.",
        "No vmap around this call has that name.",
        f"Pass axis_name={args[-1]!r} to the vmap whose examples it should reach.",
    )
