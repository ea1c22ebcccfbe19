"""`export`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch

from layerstack import private
from layerstack.control.api import check_call
from layerstack.core.interpreter import install
from layerstack.core.stack import current_stack
from layerstack.errors import TransformError, UnsupportedError, warn
from layerstack.exporting import destination, manifest
from layerstack.exporting.call import ExportedCall
from layerstack.exporting.compiling import compile_into
from layerstack.exporting.counts import Counts
from layerstack.exporting.eager import (
    EagerRun,
    UndoMode,
    depends_on_layout,
    difference,
    run_eagerly,
)
from layerstack.exporting.loading import load
from layerstack.exporting.program import program_of, record
from layerstack.exporting.repeats import run_until_steady
from layerstack.exporting.small_sizes import least_sizes
from layerstack.exporting.state import State
from layerstack.inspecting import tree_specs
from layerstack.inspecting.metadata import Metadata
from layerstack.ordinary.patches import own_constructs


def export(
    fn: Callable[..., Any],
    args: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    dynamic_shapes: Any = None,
    native: bool = False,
) -> None:
    """Save `fn`, as it runs on `args`, to a `.pt2` file with the tensors that it captures.

    `dynamic_shapes` is that of `torch.export.export`. With `native`, the file is also an
    AOTInductor package, which runs from C++. Whatever is at `path` is replaced only once the new
    file has been loaded and has given the function's own results.
    """
    check_call("export", "args", args, fn=fn)
    if current_stack():
        raise UnsupportedError(
            "export cannot start inside a transform.",
            "The transform's tensors have no plain values to save.",
            "Export the outermost function: export(vmap(f), ...).",
        )
    install()
    call = ExportedCall(fn, args)
    shapes = call.dynamic_shapes(dynamic_shapes)
    # The draft comes first, so that a path that cannot be written is told before the long part.
    with destination.drafted(path) as draft:
        counts = Counts()
        try:
            _save(draft, call, shapes, counts, native)
        except Exception as error:
            # Python, or torch in its second trace, may not have taken a symbol for a number.
            if isinstance(error, OSError) or not counts.pin_all():
                raise
            _save(draft, call, shapes, counts, native)


def _save(draft: str, call: ExportedCall, shapes: Any, counts: Counts, native: bool) -> None:
    with own_constructs():
        eager, saved, program, least = _program(call, shapes, counts)
    _write(draft, call, program, native)
    manifest.annotate(draft, saved, least)
    _compare(call, eager, load(draft))


def _program(
    call: ExportedCall, shapes: Any, counts: Counts
) -> tuple[EagerRun, Metadata, Any, dict[str, int]]:
    # Eager goes first, so that what the function caches on its first call is real.
    eager, op_count = run_until_steady(call)
    saved = Metadata(call.forms, eager.form, [call.paths[i] for i in eager.written])
    saved = saved._replace(needs_contiguous=depends_on_layout(call, eager))
    places = State(call.fn).places

    def store_real_tensors() -> str | None:
        """If the function has assigned a tensor, run it so that it assigns the example's."""
        changed = [p.name for p in places if isinstance(p.read(), torch.Tensor) and p.changed()]
        if changed:
            run_eagerly(call, call.copies(), UndoMode()).draws.take_back()
        return next(iter(changed), None)

    try:
        recording = record(call, eager, shapes, counts)
    finally:
        stored = store_real_tensors()
    if stored is not None:
        warn(f"The function assigns `{stored}`. No later call reads it, so the file leaves it out.")
    for check in recording.checks:
        warn(
            f"Python reads {check.what} from a tensor at\n{check.line}\n"
            "The file keeps what it read on the example, and the program raises for anything "
            "else. layerstack.cond, while_loop and scan are exported whole."
        )
    program = program_of(call, eager, recording, shapes)
    least = least_sizes(call, program, saved, op_count)
    if shapes is not None:
        store_real_tensors()
    return eager, saved, program, least


def _write(draft: str, call: ExportedCall, program: Any, native: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        compiled = compile_into(folder, call, program) if native else None
        # The example may be private. Torch's loader needs one, but only for its structure.
        program.example_inputs = call.plain([x.new_zeros(x.shape) for x in call.tensors]), {}
        destination.fill(draft, lambda file: private.write_package(file, program, compiled))


def _compare(call: ExportedCall, eager: EagerRun, loaded: Callable[..., Any]) -> None:
    inputs = call.copies()
    try:
        with eager.draws.repeated():
            outputs = tree_specs.tensors_of(
                eager.form, loaded(*call.plain(inputs)), tree_specs.OUTPUT
            )
    except Exception as error:
        raise _differs(call, f"On the example it raises {type(error).__name__}: {error}") from error
    if (problem := difference(call, eager, [*outputs, *inputs])) is not None:
        raise _differs(call, f"On the example, {problem}")


def _differs(call: ExportedCall, cause: str) -> TransformError:
    return TransformError(
        f"export did not save {call.name}: the program does not repeat it.",
        cause,
        "Look for what changes from one call to the next outside torch, such as a counter, a seed, "
        "the time or Python's random numbers, and pass it in as a tensor.",
    )
