"""Running a function once under the recorder, and judging whether the result can be trusted."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Generator, Tensor, nn
from torch.fx import Graph

from layerstack import private
from layerstack.core.interpreter import CustomInterpreterMeta, Interpreter, Traits
from layerstack.core.stack import seat, with_grad_modes
from layerstack.errors import SourceLine
from layerstack.graphs import guarded
from layerstack.graphs.cache_keys import SCALARS, frozen
from layerstack.graphs.functions import record_call
from layerstack.graphs.graph import meta_of, outputs_of
from layerstack.graphs.guarded import GuardedRecorder, Refusal
from layerstack.graphs.guards import Undo
from layerstack.graphs.python_api import CallWatch
from layerstack.graphs.tensors import Untraceable
from layerstack.tracing.containers import write_back
from layerstack.tracing.owners import check_owners
from layerstack.tracing.surroundings import Surroundings, Watched
from layerstack.tracing.unwritten import check_all_written
from layerstack.transforms import trees

T = TypeVar("T")


@dataclass
class Trace:
    """A recorded call. See NOTE [The graph]."""

    graph: Graph
    # What the placeholders after the arguments' stand for.
    captured: list[weakref.ref[Tensor]]
    watched: Watched
    # The result's leaves, with `Tensor` for each that is the graph's next output.
    leaves: list[Any]
    structure: trees.Structure
    # Whether autograd must see the replay, because a result or a written input requires grad.
    differentiable: bool
    # What each guard saw, and where.
    outcomes: list[tuple[str, SourceLine | None]]
    # The positions of the inputs that it writes, and the generators that it draws from.
    writes: list[int]
    generators: list[Generator]
    # How many `writes` and `generators` precede the last guard, and are undone if one fails.
    undone: tuple[int, int]

    def result(self, outputs: Sequence[Tensor]) -> Any:
        """Put the graph's outputs into the containers that the function returned."""
        tensors = iter(outputs)
        leaves = [next(tensors) if leaf is Tensor else leaf for leaf in self.leaves]
        return trees.unflatten(self.structure, leaves)


def trace(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], undo: bool = False
) -> tuple[Any, Trace | Refusal]:
    """Call `fn`, and return its result with the recording. `undo` takes back writes and draws.

    No other layer may be seated. The graph has a placeholder for each tensor of `(args, kwargs)`.
    """
    leaves, structure = trees.flatten((args, kwargs))
    found = Surroundings([fn, *leaves, structure])
    recorder = GuardedRecorder(found.generators, [array for array, _ in found.arrays])
    watch = CallWatch(recorder)
    if undo:
        with_history = [t for t in leaves if isinstance(t, Tensor) and not t.is_leaf]
        recorder.undo = Undo(with_history, [stream.generator for stream in recorder.streams])
    if any(isinstance(leaf, Tensor) and id(leaf) in found.keys for leaf in leaves):
        recorder.refuse("a dict or a set that it uses is keyed by one of its tensor arguments")
    given = list(leaves) if recorder.refusal else _with_aliases(recorder, leaves)

    def run(layer: Interpreter) -> tuple[list[Any], trees.Structure]:
        copies = trees.unflatten(structure, given)
        before = frozen(trees.flatten(copies))
        result = fn(*copies[0], **copies[1])
        if frozen(trees.flatten(copies)) != before:
            write_back((args, kwargs), copies, recorder.original)
            recorder.refuse("it changes a container that it was given")
        recorder.attempt(recorder.catch_up, recorder.streams)
        return trees.flatten(result)

    try:
        results, shape = _noting_modules(
            found, lambda: watch.around(lambda: seat(_layer(recorder), run))
        )
    finally:
        if recorder.undo is not None:
            recorder.undo()
    for module in found.modules:
        private.drop_borrowed_weights(module)
    recorder.attempt(_check_python_effects, watch, found, leaves, results)
    recording = recorder.attempt(_finish, recorder, found, given, results, shape)
    found.forget()
    if recording is not None:
        held = results, given, *(node.tensors for node in recorder.function_nodes)
        recorder.attempt(check_owners, recorder.tensors, recording.captured, *held)
    result = trees.unflatten(shape, map(recorder.original, results))
    return result, recorder.refusal or recording


def _layer(recorder: GuardedRecorder) -> Interpreter:
    return Interpreter.custom(
        CustomInterpreterMeta("jit"),
        process=guarded.process,
        send_to_next=guarded.send_to_next,
        unwrap_for_read=guarded.unwrap_for_read,
        process_call=record_call,
        process_construct=guarded.process_construct,
        is_recording=lambda _: not recorder.refusal,
        stop_recording=lambda _, reason: recorder.refuse(reason),
        traits=Traits(follows_ops=True, needs_calls=True, traces=True),
        new_state=lambda: recorder,
    )


def _with_aliases(recorder: GuardedRecorder, leaves: Sequence[Any]) -> list[Any]:
    """Give the function an alias of each argument, to tell it from the same tensor captured."""
    aliases: dict[int, Tensor] = {}

    def alias_of(tensor: Tensor) -> Tensor:
        if id(tensor) not in aliases:
            alias = aliases[id(tensor)] = torch.ops.aten.alias.default(tensor)
            vars(alias).update(vars(tensor))
            if isinstance(tensor, nn.Parameter):
                setattr(alias, private.IS_PARAMETER, True)
            recorder.originals[id(alias)] = tensor
        recorder.attempt(recorder.tensors.add_input, aliases[id(tensor)], "argument")
        return aliases[id(tensor)]

    def replace() -> list[Any]:
        return [alias_of(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    with private.inference_mode(False):
        return with_grad_modes(True, True, replace)


def _noting_modules(found: Surroundings, fn: Callable[[], T]) -> T:
    """Run `fn`, and add each module that it calls to `found`."""
    thread, called = threading.get_ident(), {}

    def note(module: nn.Module, args: Any) -> None:
        if threading.get_ident() == thread:
            called[id(module)] = weakref.ref(module)

    with nn.modules.module.register_module_forward_pre_hook(note):
        result = fn()
    found.search(reference() for reference in called.values())
    return result


def _finish(
    recorder: GuardedRecorder,
    found: Surroundings,
    arguments: Sequence[Any],
    results: Sequence[Any],
    structure: trees.Structure,
) -> Trace:
    tensors = recorder.tensors
    check_all_written(recorder.finish(leaf for leaf in results if isinstance(leaf, Tensor)))
    outputs = outputs_of(recorder.graph)
    captured = list(tensors.inputs.values())[sum(isinstance(a, Tensor) for a in arguments) :]
    positions = {node: i for i, node in enumerate(tensors.inputs)}
    written = [recorder.original(tensors.inputs[node]()) for node in recorder.written]
    joins_history = any(tensor is not None and not tensor.is_leaf for tensor in written)
    return Trace(
        graph=recorder.graph,
        captured=captured,
        watched=Watched(found, {id(reference()) for reference in captured}),
        leaves=[Tensor if isinstance(leaf, Tensor) else leaf for leaf in results],
        structure=structure,
        differentiable=joins_history or any(meta_of(node).requires_grad for node in outputs),
        outcomes=recorder.outcomes,
        writes=[positions[node] for node in recorder.written],
        generators=[stream.generator for stream in recorder.drawn],
        undone=recorder.undone,
    )


def _check_python_effects(
    watch: CallWatch, found: Surroundings, arguments: Sequence[Any], results: Sequence[Any]
) -> None:
    """Refuse a recording whose function did something in Python that its tensors depend on."""
    if watch.ran_backward and any(meta_of(n).requires_grad for n in watch.recorder.tensors.inputs):
        raise Untraceable(
            "it calls backward(), which adds to .grad (layerstack.grad can be recorded)"
        )
    if watch.recorder.facts.differentiates and watch.recorder.facts.calls_extension:
        raise Untraceable("it differentiates a Function whose native code reads memory unseen")
    # Seeding may leave the generator's state as it was, so only the name in the code shows it.
    if watch.recorder.drawn and "manual_seed" in found.own_names:
        raise Untraceable("it seeds a generator")
    if watch.printed and any(isinstance(leaf, str) for leaf in results):
        raise Untraceable("it returns a string, which may spell a tensor's values")
    for leaf in results:
        if not isinstance(leaf, (Tensor, *SCALARS)) and all(leaf is not a for a in arguments):
            raise Untraceable(f"it returns a {type(leaf).__name__}, which it could not make afresh")
    if (name := found.changed_state()) is not None:
        raise Untraceable(f"it changes {name}" if " " in name else f"it assigns `{name}`")
    for module in found.modules:
        if any(getattr(module, name, None) for name in private.MODULE_BACKWARD_HOOKS):
            raise Untraceable(f"a {type(module).__name__} has a backward hook")
