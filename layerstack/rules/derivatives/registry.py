"""Where PyTorch's derivative formulas stop being right, and what is computed in their place.

NOTE [Orders]
The order of an op is the number of levels that may differentiate it: the Grad and Jvp layers from
the current one down. Ordinary autograd can go on differentiating for as long as it likes, so where
it records, the order is `ANY`. Each entry names the highest order at which a Grad layer, and a Jvp
layer, may leave the op to PyTorch. Above that the layer runs the entry's decomposition, as ordinary
code that it and all layers below differentiate. A decomposition may call its own op, on operands
for which the formulas hold: the layer leaves that call to PyTorch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from layerstack.core.ops import Op, map_tensors, op_of
from layerstack.private import OpOverload
from layerstack.rules.registry import R, Rule, each_op, with_defaults

ANY = math.inf


class Derivation(NamedTuple):
    """How to differentiate one op. See NOTE [Orders]."""

    # Called as `decomposition(op, *args, **kwargs)`, with every positional argument. Without one,
    # the op's backward is transposed.
    decomposition: Rule | None
    reverse: float
    forward: float
    # Picks the calls that the entry is for, from the same arguments without the op.
    when: Callable[..., bool] | None = None
    # The parameters that PyTorch's formulas take for constants. A call in which one of them may be
    # differentiated is decomposed, whatever its order and `when`.
    ignores: tuple[str, ...] = ()


class Pullback(NamedTuple):
    """A decomposition's answer "the gradients of `function(*primals)`, given `cotangent`".

    This derives a fused backward kernel from the formula of its forward. A primal may be None.
    """

    function: Callable[..., Tensor]
    primals: Sequence[Tensor | None]
    cotangent: Tensor


DERIVATIONS: dict[Op, Derivation] = {}


def register_derivation(
    decomposition: Rule | None,
    *ops: Any,
    reverse: float = 0,
    forward: float = 0,
    when: Callable[..., bool] | None = None,
    ignores: tuple[str, ...] = (),
) -> None:
    """Use `decomposition(op, ...)` for each of `ops` above the given orders."""
    entry = Derivation(decomposition, reverse, forward, when, ignores)
    DERIVATIONS.update(dict.fromkeys(each_op(*ops), entry))


def decomposition(*ops: Any, **limits: Any) -> Callable[[R], R]:
    """`register_derivation` a function that takes the op's own arguments, as a decorator."""

    def decorate(function: R) -> R:
        register_derivation(lambda op, *args, **kwargs: function(*args, **kwargs), *ops, **limits)
        return function

    return decorate


def formula(*ops: Any, **limits: Any) -> Callable[[R], R]:
    """Like `decomposition`, for a function that gives only the op's leading results.

    It gets the arguments by name. The kernel still runs, out of sight of all derivatives, to check
    the arguments, update running statistics and supply the other results and the memory layout.
    """

    def decorate(function: R) -> R:
        register_derivation(functools.partial(beside_kernel, function), *ops, **limits)
        return function

    return decorate


def beside_kernel(function: Rule, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    facts = op_of(op)
    named = facts.bind(args, kwargs)
    writes = facts.writes if facts.written(args, kwargs) else ()
    constants = {n: x if n in writes else detached(x) for n, x in named.items()}
    if "dropout_p" in constants:
        constants["dropout_p"] = 0.0  # Only the formula draws.
    positional, keywords = facts.unbind(constants)
    results = op(*positional, **keywords)
    derived = function(**named)
    if facts.returns == 1:
        return _in_place_of(results, derived)
    leading = derived if isinstance(derived, tuple) else (derived,)
    return *map(_in_place_of, results, leading), *results[len(leading) :]


def _in_place_of(result: Tensor, derived: Tensor) -> Tensor:
    """Give `derived` the dtype and the order of dims in memory that `result` has."""
    derived = derived.to(result.dtype)
    if result.is_contiguous():
        return derived.contiguous()
    order = sorted(range(result.ndim), key=result.stride, reverse=True)
    return derived.permute(order).contiguous().movedim(list(range(result.ndim)), order)


def never(*args: Any, **kwargs: Any) -> bool:
    """The `when` of an op whose formulas are right but for what they ignore."""
    return False


def by_name(function: Rule) -> Rule:
    """Make a decomposition of a function that takes arguments by name, for ops that differ."""
    return lambda op, *args, **kwargs: function(**op_of(op).bind(args, kwargs))


def call(entry: Derivation, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    assert entry.decomposition is not None
    return entry.decomposition(op.overload, *with_defaults(op.overload, tuple(args)), **kwargs)


def detached(value: Any) -> Any:
    return map_tensors(lambda x: x.detach(), value)


def with_value(value: Tensor, derived: Tensor) -> Tensor:
    """Return the kernel's `value`, to the last bit, with the derivatives of `derived`."""
    return value + (derived - derived.detach()).masked_fill(~derived.isfinite(), 0)
