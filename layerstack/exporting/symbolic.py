"""Recording a function on fake tensors, whose sizes may be symbols.

NOTE [Two traces]
`torch.export` records above autograd, where the layers have yet to act. So the function is first
recorded beneath the whole stack and beneath autograd, by the recorder that `jit` uses, on the
symbolic inputs that `torch.export` makes of `dynamic_shapes`. After the passes, that flat graph is
evaluated under `torch.export` like any module, with its weights named, and with all that the first
trace assumed about sizes assumed again.

Fake tensors have no values. When Python asks for one, the graph so far is run on the example to
find it, and a check is added that fails for any other. An integer may stay a symbol: see `counts`.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Generator, SymFloat, SymInt, Tensor, nn
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from layerstack import private
from layerstack.core.ops import (
    Args,
    Kwargs,
    is_differentiable,
    leaves_in,
    map_leaves,
    map_tensors,
    op_of,
    tensors_in,
)
from layerstack.core.shape_dtype import SYMBOLIC
from layerstack.core.stack import with_grad_modes
from layerstack.core.user_patches import unpatched
from layerstack.errors import SourceLine, UnsupportedError, user_line
from layerstack.exporting.counts import Counts
from layerstack.exporting.eager import UndoMode
from layerstack.exporting.own_draws import OwnDraws
from layerstack.exporting.subgraphs import Subgraph, record_subgraphs
from layerstack.graphs.evaluate import Evaluation
from layerstack.graphs.graph import add_call, add_constant, has_effect, line_of, set_line
from layerstack.graphs.recorder import Recorder
from layerstack.inspecting.metadata import FAILED_CHECK
from layerstack.inspecting.quantized import unpacked
from layerstack.ordinary.constructors import assemble
from layerstack.passes.assertions import for_cpp

aten = torch.ops.aten
_READS = (aten.is_nonzero.default, aten._local_scalar_dense.default, aten.item.default)
_DECOMPOSED = (aten.equal.default, aten.allclose.default, aten.dequantize.self)
_SYMBOLS: Any = (SymInt, SymFloat)
# Lazy zeros have no memory, and each call needs its own copy of a `torch.tensor(...)`.
_STAND_INS = {
    aten._efficientzerotensor.default: aten.zeros.default,
    aten.lift_fresh.default: aten.clone.default,
}
_DATA_PLACES = {torch.tensor: 0, torch.as_tensor: 0, Tensor.new_tensor: 1}


class Place(NamedTuple):
    """Where an op comes from."""

    line: SourceLine | None
    # The name and class of each module that was running, outermost first.
    modules: tuple[tuple[str, str], ...]


class Check(NamedTuple):
    line: SourceLine | None
    what: str


class _Example(Evaluation):
    """Runs the graph on the example, as far as it has come."""

    def __init__(self, inputs: Sequence[Tensor], draws: OwnDraws) -> None:
        super().__init__(inputs)
        self._draws = draws
        # The nodes whose values other inputs may change.
        self.varying: set[Node] = set()

    def call(self, node: Node, target: Any, args: Args, kwargs: Kwargs) -> Any:
        sources, sizes = node.all_input_nodes, list(leaves_in(SYMBOLIC, (node.args, node.kwargs)))
        if sizes or not sources or not self.varying.isdisjoint(sources):
            self.varying.add(node)
        if private.is_overload(target) and op_of(target).is_random:
            return self._draws.around(lambda: target(*args, **kwargs))
        return target(*args, **kwargs)


def _one_hot(tensor: Tensor, num_classes: Any = -1) -> Tensor:
    if isinstance(num_classes, int):
        if num_classes != -1:
            return nn.functional.one_hot(tensor, num_classes)
        num_classes = tensor.max().item() + 1
    return tensor.new_zeros(*tensor.shape, num_classes).scatter(-1, tensor.unsqueeze(-1), 1)


class _SizesAsData(TorchFunctionMode):
    """Keeps a size symbolic in `torch.tensor(size)`, and other calls that would read it."""

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        func = unpatched(func)
        kwargs, place = kwargs or {}, _DATA_PLACES.get(func)
        if func is nn.functional.one_hot:
            return _one_hot(*args, **kwargs)
        if func is Tensor.__int__ and args[0].is_floating_point():
            return func(args[0].detach().long())  # Only an integer can be a count.
        if place is None or not any(True for _ in leaves_in(_SYMBOLS, args[place : place + 1])):
            return func(*args, **kwargs)

        def make(data: Any) -> Any:
            return func(*args[:place], data, *args[place + 1 :], **kwargs)

        # A fraction has the default dtype, unless it is about to be given another.
        fraction = torch.float64 if place or kwargs.get("dtype") else None

        def as_tensor(n: Any) -> Tensor:
            return torch.scalar_tensor(n, dtype=torch.int64 if isinstance(n, SymInt) else fraction)

        # In a list, since torch warns of a lone tensor.
        return assemble(make, [map_leaves(_SYMBOLS, as_tensor, args[place])])[0]


class RecordingMode(private.GraphMode):
    """Tells a recorder of each op that leaves the floor, and answers Python's reads."""

    supports_higher_order_operators = True

    def __init__(
        self,
        fakes: Sequence[Tensor],
        example: Sequence[Tensor],
        names: dict[int, str],
        undo: UndoMode,
        counts: Counts,
    ) -> None:
        private.TorchDispatchMode.__init__(self)
        self.recorder = self._outermost = Recorder()
        self.checks: dict[Check, None] = {}
        # The real tensors that the function uses, by their placeholders.
        self.captured: dict[Node, Tensor] = {}
        self._fakes: dict[tuple[Recorder, int], tuple[Tensor, Tensor]] = {}
        self._inputs, self._names, self._undo, self._counts = list(example), names, undo, counts
        self._example = _Example(self._inputs, undo.draws)
        self._example.varying.update(self.recorder.tensors.add_input(x, "input") for x in fakes)
        self._argument_count = len(fakes)
        self._modules: list[tuple[str, str]] = []
        self._forward_places: dict[int, Place] = {}
        self._unpacked: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}

    def record(self, fn: Callable[[], list[Tensor]]) -> Graph:
        thread, hooks = threading.get_ident(), nn.modules.module

        def enter(module: nn.Module, args: Any) -> None:
            if threading.get_ident() == thread:
                cls = type(module)
                name = self._names.get(id(module), cls.__name__)
                self._modules.append((name, f"{cls.__module__}.{cls.__qualname__}"))

        def leave(module: nn.Module, args: Any, result: Any) -> None:
            if threading.get_ident() == thread:
                self._modules.pop()

        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave, always_call=True),
            self,
            _SizesAsData(),
            self._counts.recording(),
        ):
            results = fn()
        graph = self.recorder.finish([self._fake_of(y) for y in results])
        _check_counts(graph, self._counts)
        return graph

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if any(not private.is_fake_class(cls) for cls in types):
            return NotImplemented  # The subclass turns the op into others, which come back here.
        if func.namespace == "prim" or self._is_torchs_own(func, args, kwargs or {}):
            return func(*args, **(kwargs or {}))
        place, start = self._place(), self.recorder.last_node()
        self._undo.note_leaves(args)
        result = self._run(func, args, kwargs or {}, place.line)
        for node in self.recorder.nodes_after(start):
            set_line(node, place.line)
            node.meta["modules"] = place.modules
        return result

    def _is_torchs_own(self, func: Any, args: Args, kwargs: Kwargs) -> bool:
        """Torch derives the backward of a `cond` or a loop in a side trace, on fakes of its own."""
        if private.proxy_mode():
            return True
        writes = private.is_overload(func) and op_of(func).writes
        return not writes and any(map(self._is_unknown, tensors_in((args, kwargs))))

    def _is_unknown(self, tensor: Tensor) -> bool:
        return private.is_fake(tensor) and self.recorder.tensors.lookup(tensor) is None

    def _place(self) -> Place:
        """An op of a backward pass belongs to the line that it differentiates."""
        running = private.running_autograd_node()
        place = self._forward_places.get(-1 if running is None else running)
        if place is None:
            place = Place(user_line(), tuple(self._modules))
        if (last := private.last_autograd_node()) >= 0:
            self._forward_places.setdefault(last, place)
        return place

    def _run(self, func: Any, args: Args, kwargs: Kwargs, line: SourceLine | None) -> Any:
        if any(leaves_in(Generator, (args, kwargs))):
            raise UnsupportedError(
                f"export cannot save {func}.",
                "It draws from a generator of the program's own, which a file cannot hold.",
                "Draw from the default generator, or pass the random numbers in.",
            )
        if not private.is_overload(func):
            args = record_subgraphs(func, map_tensors(self._fake_of, args), self._record_inside)
            return self._record(func, args, kwargs, line)
        if func in _READS[1:] and self.recorder is not self._outermost:
            # Torch's backward of a loop indexes by its counter, which has no single value.
            return self._record(Tensor.item, args, kwargs, line)
        if func in _READS[1:] and (count := self._count_in(args[0], line)) is not None:
            return count
        if func in _READS or func in _DECOMPOSED or op_of(func).is_composite:
            with self:
                return self._decompose(func, args, kwargs, line)
        results = self._record(_STAND_INS.get(func, func), args, kwargs, line)
        return op_of(func).hand_back(args, kwargs, results) if op_of(func).writes else results

    def _decompose(self, func: Any, args: Args, kwargs: Kwargs, line: SourceLine | None) -> Any:
        """Spell an op in others, which this mode then records."""
        if func in _READS:
            return self._read(args[0] != 0 if func is _READS[0] else args[0], line)
        if func is aten.equal.default:
            return args[0].shape == args[1].shape and self._read((args[0] == args[1]).all(), line)
        if func is aten.allclose.default:
            return self._read(torch.isclose(*args, **kwargs).all(), line)
        if func is aten.dequantize.self:
            return self._dequantize(args[0]) if args[0].is_quantized else args[0].float().clone()
        return func.decompose(*args, **kwargs)

    def _record(self, func: Any, args: Args, kwargs: Kwargs, line: SourceLine | None) -> Any:
        args, kwargs = map_tensors(self._fake_of, (args, kwargs))
        results = func(*args, **kwargs)
        node = self.recorder.record(func, args, kwargs, results)
        if func is aten.set_.source_Tensor:  # Its first operand now has the memory of its second.
            node.meta["aliases"] = 1
        elif subgraphs := list(leaves_in(Subgraph, args)):
            node.meta["has_effect"] = any(has_effect(n) for s in subgraphs for n in s.graph.nodes)
        for result in tensors_in(results):
            for dim, size in enumerate(result.shape):
                symbols = private.data_dependent_symbols(size)
                if new := symbols - self._counts.lines.keys():
                    self._counts.lines.update(dict.fromkeys(new, line))
                    self.recorder.record(Tensor.size, (result, dim), {}, size)
                if symbols and self._counts.is_pinned(line) and self.recorder is self._outermost:
                    self._pin(result, dim, line)
        return results

    def _record_inside(self, recorder: Recorder, fn: Callable[[], Any]) -> Any:
        outer, self.recorder = self.recorder, recorder
        try:
            with self:
                results = fn()
            return map_tensors(self._fake_of, results)
        finally:
            self.recorder = outer

    def _fake_of(self, tensor: Tensor) -> Tensor:
        """Return a fake tensor as it is, and capture a real one."""
        if self._is_unknown(tensor):
            raise RuntimeError("A tensor was made with no op, or outside the branch that uses it.")
        if private.is_fake(tensor):
            return tensor
        if tensor.layout is not torch.strided:
            raise UnsupportedError(
                "export cannot save a captured tensor.",
                f"Its layout is {tensor.layout}, and a file holds only dense weights.",
                "Capture tensor.to_dense(), or the indices and values.",
            )
        recorder = self.recorder
        if (recorder, id(tensor)) not in self._fakes:
            fake = private.fake_of(tensor)
            self._fakes[recorder, id(tensor)] = fake, tensor
            if recorder is self._outermost:
                self.captured[recorder.tensors.add_input(fake, "captured")] = tensor
            else:
                recorder.tensors.assign(fake, add_constant(recorder.graph, tensor, None))
        return self._fakes[recorder, id(tensor)][0]

    def _real(self, fake: Tensor) -> tuple[Tensor, bool]:
        """Return a tensor's value for the example, and whether other inputs may change it."""

        def run() -> None:
            new = list(self.captured.values())[len(self._inputs) - self._argument_count :]
            self._inputs += [x.detach().clone() for x in new]  # The graph may write them.
            self._example.advance(self.recorder.graph)

        with private.no_torch_function():
            private.with_no_modes(lambda: with_grad_modes(False, False, run))
        node = self.recorder.tensors.node_of(fake)
        return self._example.values[node], node in self._example.varying

    def _count_in(self, tensor: Tensor, line: SourceLine | None) -> Any:
        """Return a symbol for an integer that Python reads, if it may be one."""
        if is_differentiable(tensor) or tensor.dtype is torch.bool or self._counts.is_pinned(line):
            return None
        tensor = self._record(aten.alias.default, (tensor,), {}, line)
        if not self._real(tensor)[1]:
            return None
        count = self._record(Tensor.item, (tensor,), {}, line)
        if isinstance(count, SymInt):
            self._counts.lines[private.own_symbol(count)] = line
        return count

    def _read(self, tensor: Tensor, line: SourceLine | None) -> Any:
        tensor = aten.alias.default(tensor)
        real, varies = self._real(tensor)
        value = private.with_no_modes(real.item)
        check = Check(line, "a value")
        _assert(tensor.isnan() if value != value else tensor == value, _message(check, repr(value)))
        if varies:
            self.checks[check] = None
        return value

    def _pin(self, result: Tensor, dim: int, line: SourceLine | None) -> None:
        count, check = self._real(result)[0].shape[dim], Check(line, "a count of elements")
        self.recorder.add(_assert_size, (result, dim, count, _message(check, repr(count))), {})
        self.checks[check] = None
        private.assume(result.shape[dim] == count)

    def _dequantize(self, weight: Tensor) -> Tensor:
        """Fake tensors cannot be quantized, so the integers and scales become weights."""
        if id(weight) not in self._unpacked:
            parts = private.with_no_modes(lambda: unpacked(weight))
            name = self._names.get(id(weight), "weight")
            for part, suffix in zip(parts, ("", "_scale", "_zero_point"), strict=True):
                self._names[id(part)] = name + suffix
            integers, scale, zero_point = parts
            self._unpacked[id(weight)] = weight, lambda: (integers.float() - zero_point) * scale
        return self._unpacked[id(weight)][1]()


def _check_counts(graph: Graph, counts: Counts) -> None:
    """Have the program check what the trace has assumed of its counts, once it knows them all."""
    # Only torch sees the number of a loop's turns, and a check would keep an unused loop.
    nodes = [node for node in graph.nodes if "number" in node.meta and not _counts_turns(node)]
    makers = {private.own_symbol(node.meta["number"]): node for node in nodes}

    def add_after(node: Node, target: Any, *args: Any) -> None:
        with graph.inserting_after(node):
            add_call(graph, target, args, None, line_of(node))

    for symbol, node in makers.items():
        # Torch writes what a count was assumed to equal in its place, so the node is asked again.
        count = node.meta["number"]
        if private.expression_of(count) != symbol and not counts.is_pinned(line_of(node)):
            add_after(node, _assume_result, node.target, node.args, count)
    for condition in private.assumptions_about_data():
        symbols = private.data_dependent_symbols(condition)
        if symbols and symbols <= makers.keys():
            add_after(max(makers[symbol] for symbol in symbols), _assume, condition)


def _counts_turns(node: Node) -> bool:
    calls = (call for result in node.all_input_nodes for call in result.all_input_nodes)
    return node.target is Tensor.size and any(call.name.startswith("while_loop") for call in calls)


def _assume(condition: Any) -> None:
    private.assume(condition)


def _assume_result(read: Callable[..., Any], args: Args, count: Any) -> None:
    private.assume(read(*args) == count)


def _assert(holds: Tensor, message: str) -> None:
    # On an accelerator a failed assertion has no message, and ends the process's use of it.
    private.assert_true(holds.reshape(()).cpu(), message)


def _assert_size(tensor: Tensor, dim: int, count: int, message: str) -> None:
    _assert(torch.scalar_tensor(tensor.shape[dim], dtype=torch.int64) == count, message)


def _message(check: Check, outcome: str) -> str:
    where = "an unknown line"
    if check.line is not None:
        where = f"{os.path.basename(check.line.file)}, line {check.line.line}: {check.line.text}"
    return for_cpp(f"{FAILED_CHECK} {check.what} of {outcome} at {where}")
