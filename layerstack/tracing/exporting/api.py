"""`export`."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.generators import default_generators
from layerstack.core.ops import is_differentiable
from layerstack.core.spelling import describe
from layerstack.core.stack import current_stack
from layerstack.errors import ArgumentTypeError, TransformError, UnsupportedError, warn
from layerstack.tracing import inductor
from layerstack.tracing.exporting import forms, manifest
from layerstack.tracing.exporting.call import Call
from layerstack.tracing.exporting.eager import Outcome, run_eagerly
from layerstack.tracing.exporting.loading import load
from layerstack.tracing.exporting.metadata import Metadata
from layerstack.tracing.exporting.program import program_of, record
from layerstack.tracing.guards import Undo
from layerstack.tracing.surroundings import Surroundings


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
    _check_call(fn, args)
    call, target = Call(fn, args), os.path.realpath(path)
    shapes = call.dynamic_shapes(dynamic_shapes)
    folder, name = os.path.split(target)
    draft = os.path.join(folder, f".{name[:100]}.{secrets.token_hex(4)}.pt2")
    draws = Undo([], default_generators())
    with open(draft, "xb"):  # If the folder cannot be written, say so before the long part.
        pass
    try:
        eager, program = _program(call, shapes)
        compiled = _compile(call, program) if native else None
        with open(draft, "wb") as file:
            private.write_package(file, program, compiled)
        written = [call.paths[i] for i in eager.written]
        manifest.annotate(draft, Metadata(call.forms, eager.form, written))
        loaded = load(draft)
        draws()
        _compare(call, eager, loaded)
        _replace(target, draft)
    finally:
        draws()
        if os.path.exists(draft):
            os.remove(draft)


def _check_call(fn: Any, args: Any) -> None:
    if not callable(fn):
        raise ArgumentTypeError(
            "export cannot call fn.", f"It is {describe(fn)}.", "Pass a function."
        )
    if not isinstance(args, tuple | list):
        raise ArgumentTypeError(
            "export cannot use args.",
            f"It is {describe(args)}, not a tuple of arguments.",
            "Write (x,) for a single one.",
        )
    if current_stack():
        raise UnsupportedError(
            "export cannot start inside a transform.",
            "The transform's tensors have no plain values to save.",
            "Export the outermost function: export(vmap(f), ...).",
        )


def _program(call: Call, shapes: Any) -> tuple[Outcome, Any]:
    # Eager goes first, so that what the function caches on its first call is real.
    eager = run_eagerly(call, Surroundings([call.fn]).generators)
    slots = Surroundings([call.fn]).slots
    recording = record(call, eager, shapes)
    stored = next((s.name for s in slots if private.is_fake(s.read())), None)
    if stored is not None:
        run_eagerly(call, [])  # Which stores a real tensor over the fake one.
        warn(f"The function assigns `{stored}`. The exported program will not.")
    for check in recording.checks:
        warn(
            f"Python reads {check.what} from a tensor at\n{check.line}\n"
            "The exported program holds only for what it read on the example, and raises for "
            "anything else. layerstack.cond, while_loop and scan are exported whole."
        )
    return eager, program_of(call, eager, recording, shapes)


def _compile(call: Call, program: Any) -> list[str]:
    inductor.check_compiler([], "export cannot use native=True.", "native=False")
    dynamic = private.symbolic_sizes(program)
    files = private.compile_ahead_of_time(program)
    if private.symbolic_sizes(program) < dynamic:  # Inductor would not check the size.
        raise UnsupportedError(
            f"export cannot compile {call.name} with these dynamic_shapes.",
            "Inductor needs one of the sizes fixed, as for the groups of a convolution.",
            "Make that dim static, or export with native=False.",
        )
    return files


def _compare(call: Call, eager: Outcome, loaded: Callable[..., Any]) -> None:
    inputs = call.copies()
    try:
        outputs = forms.tensors_of(eager.form, loaded(*call.plain(inputs)), forms.OUTPUT)
    except Exception as error:
        raise _differs(call, f"On the example it raises {type(error).__name__}: {error}") from error
    paths = [*forms.tensor_paths(eager.form, forms.OUTPUT), *call.paths]
    pairs = zip(paths, [*outputs, *inputs], [*eager.outputs, *eager.inputs], strict=True)
    scale = max(map(_magnitude, eager.outputs), default=0.0)
    for name, found, wanted in pairs:
        # Compiled code sums in another order, so an entry that cancels keeps the error of its
        # terms. A result that cancels throughout can only be judged by the others.
        precision = torch.finfo(wanted.dtype).eps if is_differentiable(wanted) else 0.0
        rtol = 2 * precision**0.5
        atol = rtol * _magnitude(wanted) + 8 * precision * scale
        try:
            torch.testing.assert_close(found, wanted, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            raise _differs(call, f"On the example, {name} differs from eager. {error}") from None


def _magnitude(tensor: Tensor) -> float:
    if not is_differentiable(tensor) or not tensor.numel():
        return 0.0
    wide = tensor.to_dense().to(torch.promote_types(tensor.dtype, torch.float32))
    return float(wide.abs().nan_to_num(0.0, 0.0).max())


def _differs(call: Call, cause: str) -> TransformError:
    return TransformError(
        f"export did not save {call.name}: the program does not repeat it.",
        cause,
        "Look for what changes from one call to the next outside torch, such as a counter, a seed, "
        "the time or Python's random numbers, and pass it in as a tensor.",
    )


def _replace(target: str, draft: str) -> None:
    with open(draft, "rb+") as file:
        os.fsync(file.fileno())
    if os.path.exists(target):
        shutil.copymode(target, draft)
    os.replace(draft, target)
