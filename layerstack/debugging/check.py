"""`check`: test the rules that a function relies on, with the function's own inputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.ops import Op, is_differentiable, map_tensors, op_of, tensors_in
from layerstack.core.shape_dtype import widened
from layerstack.core.spelling import describe
from layerstack.core.stack import on_floor
from layerstack.debugging.check_derivatives import check_derivatives
from layerstack.debugging.unwrapping import lane_counts, lane_dims
from layerstack.debugging.watch import in_lane, name_of, watch
from layerstack.errors import RuleMismatchError
from layerstack.interpreters.vmap import collective_ops
from layerstack.interpreters.vmap.queries import read_lanes
from layerstack.interpreters.vmap.state import lanes_of
from layerstack.interpreters.watch import Step
from layerstack.rules.batched import Batched
from layerstack.rules.plans import plan_for
from layerstack.tracing.jit import check_promise
from layerstack.transforms.arguments import Function, named_after

After = Callable[[Any], None]
# Ops that cannot be compared: they give uninitialised memory, or depend on a lane's address.
_UNCOMPARABLE = ("empty", "as_strided", "_reshape_alias", "_ctc_loss", "_embedding_bag")


def check(fn: Function) -> Function:
    """Return a version of `fn` that raises `RuleMismatchError` at the first rule that is wrong.

    Each batching rule is compared with a loop over the lanes, and the derivatives of each
    `autograd.Function` and custom op with finite differences. Wrap the transforms to be checked:
    `check(vmap(f))`. A function that was jitted with `pure=True` is also compared with its trace.
    """

    @named_after(fn)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check_promise(fn, args, kwargs)
        return watch(fn, _check_step, "check")(*args, **kwargs)

    return checked


def _check_step(step: Step) -> After | None:
    if getattr(step.op, "namespace", None) == collective_ops.NAMESPACE:  # It needs all lanes.
        return None
    if _has_custom_derivative(step):
        check_derivatives(step)
    operands = list(tensors_in((step.args, step.kwargs)))
    if isinstance(step.op, type):
        function: Any = step.op
        if function.vmap is not torch.autograd.Function.vmap and any(map(lane_dims, operands)):
            return _compare_with_loop(step, function.apply, None)
    elif step.layer.traits.has_lanes:
        op, lanes = op_of(step.op), (lanes_of(step.layer, x) for x in operands)
        if _is_comparable(op, step) and any(isinstance(x, Batched) for x in lanes):
            return _compare_with_loop(step, op.call, op.written(step.args, step.kwargs))
    return None


def _has_custom_derivative(step: Step) -> bool:
    """Whether this is the first layer to see a call of a Function or a custom op."""
    if private.is_overload(step.op):
        op = op_of(step.op)
        if op.is_builtin or not op.is_pure or op.is_random:
            return False
    ancestor = step.parent
    while ancestor is not None and name_of(ancestor.op) != name_of(step.op):
        ancestor = ancestor.parent
    return ancestor is None


def _is_comparable(op: Op, step: Step) -> bool:
    kind = plan_for(op)[0].kind
    if op.is_random or kind == "random rule":
        return op.has_zero_dropout(step.args, step.kwargs)
    if op.is_inplace_view or (op.is_builtin and any(part in op.name for part in _UNCOMPARABLE)):
        return False
    # The ops that a composite is made of are checked one by one.
    return kind != "loop" and not (kind == "decomposition" and op.is_composite)


def _compare_with_loop(step: Step, call: Function, targets: list[Tensor] | None) -> After | None:
    """Loop over the lanes of all vmaps, since an outer one would use the same rule again.

    `targets` lists the operands that the call writes, if that is known.
    """
    counts, operands = lane_counts(), list(tensors_in((step.args, step.kwargs)))
    if not all(counts) or any(x.layout is not torch.strided or x.is_meta for x in operands):
        return None
    # If the op writes, the loop needs the operands as they are now, and its own to write.
    keep = Tensor.detach if targets == [] else lambda x: x.detach().clone()
    plain = {id(x): read_lanes(x, keep) for x in operands}

    def run(lane: tuple[int, ...]) -> list[Tensor]:
        args, kwargs, written = map_tensors(
            lambda x: plain[id(x)][lane], (step.args, step.kwargs, targets)
        )
        return list(tensors_in((call(*args, **kwargs), written)))

    def compare(results: list[Tensor]) -> None:
        for lane in itertools.product(*map(range, counts)):
            given = [x[lane] for x in plain.values()]
            cause = _difference([y[lane] for y in results], run(lane), given)
            if cause is not None:
                raise _mismatch(step, cause, lane)

    def after(results: Any) -> None:
        values = [read_lanes(y, Tensor.detach) for y in tensors_in((results, targets))]
        on_floor(lambda: compare(values))

    return after


def _difference(got: list[Tensor], expected: list[Tensor], given: list[Tensor]) -> str | None:
    """Say how the results of one lane differ from the loop's, if they do."""
    if len(got) != len(expected):
        return f"It gives {len(got)} tensors, but the loop gives {len(expected)}."
    for i, (a, b) in enumerate(zip(got, expected, strict=True)):
        name = f"Result {i}" if len(got) > 1 else "The result"
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"{name} is {describe(a)}, but the loop gives {describe(b)}."
        if not torch.equal(a, b) and (wrong := _differs(a, b, given)).any():
            index = tuple(wrong.nonzero()[0].tolist())
            place = f" at {list(index)}" if index else ""
            return f"{name}{place} is {a[index].item()}, but the loop gives {b[index].item()}."
    return None


def _differs(a: Tensor, b: Tensor, given: list[Tensor]) -> Tensor:
    if not is_differentiable(a):
        return a != b
    eps = torch.finfo(a.dtype).eps
    # Summing in another order moves a result by an amount that grows with the terms, even if they
    # cancel.
    terms = [
        float(torch.linalg.vector_norm(_finite_sizes(x))) for x in given if is_differentiable(x)
    ]
    tolerance = math.sqrt(eps) * float(_finite_sizes(b).max()) + 4 * eps * sum(terms)
    return ~torch.isclose(a, b, rtol=0, atol=tolerance, equal_nan=True)


def _finite_sizes(x: Tensor) -> Tensor:
    return widened(x.abs()).nan_to_num(0.0, 0.0)


def _mismatch(step: Step, cause: str, lane: tuple[int, ...]) -> RuleMismatchError:
    error = RuleMismatchError(
        f"The batching rule of {name_of(step.op)} disagrees with the loop{in_lane(lane)}.",
        cause,
        "Correct the rule, or replace it with layerstack.register_batching_rule. One that returns "
        "NotImplemented leaves the op to the loop.",
        step.line,
    )
    error.op, error.lane = step.op, lane
    return error
