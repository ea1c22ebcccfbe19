"""`explain`: run a function, and report what each layer made of each op."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.ops import op_of, tensors_in
from layerstack.core.spelling import spell_dtype
from layerstack.debugging.report import Call, Report
from layerstack.debugging.unwrapping import physical_layout
from layerstack.debugging.watch import name_of
from layerstack.interpreters.vmap.state import meta_of, vmap_state
from layerstack.interpreters.watch import Step, run_watched
from layerstack.transforms.arguments import Function, named_after

_MADE_BY = "layerstack.explain"


def explain(fn: Function) -> Callable[..., Report]:
    """Return a function that runs `fn`, and gives a report of its ops in place of its result.

    The report prints as a tree, can be filtered, and holds the result as `.result`.
    """

    @named_after(fn)
    def explained(*args: Any, **kwargs: Any) -> Report:
        recorder = _Recorder()
        result = run_watched("torch", recorder, lambda: fn(*args, **kwargs))
        return Report(recorder.calls, result)

    return explained


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        # The running call at each depth.
        self._running: list[Call] = []

    def __call__(self, step: Step) -> Callable[[Any], None]:
        depth, ancestor = 0, step.parent
        while ancestor is not None:
            depth, ancestor = depth + 1, ancestor.parent
        del self._running[depth:]
        inputs = [*map(_shown, step.args), *(f"{k}={_shown(v)}" for k, v in step.kwargs.items())]
        call = Call(name_of(step.op), step.layer.name, ", ".join(inputs), step.line)
        if self._running:
            parent = self._running[-1]
            call.line, call.backward_of = parent.line, parent.backward_of
            parent.children.append(call)
        else:
            if step.node is not None:
                unknown = step.node.name(), step.line
                call.backward_of, call.line = step.node.metadata.get(_MADE_BY, unknown)
            self.calls.append(call)
        self._running.append(call)
        call.outputs = "raised"
        root = self._running[0]

        def after(results: Any) -> None:
            call.outputs = _shown(results)
            _note_loop(step, call)
            is_op = private.is_overload(step.op)
            if is_op and op_of(step.op).writes:
                return
            for tensor in tensors_in(results):
                if not (
                    is_op and (step.op.is_view or step.op is torch.ops.aten._unsafe_view.default)
                ):
                    call.nbytes += physical_layout(tensor)[0].numel() * tensor.dtype.itemsize
                node: Any = tensor.grad_fn
                if node is not None:
                    node.metadata.setdefault(_MADE_BY, (root.op, root.line))

        return after


def _note_loop(step: Step, call: Call) -> None:
    if not step.layer.traits.has_lanes or not private.is_overload(step.op):
        return
    # Vmap notes only which ops it has ever looped. A child for each lane shows that this call was.
    runs = [i for i, child in enumerate(call.children) if child.op == call.op]
    size = meta_of(step.layer).batch_size
    if op_of(step.op) in vmap_state(step.layer).looped and len(runs) == max(size, 1):
        call.looped = size
        del call.children[runs[0] + 1 : runs[-1] + 1]


def _shown(value: Any) -> str:
    """Write a tensor as `f32[<8>, 3]`: its physical shape, with the lanes in angle brackets."""
    if isinstance(value, Tensor):
        plain, dims = physical_layout(value)
        sizes = [f"<{size}>" if dim in dims else str(size) for dim, size in enumerate(plain.shape)]
        dtype = re.sub(r"(?<=[fic])(loat|nt|omplex)", "", spell_dtype(value.dtype))
        return f"{dtype}[{', '.join(sizes)}]"
    if isinstance(value, list | tuple):
        items = ", ".join(map(_shown, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if value is None or isinstance(value, int | float | complex | str):
        return repr(value)
    is_setting = isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format)
    return str(value).removeprefix("torch.") if is_setting else type(value).__name__
