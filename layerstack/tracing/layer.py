"""The layer beneath all the others, which feeds the recorder of `jit`."""

from __future__ import annotations

from layerstack.core.interpreter import CustomInterpreterMeta, Interpreter, OpHandler, Traits
from layerstack.graphs import guarded
from layerstack.graphs.functions import record_call
from layerstack.graphs.guarded import GuardedRecorder


def recording_layer(
    recorder: GuardedRecorder, process: OpHandler = guarded.process, is_exact: bool = False
) -> Interpreter:
    """An exact graph keeps each layout, so the layers above need take no care for the passes."""
    return Interpreter.custom(
        CustomInterpreterMeta("jit"),
        process=process,
        send_to_next=guarded.send_to_next,
        unwrap_for_read=guarded.unwrap_for_read,
        process_call=record_call,
        process_construct=guarded.process_construct,
        is_recording=lambda _: not recorder.refusal,
        stop_recording=lambda _, reason: recorder.refuse(reason),
        traits=Traits(follows_ops=True, needs_calls=True, traces=True, repeatable=is_exact),
        new_state=lambda: recorder,
    )
