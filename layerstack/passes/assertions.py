"""Checks spelled with torch's own ops, for a file that runs with no Python. See NOTE [Checks]."""

from __future__ import annotations

import itertools
import operator
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from layerstack import private
from layerstack.core.ops import Op, map_tensors, op_of, tensors_in
from layerstack.core.shape_dtype import TensorMeta
from layerstack.graphs.graph import add_call, line_of, op_in
from layerstack.passes.checks import Check, demands_of, has_demands, is_allowed


def assert_checks(graph: Graph) -> None:
    """Replace each `Check` by an assertion."""
    for node in graph.nodes:
        if isinstance(node.target, Check):
            line = line_of(node)
            place = line and f"{os.path.basename(line.file)}, line {line.line}"
            node.target = _assertion(_message(op_of(node.target.overload), place))
            node.kwargs = {}


def guard_operands(graph: Graph) -> None:
    """Have each op of an exported graph assert its demands, and then get only valid operands.

    Compiled code may run the op before the assertion, and a bad index would end the process.
    """
    for node in graph.nodes:
        if (op := op_in(node)) and has_demands(op):
            found = re.search(r'File "(.*)", (line \d+)', node.stack_trace or "")
            is_used = any(user.users or user.target is not operator.getitem for user in node.users)
            node.target = _guarded(op, _message(op, found and ", ".join(found.groups())), is_used)


def _message(op: Op, place: str | None) -> str:
    message = f"An index, a divisor or a probability is out of range for {op}"
    return for_cpp(f"{message} at {place}" if place else message)


def for_cpp(message: str) -> str:
    """Make an assertion's message safe for AOTInductor, which pastes it into a C++ string."""
    safe = message.replace('"', "'").replace("\\", "/")
    return "".join(c if c.isascii() and c.isprintable() else " " for c in safe)


def _assertion(message: str) -> Callable[..., None]:
    def assert_values(tensors: Sequence[Tensor], *ranges: Any) -> None:
        for tensor, allowed in zip(tensors, ranges, strict=True):
            private.assert_true(is_allowed(tensor, allowed).all(), message)

    return assert_values


def _guarded(op: Op, message: str, is_used: bool) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        # The ranges must be those of the running trace, whose sizes may be symbolic.
        graph, values = Graph(), {}

        def node_for(tensor: Tensor) -> torch.fx.Node:
            node = graph.placeholder("operand")
            node.meta["tensor"], values[node] = TensorMeta.of(tensor), tensor
            return node

        nodes, options = map_tensors(node_for, (args, kwargs))
        call = add_call(graph, op.overload, nodes, options, None)
        demands = demands_of(call, also_unchecked=True)
        for operand, allowed in demands or ():
            is_valid = is_allowed(values[operand], allowed)
            private.assert_true(is_valid.all(), message)
            values[operand] = torch.where(is_valid, values[operand], allowed.low)
        args, kwargs = torch.fx.map_arg((call.args, call.kwargs), values.__getitem__)
        result = op.overload(*args, **kwargs)
        if demands is None and not is_used:  # It is its own check, so the compiler must keep it.
            for part in itertools.islice(tensors_in(result), 1):
                private.assert_true(part.isnan().sum() >= 0, message)
        return result

    return guarded
