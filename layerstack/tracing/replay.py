"""The `replay` back end: a graph as straight-line Python, with no compiler."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node

from layerstack import private
from layerstack.core.shape_dtype import SYMBOLIC
from layerstack.errors import SourceLine
from layerstack.graphs.graph import call_of, is_tensor, line_of, meta_of, op_in
from layerstack.graphs.symbols import formula_of
from layerstack.tracing.bindings import binding_for

_FILE = "<layerstack.jit>"
_VARYING = (Node, *SYMBOLIC)
# These parse `x.view(2, 3)` twice as fast as `x.view([2, 3])`.
_TAKE_LOOSE_SIZES = Tensor.view, Tensor.expand, Tensor.permute


class Program:
    """A graph as a Python function, `run`, from the placeholders' values to a tuple of outputs."""

    def __init__(self, graph: Graph, is_predicted: bool = False) -> None:
        """If the nodes' strides are only predicted, each kernel's result is held to them."""
        self._namespace: dict[str, Any] = {}
        self._is_predicted = is_predicted
        # The symbolic sizes that have a variable.
        self._symbols: set[str] = set()
        self._globals: dict[int, str] = {}
        self._locals: dict[Node, str] = {}
        self._lines: list[SourceLine | None] = [None]
        self.source = "\n    ".join(self._statements(graph))
        exec(compile(self.source, _FILE, "exec"), self._namespace)
        # Out of its own globals, so that no cycle keeps the constants alive.
        self.run: Callable[..., tuple[Any, ...]] = self._namespace.pop("run")
        self._locals.clear()

    def line_at(self, traceback: TracebackType | None) -> SourceLine | None:
        """Return the user's line for the call at which `run` raised."""
        while traceback is not None:
            if traceback.tb_frame.f_code is self.run.__code__:
                return self._lines[traceback.tb_lineno - 1]
            traceback = traceback.tb_next
        return None

    def _statements(self, graph: Graph) -> list[str]:
        inputs = graph.find_nodes(op="placeholder")
        self._locals = {node: f"in{i}" for i, node in enumerate(inputs)}
        statements = [f"def run({', '.join(self._locals.values())}):"]
        if reads := [read for node in inputs for read in self._new_symbols(node)]:
            statements.append("; ".join(reads))
            self._lines.append(None)
        last_users = {source: node for node in graph.nodes for source in node.all_input_nodes}
        free: list[str] = []
        for count, node in enumerate(graph.nodes):
            if node.op == "output":
                statement = f"return {self._spell(node.args[0])}"
            elif node.op == "call_function":
                statement = self._call(node)
                done = [n for n in node.all_input_nodes if last_users[n] is node]
                dead = [self._locals[n] for n in done if n.op == "call_function"]
                if node.users:
                    # Taking the name of an operand that is not needed again also frees it.
                    name = dead.pop() if dead else free.pop() if free else f"v{count}"
                    self._locals[node], statement = name, f"{name} = {statement}"
                    if is_tensor(node):
                        statement = "; ".join(
                            [statement, *self._new_symbols(node), *self._held(node)]
                        )
                statement += f"; del {', '.join(dead)}" if dead else ""
                free += dead
                if node.meta.get("knows_base"):
                    contexts = f"{self._global(private.tracking_views)}()"
                    if node.meta["no_grad"]:
                        contexts += f", {self._global(torch.no_grad)}()"
                    statement = f"with {contexts}: {statement}"
            else:
                continue
            statements.append(statement)
            self._lines.append(line_of(node))
        return statements

    def _new_symbols(self, node: Node) -> Iterator[str]:
        """Read each symbol from the first tensor that has it for a size."""
        for dim, size in enumerate(meta_of(node).shape if is_tensor(node) else ()):
            if (
                type(size) is not int
                and isinstance(name := formula_of(size), str)
                and name.isidentifier()
                and name not in self._symbols
            ):
                self._symbols.add(name)
                self._namespace.update(private.formula_scope())
                yield f"{name} = {self._locals[node]}.shape[{dim}]"

    def _held(self, node: Node) -> Iterator[str]:
        if not self._is_predicted or "aliases" in node.meta:
            return
        if op_in(call_of(node)):
            name, like = self._locals[node], meta_of(node)
            wanted = self._spell((like.shape, like.stride, like.dtype))
            yield f"{name} = {self._global(_as_predicted)}({name}, {wanted})"

    def _call(self, node: Node) -> str:
        arguments = [self._spell(value) for value in node.args]
        if node.target is operator.getitem:
            return f"{arguments[0]}[{arguments[1]}]"
        op = op_in(node)
        fn = binding_for(op, node.args, node.kwargs) if op else node.target
        if fn in _TAKE_LOOSE_SIZES and len(arguments) == 2 and _is_filled_list(node.args[1]):
            arguments[1:] = map(self._spell, cast(list[Any], node.args[1]))
        arguments += [f"{name}={self._spell(value)}" for name, value in node.kwargs.items()]
        return f"{self._global(fn)}({', '.join(arguments)})"

    def _spell(self, value: Any) -> str:
        if isinstance(value, Node):
            return self._locals.get(value) or self._global(value.meta["constant"])
        if isinstance(value, SYMBOLIC):
            return f"({private.formula_of(value)})"
        if isinstance(value, list | tuple) and _varies(value):
            items = "".join(f"{self._spell(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if value is None or type(value) in (bool, int):
            return repr(value)
        return self._global(list(value) if isinstance(value, list) else value)

    def _global(self, value: Any) -> str:
        name = self._globals.setdefault(id(value), f"k{len(self._globals)}")
        self._namespace[name] = value
        return name


def _is_filled_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value)


def _varies(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(type(item) is not int and _varies(item) for item in value)
    return isinstance(value, _VARYING)


class Mispredicted(Exception):
    """A kernel's result is not what torch's fake tensors have said."""


def _as_predicted(result: Tensor, wanted: tuple[Any, Any, torch.dtype]) -> Tensor:
    """The views that follow rely on the strides, and a copy can have any."""
    shape, stride, dtype = wanted
    if result is None or result.shape != shape or result.dtype is not dtype:
        raise Mispredicted("a kernel gives another shape or dtype than torch has foretold")
    if result.stride() == stride:
        return result
    if all(n < 2 or a == b for n, a, b in zip(shape, stride, result.stride(), strict=True)):
        return result
    return result.new_empty_strided(shape, stride).copy_(result)
