"""Torch's settings. They take a while to read, so a step compares only those that it may heed."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from layerstack import private
from layerstack.core.frames import is_known_module
from layerstack.private import (
    Accessors,
    DeviceContext,
    function_mode_at,
    function_mode_count,
    is_any_autocast_enabled,
)
from layerstack.tracing.segments.state import DENORMAL, function_modes

T = TypeVar("T")
Table = dict[str, Accessors]
# The value of each setting, by name.
Settings = dict[str, Any]
# The filters of warnings when they were last read, and those of them that count.
_filters: tuple[list[Any], list[Any]] = [], []


def _default_device() -> torch.device | None:
    """Torch keeps the mode that sets it beneath all the others."""
    mode = function_mode_at(0) if function_mode_count() else None
    return mode.device if isinstance(mode, DeviceContext) else None


def _set_default_device(device: torch.device | None) -> None:
    others = function_modes()
    while function_mode_count():
        private.pop_function_mode()
    for mode in others if device is None else (DeviceContext(device), *others):
        private.push_function_mode(mode)


def _stream() -> Any:
    return torch.cuda.current_stream() if torch.cuda.is_initialized() else None


def _set_stream(stream: Any) -> None:
    if stream is not None:
        stream.wait_stream(torch.cuda.current_stream())  # Work that was put off keeps its order.
        torch.cuda.set_stream(stream)


def _autocast_dtype(device: str) -> Accessors:
    return (
        lambda: torch.get_autocast_dtype(device) if is_any_autocast_enabled() else None,
        lambda dtype: torch.set_autocast_dtype(device, dtype or torch.get_autocast_dtype(device)),
    )


def _warning_filters() -> list[Any]:
    """Leave out the filters for other libraries' warnings, which any import may add."""
    global _filters
    every, ours = _filters
    if every != warnings.filters:
        every = list(warnings.filters)
        ours = [each for each in every if is_known_module(each[2].__module__)]
        _filters = every, ours
    return ours


def _read_only(read: Callable[[], Any]) -> Accessors:
    return read, lambda _: None


_ACCELERATOR = torch.accelerator.current_accelerator()
_DEVICE_TYPES = ("cpu", _ACCELERATOR.type) if _ACCELERATOR else ("cpu",)
# Kernels read these as they run. A graph sets them for a step that had others than its first.
OF_KERNELS: Table = {
    name: accessors
    for device in _DEVICE_TYPES
    for name, accessors in private.KERNEL_SETTINGS.get(device, {}).items()
}
# Those of them that a matrix product or a sum may read.
OF_PRODUCTS: Table = {
    name: accessors
    for name, accessors in OF_KERNELS.items()
    if "convolutions" not in name and "cuDNN" not in name
}
AT_RUN_TIME: Table = {
    **OF_KERNELS,
    "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "flushing denormals": (lambda: not DENORMAL, torch.set_flush_denormal),
}
# A change to one of these is a break.
FIXED: Table = {
    "anomaly mode": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    **({"the CUDA stream": (_stream, _set_stream)} if "cuda" in _DEVICE_TYPES else {}),
}
# The rest decide which ops a call turns into, so a graph shows their effect.
OF_ATTENTION: Table = private.ATTENTION_SETTINGS
# `glance` tells whether these are in use.
OF_MODES: Table = {
    **{f"autocast on {device}": _autocast_dtype(device) for device in _DEVICE_TYPES},
    "the default device": (_default_device, _set_default_device),
}
# `Switches` sets the keys.
OF_KEYS: Table = {
    "a dispatch key": _read_only(lambda: private.included_keys().raw_repr()),
    "autocast or another dispatch key": _read_only(lambda: private.excluded_keys().raw_repr()),
}
# Steps are repeated with their warnings hidden, so this is never set.
OF_WARNINGS: Table = {"a filter of warnings": _read_only(_warning_filters)}
ALL: Table = {**AT_RUN_TIME, **FIXED, **OF_ATTENTION, **OF_MODES, **OF_KEYS, **OF_WARNINGS}


def current(table: Table = ALL) -> Settings:
    return {name: read() for name, (read, _) in table.items()}


def changed(old: Settings, new: Settings, among: Iterable[str]) -> str | None:
    return next((name for name in among if old[name] != new[name]), None)


def uses_modes(found: Settings) -> bool:
    return any(found[name] is not None for name in OF_MODES)


def apply(wanted: Settings) -> None:
    for name, value in wanted.items():
        read, write = ALL[name]
        if read() != value:
            write(value)


class Expected:
    """Some settings as they were."""

    def __init__(self, found: Settings, *tables: Table) -> None:
        self.values = {name: found[name] for table in tables for name in table}
        self._readers = [ALL[name][0] for name in self.values]
        self._wanted = list(self.values.values())

    def difference(self) -> str | None:
        """Name one that has changed since."""
        if (now := [read() for read in self._readers]) == self._wanted:
            return None
        return changed(self.values, dict(zip(self.values, now, strict=True)), self.values)

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `fn` with the settings as they were."""
        if self.difference() is None:
            return fn(*args, **kwargs)
        before = {name: ALL[name][0]() for name in self.values}
        try:
            apply(self.values)
            return fn(*args, **kwargs)
        finally:
            apply(before)
