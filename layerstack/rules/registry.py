"""Where batching rules are kept.

NOTE [The contract of a rule]
A rule is called as `rule(op, *args, **kwargs)` when at least one tensor is batched. Those tensors
arrive as `Batched`, also inside lists; the rest arrive unchanged, and trailing defaults are left
out. It computes with ordinary torch ops, which the layers below see, and returns the op's results
as `Batched`, or as plain values where all lanes share them. It may return `NotImplemented`, before
any side effect, to leave the call to a decomposition or the loop.

- An argument that the op writes is always batched. What the rule returns for it is ignored.
- A view op returns a view. Any other op returns new memory, laid out within each lane as the op
  would lay it out, since the user may call `.view` on it. If the lanes of such a result are
  interleaved or expanded, the interpreter copies them apart.
- `out=` overloads and ops like `squeeze_` never reach a rule. An op without a rule that writes
  only its first argument is computed out of place and copied.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from layerstack.core.ops import Op, op_of, overloads_of
from layerstack.core.requests import REVISION, note_unrepeatable
from layerstack.errors import ArgumentTypeError
from layerstack.private import OpOverload, OpOverloadPacket, is_overload
from layerstack.rules import load_rules

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)


class Entry(NamedTuple):
    """One way to batch an op."""

    kind: Literal["rule", "random rule", "given rule", "decomposition", "loop"]
    fn: Rule


REGISTRY: dict[Op, Entry] = {}
# The ways to try for each op, in order. `plans.py` fills it, and a registration empties it.
PLANS: dict[Op, tuple[Entry, ...]] = {}


def each_op(*ops: Any) -> Iterator[Op]:
    """Yield the given overloads. A packet, such as `aten.sum`, stands for all but its `out=`."""
    for op in ops:
        if isinstance(op, OpOverloadPacket):
            yield from (each for each in map(op_of, overloads_of(op)) if not each.out_parameters)
        elif is_overload(op):
            yield op_of(op)
        else:
            raise ArgumentTypeError(
                f"A rule cannot be registered for {op!r}.",
                "Rules belong to the dispatcher's ops, not to Python functions.",
                "Pass an op from torch.ops, such as torch.ops.aten.sin.default.",
            )


def available(*names: str) -> list[Any]:
    """Look up aten ops by name, leaving out those that this release of torch lacks."""
    return [getattr(torch.ops.aten, name) for name in names if hasattr(torch.ops.aten, name)]


def with_defaults(op: OpOverload, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Append the positional arguments that the dispatcher left out."""
    facts = op_of(op)
    missing = facts.parameters[len(args) : facts.positional]
    return (*args, *[facts.defaults[name] for name in missing])


def _enter(entry: Entry, ops: tuple[Any, ...]) -> None:
    REGISTRY.update(dict.fromkeys(each_op(*ops), entry))
    PLANS.clear()


def register(rule: Rule, *ops: Any) -> None:
    """Batch each of `ops` with `rule`. See NOTE [The contract of a rule]."""
    _enter(Entry("rule", rule), ops)


def batching_rule(*ops: Any) -> Callable[[R], R]:
    """`register`, as a decorator."""

    def decorate(rule: R) -> R:
        register(rule, *ops)
        return rule

    return decorate


def register_random(rule: Rule, *ops: Any) -> None:
    """Batch random ops with `rule(op, info, *args, **kwargs)`, where `info` is a `BatchInfo`.

    Unlike other rules it runs even if nothing is batched, and in every `randomness` mode. Under
    "different", an argument that the op writes is batched.
    """
    _enter(Entry("random rule", rule), ops)


def register_decomposition(decomposition: Rule, *ops: Any) -> None:
    """Batch `ops` by rewriting them: `decomposition(op, *args, **kwargs)` sees single examples.

    It may return `NotImplemented`, as a rule may.
    """
    _enter(Entry("decomposition", decomposition), ops)


def batching_decomposition(*ops: Any) -> Callable[[R], R]:
    """`register_decomposition` a function that takes all of the op's arguments, as a decorator."""

    def decorate(function: R) -> R:
        @functools.wraps(function)
        def decomposed(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
            return function(*with_defaults(op, args), **kwargs)

        register_decomposition(decomposed, *ops)
        return function

    return decorate


def register_batching_rule(op: Any, rule: Rule | None = None) -> Any:
    """Have vmap batch `op` with `rule`, in place of any earlier one. Works as a decorator too.

    `op` is an overload from `torch.ops`, or a packet for all of its overloads. The rule is called
    as `rule(op, *args, **kwargs)` with a `Batched` for each tensor that differs between examples,
    and returns `Batched` results.
    """
    load_rules()  # Or they would replace this one later.

    def decorate(rule: R) -> R:
        @functools.wraps(rule)
        def users_rule(*args: Any, **kwargs: Any) -> Any:
            note_unrepeatable("it uses a batching rule of the user's, which must run each time")
            return rule(*args, **kwargs)

        register(users_rule, op)
        REVISION[0] += 1
        return rule

    return decorate if rule is None else decorate(rule)
