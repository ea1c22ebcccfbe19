"""Running a function once under the recorder, and judging whether the result can be trusted."""

from __future__ import annotations

import gc
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor, nn
from torch.fx import Graph

from layerstack.core import private, private_jit
from layerstack.core.stack import seat, with_grad_modes
from layerstack.errors import SourceLine, user_line
from layerstack.tracing.calls import Watch, changes_gradients
from layerstack.tracing.graph import info
from layerstack.tracing.guards import Undo
from layerstack.tracing.keys import SCALARS
from layerstack.tracing.recorder import Recorder, Spoiled, recording_layer
from layerstack.tracing.surroundings import Surroundings, Watched
from layerstack.transforms import trees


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
    # How many of each come before the last guard, and so may have to be undone.
    undone: tuple[int, int]

    def result(self, outputs: Sequence[Tensor]) -> Any:
        """Put the graph's outputs into the containers that the function returned."""
        tensors = iter(outputs)
        leaves = [next(tensors) if leaf is Tensor else leaf for leaf in self.leaves]
        return trees.unflatten(self.structure, leaves)


class Refusal(NamedTuple):
    """Why a call left no trace."""

    reason: str
    line: SourceLine | None


def trace(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], undo: bool = False
) -> tuple[Any, Trace | Refusal]:
    """Call `fn`, and return its result with the recording. `undo` takes back writes and draws.

    No other layer may be seated. The graph has a placeholder for each tensor of `(args, kwargs)`.
    """
    leaves, structure = trees.flatten((args, kwargs))
    found = Surroundings([fn, *leaves])
    recorder = Recorder(found.generators)
    watch = Watch(recorder)
    if undo:
        recorder.undo = Undo((), [stream.generator for stream in recorder.streams])
    # Aliases stand in for the arguments, or one that is also captured would pass for an argument.
    aliases = _aliases(recorder, leaves)

    def run() -> tuple[list[Any], trees.Structure]:
        given = trees.unflatten(structure, [aliases.get(id(leaf), leaf) for leaf in leaves])
        result = seat(recording_layer(recorder), lambda _: fn(*given[0], **given[1]))
        if _write_back((args, kwargs), given, recorder.originals):
            recorder.spoil("it changes a container that it was given")
        return trees.flatten(result)

    try:
        results, result_structure = watch.around(lambda: _noting_modules(found, run))
    finally:
        if recorder.undo is not None:
            recorder.undo()
    count = sum(isinstance(leaf, Tensor) for leaf in leaves)
    recording = recorder.attempt(_finish, watch, found, count, leaves, results, result_structure)
    results = [recorder.originals.get(id(leaf), leaf) for leaf in results]
    if recording is not None:
        del found
        recorder.attempt(_check_owners, recorder, recording, [*results, *aliases.values()])
    result = trees.unflatten(result_structure, results)
    return result, Refusal(*recorder.spoiled) if recorder.spoiled else recording


def _aliases(recorder: Recorder, leaves: Sequence[Any]) -> dict[int, Tensor]:
    aliases: dict[int, Tensor] = {}

    def add(tensor: Tensor) -> None:
        if id(tensor) not in aliases:
            aliases[id(tensor)] = torch.ops.aten.alias.default(tensor)
            recorder.originals[id(aliases[id(tensor)])] = tensor
        recorder.attempt(recorder.add_input, aliases[id(tensor)], "argument")

    with private.inference_mode(False):
        with_grad_modes(True, True, lambda: [add(t) for t in leaves if isinstance(t, Tensor)])
    return aliases


def _noting_modules(found: Surroundings, fn: Callable[[], Any]) -> Any:
    """Search each module that `fn` calls, however it came by it."""
    thread = threading.get_ident()

    def note(module: nn.Module, args: Any) -> None:
        if threading.get_ident() == thread:
            found.search([module])

    handle = nn.modules.module.register_module_forward_pre_hook(note)
    try:
        return fn()
    finally:
        handle.remove()


def _write_back(caller: Any, copy: Any, originals: dict[int, Tensor]) -> bool:
    """Repeat on the caller's containers what the function did to its copies. Return if anything."""

    def is_same(mine: Any, theirs: Any) -> bool:
        if originals.get(id(theirs), theirs) is mine:
            return True
        if type(mine) is not type(theirs) or trees.flatten(mine)[1] is None:
            return isinstance(mine, Tensor) and trees.flatten(mine)[0][0] is originals.get(
                id(theirs)
            )
        changed.append(_write_back(mine, theirs, originals))
        return True

    def restored(value: Any) -> Any:
        return trees.map_tensors(lambda t: originals.get(id(t), t), value)

    changed: list[bool] = []
    if isinstance(caller, list | tuple):
        kept = [is_same(mine, theirs) for mine, theirs in zip(caller, copy, strict=False)]
        if isinstance(caller, list) and (len(caller) != len(copy) or not all(kept)):
            caller[:] = [
                caller[i] if kept[i : i + 1] == [True] else restored(v) for i, v in enumerate(copy)
            ]
            return True
        return any(changed)
    mine, theirs = (
        x if isinstance(x, dict) else getattr(x, "__dict__", {}) for x in (caller, copy)
    )
    for key in [key for key in mine if key not in theirs and isinstance(caller, dict)]:
        del mine[key]
        changed.append(True)
    for key, value in theirs.items():
        if key not in mine or not is_same(mine[key], value):
            mine[key] = restored(value)
            changed.append(True)
    return any(changed)


def _finish(
    watch: Watch,
    found: Surroundings,
    count: int,
    arguments: Sequence[Any],
    results: Sequence[Any],
    structure: trees.Structure,
) -> Trace:
    recorder = watch.recorder
    outputs = [recorder.node_of(leaf) for leaf in results if isinstance(leaf, Tensor)]
    if recorder.undo is None:
        recorder.catch_up(recorder.streams, user_line())
    recorder.graph.output(tuple(outputs)).meta["line"] = user_line()
    _check_python_effects(watch, found, arguments, results)
    inputs = list(recorder.inputs)
    captured = list(recorder.inputs.values())[count:]
    positions = {node: i for i, node in enumerate(inputs)}
    written = [recorder.inputs[node]() for node in recorder.written]
    return Trace(
        graph=recorder.graph,
        captured=captured,
        watched=Watched(found, {id(reference()) for reference in captured}),
        leaves=[Tensor if isinstance(leaf, Tensor) else leaf for leaf in results],
        structure=structure,
        differentiable=any(info(node).requires_grad for node in outputs)
        or any(t is not None and not _original(recorder, t).is_leaf for t in written),
        outcomes=recorder.outcomes,
        writes=[positions[node] for node in recorder.written],
        generators=[stream.generator for stream in recorder.drawn],
        undone=recorder.undone,
    )


def _original(recorder: Recorder, tensor: Tensor) -> Tensor:
    return recorder.originals.get(id(tensor), tensor)


def _check_python_effects(
    watch: Watch, found: Surroundings, arguments: Sequence[Any], results: Sequence[Any]
) -> None:
    """Spoil a recording whose function did something in Python that its tensors depend on."""
    if changes_gradients(watch):
        raise Spoiled("it calls backward(), which adds to .grad (layerstack.grad can be recorded)")
    # A seed that leaves the generator as it already was shows in no other way.
    if watch.recorder.drawn and "manual_seed" in found.own_names:
        raise Spoiled("it seeds a generator")
    for leaf in results:
        if not isinstance(leaf, (Tensor, *SCALARS)) and all(leaf is not a for a in arguments):
            raise Spoiled(f"it returns a {type(leaf).__name__}, which it could not make afresh")
    for slot in found.slots:
        if slot.changed() and (slot.name == "training" or isinstance(slot.read(), Tensor)):
            raise Spoiled(f"it assigns `{slot.name}`")
    for module in found.modules:
        if any(getattr(module, name, None) for name in private_jit.MODULE_BACKWARD_HOOKS):
            raise Spoiled(f"a {type(module).__name__} has a backward hook")


def _check_owners(recorder: Recorder, recording: Trace, held: list[Any]) -> None:
    """Check that the program keeps every tensor that counts as captured, and no other.

    A tensor that it stored would be missing after a replay. A captured one that it does not keep
    was made during the call in some way that no op shows.
    """
    counts = Counter(map(id, held))
    probe = torch.empty(0)
    unowned = _references(weakref.ref(probe)) - 1
    captured = {id(reference()) for reference in recording.captured}

    def owners(reference: weakref.ref[Tensor]) -> int:
        # Each of `held` is in that list, and in one of the caller's.
        return max(0, _references(reference) - unowned - 2 * counts[id(reference())])

    def stored() -> bool:
        return any(owners(ref) for key, (ref, _) in recorder.known.items() if key not in captured)

    if not all(map(owners, recording.captured)):
        raise Spoiled("it makes a tensor with no op (from a buffer or a file, say)")
    if stored() and (gc.collect(), stored())[1]:
        raise Spoiled("it stores a tensor outside its result")


def _references(reference: weakref.ref[Tensor]) -> int:
    tensor = reference()
    return 0 if tensor is None else private_jit.python_references(tensor)
