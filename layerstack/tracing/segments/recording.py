"""The graph of a segment, and the smaller ones that are cut from it."""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.fx import Graph, Node

from layerstack import private
from layerstack.core.generators import default_generators
from layerstack.core.interpreter import Interpreter
from layerstack.core.ops import Args, Kwargs, Op, op_of
from layerstack.core.shape_dtype import TensorMeta, row_major_strides
from layerstack.errors import SourceLine
from layerstack.graphs import guarded
from layerstack.graphs.draws import true_state
from layerstack.graphs.graph import (
    Memory,
    add_call,
    bodies_of,
    draws,
    has_effect,
    is_tensor,
    line_of,
    meta_of,
    op_in,
    results_of,
    set_line,
    written_by,
)
from layerstack.graphs.guarded import GuardedRecorder
from layerstack.graphs.symbols import (
    Symbols,
    carrier_like,
    example_of,
    in_formulas,
)
from layerstack.graphs.tensors import Untraceable, set_requires_grad
from layerstack.passes.checks import check_for, open_demands
from layerstack.tracing.segments.settings import Expected

aten = torch.ops.aten
_DROPOUT = op_of(aten.native_dropout.default)
# Rough times in nanoseconds, for a node and then for each element of its result.
_REPLAYED_NODE, _ELEMENT = 2_000, 1
# What a replay saves on a node of a transform, and so may spend on computing values twice.
_SAVED_ON_NODE = 50_000
# A replay keeps its draws until it ends. They may take this much more than twice its inputs.
MAX_DRAWN_BYTES = 32 * 2**20


class SegmentRecorder(GuardedRecorder):
    """User code runs between the steps and may do anything to a generator, so none is followed.

    It is enough that within a step, only the draws move one.
    """

    may_call_functions = False

    def __init__(self) -> None:
        super().__init__()
        # The generators that the step has drawn from.
        self.used: list[Generator] = []
        self._states: dict[int, tuple[Generator, Tensor]] = {}
        self._has_drawn = self.is_in_composite = False

    def begin_step(self) -> None:
        self.used, self._states = [], {}
        for generator in default_generators():
            self._note_state(generator)

    def end_step(self) -> None:
        # Until the first draw, putting a generator back changes nothing.
        for generator, _ in self._states.values() if self._has_drawn else ():
            self._check_unmoved(generator)

    def before_op(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if not op.is_builtin:
            raise Untraceable(f"it calls the custom op {op}")
        if op.draws(args, kwargs):
            self._before_draw(guarded.shown_generator(op, args, kwargs))
        return super().before_op(op, args, kwargs)

    def _before_draw(self, generator: Generator) -> None:
        self._check_unmoved(generator)
        self.used.append(generator)
        self._has_drawn = True

    def before_construct(self, construct: Any, operands: Args) -> list[Any] | None:
        # One that draws is a duty, whose results a replay keeps without their history.
        if construct.draws and torch.is_grad_enabled() and any(x.requires_grad for x in operands):
            return None
        for generator in construct.generators:
            self._before_draw(generator)
        return []

    def after_construct(self, construct: Any, node: Node, streams: list[Any]) -> None:
        for generator in construct.generators:
            self._note_state(generator)

    def after_op(self, op: Op, args: Args, kwargs: Kwargs, *rest: Any) -> None:
        super().after_op(op, args, kwargs, *rest)
        if op.draws(args, kwargs):
            self._note_state(self.used[-1])

    def line(self) -> None:
        """A step gives its line to all its nodes."""

    def streams_of(self, op: Op, args: Args, kwargs: Kwargs) -> list[Any]:
        return []

    def _note_state(self, generator: Generator) -> None:
        self._states[private.generator_id(generator)] = generator, true_state(generator)

    def _check_unmoved(self, generator: Generator) -> None:
        _, state = self._states.get(private.generator_id(generator), (None, None))
        if state is not None and not torch.equal(state, true_state(generator)):
            raise Untraceable("a chunked vmap or another thread moves a generator between draws")


def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Part fused dropout into its mask and a product, so that the draw needs no values."""
    if op is not _DROPOUT or args[2] is False or not 0 < args[1] < 1:
        return guarded.process(layer, op, args, kwargs)
    blank = guarded.process(layer, op_of(aten.empty_like.default), args[:1], {})
    _, mask = guarded.process(layer, op, (blank, *args[1:]), kwargs)
    product = op_of(aten.native_dropout_backward.default)
    return guarded.process(layer, product, (args[0], mask, 1 / (1 - args[1])), {}), mask


class Recording:
    """A segment's graph as it was recorded. It grows by one step at a time."""

    def __init__(self, graph: Graph, is_exact: bool) -> None:
        self.graph, self.is_exact = graph, is_exact
        # The name under which a replay holds each input, changing number and draw.
        self.sources: dict[Node, str] = {}
        # Whether its strides and dtypes come from hollow tensors, and not from the kernels.
        self.is_predicted = False
        self.symbols: Symbols | None = None
        # The symbols whose values a replay has by now.
        self.carriers: dict[str, Any] = {}
        self._places: dict[Node, int] = {}
        self._memory = Memory(graph)
        self._writers: defaultdict[Node, list[Node]] = defaultdict(list)
        self._budget = self._draws = self._drawn_bytes = 0

    def add_step(
        self, nodes: Sequence[Node], line: SourceLine | None, is_transformed: bool = False
    ) -> list[Node]:
        """Take in a step's nodes. Return those that must run at once: guards, checks and draws."""
        urgent = []
        self._budget += _SAVED_ON_NODE * len(nodes) * is_transformed
        for node in nodes:
            check = check_for(node) if op_in(node) else None
            for each in (node,) if check in (None, node) else (check, node):
                assert each is not None
                self._add(each, line)
                urgent += [each] if _is_urgent(each) else []
        return urgent

    def _add(self, node: Node, line: SourceLine | None) -> None:
        set_line(node, line)
        self._places[node] = len(self._places)
        self._memory.root(node)
        self._budget += _cost(node)
        for target in written_by(node):
            self._writers[self._memory.root(target)].append(node)
        for result in results_of(node) if draws(node) else ():
            if any(self._memory.root(x) is not self._memory.root(result) for x in written_by(node)):
                raise Untraceable(f"{op_in(node)} draws into a second tensor")
            self._drawn_bytes += _bytes_of(result)
            if meta_of(result).requires_grad:
                raise Untraceable(f"autograd differentiates the draw {op_in(node)}")
            self.sources[result], self._draws = f"d{self._draws}", self._draws + 1

    def carry_symbols(self) -> None:
        self.carriers = dict(self.symbols.by_name) if self.symbols else {}

    def check_draws(self, limit: int | None = None) -> None:
        if limit is None and self._drawn_bytes > MAX_DRAWN_BYTES:
            inputs = sum(_bytes_of(node) for node in self.sources if node.op == "placeholder")
            limit = MAX_DRAWN_BYTES + 2 * inputs
        if limit is not None and self._drawn_bytes > limit:
            raise Untraceable("it draws more random numbers than a replay should keep")

    def run_under(self, settings: Expected, nodes: Iterable[Node]) -> None:
        """Have a step's ops run under its own settings."""
        for node in nodes:
            if draws(node) or bodies_of(node):
                raise Untraceable("it draws or loops under other settings than it began with")
            if (op := op_in(node)) and not op.is_view:
                node.meta["settings"] = settings

    def inputs_read_by(self, nodes: Iterable[Node]) -> set[str]:
        readers = (n for n in nodes if (op := op_in(n)) is None or not op.is_view)
        roots = {self._memory.root(x) for node in readers for x in node.all_input_nodes}
        return {self.sources[root] for root in roots if root.op == "placeholder"}

    def charge(self, cut: Cut) -> None:
        """What a duty computes is computed again at the end, which pays only up to a point."""
        self._budget -= sum(_cost(node) for node in cut.nodes if not draws(node))
        if self._budget < 0:
            raise Untraceable(
                "it reads or checks computed values so often that no replay would pay"
            )

    def mark(self) -> int:
        return len(self._places)

    def cut(self, outputs: Sequence[Node], effects: Sequence[Node] = (), start: int = -1) -> Cut:
        """Find what some outputs and effects need. With a `start`, it is a duty of that step."""
        end, is_duty = self.mark(), start >= 0
        start = start if is_duty else end
        found, pending, roots = set[Node](), [*outputs, *effects], set[Node]()
        while pending:
            node = pending.pop()
            if node in found:
                continue
            found.add(node)
            if (root := self._memory.root(node)) not in roots:
                roots.add(root)
                pending += self._writers.get(root, ())
            if self._places.get(node, start) < start and node in self.sources:
                pending += written_by(node)  # It has been drawn already.
            else:
                pending += node.all_input_nodes if not is_duty else _valued_operands(node)
        nodes = sorted(found, key=lambda node: self._places.get(node, -1))
        done = {node for node in nodes if self._places.get(node, -1) < start}
        return Cut(self, nodes, done, outputs)


class Cut:
    """A part of a recording. The nodes that are `done` have had their effects already."""

    def __init__(
        self,
        recording: Recording,
        nodes: list[Node],
        done: set[Node],
        outputs: Sequence[Node],
    ) -> None:
        self.nodes, self._done, self._outputs = nodes, done, outputs
        self.symbols, self.is_predicted = recording.symbols, recording.is_predicted
        self.is_exact = recording.is_exact
        sources, self._carriers = recording.sources, recording.carriers
        self._draws = {node for node in nodes if node in sources and node not in done}
        self._given = {node: sources[node] for node in nodes if node in done and node in sources}

    def sources(self) -> list[str]:
        """Name what a replay must supply, in the order of the graph's placeholders."""
        return [*self._given.values(), *self._carriers]

    def graph(self) -> Graph:
        graph, copies, noise = Graph(), dict[Node, Node](), dict[Node, Node]()
        inputs = {node: graph.placeholder(name) for node, name in self._given.items()}
        for name, size in self._carriers.items():
            graph.placeholder(name).meta.update(tensor=carrier_like(size), line=None)
        for node in self.nodes:
            if node.op == "placeholder":
                copies[node] = inputs[node]
                copies[node].meta = dict(node.meta)
            elif node in inputs:
                copies[node] = _with_noise(node, inputs[node], copies)
            else:
                copies[node] = self._copy(graph, node, copies)
            if node in self._draws:
                noise[node] = _snapshot(copies[node])
        set_line(graph.output(tuple(noise.get(y) or copies[y] for y in self._outputs)), None)
        return graph

    def _copy(self, graph: Graph, node: Node, copies: dict[Node, Node]) -> Node:
        if node.op == "get_attr":
            return graph.node_copy(node)

        def operand(x: Node) -> Node:
            return copies.get(x) or _blank(graph, meta_of(x), line_of(node))

        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), operand)
        target: Any = node.target
        copy = add_call(graph, target, args, kwargs, None)
        copy.meta.update(node.meta)
        if node in self._done:
            copy.meta.update(checked=True, has_effect=False)
        if "settings" in node.meta:
            copy.target = functools.partial(node.meta["settings"].run, target)
            copy.meta.update(has_effect=True, writes=bool(written_by(node)))
        return copy


def _snapshot(draw: Node) -> Node:
    """Copy what a draw has given, before a later op of its step writes that."""
    options = {"memory_format": torch.contiguous_format}
    node = add_call(draw.graph, aten.clone.default, (draw,), options, line_of(draw))
    node.meta["tensor"] = _contiguous(meta_of(draw))
    return node


def _with_noise(draw: Node, noise: Node, copies: dict[Node, Node]) -> Node:
    """Stand in for a draw with a copy of what it gave, since later ops may write the result."""
    like, line, graph = meta_of(draw), line_of(draw), noise.graph
    noise.meta["tensor"] = _contiguous(like)
    set_line(noise, line)
    if not written_by(draw) and in_formulas(like)[:2] == in_formulas(meta_of(noise))[:2]:
        node = add_call(graph, aten.clone.default, (noise,), None, line)
    else:
        target = copies[written_by(draw)[0]] if written_by(draw) else _blank(graph, like, line)
        node = add_call(graph, aten.copy_.default, (target, noise), None, line)
        node.meta["aliases"] = 0
    node.meta["tensor"] = like
    return node


def _contiguous(like: TensorMeta) -> TensorMeta:
    """Unlike `passes.layouts.contiguous`, it compares no symbol, which would add a condition."""
    sizes = [n if example_of(n) else 1 for n in like.shape]
    return like.in_own_memory()._replace(stride=row_major_strides(sizes))


def _blank(graph: Graph, like: TensorMeta, line: SourceLine | None) -> Node:
    options = {"dtype": like.dtype, "device": like.device}
    node = add_call(graph, aten.empty_strided.default, (like.shape, like.stride), options, line)
    node.meta["tensor"] = like.in_own_memory()._replace(requires_grad=False)
    return node


def _valued_operands(node: Node) -> list[Node]:
    """Leave out an operand that gives only its shape."""
    op = op_in(node)
    is_template = op is not None and (op.takes_only_shape or op.overload is aten.bernoulli.p)
    return node.all_input_nodes[is_template:]


def _bytes_of(node: Node) -> int:
    return _numel(node) * meta_of(node).dtype.itemsize


def _numel(node: Node) -> int:
    return math.prod(map(example_of, meta_of(node).shape))


def _cost(node: Node) -> int:
    op = op_in(node)
    computes = is_tensor(node) and node.op == "call_function" and not (op and op.is_view)
    return _REPLAYED_NODE + (_ELEMENT * _numel(node) if computes else 0)


def _is_urgent(node: Node) -> bool:
    if bodies := bodies_of(node):
        inner = (n for body in bodies for n in body.graph.nodes)
        return any(_is_urgent(n) or (op_in(n) and open_demands(n) not in ((), [])) for n in inner)
    return node.target not in (set_requires_grad, operator.getitem) and has_effect(node)
