"""Running a `backward` or `jvp` so that the levels below can differentiate it.

NOTE [Cuts]
A backward may *cut* a tensor from its history: by `detach`, by reading or assigning `.data`, by
switching autograd off, or by a backward pass of its own. That says how to compute the gradient, and
not that the gradient is constant, so the levels below must not heed it. The code is stopped at its
first cut, and run again under two Grad layers. The upper one gives it the autograd that it expects.
The lower one heeds no cut, and so shows those below every op. What leaves PyTorch as a number or as
memory cannot be followed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from layerstack import private
from layerstack.core.aliases import is_promoted
from layerstack.core.interpreter import Handlers, Interpreter, TransformType, handlers_for
from layerstack.core.keys import LocalKeys
from layerstack.core.modes import under
from layerstack.core.ops import (
    Args,
    Kwargs,
    Op,
    is_differentiable,
    leaves_in,
    map_tensors,
    op_of,
    tensors_in,
)
from layerstack.core.stack import current_stack, grad_modes, top, with_grad_modes
from layerstack.core.wrapper import Wrapper, owns, value_in, watch_writes
from layerstack.errors import UnsupportedError
from layerstack.functions.nodes import at_level
from layerstack.functions.observing import Observer, observer_of
from layerstack.functions.opaque import (
    LEAVES_TORCH,
    Rule,
    attempt,
    is_transformed,
    run_or_seal,
    sealed,
)
from layerstack.functions.protocol import CallResult, FunctionCall
from layerstack.interpreters.autodiff import grad
from layerstack.interpreters.autodiff.dual_level import floor_has_tangents
from layerstack.interpreters.autodiff.grad_mode import keeps_tangents
from layerstack.interpreters.autodiff.jvp import tangent_of
from layerstack.interpreters.autodiff.recording import Recording
from layerstack.interpreters.autodiff.tracked import TrackedTensor, autograd_state
from layerstack.interpreters.vmap.divergence import Unwind

T = TypeVar("T")
_ALIAS = op_of(torch.ops.aten.alias.default)
_CUTTING = ("detach", "detach_", "set_")
_AS_NUMBER = "It computes with a Python number that it read from a differentiated tensor."
_AFTER_WRITE = "It writes one of its tensors, and then detaches, reads or works under no_grad."


# A layer that heeds no cut


def _recording(fn: Callable[[], Any]) -> Any:
    if torch.is_inference_mode_enabled():
        keys = LocalKeys.current()
        with private.inference_mode(False), private.force_keys(*keys):  # It turns both modes on.
            return fn()
    return with_grad_modes(True, private.is_fwd_grad_enabled(), fn)


def _process(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    if op.name == "detach_":
        return args[0]
    uncut = _ALIAS if op.name == "detach" else op
    return _recording(lambda: grad.process(layer, uncut, args, kwargs))


def process_uncut_call(layer: Interpreter, call: FunctionCall, inputs: Args) -> CallResult:
    outcome: CallResult = _recording(lambda: at_level(layer, call, inputs))
    return outcome


def uncut_handlers(is_transposed: bool = False, **changes: Any) -> Handlers:
    """Return the handlers of a Grad layer that heeds neither `no_grad` nor `detach`."""
    plain = handlers_for(TransformType.GRAD, process=_process, process_call=process_uncut_call)
    traits = replace(plain.traits, ignores_cuts=True, is_transposed=is_transposed)
    return replace(plain, traits=traits, **changes)


class UncutRun:
    """One run of a rule that heeds no cut. See NOTE [Cuts].

    With `spares`, a write to a tensor from outside goes to a copy, so that the run can be repeated.
    With `nudges`, each number that it reads from a differentiated tensor is slightly off.
    """

    def __init__(self, name: str, rule: Rule, spares: bool = False, nudges: bool = False) -> None:
        self.name, self.rule, self._spares, self._nudges = name, rule, spares, nudges
        self.is_running = self.needs_memory = self._has_read = self._grad_mode = False
        self._numbers: list[str] = []

    def handlers(self) -> Handlers:
        return uncut_handlers(process=self.process)

    def results(self, tensors: Args, seeds: Args, grad_mode: bool) -> list[Any] | None:
        """Run the rule in this grad mode, or return None if it needs a tensor's memory."""
        uncut = Recording(
            lambda _: self.on_top(tensors, seeds, grad_mode), (), handlers=self.handlers()
        )
        return None if self.needs_memory else uncut.outputs

    def on_top(self, tensors: Args, seeds: Args, grad_mode: bool) -> list[Any]:
        """Run the rule from user code, under a layer that has this run's handlers."""

        def body(own: Args) -> list[Any]:
            rule = functools.partial(self.rule, own, seeds)
            modes = grad_mode, private.is_fwd_grad_enabled()
            watched = () if self._spares else (tensors, seeds)
            results = attempt(
                self.name, lambda: with_grad_modes(*modes, rule), watched, None, _is_hidden
            )
            self.needs_memory = results is None
            return results or []

        # The rule may take gradients with respect to what was saved.
        varies = [is_differentiated(x) for x in tensors]
        try:
            self.is_running, self._grad_mode = True, grad_mode
            return Recording(body, tensors, varies).outputs
        finally:
            self.is_running = False

    def loses_numbers(self, tensors: Args, seeds: Args) -> bool:
        """Tell whether a number that this run has read went into its ops.

        One that only ends a loop or is printed does no harm, and nudging it changes no op.
        """
        if not self._has_read:
            return False
        again = type(self)(self.name, self.rule, spares=True, nudges=True)
        return (
            again.results(tensors, seeds, self._grad_mode) is None
            or again._numbers != self._numbers
        )

    def process(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if not self.is_running or op.is_composite:
            return _process(layer, op, args, kwargs)
        self._numbers += map(repr, leaves_in(float | complex, (args, kwargs)))
        if op.name == "lift_fresh" and type(args[0]) is Tensor and is_differentiable(args[0]):
            self._numbers.append(repr(args[0].tolist()))
        if op.writes and self._spares:
            return op.hand_back(
                args, kwargs, _process(layer, op, *_spared(layer, op, args, kwargs))
            )
        result = _process(layer, op, args, kwargs)
        if op.reads_number and is_differentiated(value_in(layer.token, args[0])):
            self._has_read = True
            if self._nudges:
                step = max(1e-6, 4 * torch.finfo(args[0].dtype).eps)
                return result * (1 + step) if result else result + step
        return result


def _spared(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Return the arguments of a write, with copies for the targets from outside the layer."""
    outside = {
        id(x)
        for x in op.written(args, kwargs)
        if not owns(layer, x) or (isinstance(x, TrackedTensor) and x.captured)
    }
    return map_tensors(
        lambda x: under(layer, torch.clone, x) if id(x) in outside else x, (args, kwargs)
    )


# Noticing a cut


def is_differentiated(leaf: Any) -> bool:
    """Tell whether a value requires grad, or has a tangent, at any level."""
    with private.no_torch_function():
        if not is_differentiable(leaf):
            return False
        while isinstance(leaf, Wrapper):
            # A tensor that a vmap has promoted keeps its history elsewhere.
            if leaf.requires_grad or is_promoted(leaf) or _has_tangent(leaf):
                return True
            leaf = leaf.value
        return leaf.requires_grad or floor_has_tangents(leaf)


def _is_hidden(tensor: Tensor) -> bool:
    """Whether reading a tensor's memory would lose a derivative, or other lanes."""
    return is_transformed(tensor) or is_differentiated(tensor)


def _has_tangent(wrapper: Wrapper) -> bool:
    layer = next(iter(wrapper.token.seats), None)
    if layer is None or wrapper.layout is not torch.strided or private.dual_level() < 0:
        return layer is not None and layer.traits.forward_mode
    if layer.traits.uses_forward_ad or (
        layer.traits.has_graph and autograd_state(layer.token).has_duals
    ):
        return tangent_of(layer, wrapper) is not None
    return layer.traits.forward_mode


def will_be_differentiated(operands: Args) -> bool:
    """Tell whether some level may take the derivative of what is now computed from `operands`."""
    stack = current_stack()
    if any(x.traits.ignores_cuts for x in stack):
        return True
    if stack and stack[-1].order and keeps_tangents():
        return True  # Even if the operands are constants: the code may close over other tensors.
    return torch.is_grad_enabled() and any(map(is_differentiated, tensors_in(operands)))


class _CutWatch(Observer):
    """Stops code at its first cut, unless it has written its operands and cannot start again."""

    def __init__(self, operands: Args) -> None:
        self.has_cut = self.has_stopped = False
        self._written = watch_writes(operands)
        self._modes = grad_modes()

    def step(self, layer: Interpreter, op: Op | None, operands: Any, run: Callable[[Any], T]) -> T:
        if self._modes[1] and not private.is_fwd_grad_enabled():  # As in inference mode.
            self._cut()  # Whatever the operands are, since their tangents cannot be seen now.
        is_off = self._modes[0] and not torch.is_grad_enabled()
        is_cut = is_off or (op is not None and (op.reads_number or op.name in _CUTTING))
        if is_cut and any(map(is_differentiated, tensors_in(operands))):
            self._cut()
        return run(operands)

    def before_pass(self, outputs: Any, creates_graph: bool) -> None:
        # Forward AD is off in the forward of another Function, which has its own derivative.
        if not creates_graph and self._modes[1] == private.is_fwd_grad_enabled():
            self._cut()

    def before_assignment(self, tensor: Tensor, data: Tensor) -> None:
        if is_differentiated(tensor) or is_differentiated(data):
            self._cut()

    def _cut(self) -> None:
        self.has_cut = True
        if not self._written():
            self.has_stopped = True
            raise Unwind(self)


def would_lose_derivative(*tensors: Tensor) -> bool:
    """Tell whether a cut of these tensors would count, as it does outside a Function's methods."""
    if any(x.traits.ignores_cuts or observer_of(x) for x in current_stack()):
        return False
    return torch.is_grad_enabled() and any(map(is_differentiated, tensors))


def before_assignment(tensor: Tensor, data: Tensor) -> None:
    """Called at each layer that `tensor.data = data` reaches, which is a cut but not an op."""
    if (layer := top()) is None:
        return
    if (observer := observer_of(layer)) is not None:
        observer.before_assignment(tensor, data)
    elif layer.traits.ignores_cuts and (owns(layer, tensor) or is_differentiated(data)):
        raise UnsupportedError(
            "This assignment to .data cannot be differentiated.",
            "It gives a differentiated value to a tensor that it has not made itself.",
            "Use the new value directly.",
        )


def run_rule(name: str, rule: Rule, tensors: Args, seeds: Args) -> list[Any]:
    """Run a derivative rule. Its results have their true derivatives, or raise when asked for."""
    if not will_be_differentiated((tensors, seeds)):
        return run_or_seal(name, rule, tensors, seeds)
    watch, run = _CutWatch((tensors, seeds)), functools.partial(rule, tensors, seeds)
    try:
        results = watch.observe(lambda: attempt(name, run, (tensors, seeds), None, _is_hidden))
    except (Unwind, Exception):  # Native code, such as TorchScript, turns the stop into an error.
        if not watch.has_stopped:
            raise
    if watch.has_stopped:
        return _without_cuts(name, rule, tensors, seeds)
    if results is None:
        return sealed(name, LEAVES_TORCH, rule, tensors, seeds)
    return _refusing(name, _AFTER_WRITE, results, [*tensors, *seeds]) if watch.has_cut else results


def _without_cuts(name: str, rule: Rule, tensors: Args, seeds: Args) -> list[Any]:
    run, written = UncutRun(name, rule), watch_writes((tensors, seeds))
    try:
        results = run.results(tensors, seeds, torch.is_grad_enabled())
    except UnsupportedError as error:
        if written():
            raise
        return sealed(name, error.cause, rule, tensors, seeds)
    if results is None:
        return sealed(name, LEAVES_TORCH, rule, tensors, seeds)
    if run.loses_numbers(tensors, seeds):
        return _refusing(name, _AS_NUMBER, results, [*tensors, *seeds])
    return results


def _refusing(name: str, reason: str, results: Args, operands: Args) -> list[Any]:
    """Return copies of results that raise when they are differentiated."""
    return sealed(name, reason, lambda _, ys: map_tensors(torch.clone, list(ys)), operands, results)
