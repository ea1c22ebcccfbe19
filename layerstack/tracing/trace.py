"""Running a function once under the recorder, and judging whether the result can be trusted."""

from __future__ import annotations

import gc
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.fx import Graph

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.mode_stack import with_function_mode
from layerstack.core.ops import Args, Kwargs, Op, leaves_in
from layerstack.core.sameness import SCALARS
from layerstack.core.stack import seat, with_grad_modes
from layerstack.errors import SourceLine
from layerstack.graphs import guards
from layerstack.graphs.graph import line_of, meta_of, outputs_of
from layerstack.graphs.guarded import Cause, GuardedRecorder
from layerstack.graphs.guards import Undo
from layerstack.graphs.outline import spelled
from layerstack.graphs.python_api import CallWatch, GradWatch
from layerstack.graphs.tensors import Untraceable, check_relations, is_followed
from layerstack.interpreters.autodiff.saved_tensors import HOOKED, has_users_hooks
from layerstack.tracing.layer import recording_layer
from layerstack.tracing.segments import settings
from layerstack.tracing.unwritten import check_all_written
from layerstack.transforms import trees


@dataclass
class Trace:
    """A recorded call. See NOTE [The graph]."""

    graph: Graph
    # What the placeholders after the arguments' stand for.
    captured: list[weakref.ref[Tensor]]
    # Tests that tensor arguments have the metadata of those that were traced.
    fits: Callable[..., bool]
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
    # How many `writes` precede the last guard, and so are undone if one fails.
    undone: int
    # Each call as it was recorded, in words.
    outline: list[Cause]

    def result(self, outputs: Sequence[Tensor]) -> Any:
        """Put the graph's outputs into the containers that the function returned."""
        tensors = iter(outputs)
        leaves = [next(tensors) if leaf is Tensor else leaf for leaf in self.leaves]
        return trees.unflatten(self.structure, leaves)

    def difference(self, now: Trace) -> Cause | None:
        """Describe how a later trace differs, unless a guard tells the two apart."""
        for old, new in zip_longest(self.outline, now.outline, fillvalue=Cause("nothing", None)):
            if old.reason != new.reason:
                if old.reason.startswith(_GUARD) and new.reason.startswith(_GUARD):
                    return None
                reason = f"The trace has {old.reason:.200} where it now has {new.reason:.200}."
                return Cause(reason, new.line or old.line)
        if any(old() is not new() for old, new in zip(self.captured, now.captured, strict=True)):
            return Cause("It captures another tensor than the one that was traced.", None)
        if (self.structure, repr(self.leaves)) != (now.structure, repr(now.leaves)):
            return Cause("It returns other containers or Python values than when traced.", None)
        return None


_GUARD = f"{guards.guard.__name__}("


class _WholeRecorder(GuardedRecorder):
    """A graph runs in the caller's state from end to end, so the function must keep to that."""

    def __init__(self) -> None:
        super().__init__()
        self._settings = settings.Expected(settings.current(), settings.AT_RUN_TIME)
        self._mode_count = private.mode_count()

    def before_op(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if name := self._settings.difference():
            raise Untraceable(f"it changes {name}")
        if has_users_hooks():
            raise Untraceable(HOOKED)
        modes = map(private.mode_at, range(self._mode_count, private.mode_count()))
        if any(type(mode).__module__ != "torch.utils.checkpoint" for mode in modes):
            raise Untraceable("it runs a transform under a dispatch mode")
        return super().before_op(op, args, kwargs)


def trace(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], undo: bool = False
) -> tuple[Any, Trace | Cause]:
    """Call `fn`, and return its result with the recording. `undo` takes back writes and draws.

    No other layer may be seated. The graph has a placeholder for each tensor of `(args, kwargs)`.
    """
    leaves, structure = trees.flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    recorder = _WholeRecorder()
    watch = CallWatch(recorder)
    if undo:
        with_history = [tensor for tensor in tensors if not tensor.is_leaf]
        recorder.undo = Undo(with_history, [stream.generator for stream in recorder.streams])
    if not all(map(is_followed, tensors)):
        recorder.refuse("an argument is block-sparse, nested or a subclass")
    fits = private.tensor_guard([] if recorder.refusal else tensors)
    given = list(leaves) if recorder.refusal else _with_aliases(recorder, leaves)

    def run(layer: Interpreter) -> tuple[list[Any], trees.Structure]:
        copies = trees.unflatten(structure, given)
        result = with_function_mode(GradWatch(recorder), lambda: fn(*copies[0], **copies[1]))
        recorder.attempt(recorder.catch_up, recorder.streams)
        return trees.flatten(result)

    try:
        results, shape = with_function_mode(watch, lambda: seat(recording_layer(recorder), run))
    finally:
        if recorder.undo is not None:
            recorder.undo()
    recorder.attempt(_check_python_effects, watch, results)
    recording = recorder.attempt(_finish, recorder, fits, len(tensors), results, shape)
    if recording is not None and recorder.facts.repeats_function:
        held = results, given, *(node.tensors for node in recorder.function_nodes)
        recorder.attempt(_check_none_is_kept, recorder, recording, Counter(map(id, chain(*held))))
    result = trees.unflatten(shape, map(recorder.original, results))
    return result, recorder.refusal or recording


def _with_aliases(recorder: GuardedRecorder, leaves: Sequence[Any]) -> list[Any]:
    """Give the function an alias of each argument, to tell it from the same tensor captured."""
    aliases: dict[int, Tensor] = {}

    def alias_of(tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided:  # It has no alias.
            aliases[id(tensor)] = tensor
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


def _finish(
    recorder: GuardedRecorder,
    fits: Callable[..., bool],
    argument_count: int,
    results: Sequence[Any],
    structure: trees.Structure,
) -> Trace:
    tensors = recorder.tensors
    check_all_written(recorder.finish(leaf for leaf in results if isinstance(leaf, Tensor)))
    check_relations(outputs := outputs_of(recorder.graph))
    captured = list(tensors.inputs.values())[argument_count:]
    if any(reference() is None for reference in captured):
        raise Untraceable("it makes a tensor with no op (from a buffer or a file, say)")
    positions = {node: i for i, node in enumerate(tensors.inputs)}
    written = [recorder.original(tensors.inputs[node]()) for node in recorder.written]
    joins_history = any(tensor is not None and not tensor.is_leaf for tensor in written)
    return Trace(
        graph=recorder.graph,
        captured=captured,
        fits=fits,
        leaves=[Tensor if isinstance(leaf, Tensor) else leaf for leaf in results],
        structure=structure,
        differentiable=joins_history or any(meta_of(node).requires_grad for node in outputs),
        outcomes=recorder.outcomes,
        writes=[positions[node] for node in recorder.written],
        generators=[stream.generator for stream in recorder.drawn],
        undone=recorder.undone,
        outline=[Cause(spelled(node), line_of(node)) for node in recorder.graph.nodes],
    )


def _check_python_effects(watch: CallWatch, results: Sequence[Any]) -> None:
    """Refuse a recording whose function did something in Python that its tensors depend on."""
    recorder = watch.recorder
    if watch.ran_backward and any(meta_of(n).requires_grad for n in recorder.tensors.inputs):
        raise Untraceable(
            "it calls backward(), which adds to .grad (layerstack.grad can be recorded)"
        )
    if recorder.facts.differentiates and recorder.facts.calls_extension:
        raise Untraceable("it differentiates a Function whose native code reads memory unseen")
    if watch.printed and any(isinstance(leaf, str) for leaf in results):
        raise Untraceable("it returns a string, which may spell a tensor's values")
    for leaf in results:
        if not isinstance(leaf, (Tensor, *SCALARS)):
            raise Untraceable(f"it returns a {type(leaf).__name__}, which it could not make afresh")
    if watch.generators:
        # In newer versions of torch, ops get the very object, and so the recording refers to it.
        ours = Counter(id(stream.generator) for stream in recorder.streams)
        for node in recorder.graph.nodes:
            ours.update(map(id, leaves_in(Generator, (node.args, node.kwargs))))
        # So do the watch's table and the call of `getrefcount`.
        if any(sys.getrefcount(watch.generators[key]) <= 2 + ours[key] for key in watch.generators):
            raise Untraceable("it draws from a generator that it has made itself")


def _check_none_is_kept(recorder: GuardedRecorder, made: Trace, ours: Counter[int]) -> None:
    """A Function that a replay calls again must not have closed over a tensor of this call."""

    def references(reference: weakref.ref[Tensor]) -> int:
        return 0 if (tensor := reference()) is None else private.python_references(tensor)

    probe = torch.empty(0, device="meta")
    unowned = references(weakref.ref(probe)) - 1
    captured = {id(reference()) for reference in made.captured}
    known = [
        (ref, ours[key]) for key, (ref, _) in recorder.tensors.known.items() if key not in captured
    ]
    for collect in (gc.collect, None):  # Its owner may be garbage.
        if all(references(reference) <= unowned + count for reference, count in known):
            return
        if collect:
            collect()
    raise Untraceable("an autograd.Function may have closed over one of its tensors")
