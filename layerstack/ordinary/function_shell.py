"""Catching `Function.apply`, and the backward hooks of modules, which are Functions too.

NOTE [The shell of a call]
`Function.apply` is native code, and libraries bind it to names early, so it cannot be replaced.
It does read two attributes of the class: first the type of its ctx, then `forward`. Under a
transform it is given an empty ctx, and a `forward` that sends the call down the stack. The results
have their graphs by then, so the native code that follows must leave them as they are.
"""

from __future__ import annotations

import functools
import threading
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.modes import Front, user_front
from layerstack.core.ops import Args, Kwargs, Op, each_tensor, leaves_in, picked, replaced
from layerstack.core.requests import THREAD, interrupt
from layerstack.core.stack import current_stack, grad_modes, on_floor, with_grad_modes
from layerstack.core.wrapper import Wrapper, is_recorded, read
from layerstack.functions.nodes import Node
from layerstack.functions.opaque import sealed
from layerstack.functions.protocol import listed
from layerstack.functions.user_call import UserCall
from layerstack.interpreters.watch import as_step
from layerstack.ordinary.autograd.hooks import note_hook
from layerstack.ordinary.relayed_functions import as_request, results_of
from layerstack.private import CONTEXT_CLASS, base_of

_starting = threading.local()
_class_attribute = type.__getattribute__


class _Shell(Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return (None,) * ctx.output_count


_ShellContext = getattr(_Shell, CONTEXT_CLASS)


def function_attribute(cls: Any, name: str) -> Any:
    value = _class_attribute(cls, name)
    if name == "forward":
        shell = vars(_starting).pop("shell", None)
        return functools.partial(_forward, cls, *shell) if shell and user_front() else value
    if name == CONTEXT_CLASS:
        _starting.shell = None  # Drop a shell that an interrupted call left.
        return _new_shell if user_front() and not issubclass(cls, Node) else value
    if name == "setup_context":  # `apply` reads this before it looks at its arguments.
        if user_front() is None:
            interrupt(f"it applies the Function {_class_attribute(cls, '__name__')}")
        elif value is not _class_attribute(Function, name):
            return functools.partial(_setup_context, value)
    return value


def _new_shell() -> Any:
    ctx = _ShellContext()
    _starting.shell = ctx, grad_modes()
    return ctx


def _setup_context(setup_context: Any, ctx: Any, *args: Any, **kwargs: Any) -> Any:
    return None if type(ctx) is _ShellContext else setup_context(ctx, *args, **kwargs)


def _forward(cls: Any, ctx: Any, modes: tuple[bool, bool], /, *args: Any, **kwargs: Any) -> Any:
    args = args[1:] if args and args[0] is ctx else args
    result = with_grad_modes(*modes, lambda: _apply(cls, args, kwargs))
    outputs = listed(result)
    tensors = [y for y in outputs if isinstance(y, Tensor)]
    ctx.output_count = len(outputs)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*tensors)
    with private.no_torch_function():
        given = {id(x) for x in args}
        _spare([y for y in tensors if id(y) in given or (y.requires_grad and base_of(y) is None)])
    return result


def _apply(cls: Any, args: Args, kwargs: Kwargs) -> Any:
    if cls is torch.utils.checkpoint.CheckpointFunction:
        # A reentrant checkpoint starts a second backward pass, which no transform could follow.
        function, preserve_rng_state, *inputs = args
        return torch.utils.checkpoint.checkpoint(
            function, *inputs, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )
    setup_context = _class_attribute(cls, "setup_context")
    if setup_context is _class_attribute(Function, "setup_context"):
        setup_context = None
    call = UserCall(cls, cls.__name__, setup_context, kwargs)
    if (listener := THREAD.listener) is not None and type(user_front()) is not Front:
        if (relayed := as_request(call, args)) is not None:
            return listener.exchange(relayed)
        interrupt(f"{call.name} has a vmap rule, is once differentiable, or takes an object")
    return as_step(cls, args, kwargs, lambda: results_of(call, args))


def _spare(outputs: list[Tensor]) -> None:
    if outputs and (front := user_front()) is not None:
        front.handler = Sparing(front, outputs)


class Sparing:
    """Keeps the outputs' graphs: skips the op with which `Function.apply` will detach each."""

    def __init__(self, front: Front, outputs: list[Tensor]) -> None:
        self._front, self._before, self._outputs = front, front.handler, outputs

    def skips(self, op: Op, args: Args) -> bool:
        return op.name in ("detach", "detach_", "view_as") and args[0] is self._outputs[0]

    def skip(self) -> Tensor:
        if len(self._outputs) == 1:
            self._front.handler = self._before
        return self._outputs.pop(0)

    def __call__(self, layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if self.skips(op, args):
            return self.skip()
        self._front.handler = self._before
        return (self._before or layer.handlers.process)(layer, op, args, kwargs)


# Backward hooks of modules. Torch hangs them on the node of one level, if it sees requires_grad.


class BackwardHookFunction(Function):
    @staticmethod
    def forward(ctx: Any, hook: Any, *tensors: Tensor) -> Any:
        ctx.hook = hook
        ctx.set_materialize_grads(False)
        needs = zip(tensors, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*(x for x, need in needs if not need))
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *(ctx.hook(grads, grads) or grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[1:]


def attach_module_hook(original: Any, self: Any, register: Any, args: Any) -> Any:
    indices = [i for i, arg in enumerate(args) if isinstance(arg, Tensor)]
    if not torch.is_grad_enabled() or not any(is_recorded(args[i]) for i in indices):
        return args, None
    for layer in current_stack():  # The hook is an object of this one call.
        layer.handlers.stop_recording(layer, "a module has a backward hook")
    note_hook()
    hooks: list[Any] = []
    register(SimpleNamespace(register_hook=hooks.append))
    function: Any = BackwardHookFunction
    results = replaced(args, indices, function.apply(hooks[0], *picked(args, indices)))
    return tuple(results) if type(args) is tuple else type(args)(*results), indices


def run_node(original: Any, node: Any, *given: Any) -> Any:
    """The backward of a result of `torch.compile` takes only plain tensors, so it is sealed."""
    if not private.is_compiled(node) or next(leaves_in(Wrapper, given), None) is None:
        return original(node, *given)
    is_boxed = len(given) == 1 and isinstance(given[0], list)

    def rule(_: Args, grads: Args) -> list[Any]:
        for grad in leaves_in(Wrapper, grads):
            grad.data_ptr()  # A vmap then runs it for each lane. See NOTE [Opaque code].
        plain = each_tensor(lambda grad: read(grad, "torch.compile", lambda x: x), grads)
        results = on_floor(lambda: original(node, plain) if is_boxed else original(node, *plain))
        return list(results) if isinstance(results, tuple | list) else [results]

    reason = "It is native code, which torch.compile has made outside the transform."
    return tuple(sealed("A compiled backward", reason, rule, (), given[0] if is_boxed else given))
