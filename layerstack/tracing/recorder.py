"""The layer at the bottom of the stack that writes down each op as it runs.

It wraps nothing: real tensors flow through, and a weak table tells the node of each. What a graph
could not repeat *spoils* the recording. The function then runs on unrecorded, and its results are
still right.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Generator, Tag, Tensor, nn
from torch.fx import Graph, Node

from layerstack.core import private, private_jit
from layerstack.core.interpreter import CustomInterpreterMeta, Handlers, Interpreter
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, map_leaves, op_of, tensors_in
from layerstack.errors import SourceLine, user_line
from layerstack.tracing import guards
from layerstack.tracing.draws import Stream, Streams
from layerstack.tracing.graph import Info, add_call, add_constant, draws, info

aten = torch.ops.aten
PLAIN_TYPES = (Tensor, nn.Parameter)
# Decomposed, these would guard on a number where Python sees only a truth.
_KEPT_WHOLE = (op_of(aten.is_nonzero.default), op_of(aten.allclose.default))
# What these return is fixed by the key of the trace.
_READ_METADATA = ("is_same_size", "_has_same_storage_numel")
_UNREPEATABLE = {
    "_make_dual": "it uses torch.autograd.forward_ad (layerstack.jvp can be recorded)",
    "set_": "it points a tensor at other memory with set_",
}


class Spoiled(Exception):
    """The recording cannot go on, for the reason given."""


class Recorder:
    """One recording: the graph so far, and what a replay must know besides."""

    def __init__(self, generators: Iterable[Generator] = ()) -> None:
        self.graph = Graph()
        self.spoiled: tuple[str, SourceLine | None] | None = None
        # Placeholders, with the tensor that each stood for.
        self.inputs: dict[Node, weakref.ref[Tensor]] = {}
        self.known: dict[int, tuple[weakref.ref[Tensor], Node]] = {}
        self.streams = Streams(generators)
        # What each guard saw, and where.
        self.outcomes: list[tuple[str, SourceLine | None]] = []
        self.written: dict[Node, None] = {}
        self.drawn: dict[Stream, None] = {}
        # How many of `written` and of `drawn` came before the last guard.
        self.undone = (0, 0)
        self.undo: guards.Undo | None = None
        # The aliases that the function got for its arguments, and the arguments.
        self.originals: dict[int, Tensor] = {}
        self._by_memory: weakref.WeakKeyDictionary[Any, dict[Any, Node]]
        self._by_memory = weakref.WeakKeyDictionary()
        self._inputs_by_memory: dict[int, list[Node]] = {}

    def spoil(self, reason: str) -> None:
        self.spoiled = self.spoiled or (reason, user_line())

    def attempt(self, step: Callable[..., Any], *args: Any) -> Any:
        """Take a step of the recording, unless that is spoiled or the step spoils it."""
        if self.spoiled:
            return None
        try:
            with private.no_torch_function(), private.no_dispatch():
                return step(*args)
        except Spoiled as reason:
            self.spoil(str(reason))
            return None

    # Tensors

    def add_input(self, tensor: Tensor, name: str) -> Node:
        _check_plain(tensor)
        last = next(reversed(self.inputs), None)
        with self.graph.inserting_after(last) if last else self.graph.inserting_before(None):
            node = self.graph.placeholder(name)
        node.target = node.name
        node.meta.update(info=Info.of(tensor), line=user_line())
        self.inputs[node] = weakref.ref(tensor)
        self.known[id(tensor)] = weakref.ref(tensor), node
        self._inputs_by_memory.setdefault(private.storage_id(tensor), []).append(node)
        return node

    def inputs_sharing(self, tensor: Tensor) -> list[Node]:
        return self._inputs_by_memory.get(private.storage_id(tensor), [])

    def node_of(self, tensor: Tensor) -> Node:
        reference, node = self.known.get(id(tensor), (None, None))
        if reference is None or node is None or reference() is not tensor:
            node = self._meet(tensor)
        if tensor.requires_grad != info(node).requires_grad:
            node = self._note_requires_grad(tensor, node)
        return node

    def _meet(self, tensor: Tensor) -> Node:
        """Find the node for a tensor that no op has returned."""
        _check_plain(tensor)
        aliases = self._by_memory.get(tensor.untyped_storage())
        if aliases is None:
            return self.add_input(tensor, "captured")
        # Autograd hands back a saved result, and `nn.Parameter` its data, as a new object.
        node = aliases.get(_geometry(tensor))
        if node is None:
            raise Spoiled("it makes a view of a tensor with no op")
        node = self._detached(node) if tensor.is_leaf else node
        self.known[id(tensor)] = weakref.ref(tensor), node
        return node

    def _note_requires_grad(self, tensor: Tensor, node: Node) -> Node:
        """Catch up with a tensor that began or ceased to require grad with no op."""
        if not tensor.requires_grad:
            node = self._detached(node)
        elif tensor.is_leaf:
            node = add_call(self.graph, set_requires_grad, (node,), None, user_line())
            node.meta.update(info=Info.of(tensor), aliases=0, writes=True)
        else:  # A value that requires grad was written through another view.
            node = add_call(self.graph, aten.alias.default, (node,), None, user_line())
            node.meta.update(info=Info.of(tensor), aliases=0)
        self.known[id(tensor)] = weakref.ref(tensor), node
        return node

    def _detached(self, node: Node) -> Node:
        if not info(node).requires_grad:
            return node
        detached = add_call(self.graph, aten.detach.default, (node,), None, user_line())
        detached.meta.update(info=info(node)._replace(requires_grad=False), aliases=0)
        return detached

    def _bind(self, node: Node, result: Any, operands: list[Tensor]) -> None:
        """Note what a call returned."""
        line = node.meta["line"]
        if isinstance(result, Tensor):
            _check_plain(result)
            node.meta["info"] = Info.of(result)
            if not torch.is_grad_enabled():
                node.meta["info"] = info(node)._replace(requires_grad=False)
            memory = result.untyped_storage()
            shared = [i for i, t in enumerate(operands) if t.untyped_storage() is memory]
            if shared:
                node.meta["aliases"] = shared[0]
            # Under no_grad, a written tensor keeps its history and so its node.
            if info(node).requires_grad or not (result.requires_grad and self._is_traced(result)):
                self.known[id(result)] = weakref.ref(result), node
                if not shared or memory in self._by_memory:
                    aliases = self._by_memory.setdefault(memory, {})
                    if result.requires_grad or _geometry(result) not in aliases:
                        aliases[_geometry(result)] = node
        elif isinstance(result, list | tuple):
            for i, item in enumerate(result):
                if item is not None:
                    part = add_call(self.graph, operator.getitem, (node, i), None, line)
                    self._bind(part, item, operands)
        elif isinstance(result, int | float | complex):
            self._guard(node, result)
        elif result is not None:
            raise Spoiled(f"an op returns a {type(result).__name__}")

    # Guards

    def _guard(self, node: Node, outcome: Any) -> None:
        line = node.meta["line"]
        add_call(self.graph, guards.guard, (node, outcome, len(self.outcomes)), None, line)
        self.outcomes.append((repr(outcome), line))
        self.undone = len(self.written), len(self.drawn)

    def guard_on(self, reader: Callable[[Tensor], Any], tensor: Tensor) -> None:
        """Hold the trace to what `reader` gives for this tensor now."""
        node = add_call(self.graph, reader, (self.node_of(tensor),), None, user_line())
        self._guard(node, reader(tensor.resolve_conj().resolve_neg()))

    # Calls

    def before_call(self, op: Op, args: Args, kwargs: Kwargs) -> tuple[Node, list[Stream]]:
        """Add the node for a call that is about to run, and list what it may draw from."""
        if op.name in _UNREPEATABLE or "c10d" in op.namespace:
            raise Spoiled(_UNREPEATABLE.get(op.name, f"it talks to other processes with {op}"))
        line = user_line()
        streams = self._streams_of(op, args, kwargs, line)
        target: Any = op.overload
        if op.is_inplace_view:
            if self.inputs_sharing(args[0]) and self._is_input(args[0]):
                raise Spoiled(f"it reshapes an argument or a captured tensor in place with {op}")
            if op.functional is not None and op.functional.is_view:
                target = op.functional.overload
        if op.name == "lift_fresh" and not self._is_traced(args[0]):
            return self._add_literal(args[0], line), []
        values, options = map_leaves(Tensor, self._operand, (args, kwargs))
        if streams and "generator" in op.parameters:
            values, options = map_leaves(
                Generator, lambda _: streams[0].generator, (values, options)
            )
        if op.writes and target is op.overload:
            for tensor in op.written(args, kwargs):
                self.note_write(tensor)
        node = add_call(self.graph, target, values, options, line)
        node.meta["derivative"] = private_jit.in_backward() or private.dual_level() >= 0
        return node, streams

    def after_call(
        self, op: Op, args: Args, kwargs: Kwargs, node: Node, streams: list[Stream], result: Any
    ) -> None:
        for stream in streams:
            if stream.note_draw(node):
                self.drawn[stream] = None
        is_literal = op.name == "lift_fresh" and node.target is not op.overload
        self._bind(node, result, [] if is_literal else list(tensors_in((args, kwargs))))
        if op.is_inplace_view:
            self.known[id(result)] = weakref.ref(result), node
        if _shape_depends_on_values(op, args):
            for tensor in tensors_in(result):
                self.guard_on(guards.shape_of, tensor)
        if op.name == "_pack_padded_sequence":  # Later kernels read the batch sizes directly.
            self.guard_on(guards.values_of, result[1])

    def _operand(self, tensor: Tensor) -> Node:
        node = self.node_of(tensor)
        return node if torch.is_grad_enabled() else self._detached(node)

    def _is_input(self, tensor: Tensor) -> bool:
        return any(self.inputs[node]() is tensor for node in self.inputs_sharing(tensor))

    def _is_traced(self, tensor: Tensor) -> bool:
        return id(tensor) in self.known and self.known[id(tensor)][0]() is tensor

    def _add_literal(self, tensor: Tensor, line: SourceLine | None) -> Node:
        """Record a `torch.tensor(...)`. Each call gets a copy, which it may write or return."""
        _check_plain(tensor)
        if not tensor.untyped_storage().resizable():
            raise Spoiled("it makes a tensor on a NumPy array's memory (make it outside instead)")
        constant = add_constant(self.graph, tensor.clone(), line)
        return add_call(self.graph, aten.clone.default, (constant,), None, line)

    def note_write(self, tensor: Tensor) -> None:
        inputs = self.inputs_sharing(tensor)
        self.written.update(dict.fromkeys(inputs))
        if inputs and self.undo is not None:
            self.undo.save(tensor.detach())

    def _streams_of(
        self, op: Op, args: Args, kwargs: Kwargs, line: SourceLine | None
    ) -> list[Stream]:
        if not op.is_builtin:
            streams = list(self.streams)
        elif op.is_random and draws(op, named := op.bind(args, kwargs)):
            device = named.get("device") or next((t.device for t in tensors_in(args)), "cpu")
            stream = self.streams.of(named.get("generator"), torch.device(device))
            if stream is None:
                raise Spoiled("it draws from a generator that it may have made itself")
            streams = [stream]
        else:
            return []
        self.catch_up(streams, line)
        return streams

    def catch_up(self, streams: Iterable[Stream], line: SourceLine | None) -> None:
        if not all(stream.catch_up(self.graph, line) for stream in streams):
            raise Spoiled("it seeds a generator")


def set_requires_grad(tensor: Tensor) -> Tensor:
    return tensor.requires_grad_()


def _geometry(tensor: Tensor) -> Info:
    return Info.of(tensor)._replace(requires_grad=False)


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def _check_plain(tensor: Tensor) -> None:
    if not is_plain(tensor):
        raise Spoiled("it uses a sparse, nested or quantized tensor, or a tensor subclass")


def _shape_depends_on_values(op: Op, args: Args) -> bool:
    if op.name == "index":
        return any(t.dtype in (torch.bool, torch.uint8) for t in tensors_in(args[1]))
    return not op.is_builtin or Tag.dynamic_output_shape in op.overload.tags


def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    # Only primitive ops tell the truth about what they alias, write and draw.
    if op.is_composite and op not in _KEPT_WHOLE:
        return under(layer, op.run_composite, *args, **kwargs)
    return send_to_next(layer, op, args, kwargs)


def send_to_next(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    recorder: Recorder = layer.token.state
    below = layer.below
    if op.namespace == "profiler" or op.name in _READ_METADATA:
        return below.handlers.process(below, op, args, kwargs)
    if op.name == "_efficientzerotensor":
        op = op_of(aten.zeros.default)
    noted = recorder.attempt(recorder.before_call, op, args, kwargs)
    try:
        result = below.handlers.process(below, op, args, kwargs)
    except Exception:
        recorder.spoil(f"it catches an error of {op}")
        raise
    if op.is_inplace_view and id(args[0]) in recorder.originals:
        below.handlers.process(below, op, (recorder.originals[id(args[0])], *args[1:]), kwargs)
    if noted is not None:
        recorder.attempt(recorder.after_call, op, args, kwargs, *noted, result)
    return result


def reveal(layer: Interpreter, tensor: Tensor) -> Tensor:
    recorder: Recorder = layer.token.state
    recorder.attempt(recorder.guard_on, guards.values_of, tensor)
    return tensor


def recording_layer(recorder: Recorder) -> Interpreter:
    handlers = Handlers(process, send_to_next, reveal, new_state=lambda: recorder)
    return Interpreter.custom(CustomInterpreterMeta("jit"), handlers)
