"""Which of torch's settings a step may depend on, and so must compare on each replay."""

from __future__ import annotations

import re

from torch.fx import Graph, Node

from layerstack.core.ops import Op
from layerstack.graphs.graph import bodies_of, op_in
from layerstack.tracing.segments import settings
from layerstack.tracing.segments.calls import KINDS, name_of
from layerstack.tracing.segments.steps import Step

_ATTENDS = re.compile("attention|transformer")
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot", "sum", "mean"}
_ONLY_MOVE_DATA = {"cat", "stack", "roll", "flip", "copy_"}
_ONLY_MOVE_DATA |= {name + like for name in ("zeros", "ones", "full") for like in ("", "_like")}


def tables_heeded(step: Step, nodes: list[Node]) -> list[settings.Table]:
    """`nodes` are those that the step has added to the graph."""
    func, is_first, uses_modes = step.key[0], step.length == 1, settings.uses_modes(step.settings)
    has_construct = any(map(bodies_of, nodes))
    heeding = {op.name for op in filter(None, map(op_in, nodes)) if _may_heed(op)}
    heeds = is_first or has_construct or bool(heeding)
    heeds_all = is_first or has_construct or not heeding <= _PRODUCTS
    tables = (
        (settings.OF_KERNELS if heeds_all else settings.OF_PRODUCTS, heeds),
        (settings.FIXED, heeds or (callable(func) and func not in KINDS)),
        (settings.OF_ATTENTION, _ATTENDS.search(name_of(func))),
        (settings.OF_WARNINGS, is_first or step.warnings),
        (settings.OF_MODES, uses_modes),
        (settings.OF_KEYS, is_first or uses_modes),
    )
    return [table for table, is_heeded in tables if is_heeded]


def expected_for_attention(graph: Graph) -> settings.Expected | None:
    """Return the settings that have chosen a graph's attention kernel, if it has one."""
    attends = any(_ATTENDS.search(op.name) for op in filter(None, map(op_in, graph.nodes)))
    return settings.Expected(settings.current(), settings.OF_ATTENTION) if attends else None


def _may_heed(op: Op) -> bool:
    return not (op.is_pointwise or op.is_view or op.name in _ONLY_MOVE_DATA)
