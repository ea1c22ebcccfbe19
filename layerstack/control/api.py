"""`cond`, `while_loop` and `scan`, with the signatures of torch's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from layerstack import private
from layerstack.control import constructs, eager, floor, python_leaves
from layerstack.control.signatures import Flat, Form, Leaves
from layerstack.control.staging import Unstageable
from layerstack.core.placeholder import real_tensor
from layerstack.core.requests import request
from layerstack.core.spelling import describe
from layerstack.errors import ArgumentError, ArgumentTypeError
from layerstack.transforms import batches, trees
from layerstack.transforms.arguments import Function

T = TypeVar("T")
# Jit unrolls a scan of up to this many steps, so that its passes can work across them.
MAX_UNROLLED = 64


@request("true_fn", "false_fn")
def cond(pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any] = ()) -> Any:
    """Return `true_fn(*operands) if pred else false_fn(*operands)`.

    Under vmap each example takes its own branch, and the other one neither raises for it nor
    touches its gradient. Both must return the same structure, shapes and dtypes.
    """
    check_call("cond", "operands", operands, true_fn=true_fn, false_fn=false_fn)
    pred = _truth("cond", "pred", pred)
    if isinstance(pred, bool):
        return (true_fn if pred else false_fn)(*operands)
    leaves, structure = trees.flatten(tuple(operands))

    def run(engine: Any) -> Any:
        result = Form("cond", "result", "Return the same structure, shapes and dtypes from both.")

        def flat(branch: Function) -> Flat:
            return lambda *leaves: result.flatten(branch(*trees.unflatten(structure, leaves)))

        return result.unflatten(engine.cond(pred, flat(true_fn), flat(false_fn), leaves))

    return _staged_or_eager("cond", run)


@request("cond_fn", "body_fn")
def while_loop(cond_fn: Function, body_fn: Function, carried_inputs: Sequence[Any]) -> Any:
    """Repeat `carry = body_fn(*carry)` while `cond_fn(*carry)`, and return the last as a tuple.

    Under vmap each example stops at its own turn. `body_fn` must keep the structure, shapes and
    dtypes of `carried_inputs`.
    """
    check_call("while_loop", "carried_inputs", carried_inputs, cond_fn=cond_fn, body_fn=body_fn)
    carry = Form("while_loop", "carry", "Have body_fn return a tuple that mirrors its arguments.")
    leaves = carry.flatten(tuple(carried_inputs))

    def test(*leaves: Any) -> Any:
        return _truth("while_loop", "the result of cond_fn", cond_fn(*carry.unflatten(leaves)))

    def body(*leaves: Any) -> Leaves:
        result = body_fn(*carry.unflatten(leaves))
        return carry.flatten(tuple(result) if isinstance(result, tuple | list) else (result,))

    last = _staged_or_eager("while_loop", lambda engine: engine.while_loop(test, body, leaves))
    return carry.unflatten(last)


@request("combine_fn")
def scan(
    combine_fn: Function,
    init: Any,
    xs: Any,
    *,
    dim: int = 0,
    reverse: bool = False,
    length: int | None = None,
) -> tuple[Any, Any]:
    """Run `carry, y = combine_fn(carry, x)` on each slice `x` of `xs`, starting from `init`.

    Return the last carry and the stacked `y`s, each in the place of its `x`. They are stacked along
    `dim` too, or along 0 if they have too few dims. With `length`, `xs` may be `None`.
    """
    check_call("scan", "", (), combine_fn=combine_fn)
    sequences, structure = batches.of_one_step(xs, dim)
    dim, length = _scanned_dim(sequences, structure, dim, length)
    carry = Form("scan", "carry", "Have combine_fn return a carry that mirrors init.")

    def step(output: Form, state: Leaves, slices: Leaves) -> tuple[Leaves, Leaves]:
        result = combine_fn(carry.unflatten(state), trees.unflatten(structure, slices))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ArgumentError(
                "scan cannot use the result of combine_fn.",
                f"It is {describe(result)}, not a pair.",
                "Return (carry, y). If there is nothing to stack, y may be None.",
            )
        return carry.flatten(result[0]), output.flatten(result[1])

    def run(engine: Any) -> tuple[Any, Any]:
        output = Form("scan", "y", "Have every step return the same structure, shapes and dtypes.")
        last, ys = engine.scan(functools.partial(step, output), leaves, sequences, length)
        ys = [y.flip(0) if reverse else y for y in ys]
        ys = [y.movedim(0, dim) if 0 < dim < y.ndim else y for y in ys]
        return carry.unflatten(last), batches.of_all_steps(output.unflatten, ys, dim, length)

    sequences = [x.movedim(dim, 0) if dim else x for x in sequences]
    sequences = [x.flip(0) if reverse else x for x in sequences]
    leaves = carry.flatten(init)
    # Traced on real tensors, torch's own scan returns fake ones, which no later op accepts.
    may_stage = length > MAX_UNROLLED if python_leaves.is_jitted() else private.is_faking()
    return _staged_or_eager("scan", run, may_stage)


def _staged_or_eager(who: str, run: Callable[[Any], T], may_stage: bool = True) -> T:
    """Call `run` with the module that is to run the construct."""
    if may_stage and floor.is_traced():
        try:
            return run(python_leaves)
        except Unstageable as refusal:
            constructs.report(who, refusal)
    return run(eager)


def check_call(who: str, name: str, values: Any, **functions: Any) -> None:
    for role, function in functions.items():
        if not callable(function):
            raise ArgumentTypeError(
                f"{who} cannot call {role}.", f"It is {describe(function)}.", "Pass a function."
            )
    if not isinstance(values, tuple | list):
        raise ArgumentTypeError(
            f"{who} cannot use {name}.",
            f"It is {describe(values)}, not a tuple of arguments.",
            "Write (x,) for a single one.",
        )


def _truth(who: str, name: str, value: Any) -> Any:
    """Return a predicate as a Python bool or a 0-d boolean tensor."""
    if isinstance(value, bool | int | float):
        return bool(value)
    value = real_tensor(value)
    if isinstance(value, torch.SymBool):
        return torch.ops.aten.scalar_tensor.default(value, dtype=torch.bool)
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ArgumentError(
            f"{who} cannot decide by {name}.",
            f"It is {describe(value)}, not a bool or a tensor with one element.",
            "Reduce it with .all() or .any(). To decide for each element, use vmap or torch.where.",
        )
    return (value.reshape(()) if value.ndim else value).bool()


def _scanned_dim(xs: Leaves, structure: trees.Structure, dim: int, length: Any) -> tuple[int, Any]:
    """Return `dim`, made non-negative by the first tensor as torch does, and the step count."""

    def refuse(cause: str) -> ArgumentError:
        return ArgumentError(
            f"scan cannot step through xs with dim={dim!r} and length={length!r}.",
            cause,
            "Pass tensors of one size along dim, or xs=None and a length.",
        )

    if not isinstance(dim, int):
        raise refuse("A dim is an int.")
    if length is not None and not (isinstance(length, int | torch.SymInt) and length >= 0):
        raise refuse("A length is a whole number.")
    if not xs and length is None:
        raise refuse("It holds no tensor.")
    along, count = dim, length
    for x, path in zip(xs, trees.paths(structure), strict=True):
        if not isinstance(x, Tensor) or not -x.ndim <= along < x.ndim:
            raise refuse(f"xs{path} is {describe(x)}, which has no dim {along}.")
        along %= x.ndim
        count = x.shape[along] if count is None else count
        if x.shape[along] != count:
            raise refuse(f"xs{path} has {x.shape[along]} steps, not {count}.")
    return max(along, 0), count
