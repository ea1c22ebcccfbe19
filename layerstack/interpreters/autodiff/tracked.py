"""What the Grad and Jvp layers share: wrappers on which PyTorch's own autograd records.

Each layer has its own wrappers, and so its own graph and its own tangents. `record` lifts every
tensor to the layer and calls the op again with the autograd keys on. Beneath autograd the back mode
calls `send_down`, which unwraps, lets the layers below compute, and wraps the results.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from layerstack import private
from layerstack.core.interpreter import Interpreter, OpHandler, Token
from layerstack.core.modes import with_own_keys
from layerstack.core.ops import Args, Kwargs, Op, map_tensors, tensors_in
from layerstack.core.reshaping import reshape_in_place
from layerstack.core.stack import grad_modes, with_grad_modes
from layerstack.core.wrapper import Wrapper, innermost, mirror, owns, value_in, wrap_views
from layerstack.errors import CapturedWriteError
from layerstack.interpreters.autodiff.replayed_views import check_write, note_views
from layerstack.interpreters.autodiff.saved_tensors import with_level_hooks
from layerstack.private import base_of, saved_tensors_hooks

_DETACH = torch.ops.aten.detach.default


class TrackedTensor(Wrapper):
    """Carries one level's autograd state."""

    __slots__ = ("captured",)
    # Whether its memory belongs to a tensor from outside the function.
    captured: bool
    # For a Jvp layer: whether an op has taken it, whether it requires grad only because it was
    # asked, and whether an op had taken it by then. See NOTE [Asking makes it true].
    is_used = is_late_leaf = has_unrecorded_uses = False
    # Whether it is an input of a Jvp layer's function.
    is_primal = False
    # For a tangent, the id of the wrapper whose memory it stands beside.
    tangent_of = 0

    def like(self, value: Tensor) -> TrackedTensor:
        return track(value, self.token, self.captured)


def track(value: Tensor, token: Token, captured: bool = False) -> TrackedTensor:
    wrapper = mirror(TrackedTensor, token, value)
    wrapper.captured = captured
    return wrapper


class AutogradState:
    """The wrappers that one layer has made for tensors from outside.

    Each is lifted once, so that it has one version counter and a write to it is noticed.
    """

    __slots__ = (
        "arguments",
        "has_duals",
        "has_hooks",
        "marks_outside",
        "overwritten",
        "variables",
        "wrappers",
    )

    def __init__(self) -> None:
        self.wrappers: dict[int, TrackedTensor] = {}
        # The inputs that are being differentiated.
        self.variables: list[TrackedTensor] = []
        # The function's other arguments, which may be written with differentiated values.
        self.arguments: dict[int, Tensor] = {}
        # The memory of those that have been, which no other outside tensor may then show.
        self.overwritten: set[int] = set()
        # Whether plain forward AD has put tangents on the wrappers.
        self.has_duals = False
        # Whether a backward hook may be on the graph, and change gradients where no op shows it.
        self.has_hooks = False
        # Whether the wrapper of a tensor that requires grad does too, so that plain autograd inside
        # the function can differentiate with respect to parameters. Its graph costs memory.
        self.marks_outside = True

    def clear(self) -> None:
        """Let go of the wrappers, which refer back to the layer."""
        self.wrappers, self.variables, self.arguments = {}, [], {}
        self.overwritten = set()


def autograd_state(token: Token) -> AutogradState:
    assert isinstance(token.state, AutogradState)
    return token.state


def lift(token: Token, tensor: Tensor) -> TrackedTensor:
    if isinstance(tensor, TrackedTensor) and tensor.token is token:
        return tensor
    state: AutogradState = token.state
    wrapper = state.wrappers.get(id(tensor))
    if wrapper is None:
        if state.overwritten and private.storage_id(innermost(tensor)) in state.overwritten:
            raise _overlap_error(token)
        wrapper = track(tensor, token, captured=id(tensor) not in state.arguments)
        state.wrappers[id(tensor)] = wrapper
    is_unmarked = state.marks_outside and tensor.requires_grad and not wrapper.requires_grad
    if is_unmarked and not isinstance(nearest_tracked(tensor), TrackedTensor):
        wrapper.requires_grad = True
    return wrapper


def as_lifted(token: Token, leaf: Any) -> Any:
    """Return the wrapper that holds a result's derivative, if it is an outside tensor."""
    return autograd_state(token).wrappers.get(id(leaf), leaf)


def nearest_tracked(tensor: Tensor) -> Tensor:
    """Strip wrappers down to one that has a graph, or else to the plain tensor."""
    while isinstance(tensor, Wrapper) and not isinstance(tensor, TrackedTensor):
        tensor = tensor.value
    return tensor


def record(
    layer: Interpreter,
    op: Op,
    args: Args,
    kwargs: Kwargs,
    is_differentiated: Callable[[Interpreter, Tensor], bool],
) -> Any:
    """Run a primitive op through this level's autograd."""
    token = layer.token
    if op.overload is _DETACH and value_in(token, args[0]) is args[0]:
        # Torch detaches a tensor before it reads its memory, and a wrapper has none.
        return layer.below.handlers.process(layer.below, op, args, kwargs)
    options = kwargs
    if op.flat:
        lifted = [
            lift(token, arg)
            if isinstance(arg, Tensor)
            and not (isinstance(arg, TrackedTensor) and arg.token is token)
            else arg
            for arg in args
        ]
    else:
        lifted, options = map_tensors(lambda t: lift(token, t), (args, kwargs))
    back = layer.handlers.send_to_next
    if not op.is_builtin:
        handler = layer.handlers.process_custom_op
        if handler and (results := handler(layer, op, lifted, options)) is not NotImplemented:
            return op.hand_back(args, kwargs, results)
        back = _under_current_modes(back, op)
    if op.writes:
        _check_writes(layer, op, lifted, options, is_differentiated)
    if saved_tensors_hooks() is None:
        results = with_own_keys(layer, back, op.call, lifted, options)
    else:
        results = with_level_hooks(lambda: with_own_keys(layer, back, op.call, lifted, options))
    if op.is_view:
        note_views(lifted[0], results)
    return op.hand_back(args, kwargs, results) if op.writes else results


def send_down(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Compute an op in the layers below, on the values of this layer's wrappers."""
    token, below = layer.token, layer.below
    options = kwargs
    if op.flat:
        values = [
            arg.value if isinstance(arg, TrackedTensor) and arg.token is token else arg
            for arg in args
        ]
    else:
        values, options = map_tensors(lambda t: value_in(token, t), (args, kwargs))
    if op.is_inplace_view:
        return _reshape(layer, op, args, values, kwargs)
    results = below.handlers.process(below, op, values, options)
    if op.is_view:
        source = args[0]
        captured = values[0] is source or source.captured
        return wrap_views(source, lambda value: track(value, token, captured), results, Tensor)
    if op.counts_own_writes:  # Its kernel has counted them on the values alone.
        increment_version([x for x in op.written(args, kwargs) if owns(layer, x)])
    if op.writes and all(op.returned_parameters):
        return op.hand_back(args, kwargs, results)
    if isinstance(results, Tensor):
        return track(results, token)
    results = map_tensors(lambda value: track(value, token), results)
    return op.hand_back(args, kwargs, results) if op.writes else results


def _reshape(layer: Interpreter, op: Op, args: Args, values: Args, kwargs: Kwargs) -> Any:
    target, value = args[0], values[0]
    if value is not target and as_lifted(layer.token, value) is not target:
        return reshape_in_place(layer, op, args, kwargs, send_down)
    # The user holds the outside tensor itself, so that is the one to change.
    layer.below.handlers.process(layer.below, op, values, kwargs)
    if value is not target:
        target.become(target.like(value))
    return target


def _under_current_modes(back: OpHandler, called: Op) -> OpHandler:
    """A custom op's autograd kernel switches AD off on its way down; lower levels still need it."""
    modes = grad_modes()

    def handler(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if op is not called:
            return back(layer, op, args, kwargs)
        return with_grad_modes(*modes, lambda: back(layer, op, args, kwargs))

    return handler


def _check_writes(
    layer: Interpreter,
    op: Op,
    args: Args,
    kwargs: Kwargs,
    is_differentiated: Callable[[Interpreter, Tensor], bool],
) -> None:
    for target in op.written(args, kwargs):
        assert isinstance(target, TrackedTensor)
        is_constant = op.is_inplace_view and not (
            target.requires_grad or is_differentiated(layer, target)
        )
        check_write(op, target, is_constant)
        if op.updates_statistics or op.is_inplace_view:
            continue
        state = autograd_state(layer.token)
        if not target.captured and not _is_argument(state, target):
            continue
        sources = [t for t in tensors_in((args, kwargs)) if t is not target]
        is_tracked = torch.is_grad_enabled() and any(is_differentiated(layer, t) for t in sources)
        if is_tracked and target.captured:
            raise CapturedWriteError(
                f"{layer.name} cannot run {op} here.",
                f"It writes a differentiated value into a tensor of shape {tuple(target.shape)} "
                "from outside the function, where the derivative would be lost.",
                "Write a detached value, make the tensor inside the function, or pass it as an "
                "argument.",
            )
        _note_write_to_aliases(state, target, is_tracked)


def _is_argument(state: AutogradState, tensor: TrackedTensor) -> bool:
    """Whether this is an argument that is not differentiated, or a view of one."""
    base = base_of(tensor)
    return id(value_in(tensor.token, tensor if base is None else base)) in state.arguments


def _note_write_to_aliases(state: AutogradState, target: TrackedTensor, is_tracked: bool) -> None:
    """Outside tensors that share memory have separate wrappers; autograd must see each change."""
    storage, base = private.storage_id(innermost(target)), base_of(target)
    for other in (*state.variables, *state.wrappers.values()):
        is_separate = other is not target and other is not base
        if is_separate and private.storage_id(innermost(other)) == storage:
            if is_tracked:
                raise _overlap_error(target.token)
            torch.autograd.graph.increment_version(other)
    if is_tracked:
        state.overwritten.add(storage)


def _overlap_error(token: Token) -> CapturedWriteError:
    return CapturedWriteError(
        f"{token.name} cannot follow a write into an argument.",
        "A differentiated value is written into it, and another tensor from outside the function "
        "shares its memory. That one would have the value but not its derivative.",
        "Take the second view inside the function, or pass a clone.",
    )
