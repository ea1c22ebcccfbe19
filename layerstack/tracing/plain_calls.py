"""Replaying a transform that is called again and again with no `jit`.

NOTE [Plain calls]
The outermost transform is a segment of its own, served by the engine of `jit`. Nobody has asked
for that, so its recording is *exact*: the graph gives the very bits, strides and aliases that the
layers do, and what could show the difference is a break. This file only decides when to try.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.replay_switch import SWITCH
from layerstack.core.requests import THREAD, Call, hint_of

# Times, each as a number of calls under the layers. Recording a call and building its graph:
_BUILD = 8
# A miss, which may first have to repeat the steps so far:
_MISS = 2 * _BUILD
# What a replay saves, and what a call under the layers may lose to misses:
_SAVED, _ALLOWED = 0.5, 0.03
# A site may spend this on its first misses, since a number or a branch each take one more.
_ADVANCE = 3 * _MISS
MAX_SITES = 1024
_sites: dict[Any, Site] = {}


class Site:
    """The calls of one transform of one piece of code, on arguments of one shape."""

    def __init__(self) -> None:
        self.calls = 0
        # It is tried while this is positive.
        self.credit = float(_ADVANCE)
        self.owner: Any = None

    def replay(self, call: Call) -> Any:
        if self.owner is None:
            # Here, since most short programs never get this far.
            from layerstack.tracing.segments.plain import PlainOwner

            self.owner = PlainOwner()
        try:
            return self.owner.serve(call)
        finally:
            if self.owner.has_replayed:
                self.credit = min(self.credit + _SAVED, _ADVANCE)
            else:
                self.credit = (
                    min(self.credit, 0) if self.owner.is_hopeless else self.credit
                ) - _MISS


def call_plainly(call: Call, args: Any, run: Callable[[], Any]) -> Any:
    """Make an outermost call of a transform on `args`. `run` makes it under the layers."""
    with private.no_torch_function():
        shapes = [x.shape for x in args if type(x) is Tensor] if type(args) is tuple else ()
    key = call.entry, hint_of(call.functions[0]), *shapes
    if (site := _sites.get(key)) is None:
        if len(_sites) >= MAX_SITES:
            _sites.clear()
        site = _sites[key] = Site()
    site.calls += 1
    is_due = SWITCH.is_eager or (site.calls > _BUILD and site.credit > 0)
    if is_due and not _would_show():
        return site.replay(call)
    site.credit += _ALLOWED * (site.credit <= 0)
    try:
        THREAD.is_busy = True
        return run()
    finally:
        THREAD.is_busy = False


def _would_show() -> bool:
    """Whether a debugger or a profiler would show the difference. A session looks for modes."""
    monitoring = getattr(sys, "monitoring", None)
    if (
        sys.gettrace()
        or sys.getprofile()
        or (monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID))
    ):
        return True
    return private.is_profiling() or torch.is_inference_mode_enabled()
