"""Our place on torch's stacks of modes.

Only one dispatch mode of ours is on torch's stack at a time. It holds the top layer, and through
it all the others, so the stack goes wherever autograd copies the modes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from torch.overrides import TorchFunctionMode

from layerstack import private
from layerstack.core.keys import LocalKeys
from layerstack.private import force_keys, mode_count, pop_mode, push_mode

if TYPE_CHECKING:
    from layerstack.core.interpreter import Interpreter

T = TypeVar("T")


class LayerMode(private.LeanDispatchMode):
    layer: Interpreter


@private.uncompiled
def swap_mode(mode: LayerMode | None, keys: Callable[[], LocalKeys], fn: Callable[[], T]) -> T:
    """From user code, run `fn` with `mode` in place of ours, then put everything back.

    Modes that the user entered since ours sink beneath the new one, where they see the kernels.
    """
    depth = count = mode_count()
    if (found := find_mode()) is not None:
        depth = found[0]
    lifted = [private.mode_at(i) for i in range(depth, count)]
    with force_keys(*LocalKeys.current()):
        try:
            _set_modes(depth, lifted[1:] if mode is None else [*lifted[1:], mode])
            with force_keys(*keys()):
                return fn()
        finally:
            try:
                _set_modes(depth, lifted)
            except BaseException:  # An interrupt must not leave the stack half restored.
                _set_modes(depth, lifted)
                raise


def _set_modes(depth: int, modes: list[Any]) -> None:
    while mode_count() > depth:
        pop_mode(None)
    for mode in modes:
        push_mode(mode)


def find_mode() -> tuple[int, LayerMode] | None:
    """Return our mode and its place on torch's stack. The user's own may lie above it."""
    for index in range(mode_count() - 1, -1, -1):
        if isinstance(mode := private.mode_at(index), LayerMode):
            return index, mode
    return None


def with_function_mode(mode: TorchFunctionMode, fn: Callable[[], T]) -> T:
    """Run `fn` under `mode`. Unlike `with mode`, this leaves nothing behind after Ctrl-C."""
    try:
        private.push_function_mode(mode)
        return fn()
    except BaseException as error:
        private.put_back_lifted_modes(error)
        raise
    finally:
        try:
            drop_function_mode(mode)
        except BaseException:  # As in `swap_mode`.
            drop_function_mode(mode)
            raise


def drop_function_mode(mode: object) -> None:
    """Remove `mode` by identity: `torch.set_default_device` inserts a mode under the others."""
    for index in range(private.function_mode_count() - 1, -1, -1):
        if private.function_mode_at(index) is mode:
            while private.function_mode_count() > index:
                private.pop_function_mode()
            return
