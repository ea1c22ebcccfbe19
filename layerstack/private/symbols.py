"""Torch's private names for making symbolic sizes, and fake tensors that have them."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from typing import Any

import torch
from torch import SymInt, Tensor

from layerstack.private.lookup import find
from layerstack.private.tracing import fake_mode_class

_FakeTensor = find("_subclasses.fake_tensor.FakeTensor")
HELPER_THREAD = "jit"
# Has ops use the kernels that torch has written in Python, which take symbolic sizes.
python_kernels = find("_C._EnablePythonDispatcher")
# Gives its first argument the storage of its second, and changes nothing else.
share_storage = find("_functionalize_unsafe_set")


def kernels_for(*sizes: Any) -> Any:
    """Return a context in which meta tensors can have these sizes. Symbols need slower kernels."""
    is_plain = all(type(size) is int for size in sizes)
    return contextlib.nullcontext() if is_plain else python_kernels()


def new_shape_env() -> Any:
    """Return a table of symbols, which notes each thing that is assumed of them as a guard."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return ShapeEnv(duck_shape=False, allow_dynamic_output_shape_ops=False)


def new_symbol(shapes: Any, example: int, number: int) -> SymInt:
    """Make a size that is taken to be 2 or more. Its name depends on `number` alone."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(f"size{number}")
    symbol = shapes.create_symbol(example, source, DimDynamic.DYNAMIC)
    made: SymInt = shapes.create_symintnode(symbol, hint=example, source=source)
    return made


def guards_of(shapes: Any, start: int) -> list[str]:
    return [_printed(guard.expr) for guard in shapes.guards[start:]]


def formula_of(number: Any) -> str:
    """Spell a symbolic number as Python, to be evaluated in `formula_scope`."""
    return _printed(number.node.expr)


def hint_of(number: Any) -> Any:
    """Return what a symbolic number is in the example. No guard is added."""
    return number.node.hint


@functools.lru_cache(maxsize=1024)
def _printed(expression: Any) -> str:
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


@functools.cache
def formula_scope() -> dict[str, Any]:
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    return {**SYMPY_INTERP, "math": math, "torch": torch}


def new_fake_mode(shapes: Any) -> Any:
    """Return a mode that never makes up real operands for an op which it does not know."""
    logging.getLogger(_FakeTensor.__module__).addFilter(_is_not_ours)
    mode = fake_mode_class()(shape_env=shapes, allow_fallback_kernels=False)
    mode.cache_enabled = False  # The caller keeps the answers, and this one is slow to fill.
    return mode


def _is_not_ours(record: logging.LogRecord) -> bool:
    """The mode logs each error of an op, which the real layers will raise at the user's line."""
    return record.threadName != HELPER_THREAD


def as_fake(mode: Any, on_meta: Tensor, device: torch.device) -> Tensor:
    fake: Tensor = _FakeTensor(mode, on_meta, device)
    return fake
