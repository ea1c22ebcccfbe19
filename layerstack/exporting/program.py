"""From a function to a `torch.export.ExportedProgram`. See NOTE [Two traces]."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from layerstack import passes, private
from layerstack.core.frames import user_frames
from layerstack.core.ops import Args, Kwargs, map_leaves
from layerstack.core.shape_dtype import extent
from layerstack.errors import (
    ArgumentError,
    LayerstackError,
    SourceLine,
    UnsupportedError,
    summary_of,
    user_line,
)
from layerstack.exporting.call import ExportedCall
from layerstack.exporting.counts import Counts
from layerstack.exporting.dtypes import with_explicit_dtype
from layerstack.exporting.eager import EagerRun, UndoMode
from layerstack.exporting.names import attach, names_around
from layerstack.exporting.subgraphs import Subgraph
from layerstack.exporting.symbolic import Check, RecordingMode
from layerstack.graphs.evaluate import Evaluation
from layerstack.graphs.graph import is_tensor, line_of, meta_of, op_in
from layerstack.graphs.guards import overwrite
from layerstack.graphs.tensors import is_plain
from layerstack.inspecting import tree_specs

aten = torch.ops.aten


class Recording(NamedTuple):
    graph: Graph
    # The tensors that the last placeholders stand for.
    captured: dict[Node, Tensor]
    names: dict[int, str]
    checks: list[Check]
    # Makes the running trace assume of these inputs' sizes what the first one did.
    assume_sizes: Callable[[Sequence[Tensor]], None]
    # The lines that tied a dynamic size to the example's, or narrowed its range.
    fixing: list[SourceLine | None]


class _Recorded(Exception):
    """Ends a `torch.export` that was started only for its symbolic inputs."""


def _export(call: ExportedCall, module: nn.Module, shapes: Any, defers: bool) -> Any:
    """With `defers`, an assumption about sizes that is no range becomes a check in the graph."""
    return torch.export.export(
        module,
        call.plain(call.copies()),
        dynamic_shapes=shapes,
        strict=False,
        prefer_deferred_runtime_asserts_over_guards=defers,
    )


def record(call: ExportedCall, eager: EagerRun, shapes: Any, counts: Counts) -> Recording:
    try:
        while True:
            try:
                return _record(call, eager, shapes, counts)
            except Exception as error:
                if not counts.learn_from(error):
                    raise
    except LayerstackError:
        raise
    except private.dynamic_shapes_error() as error:
        raise ArgumentError(
            "export cannot use dynamic_shapes.", str(error), "Give it as to torch.export.export."
        ) from error
    except Exception as error:
        raise _refusal(call, error) from error


def _record(call: ExportedCall, eager: EagerRun, shapes: Any, counts: Counts) -> Recording:
    names, example, undo = names_around(call.fn), call.copies(), UndoMode()
    grad_mode = torch.is_grad_enabled()

    def run(fakes: list[Tensor]) -> Recording:
        fixing: list[SourceLine | None] = []
        private.on_fixing_size(lambda: fixing.append(user_line()))
        mode = RecordingMode(fakes, example, names, undo, counts)
        graph = mode.record(
            lambda: _outputs(eager.form, call([aten.detach.default(x) for x in fakes]))
        )
        assume_sizes = private.assumptions_about(fakes)
        passes.simplify_for_export(graph)
        return Recording(graph, mode.captured, names, list(mode.checks), assume_sizes, fixing)

    def body(module: nn.Module, fakes: list[Tensor]) -> None:
        try:
            with torch.set_grad_enabled(grad_mode):
                outcome: Recording | Exception = private.hidden_from_export(lambda: run(fakes))
        except Exception as error:  # Torch would print its own, empty graph for some errors.
            outcome = error
        raise _Recorded(outcome)

    try:
        _export(call, call.module(body), shapes, defers=False)
    except _Recorded as done:
        outcome: Recording | Exception = done.args[0]
    finally:
        undo.restore()
        undo.draws.take_back()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _outputs(form: tree_specs.Form, result: Any) -> list[Tensor]:
    try:
        return tree_specs.tensors_of(form, result, tree_specs.OUTPUT)
    except LayerstackError as error:
        raise UnsupportedError(
            "export cannot save this result.",
            f"A part of it that is no tensor can change from call to call. {error.what}",
            "Return a tensor in its place.",
        ) from error


def _refusal(call: ExportedCall, error: Exception) -> UnsupportedError:
    """The function ran eagerly, so it fails here only because fake tensors have no memory."""
    frames = user_frames(error)
    own = [each for each in frames if "site-packages" not in each[0].f_code.co_filename]
    name, line = call.name, None
    for frame, number in (own or frames)[-1:]:
        code = frame.f_code
        name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
        line = SourceLine(code.co_filename, number, code.co_name)
    return UnsupportedError(
        f"export cannot save {name}.",
        "It does not run on tensors that have no memory. NumPy and native code cannot, nor can a "
        f"few of torch's rarer ops. It raises {summary_of(error)}",
        "Write that step in common torch ops, or do it outside the exported function.",
        line,
    )


class _UnderExport(Evaluation):
    """Runs a recorded graph under export's tracer, which notes each op's line and modules."""

    def call(self, node: Node, target: Any, args: Args, kwargs: Kwargs) -> Any:
        line = line_of(node)
        place = line and _without_folder(line), node.meta.get("modules", ())
        with torch.fx.traceback.annotate({"place": place}):
            if (op := op_in(node)) is None:
                args = map_leaves(Subgraph, lambda fn: replace(fn, evaluation=_UnderExport), args)
            elif is_tensor(node):
                args, kwargs = with_explicit_dtype(op, args, kwargs, meta_of(node))
            return target(*args, **kwargs)


def _without_folder(line: SourceLine) -> str:
    return str(line).strip().replace(line.file, os.path.basename(line.file), 1)


def program_of(call: ExportedCall, eager: EagerRun, recording: Recording, shapes: Any) -> Any:
    used = {node: tensor for node, tensor in recording.captured.items() if node.users}
    _check_aliases(call, eager, used)
    paths: dict[Node, str] = {}

    def body(module: nn.Module, fakes: list[Tensor]) -> Any:
        recording.assume_sizes(fakes)
        state = dict((*module.named_parameters(), *module.named_buffers()))
        weights = [state[paths[node]] if node in used else None for node in recording.captured]
        # The recorded views rely on the strides of the example's copy.
        inputs = [aten.contiguous.default(x) for x in fakes]
        inputs = [fakes[i] if i in eager.written else x for i, x in enumerate(inputs)]
        with torch.fx.traceback.preserve_node_meta():
            outputs = _UnderExport([*inputs, *weights]).run(recording.graph)
        result = tree_specs.plain(eager.form, iter(outputs))
        # Torch cannot load a program that returns a string. The metadata has it.
        return private.pytree.tree_map_only(str, lambda _: None, result)

    module = call.module(body)
    for i, (node, tensor) in enumerate(used.items()):
        name = recording.names.get(id(tensor)) or f"constant_{i}"
        copy = _copy_alone(tensor.detach())
        paths[node] = attach(module, name, copy, isinstance(tensor, nn.Parameter))
    try:
        program = _export(call, module, shapes, defers=True)
    except Exception as error:
        # Torch fails in many ways on an assumption about sizes that it cannot put in words.
        is_about_sizes = shapes is not None and not isinstance(error, LayerstackError)
        if not is_about_sizes:
            raise
        raise UnsupportedError(
            f"export cannot keep the sizes of {call.name} as dynamic as dynamic_shapes asks.",
            str(error).partition("\nThe error above")[0].strip(),
            "Look for int(), len() or range() of a size, a loop over that dim, or a chunk_size, "
            "each of which fixes it, or for a branch on it, which can be a layerstack.cond. "
            "Write size**0.5 for math.sqrt(size). Otherwise narrow the Dim, or make it static.",
            next(iter(recording.fixing), None),
        ) from error
    _write_places(program.graph_module)
    return program


def _check_aliases(call: ExportedCall, eager: EagerRun, captured: dict[Node, Tensor]) -> None:
    """Each weight is saved with memory of its own, so a write to one would not reach another."""
    first: dict[int, Tensor] = {}
    for node, value in captured.items():
        if is_plain(value):
            memory = private.storage_id(value)
            if memory in eager.written_memory and first.setdefault(memory, value) is not value:
                raise UnsupportedError(
                    f"export cannot save {call.name}.",
                    "It captures two tensors that share memory, and writes that memory.",
                    "Capture only the whole tensor, and take its views inside the function.",
                    line_of(node),
                )


def _copy_alone(tensor: Tensor) -> Tensor:
    """Copy a tensor with its strides, which recorded views rely on, and no more of its memory."""
    copy = tensor.clone()
    if tensor.layout is not torch.strided or copy.stride() == tensor.stride():
        return copy
    shape, strides = tensor.shape, tensor.stride()
    copy = tensor.new_zeros(extent(shape, strides)).as_strided(shape, strides)
    overwrite(copy, tensor)
    return copy


def _write_places(module: GraphModule) -> None:
    """Put each op's line and modules where `torch.export` keeps them."""
    for graph in private.subgraphs(module):
        for node in graph.nodes:
            line, modules = node.meta.pop("custom", {}).get("place", (None, ()))
            if node.op == "call_function":
                node.meta["stack_trace"] = line or None
                stack = [("", "torch.nn.modules.module.Module"), *(m for m in modules if m[0])]
                node.meta["nn_module_stack"] = {f"L__self__{m[0]}": tuple(m) for m in stack}
