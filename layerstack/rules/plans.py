"""How each op is batched: the ways to try, best first."""

from __future__ import annotations

from collections.abc import Iterator

from layerstack import private
from layerstack.core.ops import Op
from layerstack.rules import load_rules
from layerstack.rules.given import registered_rule
from layerstack.rules.loop import loop_over
from layerstack.rules.op_algebra import is_elementwise
from layerstack.rules.pointwise import pointwise
from layerstack.rules.registry import PLANS, REGISTRY, Entry
from layerstack.rules.stock import by_composite_kernel, by_torch_decomposition, out_of_place

POINTWISE = Entry("rule", pointwise)


def plan_for(op: Op) -> tuple[Entry, ...]:
    return PLANS.get(op) or PLANS.setdefault(op, tuple(_ways(op)))


def _ways(op: Op) -> Iterator[Entry]:
    load_rules()
    if op in REGISTRY:
        yield REGISTRY[op]
    if not op.is_builtin:
        yield Entry("given rule", registered_rule)
    if is_elementwise(op.overload) and not op.is_composite and not op.is_random:
        yield POINTWISE
    if op.has_composite_kernel:
        yield Entry("decomposition", by_composite_kernel)
    elif op.writes and op.writes == op.parameters[:1] and op.functional and not op.is_random:
        yield Entry("decomposition", out_of_place)
    elif op.is_pure and not op.is_random and _is_plain_decomposition(op):
        yield Entry("decomposition", by_torch_decomposition)
    yield Entry("loop", loop_over)


def _is_plain_decomposition(op: Op) -> bool:
    """Torch's other decompositions call `prims` ops, which have neither rules nor derivatives."""
    decomposition = private.torch_decomposition(op.overload)
    return decomposition is not None and decomposition.__module__.endswith(".decompositions")
