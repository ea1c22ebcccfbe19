"""Activation checkpointing: running a region again on the stack that it first ran on.

Torch's own machinery does the work, for the innermost level that differentiates. See
NOTE [Hooks and levels].
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.interpreter import Interpreter, Token
from layerstack.core.mode_stack import find_mode
from layerstack.core.modes import user_front
from layerstack.core.ops import Args
from layerstack.core.stack import current_stack, floor_of, run_on, seat, top, with_grad_modes
from layerstack.core.wrapper import Wrapper
from layerstack.interpreters.autodiff.grad_mode import with_grad_mode_ignored
from layerstack.interpreters.autodiff.saved_tensors import for_level, with_hooks, without_lanes
from layerstack.ordinary.substitution import current_view, with_view
from layerstack.ordinary.swapped_modules import tensors_in_use
from layerstack.private import saved_tensors_hooks

# An owner that matches no level. With it, nothing is recomputed.
_NOBODY = Token("nobody")


class Held(NamedTuple):
    """An input of a region that is kept as it is, out of torch's sight."""

    tensor: Tensor


def _owner() -> Token | None:
    """Return the level whose saved tensors are recomputed. None is the floor."""
    stack = current_stack()
    # Another layer may keep state that a second run would disturb, or not replay the generators.
    if not all(layer.traits.repeatable for layer in stack):
        return _NOBODY
    return next((each.token for each in reversed(stack) if not each.traits.has_lanes), None)


def prepare_region(
    recompute: Callable[..., None], args: Args
) -> tuple[Callable[..., None], list[Any]]:
    """Return how to run a region again from anywhere, and the inputs for torch to save."""
    owner, stack, recompute = _owner(), current_stack(), with_view(tensors_in_use(), recompute)
    forward_ad = private.is_fwd_grad_enabled()
    saved, rewraps = [], []
    for arg in args:
        value, rewrap = without_lanes(arg)
        belongs = (value.token if isinstance(value, Wrapper) else None) is owner
        saved.append(Held(value) if isinstance(value, Tensor) and not belongs else value)
        rewraps.append(rewrap)

    def run_again(*inputs: Any) -> None:
        hooks = saved_tensors_hooks()
        assert hooks is not None

        def run() -> None:
            with private.no_torch_function():
                values = [x.tensor if type(x) is Held else x for x in inputs]
                args = [rewrap(x) for rewrap, x in zip(rewraps, values, strict=True)]
            with_hooks(for_level(hooks, owner), lambda: recompute(*args))

        again = functools.partial(_on_stack, stack, owner, run)
        with_grad_modes(True, forward_ad, lambda: with_grad_mode_ignored(False, again))

    return run_again, saved


def _seated(layer: Interpreter, fn: Callable[[], None]) -> None:
    seat(layer, lambda _: fn())


def _on_stack(layers: Sequence[Interpreter], owner: Token | None, fn: Callable[[], None]) -> None:
    """Run `fn` under exactly these layers. Those that are still in place are not seated again."""
    current, shared = current_stack(), 0
    for now, then in zip(current, layers, strict=False):
        if now.token is not then.token or now.meta != then.meta:
            break
        shared += 1
    # A derivative that was finished before this backward pass began has nothing more to record.
    wanted = [
        each
        for each in layers[shared:]
        if each.traits.has_lanes or each.token is owner or each.token.seats
    ]
    for layer in reversed(wanted):
        fn = functools.partial(_seated, layer, fn)
    if (innermost := top()) is None:
        fn()
    else:
        run_on(current[shared - 1] if shared else floor_of(innermost), fn)


# What takes the place of torch's own methods. See `patches`.


def save_inputs(original: Any, frame: Any, *args: Any) -> None:
    if user_front() is None:
        frame.recompute_fn, saved = with_view(current_view(), frame.recompute_fn), list(args)
    else:
        frame.recompute_fn, saved = prepare_region(frame.recompute_fn, args)
    original(frame, *saved)


def save_inputs_by_function(original: Any, dummy: Tensor, kwargs: Any, *args: Any) -> Any:
    """The same for torch 2.11."""
    if not torch.is_grad_enabled():
        return dummy  # It has no grad_fn, so torch only runs the region.
    saved = private.SavedInputs(kwargs)
    save_inputs(saved.save, saved.region, *args)
    return saved


def run_reentrant(original: Any, ctx: Any, function: Any, *args: Any) -> Any:
    again = with_view(current_view(), function)
    result = original(ctx, function, *args)
    ctx.run_function = again
    return result


def make_region_hooks(original: Any, hooks: Any, frame: Any) -> None:
    original(hooks, frame)
    hooks.pack_hook, hooks.unpack_hook = for_level((hooks.pack_hook, hooks.unpack_hook), _owner())


def enter_beneath(original: Any, mode: Any) -> Any:
    """A selective checkpoint caches results, and must do so below every level's autograd."""
    return _beneath_ours(lambda: original(mode))


def exit_beneath(original: Any, mode: Any, *error: Any) -> Any:
    return _beneath_ours(lambda: original(mode, *error))


def _beneath_ours(fn: Callable[[], Any]) -> Any:
    found = find_mode()
    assert found is not None
    lifted = [private.pop_mode(None) for _ in range(private.mode_count() - found[0])]
    try:
        return fn()
    finally:
        for mode in reversed(lifted):
            private.push_mode(mode)
