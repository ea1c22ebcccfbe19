"""The recorder, which writes calls down as a graph. See NOTE [The graph].

It is told of each call and of what that returned, and takes real and fake tensors alike. Three
things tell it: the layer of `jit` (`guarded`), the layer that stages the functions of a `cond` or a
loop (`control.staging`), and the mode of `export` (`exporting.symbolic`).
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from layerstack import private
from layerstack.core.ops import Args, Kwargs, map_tensors, op_of, tensors_in
from layerstack.core.shape_dtype import SYMBOLIC
from layerstack.core.structural import IS_STRUCTURAL
from layerstack.errors import SourceLine, user_line
from layerstack.graphs.graph import add_call, line_of, set_line
from layerstack.graphs.tensors import TensorTable


class Recorder:
    """One recording: the graph so far, and the node of each tensor."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.tensors = TensorTable(self.graph)

    def record(self, target: Callable[..., Any], args: Args, kwargs: Kwargs, result: Any) -> Node:
        """Add a call that has run."""
        node = self.add(target, args, kwargs)
        self.bind(node, result, list(tensors_in((args, kwargs))))
        return node

    def add(self, target: Any, args: Args, kwargs: Kwargs) -> Node:
        """Add a call. `bind` then says what it returned."""
        given = target
        if private.is_overload(target) and (op := op_of(target)).is_inplace_view:
            # A node keeps its shape, so `x.t_()` is written down as `x = x.t()`.
            target = op.functional.overload if op.functional and op.functional.is_view else target
        values, options = map_tensors(self.tensors.operand, (args, kwargs))
        node = add_call(self.graph, target, values, options, self.line())
        node.meta["derivative"] = private.in_backward() or private.dual_level() >= 0
        node.meta["stands_in"] = target is not given
        node.meta["structural"] = IS_STRUCTURAL.get()
        return node

    def line(self) -> SourceLine | None:
        return user_line()

    def bind(self, node: Node, result: Any, operands: list[Tensor]) -> None:
        """Note what a call returned, and which of its operands share memory with that."""
        if isinstance(result, Tensor):
            self.tensors.check(result)
            shared = (i for i, x in enumerate(operands) if _share_memory(x, result))
            if (position := next(shared, None)) is not None:
                node.meta["aliases"] = position
            self.tensors.note_result(result, node)
        elif isinstance(result, list | tuple):
            for i, item in enumerate(result):
                if item is not None:
                    part = add_call(self.graph, operator.getitem, (node, i), None, line_of(node))
                    self.bind(part, item, operands)
        elif result is not None:
            self.bind_python_value(node, result)

    def bind_python_value(self, node: Node, value: Any) -> None:
        """Note a symbolic result. A plain number needs no note, as the fakes' shapes fix it."""
        if isinstance(value, SYMBOLIC):
            node.meta["number"] = value

    def finish(self, results: Iterable[Tensor]) -> Graph:
        outputs = tuple(map(self.tensors.node_of, results))
        set_line(self.graph.output(outputs), user_line())
        return self.graph

    def last_node(self) -> Node | None:
        return next(iter(reversed(self.graph.nodes)), None)

    def nodes_after(self, start: Node | None) -> Iterator[Node]:
        """Yield what was added since `last_node` gave `start`, latest first, but no placeholder."""
        for node in reversed(self.graph.nodes):
            if node is start or node.op == "placeholder":
                return
            yield node


def _share_memory(x: Tensor, y: Tensor) -> bool:
    if x.layout is torch.strided and y.layout is torch.strided:
        return x.untyped_storage() is y.untyped_storage()
    return x is y
