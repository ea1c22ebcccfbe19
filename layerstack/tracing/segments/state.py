"""The state of a thread that a reply may depend on, and how to run code in another such state."""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from layerstack import private
from layerstack.core.frames import with_tracer
from layerstack.core.keys import LocalKeys
from layerstack.core.ops import Args
from layerstack.core.requests import THREAD, Listener
from layerstack.core.scoped import with_values_of
from layerstack.errors import NOTED
from layerstack.private import (
    DeviceContext,
    any_saved_tensors_hooks,
    excluded_keys,
    function_mode_at,
    function_mode_count,
    included_keys,
    is_any_autocast_enabled,
    is_fwd_grad_enabled,
    mode_count,
)

T = TypeVar("T")
_is_grad_enabled, _default_dtype = torch.is_grad_enabled, torch.get_default_dtype
_AUTOGRAD = private.DispatchKey.AutogradFunctionality
_is_inference, _caches_casts = torch.is_inference_mode_enabled, torch.is_autocast_cache_enabled


# It counts as zero after `torch.set_flush_denormal(True)`, which has no getter.
DENORMAL = 5e-324
GLANCE = (
    *("grad mode", "inference mode", "the default dtype", "autocast"),
    *("a function mode", "a dispatch mode", "a hook on saved tensors", "flushing denormals"),
)


def glance() -> tuple[Any, ...]:
    """Return the state that any op may depend on. It is part of each request's key."""
    return (
        _is_grad_enabled(),
        is_fwd_grad_enabled(),  # Inference mode switches it off.
        _default_dtype(),
        is_any_autocast_enabled(),
        function_mode_count(),
        mode_count(),
        any_saved_tensors_hooks() is None,
        not DENORMAL,
    )


class Switches(NamedTuple):
    """The state of a thread's dispatcher and autograd."""

    keys: LocalKeys
    is_inference: bool
    grad_mode: bool
    fwd_grad_mode: bool
    caches_casts: bool

    @staticmethod
    def here() -> Switches:
        modes = _is_inference(), _is_grad_enabled(), is_fwd_grad_enabled()
        return Switches(LocalKeys.current(), *modes, _caches_casts())

    def suffices(self) -> bool:
        """Whether a graph would run now as under these, with no mode. It sets grad mode itself."""
        if mode_count() or function_mode_count() or THREAD.listener or any_saved_tensors_hooks():
            return False
        return (
            included_keys(),
            excluded_keys(),
        ) == self.keys and is_fwd_grad_enabled() == self.fwd_grad_mode

    def run(self, fn: Callable[..., T], *args: Any) -> T:
        if self.is_inference != _is_inference():
            with private.inference_mode(self.is_inference):
                return self.run(fn, *args)
        before, wanted = (_is_grad_enabled(), is_fwd_grad_enabled(), _caches_casts()), self[2:]
        with private.force_keys(*self.keys):
            try:
                _switch(wanted)
                return fn(*args)
            finally:
                try:
                    _switch(before)
                except BaseException:  # An interrupt must not leave them half restored.
                    _switch(before)
                    raise


def _switch(wanted: tuple[Any, ...]) -> None:
    if wanted[0] != _is_grad_enabled() or wanted[1] != is_fwd_grad_enabled():
        with private.no_torch_function():
            private.set_grad_enabled(wanted[0])
            private.set_fwd_grad_enabled(wanted[1])
    torch.set_autocast_cache_enabled(wanted[2])


class Modes(NamedTuple):
    """Who hears a thread's calls. The default device is a setting, and not among these."""

    dispatch: Sequence[Any] = ()
    function: Sequence[Any] = ()
    saved_tensors: Sequence[Any] = ()
    listener: Listener | None = None

    @staticmethod
    def here() -> Modes:
        dispatch = [private.mode_at(i) for i in range(mode_count())]
        hooks = any_saved_tensors_hooks()
        return Modes(dispatch, function_modes(), [hooks] if hooks else (), THREAD.listener)

    def run(self, fn: Callable[..., T], *args: Any) -> T:
        """Call `fn` with these in place of the thread's."""
        # Pushing and popping modes changes the dispatch keys, which the guard puts back.
        with private.force_keys(included_keys(), excluded_keys()):
            return self.run_in_guard(fn, *args)

    def run_in_guard(self, fn: Callable[..., T], *args: Any) -> T:
        """The same, for a caller that is going to put the dispatch keys back."""
        if self.saved_tensors or any_saved_tensors_hooks() is not None:
            return _with_saved_tensors_hooks(self.saved_tensors, lambda: self._swap(fn, args))
        return self._swap(fn, args)

    def _swap(self, fn: Callable[..., T], args: Args) -> T:
        dispatch = [private.mode_at(i) for i in range(mode_count())] if mode_count() else ()
        function, listener = function_modes(), THREAD.listener
        try:
            _install(
                self.dispatch, function_mode_count() - len(function), self.function, self.listener
            )
            return fn(*args)
        except BaseException as error:
            private.put_back_lifted_modes(error)
            raise
        finally:
            try:
                _install(dispatch, _device_modes(self.function), function, listener)
            except BaseException:  # An interrupt must not leave the stacks half restored.
                _install(dispatch, _device_modes(self.function), function, listener)
                raise


NO_MODES = Modes()


def _install(
    dispatch: Sequence[Any], kept: int, function: Sequence[Any], listener: Listener | None
) -> None:
    """The lowest `kept` function modes stay."""
    while mode_count():
        private.pop_mode(None)
    for mode in dispatch:
        private.push_mode(mode)
    while function_mode_count() > kept:
        private.pop_function_mode()
    for mode in function:
        private.push_function_mode(mode)
    THREAD.listener = listener


def _device_modes(installed: Sequence[Any]) -> int:
    """Count the modes of the default device, which stay. Torch keeps one, beneath all others."""
    mode = function_mode_at(0) if function_mode_count() else None
    return 1 if type(mode) is DeviceContext and mode not in installed else 0


def function_modes() -> list[Any]:
    modes = list(map(function_mode_at, range(function_mode_count())))
    return modes[1:] if modes and type(modes[0]) is DeviceContext else modes


def _with_saved_tensors_hooks(wanted: Sequence[Any], fn: Callable[[], T]) -> T:
    def replace(new: Sequence[Any], old: list[Any]) -> None:
        while (hooks := any_saved_tensors_hooks()) is not None:
            old.insert(0, hooks)
            private.pop_saved_tensors_hooks()
        for hooks in new:
            private.push_saved_tensors_hooks(*hooks)

    before: list[Any] = []
    try:
        replace(wanted, before)
        return fn()
    finally:
        replace(before, [])


def carried(fn: Callable[[], T]) -> Callable[[], T]:
    """Return `fn`, to be run by another thread as this one would run it now."""
    modes, switches, refusals = Modes.here(), Switches.here(), NOTED.refusals
    context = contextvars.copy_context()
    if (tracer := sys.gettrace()) is not threading.gettrace():  # It counts a backward's lines.
        fn = functools.partial(with_tracer, tracer, fn)
    noting = functools.partial(with_refusals, refusals, fn)
    return lambda: with_values_of(context, lambda: modes.run(switches.run, noting))


def with_refusals(refusals: Any, fn: Callable[[], T]) -> T:
    """See NOTE [Caught refusals]."""
    before = NOTED.refusals
    try:
        NOTED.refusals = refusals
        return fn()
    finally:
        NOTED.refusals = before


def why_unusual(own: Modes, depth: int) -> str | None:
    """Say what a step could not repeat of the thread's state. `own` are the modes of `jit`."""
    is_watched = mode_count() != min(depth, 1) or (not depth and NOTED.refusals is not None)
    if is_watched or (function_mode_count() and not set(function_modes()) <= set(own.function)):
        return "a mode of torch's, a tracer or a transform that cannot be replayed is watching"
    if any_saved_tensors_hooks() is not None:
        return "it runs under hooks on saved tensors, or under a checkpoint"
    if torch.is_anomaly_enabled() or private.tracing_state() or torch.compiler.is_compiling():
        return "it runs in anomaly mode, or under one of torch's tracers"
    if private.are_functorch_transforms_active():
        return "it runs inside torch.func"
    # Native code would get a placeholder back, and would put torch's modes back as they were.
    is_below_autograd = not is_fwd_grad_enabled() or private.is_key_excluded(_AUTOGRAD)
    if not depth and (private.in_backward() or (is_below_autograd and not _is_inference())):
        return "it runs inside a backward pass, an autograd.Function or a custom op"
    return None
