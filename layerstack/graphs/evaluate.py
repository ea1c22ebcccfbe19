"""Running a graph node by node, as ordinary torch code that any stack or tracer can see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from layerstack import private
from layerstack.core import keys
from layerstack.core.ops import Args, Kwargs, map_leaves, tensors_in
from layerstack.core.shape_dtype import SYMBOLIC
from layerstack.core.stack import grad_modes, with_grad_modes
from layerstack.graphs.graph import WholeCall, is_tensor, meta_of, outputs_of


def evaluate(graph: Graph, args: Sequence[Tensor]) -> list[Tensor]:
    """Run a graph. Arguments beyond its placeholders are ignored."""
    return Evaluation(args).run(graph)


class Evaluation:
    """One run of a graph, which may still be growing."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.values: dict[Node, Any] = {}
        self._args, self._args_used = args, 0
        # What each symbolic size of the recording is in this run, by its expression.
        self._sizes: dict[object, Any] = {}

    def run(self, graph: Graph) -> list[Tensor]:
        self.advance(graph)
        return [self.values[node] for node in outputs_of(graph)]

    def advance(self, graph: Graph) -> None:
        """Run the nodes that have not run yet."""
        values, modes = self.values, grad_modes()
        with private.exclude_keys(keys.AUTOCAST):  # Its casts are in the graph.
            for node in graph.nodes:
                if node in values:
                    continue
                if node.op == "call_function":
                    self._run_call(node, modes)
                elif node.op == "placeholder":
                    self._take_argument(node)
                elif node.op == "get_attr":
                    values[node] = node.meta["constant"]

    def call(self, node: Node, target: Any, args: Args, kwargs: Kwargs) -> Any:
        """Make one call. A subclass may do more."""
        return target(*args, **kwargs)

    def whole_of(self, node: Node) -> WholeCall | None:
        """Return the call of a composite op that is to be made in place of a node."""
        return node.meta.get("whole")

    def with_sizes(self, values: Any) -> Any:
        """Replace the recording's symbolic numbers by what they are in this run."""
        return map_leaves(SYMBOLIC, lambda n: private.with_sizes(n, self._sizes), values)

    def learn(self, recorded: Any, actual: Any) -> None:
        """Note what one of the recording's numbers is in this run, if it is symbolic."""
        if isinstance(recorded, SYMBOLIC):
            self._sizes.setdefault(private.expression_of(recorded), actual)

    def _take_argument(self, node: Node) -> None:
        value = self.values[node] = self._args[self._args_used]
        self._args_used += 1
        for dim, size in enumerate(meta_of(node).shape if is_tensor(node) else ()):
            if not isinstance(size, int):
                self.learn(size, value.shape[dim])

    def _run_call(self, node: Node, modes: tuple[bool, bool]) -> None:
        whole = self.whole_of(node)
        source = whole or node
        args = map_arg(source.args, self.values.__getitem__)
        kwargs = map_arg(source.kwargs, self.values.__getitem__) if source.kwargs else {}
        if self._sizes:
            args, kwargs = self.with_sizes((args, kwargs))
        reverse, forward = whole.grad_modes if whole else node.meta.get("grad_modes", modes)
        if (wanted := (reverse and modes[0], forward and modes[1])) == modes:
            result = self.call(node, source.target, args, kwargs)
        else:
            result = with_grad_modes(*wanted, lambda: self.call(node, source.target, args, kwargs))
        if whole is None:
            self.values[node] = result
        else:
            for each, tensor in zip(whole.tensors, tensors_in((args, kwargs, result)), strict=True):
                self.values.setdefault(each, tensor)
            for part in whole.parts:
                self.values.setdefault(part, None)
        if "number" in node.meta:
            self.learn(node.meta["number"], result)
