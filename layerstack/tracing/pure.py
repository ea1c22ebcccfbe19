"""`jit(f, pure=True)`: traces of the whole function, and when each applies."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph

from layerstack import private
from layerstack.core.frames import line_in
from layerstack.core.shape_dtype import TensorMeta
from layerstack.errors import RetraceWarning, RuleMismatchError, summary_of, user_line, warn
from layerstack.graphs.graph import meta_of
from layerstack.graphs.guarded import Cause
from layerstack.graphs.guards import GuardFailed, Undo
from layerstack.graphs.tensors import is_plain
from layerstack.tracing import call_keys, stats
from layerstack.tracing.executable import MAX_BYTES, Executable, Lowering
from layerstack.tracing.owner import Owner
from layerstack.tracing.segments import heeding
from layerstack.tracing.segments.session import Session
from layerstack.tracing.trace import Trace, trace

MAX_TRACES = 64
# A call gets a trace for this many sets of shapes. Others run as without `pure=True`, Python and
# all, unless so many in a row replay nothing: then each has its own trace after all.
MAX_SHAPES, MAX_SEGMENT_MISSES = 2, 6
_SITE = 0


class Entry:
    """A trace that is ready to run."""

    def __init__(self, trace: Trace, tensors: list[Tensor], lower: Lowering) -> None:
        captured: list[Any] = [reference() for reference in trace.captured]
        self.trace, self.last_used = trace, 0
        self._fits, self._captured_fit = trace.fits, private.tensor_guard(captured)
        self._metas = [meta_of(node) for node in trace.graph.find_nodes(op="placeholder")]
        self.shapes = tuple(like.shape for like in self._metas[: len(tensors)])
        self.outcomes = [outcome for outcome, _ in trace.outcomes]
        # Overlap between inputs matters only if one is written.
        self._overlap = call_keys.overlap_of(tensors + captured) if trace.writes else None
        self._attention = heeding.expected_for_attention(trace.graph)
        self.executable = Executable(trace.graph, trace.differentiable, lower)
        self._result = _result_builder(trace)
        trace.graph = Graph()  # The executable has all that it needs.

    def is_alive(self) -> bool:
        return all(reference() is not None for reference in self.trace.captured)

    def inputs_for(self, tensors: list[Tensor]) -> list[Any] | None:
        """Return the values of all placeholders, if the trace applies to these arguments."""
        if not self._fits(*tensors) or (self._attention and self._attention.difference()):
            return None
        inputs: list[Any] = tensors
        if self.trace.captured:
            captured = [reference() for reference in self.trace.captured]
            if not self._captured_fit(*captured):
                return None
            inputs = tensors + captured
        if self._overlap is not None and self._overlap != call_keys.overlap_of(inputs):
            return None
        return None if self.executable.offsets and not self.executable.takes(inputs) else inputs

    def why_not(self, tensors: Sequence[Tensor]) -> str:
        """Say why `inputs_for` gives nothing."""
        if name := self._attention and self._attention.difference():
            return f"{name} changed"
        captured = [reference() for reference in self.trace.captured]
        for i, (tensor, was) in enumerate(zip([*tensors, *captured], self._metas, strict=True)):
            if tensor is None:
                return "a captured tensor was replaced"
            which = f"tensor argument {i}" if i < len(tensors) else "a captured tensor"
            for name, old, new in zip(TensorMeta._fields, was, TensorMeta.of(tensor), strict=True):
                if old != new and name != "offset":
                    return f"the {name} of {which} changed"
        return "the inputs overlap, begin elsewhere in their memory, or differ in class"

    def __call__(self, inputs: list[Tensor]) -> Any:
        """Run the trace. If that raises, its draws and the writes before a guard are taken back."""
        trace = self.trace
        if not (trace.undone or trace.generators):
            return self._result(self.executable(inputs))
        undo = Undo([inputs[i] for i in trace.writes[: trace.undone]], trace.generators)
        try:
            return self._result(self.executable(inputs))
        except Exception as error:
            if isinstance(error, GuardFailed) or not trace.writes:
                undo()
            raise


class _Sizes(Owner):
    """Follows the calls that are left to segments, which serve all sizes with one graph."""

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner.name, owner.hint, owner.lower, owner.compiles_plain_code)
        self.misses_in_a_row = 0

    def note_miss(self, site: int, cause: Cause, is_hopeless: bool) -> None:
        """It gives no warning, since the traces will if they miss too."""
        self.cause = cause

    def note_replay(self, site: int, executable: Executable | None) -> None:
        super().note_replay(site, executable)
        self.misses_in_a_row = 0


class Traces:
    """The traces of one function. The table is replaced, never changed, for other threads' sake."""

    def __init__(self, fn: Callable[..., Any], owner: Owner) -> None:
        self._fn, self._owner = fn, owner
        self._entries: dict[Hashable, tuple[Entry, ...]] = {}
        self._latest: tuple[Any, Entry] | None = None
        self._clock, self._sizes = itertools.count(1), _Sizes(owner)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key, tensors = call_keys.key_of(args, kwargs)
        path: list[str] = []
        cause = None
        for entry in self._entries.get(key, ()):
            if path and entry.outcomes[: len(path)] != path:
                continue
            inputs = entry.inputs_for(tensors)
            if inputs is None:
                continue
            entry.last_used = next(self._clock)
            try:
                result = entry(inputs)
            except GuardFailed as failure:
                path = [*entry.outcomes[: failure.position], failure.outcome]
                line = entry.trace.outcomes[failure.position][1]
                cause = Cause("Python sees another value or size of a tensor", line)
            except Exception as error:
                return self._after_error(entry, error, args, kwargs)
            else:
                self._owner.note_replay(_SITE, entry.executable)
                stats.count("replays")
                return result
        if self._keeps_changing(key, tensors):
            self._sizes.misses_in_a_row += 1
            return Session(self._sizes).run(self._fn, args, kwargs)
        if not self._owner.may_try(_SITE):
            stats.count_miss(self._owner.cause)
            return self._fn(*args, **kwargs)
        cause = cause or Cause(self._why_not_latest(key, tensors), user_line())
        result, recording = trace(self._fn, args, kwargs)
        if isinstance(recording, Trace):
            self._keep(key, Entry(recording, tensors, self._owner.lower))
        cause = cause if isinstance(recording, Trace) else recording
        stats.count_miss(cause)
        self._owner.note_miss(_SITE, cause, is_hopeless=cause is recording)
        return result

    def _keeps_changing(self, key: Hashable, tensors: list[Tensor]) -> bool:
        known = {entry.shapes for entry in self._entries.get(key, ())}
        if len(known) < MAX_SHAPES or self._sizes.misses_in_a_row >= MAX_SEGMENT_MISSES:
            return False
        is_usual = not private.mode_count() and all(map(is_plain, tensors))
        return is_usual and tuple([x.shape for x in tensors]) not in known

    def _keep(self, key: Hashable, entry: Entry) -> None:
        stats.count("compiles")
        entry.last_used, room = next(self._clock), MAX_BYTES - entry.executable.nbytes
        kept = [(k, e) for k, entries in self._entries.items() for e in entries if e.is_alive()]
        kept.sort(key=lambda pair: -pair[1].last_used)
        table: dict[Hashable, tuple[Entry, ...]] = {key: (entry,)}
        for k, e in kept[: MAX_TRACES - 1]:
            if (room := room - e.executable.nbytes) >= 0:
                table[k] = (*table.get(k, ()), e)
        self._entries, self._latest = table, (key, entry)

    def _why_not_latest(self, key: Any, tensors: list[Tensor]) -> str:
        if self._latest is None or not all(map(is_plain, tensors)):
            return "it is the first call of its kind"
        old, entry = self._latest
        return entry.why_not(tensors) if old == key else call_keys.difference(old, key)

    def _after_error(self, entry: Entry, error: Exception, args: Any, kwargs: Any) -> Any:
        """Let the function meet the error itself, since it may catch it."""
        line = entry.executable.program.line_at(error.__traceback__)
        summary = summary_of(error)
        stats.count_miss(Cause(f"its graph raises {type(error).__name__}", line))
        if not entry.trace.writes:
            try:
                result = self._fn(*args, **kwargs)
            except Exception as again:
                error, line = again, line_in(again) or line
            else:
                table = self._entries.items()
                self._entries = {k: tuple(e for e in es if e is not entry) for k, es in table}
                self._latest, cause = None, Cause(f"its graph raised {summary}", line)
                warn(f"jit ran {self._owner.name} under the layers, as {cause}", RetraceWarning)
                return result
        if line is not None and len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]}\n\n{line}",)
        raise error

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Trace the function again, and raise if a call would replay anything else."""
        key, tensors = call_keys.key_of(args, kwargs)
        entries = [e for e in self._entries.get(key, ()) if e.inputs_for(tensors) is not None]
        traces = [entry.trace for entry in entries]
        for _ in range(1 if traces else 2):
            if isinstance(fresh := trace(self._fn, args, kwargs, undo=True)[1], Cause):
                return  # It is never replayed.
            for old in traces:
                if (difference := old.difference(fresh)) is not None:
                    raise RuleMismatchError(
                        f"{self._owner.name} is not pure, so its trace does not repeat it.",
                        difference.reason,
                        "Pass what changes as an argument, or leave out pure=True.",
                        difference.line,
                    )
            traces = [fresh]


def _result_builder(trace: Trace) -> Callable[[Sequence[Tensor]], Any]:
    """Return `trace.result`, or something quicker for the usual shapes of result."""
    structure = trace.structure
    if all(leaf is Tensor for leaf in trace.leaves):
        if structure is None:
            return lambda outputs: outputs[0]
        if not any(structure.children):
            if structure.kind is tuple:
                return tuple
            if structure.kind is dict:
                return lambda outputs: dict(zip(structure.context, outputs, strict=True))
    return trace.result
