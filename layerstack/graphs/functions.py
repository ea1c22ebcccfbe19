"""Recording a call of an `autograd.Function`.

Its `forward` runs under the recorder like any other code. Usually those ops stay in the graph. If
ordinary autograd needs its `backward`, or it ran code outside PyTorch, they are replaced by one
node that makes the call again.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from dataclasses import replace
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from layerstack import private
from layerstack.core.frames import extension_called, with_profiler
from layerstack.core.interpreter import Interpreter
from layerstack.core.ops import Args
from layerstack.core.sameness import frozen
from layerstack.core.shape_dtype import ShapeDtype
from layerstack.core.stack import run_on, with_grad_modes
from layerstack.errors import LIBRARY_FOLDERS, user_line
from layerstack.functions.protocol import (
    CallResult,
    FunctionCall,
    Lowered,
    process_call,
    raised,
    run_without_layer,
)
from layerstack.graphs.graph import add_call
from layerstack.graphs.guarded import GuardedRecorder
from layerstack.graphs.tensors import Untraceable

T = TypeVar("T")


def record_call(layer: Interpreter, call: FunctionCall, inputs: Args) -> CallResult:
    recorder: GuardedRecorder = layer.token.state
    inputs = recorder.for_autograd(inputs)
    forward = _ForwardRun(recorder, inputs)
    is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in _tensors(inputs))
    if is_tracked and not recorder.may_call_functions:
        recorder.refuse(f"plain autograd needs the backward of {call.name}")
    if is_tracked:
        lowered = _Recorded(call, lambda fn: forward.run(lambda: run_on(layer, fn)), lambda x: x)
        outcome = raised(run_without_layer(layer, lambda: process_call(lowered, inputs)), inputs)
        with private.no_torch_function():
            nodes = (y.grad_fn for y in _tensors(outcome.outputs))
            recorder.function_nodes.update(node for node in nodes if hasattr(node, "tensors"))
    else:
        outcome = with_grad_modes(False, False, lambda: forward.run(lambda: _forward(call, inputs)))
    if is_tracked or forward.foreign:
        recorder.attempt(forward.replace_by_call, call, inputs, outcome)
    return outcome


def _tensors(leaves: Args) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _forward(call: FunctionCall, inputs: Args) -> CallResult:
    outcome = call.forward(inputs, [False] * len(inputs))
    outputs = [
        y.detach() if isinstance(y, Tensor) and y.requires_grad and i not in outcome.dirty else y
        for i, y in enumerate(outcome.outputs)
    ]
    return replace(outcome, outputs=outputs)


class _Recorded(Lowered):
    """Runs `forward` under the recorder, but not the derivatives, which may run after it ends."""

    def forward(self, inputs: Args, needs: Any) -> CallResult:
        outcome = super().forward(inputs, needs)
        return replace(outcome, rules=outcome.upper().rules)


class _ForwardRun:
    """One run of a `forward`, and the state of the recording before it."""

    def __init__(self, recorder: GuardedRecorder, inputs: Args) -> None:
        self._recorder = recorder
        self._operands = recorder.attempt(self._prepare, inputs)
        self._start = recorder.last_node()
        self._guards = len(recorder.outcomes)
        self._states = {stream: stream.current for stream in recorder.streams}
        # Whether it did anything that the recorded ops leave out.
        self.foreign = False

    def _prepare(self, inputs: Args) -> list[Node]:
        recorder = self._recorder
        recorder.catch_up(recorder.streams)
        for tensor in _tensors(inputs):
            if recorder.undo is not None and recorder.tensors.inputs_sharing(tensor):
                recorder.undo.save(tensor.detach())
        return [recorder.tensors.operand(tensor) for tensor in _tensors(inputs)]

    def run(self, fn: Callable[[], T]) -> T:
        recorder, profiler = self._recorder, sys.getprofile()
        outer, recorder.on_leaving = recorder.on_leaving, self._note_leaving
        # Native code can read a tensor's memory unseen, so calls of it must be seen themselves.
        ours = profiler is None or getattr(profiler, "__func__", None) is _ForwardRun._note_event
        self.foreign = not ours
        try:
            return with_profiler(self._note_event, fn) if ours else fn()
        finally:
            recorder.on_leaving = outer

    def _note_leaving(self) -> None:
        self.foreign = True

    def _note_event(self, frame: FrameType, event: str, function: Any) -> None:
        module = extension_called(event, function)
        if module is not None and not frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
            self.foreign = True
            self._recorder.facts.calls_extension |= module.partition(".")[0] != "numpy"

    def replace_by_call(self, call: FunctionCall, inputs: Args, outcome: CallResult) -> None:
        recorder, graph, line = self._recorder, self._recorder.graph, user_line()
        if not recorder.may_call_functions:
            raise Untraceable(f"{call.name} runs code outside PyTorch")
        if private.is_any_autocast_enabled():
            raise Untraceable(f"{call.name} must be called again, and runs under autocast")
        for node in recorder.nodes_after(self._start):
            node.meta["erased"] = True
            graph.erase_node(node)
        del recorder.outcomes[self._guards :]
        for index in outcome.dirty.values():
            recorder.written.update(dict.fromkeys(recorder.tensors.inputs_sharing(inputs[index])))
        # It may write any input, and what it captures.
        operands = [*self._operands, *recorder.written]
        repeat = _repeater(recorder, call, inputs, outcome)
        node = add_call(graph, repeat, operands, None, line)
        node.meta.update(writes=True, foreign=True)
        recorder.facts.repeats_function = True
        for stream, state in self._states.items():
            stream.places = {s: n for s, n in stream.places.items() if "erased" not in n.meta}
            stream.current = state
            if stream.note_draw(node):
                recorder.drawn[stream] = None
        recorder.bind(node, _results(outcome, hash(_signature(outcome))), _tensors(inputs))


def _signature(outcome: CallResult) -> Hashable:
    """Return the results' shapes, strides and Python values, which later code may rely on."""
    made = (*outcome.outputs, *outcome.kept)
    return frozen([(ShapeDtype.of(x), x.stride()) if isinstance(x, Tensor) else x for x in made])


def _results(outcome: CallResult, label: int) -> list[Any]:
    return [label, *_tensors(outcome.outputs), *outcome.kept]


def _repeater(
    recorder: GuardedRecorder, call: FunctionCall, inputs: Args, first: CallResult
) -> Callable[..., Any]:
    """Return a function that makes the call on other tensors. Its first result is to be guarded."""
    template = [Tensor if isinstance(x, Tensor) else x for x in inputs]
    signature, rules, facts = _signature(first), first.rules, recorder.facts
    label = hash(signature)

    def repeat(*tensors: Tensor) -> list[Any]:
        each = iter(tensors)
        outcome = process_call(call, [next(each) if x is Tensor else x for x in template])
        # The recorded ops of its derivative hold only for the Python values that were on the ctx.
        same_rules = not facts.differentiates or outcome.rules.fingerprint() == rules.fingerprint()
        if same_rules and _signature(outcome) == signature:
            return _results(outcome, label)
        other = hash(_signature(outcome))
        return _results(outcome, other if other != label else ~label)

    repeat.__name__ = repeat.__qualname__ = "".join(c if c.isalnum() else "_" for c in call.name)
    return repeat
