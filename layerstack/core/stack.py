"""Seating layers on the stack, and moving user code up and down it.

Everything here takes a function to run, and none is a context manager: Ctrl-C can land between a
Python `__enter__` and its block, but not inside a native guard, nor outside a `try`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from layerstack import private
from layerstack.core.interpreter import Interpreter, install
from layerstack.core.keys import LocalKeys, SavedKeys
from layerstack.core.mode_stack import find_mode, swap_mode, with_function_mode
from layerstack.core.modes import Front, PythonApiMode, floor_keys, sandwich_error
from layerstack.core.requests import interrupt, is_hearing
from layerstack.errors import NOTED, Refusal, UnsupportedError, was_caught_outside

T = TypeVar("T")
MAX_DEPTH = 32
PYTHON_API = PythonApiMode()


@private.uncompiled
def top() -> Interpreter | None:
    """Return the innermost live layer of this thread."""
    found = find_mode()
    return found[1].layer if found else None


def current_stack() -> tuple[Interpreter, ...]:
    """Return the live interpreters of this thread, outermost first."""
    layers = []
    layer = top()
    while layer is not None and layer.level:
        layers.append(layer)
        layer = layer.below
    return tuple(reversed(layers))


def floor_of(layer: Interpreter) -> Interpreter:
    while layer.level:
        layer = layer.below
    return layer


@private.uncompiled
def seat(layer: Interpreter, body: Callable[[Interpreter], T]) -> T:
    """Put `layer` on top of the current stack while `body(seated_layer)` runs.

    A layer that has left can be seated again, on any stack, and knows its old tensors.
    """
    below = top() or _new_floor()
    _check_room(below)
    seated = layer.on(below)
    grad_mode, fwd_grad_mode = torch.is_grad_enabled(), private.is_fwd_grad_enabled()
    # Autocast's cache would hand this layer's tensors to code that runs after it has left.
    caches_casts = torch.is_autocast_cache_enabled()
    refusals, own = NOTED.refusals, list[Refusal]()
    try:
        NOTED.refusals = own
        layer.token.seats.add(seated)
        torch.set_autocast_cache_enabled(False)
        result: T
        if not below.level and private.functorch_level():
            result = private.with_plain_autograd(lambda: run_on(seated, lambda: body(seated)))
        else:
            result = run_on(seated, lambda: body(seated))
        _raise_caught_refusal()
        return result
    except BaseException:
        private.set_grad_enabled(grad_mode)
        private.set_fwd_grad_enabled(fwd_grad_mode)
        raise
    finally:
        try:
            layer.token.seats.discard(seated)
            if refusals is not None:
                refusals += (e for e in own if e.refused_by is not layer.token)
            own.clear()  # The tracebacks refer to this frame, which would be a cycle.
        finally:
            NOTED.refusals = refusals
            torch.set_autocast_cache_enabled(caches_casts)
        seated.clear_saved_keys()


def _raise_caught_refusal() -> None:
    """See NOTE [Caught refusals]."""
    noted = NOTED.refusals
    if noted:
        noted[:] = filter(was_caught_outside, noted)
        if noted:
            raise noted[0]


def run_on(layer: Interpreter | None, fn: Callable[[], T]) -> T:
    """From anywhere, run `fn` as user code that only `layer` and those below it see.

    The layer must be seated. With None, `fn` is simply called.
    """
    if layer is None:
        return fn()

    def keys() -> LocalKeys:
        hidden = layer.saved_keys.front if layer.level else floor_keys(layer)
        return hidden.with_current_autocast()

    if not layer.level:
        return swap_mode(None, keys, fn)
    return swap_mode(Front(layer), keys, lambda: _seeing_calls(fn))


def on_floor(fn: Callable[[], T]) -> T:
    """From user code, run `fn` where no layer sees it."""
    layer = top()
    return fn() if layer is None else run_on(floor_of(layer), fn)


def unheard(fn: Callable[[], T]) -> T:
    """Run `fn` on plain tensors, beneath autograd, where not even a replaying `jit` notices."""
    with private.no_torch_function():
        return swap_mode(None, lambda: LocalKeys.current().without_modes(), fn)


def value_now(tensor: Tensor) -> Tensor:
    """Return a plain tensor's value for `unheard` code. To `jit` this is a read, like `tolist`."""
    value: Tensor = handle_torch_function(read_value, (), tensor) if is_hearing() else tensor
    return value


def read_value(tensor: Tensor) -> Tensor:
    return tensor


def grad_modes() -> tuple[bool, bool]:
    """Tell whether reverse and forward AD are on."""
    return torch.is_grad_enabled(), private.is_fwd_grad_enabled()


def with_grad_modes(grad_mode: bool, fwd_grad_mode: bool, fn: Callable[[], T]) -> T:
    """Run `fn` with reverse and forward AD switched as given."""
    before = torch.is_grad_enabled(), private.is_fwd_grad_enabled()
    try:
        private.set_grad_enabled(grad_mode)
        private.set_fwd_grad_enabled(fwd_grad_mode)
        return fn()
    finally:
        try:
            private.set_grad_enabled(before[0])
        finally:
            private.set_fwd_grad_enabled(before[1])


def _seeing_calls(fn: Callable[[], T]) -> T:
    with private.with_torch_function():
        if any(
            private.function_mode_at(i) is PYTHON_API for i in range(private.function_mode_count())
        ):
            return fn()
        return with_function_mode(PYTHON_API, fn)


def _new_floor() -> Interpreter:
    install()
    interrupt("it runs a transform that cannot be replayed")
    floor = Interpreter.torch(private.proxy_mode())
    floor.save_keys(SavedKeys.of_thread())
    return floor


def _check_room(below: Interpreter) -> None:
    if below.level and private.are_functorch_transforms_active():
        raise sandwich_error()
    # The layer of a recording is not the user's, and so does not count.
    if below.level >= MAX_DEPTH and sum(not x.traits.traces for x in current_stack()) >= MAX_DEPTH:
        raise UnsupportedError(
            "This transform cannot start.",
            f"{MAX_DEPTH} layers are already nested, which is the limit.",
            "Look for a function that transforms itself, or merge nested vmaps into one.",
        )
