"""Recording real tensors for `jit`, as a layer at the bottom of the stack.

The layer wraps nothing. Each value that Python reads gets a guard in the graph. On meeting what a
graph could not repeat, the recording is *refused*: the function runs on unrecorded, and its results
are still right.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from layerstack import private
from layerstack.core.aliases import UNCOUNTED
from layerstack.core.generators import HIDDEN, generator_of
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import under
from layerstack.core.ops import Args, Kwargs, Op, map_tensors, op_of, operands_of, tensors_in
from layerstack.core.stack import run_on
from layerstack.errors import SourceLine, user_line
from layerstack.graphs import guards, sparse
from layerstack.graphs.draws import Stream, Streams
from layerstack.graphs.graph import add_call, add_constant, has_effect
from layerstack.graphs.recorder import Recorder
from layerstack.graphs.tensors import AutogradTable, Untraceable
from layerstack.rules.nn.recurrent import dropout_of
from layerstack.rules.nn.unrolled import CELLS

aten = torch.ops.aten
# These decompose to `item()`. Kept whole, the guard is on true or false, and not on a number.
_KEPT_WHOLE = (op_of(aten.is_nonzero.default), op_of(aten.allclose.default))
# These read only shapes, which the cache key already fixes, so they need no guard.
_READ_METADATA = ("is_same_size", "_has_same_storage_numel")
_UNREPEATABLE = {
    "_make_dual": "it uses torch.autograd.forward_ad (layerstack.jvp can be recorded)",
    "set_": "it points a tensor at other memory with set_",
}


class Cause(NamedTuple):
    """Why a call was not recorded or not replayed, as a clause, and where."""

    reason: str
    line: SourceLine | None

    def __str__(self) -> str:
        return f"{self.reason}\n{self.line}" if self.line else self.reason


@dataclass
class Facts:
    """What is known only once a recording has ended. A Function's node reads it in a replay."""

    differentiates: bool = False
    # Whether a Function called native code of its own.
    calls_extension: bool = False
    # Whether a replay calls a Function again.
    repeats_function: bool = False


class GuardedRecorder(Recorder):
    """A recorder that also notes what a replay must check, and what it may have to undo."""

    tensors: AutogradTable
    # Whether its graph may call a Function again, and so run the user's code.
    may_call_functions = True

    def __init__(self) -> None:
        super().__init__()
        self.tensors = AutogradTable(self.graph)
        self.streams = Streams()
        self.refusal: Cause | None = None
        # What each guard saw, and where.
        self.outcomes: list[tuple[str, SourceLine | None]] = []
        # The placeholders that were written, and the streams that were drawn from, in order.
        self.written: dict[Node, None] = {}
        self.drawn: dict[Stream, None] = {}
        # How many of those writes came before the last guard, and so are undone if a guard fails.
        self.undone = 0
        # If set, it saves each input before the first write to it.
        self.undo: guards.Undo | None = None
        # The arguments, by the ids of the aliases that the function got for them.
        self.originals: dict[int, Tensor] = {}
        # Set once the recording has been refused, and the aliases no longer stand for them.
        self.passes_originals = False
        self.facts = Facts()
        # The memory that sparse tensors share with dense ones.
        self._sparse_parts: weakref.WeakSet[Any] = weakref.WeakSet()
        # The autograd nodes of Functions, which hold tensors that the user has not stored.
        self.function_nodes: weakref.WeakSet[Any] = weakref.WeakSet()
        # Set inside a Function's `forward`, which may leave PyTorch since a replay can call it.
        self.on_leaving: Callable[[], None] | None = None

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or Cause(reason, user_line())

    def leave(self, reason: str) -> None:
        """Note that tensors go to or come from code outside PyTorch."""
        if self.on_leaving is None:
            self.refuse(reason)
        else:
            self.on_leaving()

    def attempt(self, step: Callable[..., Any], *args: Any) -> Any:
        """Take a step of the recording, unless that was refused. The step may refuse it."""
        if self.refusal:
            return None
        try:
            with private.no_torch_function(), private.no_dispatch():
                return step(*args)
        except Untraceable as reason:
            self.refuse(str(reason))
            return None

    def original(self, leaf: Any) -> Any:
        return self.originals.get(id(leaf), leaf)

    def for_autograd(self, values: Any) -> Any:
        return map_tensors(self.original, values) if self.passes_originals else values

    def guard(self, node: Node, outcome: Any) -> None:
        """Add a check that a node has, in each replay, the Python value that it has now."""
        line = node.meta["line"]
        add_call(self.graph, guards.guard, (node, outcome, len(self.outcomes)), None, line)
        self.outcomes.append((repr(outcome), line))
        self.undone = len(self.written)

    def guard_on(self, reader: Callable[[Tensor], Any], tensor: Tensor) -> None:
        node = add_call(self.graph, reader, (self.tensors.node_of(tensor),), None, user_line())
        node.meta["has_effect"] = reader is not guards.values_of  # Equal reads are merged.
        self.guard(node, reader(tensor))

    def before_op(self, op: Op, args: Args, kwargs: Kwargs) -> tuple[Node, list[Stream]]:
        """Add the node for a call that is about to run, and list what it may draw from."""
        if op.name in _UNREPEATABLE or "c10d" in op.namespace:
            raise Untraceable(_UNREPEATABLE.get(op.name, f"it talks to other processes with {op}"))
        if op.name == "lift_fresh" and self.tensors.lookup(args[0]) is None:
            return self._add_literal(args[0], user_line()), []
        if streams := self.streams_of(op, args, kwargs):
            self.catch_up(streams)
        if op.is_inplace_view and self.tensors.is_outside(args[0]):
            raise Untraceable(f"it reshapes an argument or a captured tensor in place with {op}")
        node = self.add(op.overload, args, kwargs)
        if op.writes and node.target is op.overload:
            for tensor in op.written(args, kwargs):
                self.note_write(tensor)
        self.facts.differentiates |= node.meta["derivative"]
        return node, streams

    def run(self, floor: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        return floor.handlers.process(floor, op, args, kwargs)

    def after_op(
        self, op: Op, args: Args, kwargs: Kwargs, node: Node, streams: list[Stream], result: Any
    ) -> None:
        for stream in streams:
            if stream.note_draw(node):
                self.drawn[stream] = None
        is_literal = op.name == "lift_fresh" and node.target is not op.overload
        given = operands_of(op, args, kwargs)
        self.bind(node, result, [] if is_literal else given)
        if op.is_inplace_view and result.requires_grad and not torch.is_grad_enabled():
            raise Untraceable(f"it runs {op} under no_grad on a tensor that requires grad")
        made = [result] if isinstance(result, Tensor) else [*tensors_in(result)]
        is_part = self._note_sparse(op, node, given, made)
        if is_part or not op.is_builtin or op.shape_depends_on_values(args):
            for tensor in made:
                self.guard_on(guards.shape_of, tensor)
        if op.name == "_pack_padded_sequence":  # Later kernels read the batch sizes directly.
            self.guard_on(guards.values_of, result[1])

    def before_construct(self, construct: Any, operands: Args) -> list[Stream] | None:
        """List what a `cond` or a loop may draw from, or return None to have its ops recorded."""
        streams = list(map(self._stream_of, construct.generators))
        self.catch_up(streams)
        return streams

    def run_construct(self, construct: Any, operands: Args) -> Any:
        return construct(*operands)

    def after_construct(self, construct: Any, node: Node, streams: list[Stream]) -> None:
        for stream in streams:
            stream.note_draw(node)
            self.drawn[stream] = None  # Even if it has not drawn on this path.

    def _note_sparse(self, op: Op, node: Node, given: list[Tensor], made: list[Tensor]) -> bool:
        """Hide a call on sparse tensors. Tell whether it gives a part, whose size may change."""
        if not any(map(sparse.is_sparse, (*given, *made))):
            return False
        if op.writes or op.is_random:
            raise Untraceable(f"it runs {op} on a sparse tensor")
        node.meta["has_effect"] = has_effect(node)
        node.target = sparse.Opaque(op)
        node.meta.pop("aliases", None)
        parts = sparse.memories(made if op.is_view else given if sparse.takes_parts(op) else [])
        self._sparse_parts.update(parts)
        return op.is_view and bool(parts)

    def bind_python_value(self, node: Node, value: Any) -> None:
        if not isinstance(value, int | float | complex):
            raise Untraceable(f"an op returns a {type(value).__name__}")
        self.guard(node, value)

    def _add_literal(self, tensor: Tensor, line: SourceLine | None) -> Node:
        """Record a `torch.tensor(...)`. Each call gets a copy, which it may write or return."""
        self.tensors.check(tensor)
        if not tensor.untyped_storage().resizable():
            self.leave("it makes a tensor on a NumPy array's memory")
        constant = add_constant(self.graph, tensor.clone(), line)
        return add_call(self.graph, aten.clone.default, (constant,), None, line)

    def note_write(self, tensor: Tensor) -> None:
        if sparse.is_sparse(tensor) or tensor.untyped_storage() in self._sparse_parts:
            raise Untraceable("it writes a sparse tensor, or a part of one")
        inputs = self.tensors.inputs_sharing(tensor)
        if not inputs and tensor.untyped_storage() in UNCOUNTED and self.tensors.has_history:
            raise Untraceable("it writes through .data, and plain autograd may have saved that")
        self.written.update(dict.fromkeys(inputs))
        if inputs and self.undo is not None:
            self.undo.save(tensor.detach())

    def streams_of(self, op: Op, args: Args, kwargs: Kwargs) -> list[Stream]:
        if not op.is_builtin:
            return list(self.streams)
        if not op.draws(args, kwargs):
            return []
        return [self._stream_of(shown_generator(op, args, kwargs))]

    def _stream_of(self, generator: torch.Generator) -> Stream:
        stream = self.streams.of(generator)
        if self.undo is not None:
            self.undo.save_generator(stream.generator)
        return stream

    def catch_up(self, streams: Iterable[Stream]) -> None:
        if not all(stream.catch_up(self.graph) for stream in streams):
            raise Untraceable("it seeds a generator")


def shown_generator(op: Op, args: Args, kwargs: Kwargs) -> torch.Generator:
    if (generator := generator_of(op, args, kwargs)) is None:
        raise Untraceable(HIDDEN)
    return generator


def _is_for_cudnn(op: Op, args: Args) -> bool:
    """Whether this is a recurrent network on CUDA, which must be recorded whole.

    Its composite kernel compares the addresses of the weights, which a graph cannot repeat. One
    with dropout is decomposed all the same, and so refused: cuDNN's draws cannot be taken back.
    """
    return op.name in CELLS and args[0].is_cuda and not dropout_of(op.bind(args, {}))


def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    # Only primitive ops tell the truth about what they alias, write and draw.
    if op.is_composite and op not in _KEPT_WHOLE and not _is_for_cudnn(op, args):
        return under(layer, op.run_composite, *args, **kwargs)
    return send_to_next(layer, op, args, kwargs)


def send_to_next(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    recorder: GuardedRecorder = layer.token.state
    below = layer.below
    if op.namespace == "profiler" or op.name in _READ_METADATA:
        return below.handlers.process(below, op, args, kwargs)
    if op.name == "_efficientzerotensor":  # It has no memory.
        op = op_of(aten.zeros.default)
    if not op.is_inplace_view:
        args, kwargs = recorder.for_autograd((args, kwargs))
    noted = recorder.attempt(recorder.before_op, op, args, kwargs)
    try:
        result = recorder.run(below, op, args, kwargs)
    except Exception:
        recorder.refuse(f"it catches an error of {op}")
        raise
    if op.is_inplace_view and id(args[0]) in recorder.originals:
        below.handlers.process(below, op, (recorder.original(args[0]), *args[1:]), kwargs)
    if noted is not None:
        recorder.attempt(recorder.after_op, op, args, kwargs, *noted, result)
    return result


def process_construct(layer: Interpreter, construct: Any, operands: Args) -> Any:
    """Record a `cond` or a loop as one node. See NOTE [A construct goes down the stack]."""
    recorder: GuardedRecorder = layer.token.state
    streams = recorder.attempt(recorder.before_construct, construct, operands)
    if streams is None:
        return construct.run(construct.bodies, operands)
    with private.no_torch_function():
        try:
            results = run_on(layer.below, lambda: recorder.run_construct(construct, operands))
        except Exception:
            recorder.refuse(f"it catches an error of {construct.name}")
            raise
        _refuse_on_backward(recorder, results)
    if node := recorder.attempt(recorder.record, construct, operands, {}, results):
        node.meta.update(foreign=construct.is_foreign, draws=construct.draws)
        recorder.attempt(recorder.after_construct, construct, node, streams)
    return results


def _refuse_on_backward(recorder: GuardedRecorder, results: Iterable[Tensor]) -> None:
    """A backward pass of plain autograd would be recorded for this call's path alone."""
    reference = weakref.ref(recorder)

    def refuse(grads: Any) -> None:
        if (alive := reference()) is not None:
            alive.refuse("plain autograd goes back through control flow (layerstack.grad may)")

    for node in filter(None, (y.grad_fn for y in results)):
        node.register_prehook(refuse)


def unwrap_for_read(layer: Interpreter, tensor: Tensor) -> Tensor:
    recorder: GuardedRecorder = layer.token.state
    if private.are_functorch_transforms_active():
        recorder.refuse("it reads a tensor's memory inside a torch.func transform")
    recorder.attempt(recorder.guard_on, guards.values_of, tensor)
    return tensor
