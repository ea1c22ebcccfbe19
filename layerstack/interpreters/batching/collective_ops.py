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
from layerstack.interpreters.batching import ranks
from layerstack.private import OpOverload
from layerstack.rules.batched import Batched
from layerstack.rules.registry import register

NAMESPACE = "layerstack_axes"
_lock = threading.Lock()


class Collectives(NamedTuple):
    """Each takes the name of an axis last. `sum_ranks` takes the key of a process group."""

    psum: OpOverload
    all_gather: OpOverload
    axis_index: OpOverload
    sum_ranks: OpOverload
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

    def linear(name: str, kernel: Any, transpose: Callable[..., Tensor], new_dims: int) -> Any:
        op = define(name, "Tensor x, str name", kernel)
        library.impl(name, _autograd_kernel(op, transpose), "Autograd")
        register(lambda op, x, name: Batched(op(x.value, name), x.dim + new_dims), op)
        return op

    def own_share(grad: Tensor, name: str) -> Tensor:
        index = axis_index(name).to(grad.device)
        return torch.index_select(psum(grad, name), 0, index.view(1)).squeeze(0)

    axis_index = define("axis_index", "str name", _unbound)
    psum = linear("psum", _unbound, lambda grad, name: psum(grad, name), 0)
    all_gather = linear("all_gather", _unbound, own_share, 1)
    sum_ranks = linear("sum_ranks", ranks.add_up, lambda grad, key: sum_ranks(grad, key), 0)
    return Collectives(psum, all_gather, axis_index, sum_ranks, library)


def _autograd_kernel(op: OpOverload, transpose: Callable[..., Tensor]) -> Callable[..., Any]:
    """A linear op is its own forward derivative, and its transpose is the backward."""

    class Collective(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, name: str) -> Any:
            ctx.axis = name
            with private.below_autograd():
                return op(x, name)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
            return transpose(grad, ctx.axis), None

        @staticmethod
        def jvp(ctx: Any, tangent: Tensor, _: None) -> Any:
            return op(tangent, ctx.axis)

    return Collective.apply


def _unbound(*args: Any) -> NoReturn:
    raise ArgumentError(
        f"A collective cannot use the axis {args[-1]!r}.",
        "No vmap around this call has that name.",
        f"Pass axis_name={args[-1]!r} to the vmap whose examples it should reach.",
    )
