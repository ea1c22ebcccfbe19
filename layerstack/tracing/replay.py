"""The `replay` back end: a graph as straight-line Python, with no compiler."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import TracebackType
from typing import Any

from torch.fx import Graph, Node

from layerstack.errors import SourceLine
from layerstack.graphs.graph import line_of, op_in
from layerstack.tracing.bindings import binding_for

_FILE = "<layerstack.jit>"


class Program:
    """A graph as a Python function, `run`, from the placeholders' values to a tuple of outputs."""

    def __init__(self, graph: Graph) -> None:
        self._namespace: dict[str, Any] = {}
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
                statement += f"; del {', '.join(dead)}" if dead else ""
                free += dead
            else:
                continue
            statements.append(statement)
            self._lines.append(line_of(node))
        return statements

    def _call(self, node: Node) -> str:
        arguments = [self._spell(value) for value in node.args]
        if node.target is operator.getitem:
            return f"{arguments[0]}[{arguments[1]}]"
        op = op_in(node)
        fn = binding_for(op, node.args, node.kwargs) if op else node.target
        arguments += [f"{name}={self._spell(value)}" for name, value in node.kwargs.items()]
        return f"{self._global(fn)}({', '.join(arguments)})"

    def _spell(self, value: Any) -> str:
        if isinstance(value, Node):
            return self._locals.get(value) or self._global(value.meta["constant"])
        if isinstance(value, list | tuple) and _holds_node(value):
            return f"({''.join(f'{self._spell(item)}, ' for item in value)})"
        if value is None or type(value) in (bool, int):
            return repr(value)
        return self._global(list(value) if isinstance(value, list) else value)

    def _global(self, value: Any) -> str:
        name = self._globals.setdefault(id(value), f"k{len(self._globals)}")
        self._namespace[name] = value
        return name


def _holds_node(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_node, value))
    return isinstance(value, Node)
