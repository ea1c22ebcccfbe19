"""How each op is batched: the ways to try, best first."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from layerstack.core import private
from layerstack.core.ops import Op, map_tensors, op_of, tensors_in
from layerstack.core.private import OpOverload
from layerstack.rules import load_rules
from layerstack.rules.given import registered_rule
from layerstack.rules.loop import loop
from layerstack.rules.pointwise import pointwise
from layerstack.rules.registry import PLANS, REGISTRY, Entry

POINTWISE = Entry("rule", pointwise)


def plan_for(op: Op) -> tuple[Entry, ...]:
    return PLANS.get(op) or PLANS.setdefault(op, tuple(_ways(op)))


def _ways(op: Op) -> Iterator[Entry]:
    load_rules()
    if op in REGISTRY:
        yield REGISTRY[op]
    if not op.is_builtin:
        yield Entry("given rule", registered_rule)
    if op.is_pointwise and not op.is_composite and not op.is_random:
        yield POINTWISE
    if op.has_composite_kernel:
        yield Entry("decomposition", _composite)
    elif op.writes and op.functional and not op.is_random:
        yield Entry("decomposition", _out_of_place)
    elif op.is_pure and not op.is_random and _is_plain_decomposition(op):
        yield Entry("decomposition", _torch_decomposition)
    yield Entry("loop", loop)


def _composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return op_of(op).run_composite(*args, **kwargs)


def _out_of_place(op: OpOverload, target: Any, *args: Any, **kwargs: Any) -> Any:
    functional = op_of(op).functional
    assert functional is not None
    # A copy, since a layer below may save the op's input, which is about to be overwritten.
    results = functional.call(map_tensors(lambda t: t.clone(), target), *args, **kwargs)
    for written, result in zip(tensors_in(target), tensors_in(results), strict=False):
        written.copy_(result)
    return results


def _is_plain_decomposition(op: Op) -> bool:
    """Torch's other decompositions call `prims` ops, which have neither rules nor derivatives."""
    decomposition = private.torch_decomposition(op.overload)
    return decomposition is not None and decomposition.__module__.endswith(".decompositions")


def _torch_decomposition(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    decomposition = private.torch_decomposition(op)
    assert decomposition is not None
    return decomposition(*args, **kwargs)
