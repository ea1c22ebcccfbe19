"""What an exact recording must see to, beyond what `jit` does. See NOTE [Plain calls]."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor

from layerstack.core.frames import extension_called, is_known_module, with_profiler
from layerstack.core.interpreter import Interpreter
from layerstack.core.ops import Args, Kwargs, Op, tensors_in
from layerstack.core.requests import without_warnings
from layerstack.core.sameness import have_same_bits
from layerstack.core.wrapper import watch_writes
from layerstack.graphs import guarded
from layerstack.graphs.graph import draws, op_in
from layerstack.tracing.segments.recording import SegmentRecorder

T = TypeVar("T")
# Under `jit` their functions are staged, and so must be pure.
STAGING = frozenset(("cond", "while_loop", "scan"))
# A replay keeps its draws, and a copy of what NumPy may write, until it ends.
MAX_KEPT_BYTES = 1 << 20
_ASK_TYPES = frozenset(("type", "__class__"))
_EXACT_LIFTS = frozenset(
    ("add", "sub", "rsub", "mul", "div", "truediv", "radd", "rmul", "rtruediv")
)


def process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Hold the parts of a composite op to its result: under a mode, some take another way."""
    recorder: SegmentRecorder = layer.token.state
    if any(x.layout is not torch.strided for x in tensors_in(args)) or "sparse" in op.name:
        recorder.refuse("it uses a sparse tensor, whose parts a graph would not share")
    if op.is_inplace_view and args[0].requires_grad:
        recorder.refuse(f"a graph would spell {op} as a view, which has another node in autograd")
    if op.is_composite and recorder.refusal:
        return recorder.run(layer.below, op, args, kwargs)
    if not op.is_composite or op.is_view or op.writes or recorder.is_in_composite:
        return guarded.process(layer, op, args, kwargs)
    start, written = recorder.last_node(), watch_writes(args)
    try:
        recorder.is_in_composite = True
        parts = guarded.process(layer, op, args, kwargs)
    finally:
        recorder.is_in_composite = False
    nodes = list(recorder.nodes_after(start))
    updates = any((part := op_in(n)) and part.updates_statistics for n in nodes)
    if recorder.refusal or updates or written() or any(map(draws, nodes)):
        return parts
    whole = without_warnings(lambda: recorder.run(layer.below, op, args, kwargs))
    if recorder.attempt(lambda: all(map(_is_same, tensors_in(parts), tensors_in(whole)))):
        return parts
    recorder.refuse(f"{op} gives other bits while it is recorded")
    return whole


def _is_same(x: Tensor, y: Tensor) -> bool:
    looks = [(t.shape, t.stride(), t.dtype, t.requires_grad) for t in (x, y)]
    return looks[0] == looks[1] and (x.is_meta or have_same_bits(x.detach(), y.detach()))


def lifts_exactly(func: Any, args: Args, kwargs: Kwargs) -> bool:
    """Whether a tensor in place of a number leaves the kernel as it is, unlike in a power."""
    is_wide = all(x.dtype in (torch.float32, torch.float64) for x in tensors_in(args))
    return is_wide and not kwargs and func.__name__.strip("_") in _EXACT_LIFTS


class Lookout:
    """Watches the recorded call for code that could tell a placeholder with no call to torch."""

    def __init__(self) -> None:
        # Whether a callback has got a tensor that is no layer's, and so no subclass.
        self.has_plain_tensors = self._asks_types = False
        self._extension: str | None = None

    def run(self, fn: Callable[[], T]) -> T:
        return fn() if sys.getprofile() else with_profiler(self._on_event, fn)

    def objection(self) -> str | None:
        if self._extension is not None:
            return f"it calls the native code of {self._extension}, which may use a tensor's memory"
        is_told = self.has_plain_tensors and self._asks_types
        return "it may ask for the type of a plain tensor" if is_told else None

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if (module := extension_called(event, function)) is not None:
            if not module.startswith(("numpy", "scipy")):  # They get a tensor only by a call.
                self._extension = module
        elif event == "call" and not _ASK_TYPES.isdisjoint(frame.f_code.co_names):
            self._asks_types |= not is_known_module(frame.f_globals.get("__name__", "layerstack"))
