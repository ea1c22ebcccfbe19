"""The only places where torch is changed. The first transform installs them.

Each patch calls the original unless a layer is seated, export asks for `own_constructs`, the thread
is in a `functional_call`, or a jvp in any thread still needs the forward-AD level.

NOTE [The shell of a call]
`Function.apply` is native code, and libraries bind it to names early, so it cannot be replaced.
It does read two attributes of the class: first the type of its ctx, then `forward`. Under a
transform it is given an empty ctx, and a `forward` that sends the call down the stack. The results
have their graphs by then, so the native code that follows must leave them as they are.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.autograd.function import FunctionMeta

from layerstack import private
from layerstack.core.interpreter import Interpreter
from layerstack.core.mode_stack import find_mode
from layerstack.core.modes import REWRITES, Front
from layerstack.core.ops import Args, Kwargs, Op
from layerstack.core.stack import current_stack, with_grad_modes
from layerstack.core.wrapper import is_recorded, without_dead_wrappers
from layerstack.functions.nodes import Node
from layerstack.functions.protocol import process_call
from layerstack.functions.user_call import UserCall
from layerstack.interpreters.autodiff.dual_level import exit_when_unused
from layerstack.interpreters.autodiff.tracked import autograd_state
from layerstack.interpreters.watch import as_step
from layerstack.ordinary.checkpoints import prepare_region, region_hooks
from layerstack.ordinary.encoder import encode
from layerstack.ordinary.native import on_plain_memory
from layerstack.ordinary.scripted import run_unoptimized
from layerstack.ordinary.substitution import assign, current_view, is_substituting, with_view
from layerstack.private import (
    ATTACH_MODULE_HOOK,
    CONTEXT_CLASS,
    DYNAMO_ENTRY,
    NATIVE_METHODS,
    base_of,
    checkpoint_classes,
)

_lock = threading.Lock()
_installed = _installed_in_dynamo = _installed_in_flex = False
_starting = threading.local()
_constructs = threading.local()
_class_attribute = type.__getattribute__


def install() -> None:
    global _installed
    if _installed:
        return
    with _lock:
        if not _installed:
            frame, hooks, selective_modes = checkpoint_classes()
            _patch(frame, "save_inputs", _save_inputs, is_substituting)
            _patch(hooks, "__init__", _make_region_hooks)
            for mode in selective_modes:
                _patch(mode, "__enter__", _enter_beneath)
                _patch(mode, "__exit__", _exit_beneath)
            _patch(torch.utils.hooks.BackwardHook, ATTACH_MODULE_HOOK, _attach_module_hook)
            _patch(*DYNAMO_ENTRY, _run_construct, _is_exporting)
            _patch(type(torch.autograd.Variable), "__call__", _make_variable)
            _patch(torch.nn.RNNBase, "flatten_parameters", _flatten_parameters)
            _patch(torch.nn.TransformerEncoder, "forward", encode, _is_exporting)
            _patch(torch.nn.Module, "__setattr__", assign, is_substituting)
            reentrant = torch.utils.checkpoint.CheckpointFunction
            _patch(reentrant, "forward", _run_reentrant, is_substituting)
            for method in NATIVE_METHODS:
                _patch(*method, on_plain_memory)
            for switch in (torch.enable_grad, torch.set_grad_enabled):
                _patch(switch, "__enter__", _enter_grad_mode)
            for code in (torch.jit.ScriptFunction, torch.ScriptMethod):
                _patch(code, "__call__", run_unoptimized)
            _patch(forward_ad, "exit_dual_level", exit_when_unused, lambda: True)
            setattr(FunctionMeta, "__getattribute__", _function_attribute)  # noqa: B010
            _installed = True


def install_in_dynamo() -> None:
    """Have a compiled function run eagerly under a transform, without entering Dynamo.

    Dynamo would give up on its code for good, and with `fullgraph=True` make that an error.
    It is as eager in a `functional_call`, where compiled code would read the module's own tensors.
    """
    global _installed_in_dynamo
    if _installed_in_dynamo or (frames := sys.modules.get(private.DYNAMO_FRAMES)) is None:
        return
    with _lock:
        names = private.FRAME_EVALUATOR, private.START_FRAME_COUNT
        if not _installed_in_dynamo and all(hasattr(frames, name) for name in names):
            _patch(
                frames, private.FRAME_EVALUATOR, lambda original, callback: None, is_substituting
            )
            # A count that is running already is left to whoever started it.
            _patch(frames, private.START_FRAME_COUNT, lambda original, count: 0, is_substituting)
            _installed_in_dynamo = True


def install_in_flex_attention() -> None:
    """Torch has no backward for it on a CPU, and says so early. Ours is made of ordinary ops."""
    global _installed_in_flex
    if _installed_in_flex or (module := sys.modules.get(private.FLEX_ATTENTION)) is None:
        return
    with _lock:
        if not _installed_in_flex and hasattr(module, private.FLEX_DEVICE_CHECK):
            _patch(module, private.FLEX_DEVICE_CHECK, lambda original, *tensors: None)
            _installed_in_flex = True


def _patch(
    cls: Any, name: str, replacement: Callable[..., Any], also: Callable[[], bool] | None = None
) -> None:
    """Under a transform, or if `also()`, call `replacement(original, *args)` for a method."""
    original = getattr(cls, name)
    is_compiling, front = torch.compiler.is_dynamo_compiling, _front

    def method(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (front() is None and not (also and also())):
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    # TorchScript compiles the original's source, but looks its names up in the method's globals.
    scope = getattr(original, "__globals__", globals())
    scoped = FunctionType(method.__code__, scope, closure=method.__closure__)
    setattr(cls, name, functools.wraps(original)(scoped))


def _front() -> Front | None:
    """Return our mode, if user code is running and no torch.func transform handles it first."""
    found = find_mode()
    if (
        found is None
        or not isinstance(found[1], Front)
        or private.are_functorch_transforms_active()
    ):
        return None
    return found[1]


# Functions. See NOTE [The shell of a call].


class _Shell(Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return (None,) * ctx.output_count


_ShellContext = getattr(_Shell, CONTEXT_CLASS)


def _function_attribute(cls: Any, name: str) -> Any:
    value = _class_attribute(cls, name)
    if name == "forward":
        shell = vars(_starting).pop("shell", None)
        return functools.partial(_forward, cls, *shell) if shell and _front() else value
    if name == CONTEXT_CLASS:
        _starting.shell = None  # An interrupt may have left one.
        return _new_shell if _front() and not issubclass(cls, Node) else value
    if name == "setup_context" and _front() and value is not _class_attribute(Function, name):
        return functools.partial(_setup_context, value)
    return value


def _new_shell() -> Any:
    ctx = _ShellContext()
    _starting.shell = ctx, (torch.is_grad_enabled(), private.is_fwd_grad_enabled())
    return ctx


def _setup_context(setup_context: Any, ctx: Any, *args: Any, **kwargs: Any) -> Any:
    return None if type(ctx) is _ShellContext else setup_context(ctx, *args, **kwargs)


def _forward(cls: Any, ctx: Any, modes: tuple[bool, bool], /, *args: Any, **kwargs: Any) -> Any:
    args = args[1:] if args and args[0] is ctx else args
    result = with_grad_modes(*modes, lambda: _apply(cls, args, kwargs))
    outputs = result if isinstance(result, tuple) else (result,)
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
        # Its backward starts another backward pass, which no transform could follow.
        function, preserve_rng_state, *inputs = args
        return torch.utils.checkpoint.checkpoint(
            function, *inputs, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )
    setup_context = _class_attribute(cls, "setup_context")
    if setup_context is _class_attribute(Function, "setup_context"):
        setup_context = None
    inputs = [without_dead_wrappers(x) if isinstance(x, Tensor) else x for x in args]

    def run() -> Any:
        outcome = process_call(UserCall(cls, cls.__name__, setup_context, kwargs), inputs)
        return outcome.outputs[0] if outcome.is_single else tuple(outcome.outputs)

    return as_step(cls, inputs, kwargs, run)


def _spare(outputs: list[Tensor]) -> None:
    """Ignore the one op with which native code is about to detach or replace each of these."""
    front = _front()
    if not outputs or front is None:
        return
    handler = front.handler

    def sparing(layer: Interpreter, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if op.name not in ("detach", "detach_", "view_as") or args[0] is not outputs[0]:
            front.handler = handler
            return (handler or layer.handlers.process)(layer, op, args, kwargs)
        if len(outputs) == 1:
            front.handler = handler
        return outputs.pop(0)

    front.handler = sparing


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


def _attach_module_hook(original: Any, self: Any, register: Any, args: Any) -> Any:
    indices = [i for i, arg in enumerate(args) if isinstance(arg, Tensor)]
    if not torch.is_grad_enabled() or not any(is_recorded(args[i]) for i in indices):
        return args, None
    hooks: list[Any] = []
    register(SimpleNamespace(register_hook=hooks.append))
    function: Any = BackwardHookFunction
    hooked = function.apply(hooks[0], *(args[i] for i in indices))
    replaced = dict(zip(indices, hooked, strict=True))
    results = [replaced.get(i, arg) for i, arg in enumerate(args)]
    return tuple(results) if type(args) is tuple else type(args)(*results), indices


# Control flow. Torch's own constructs start Dynamo, which cannot see into the layers' tensors.


@contextlib.contextmanager
def own_constructs() -> Iterator[None]:
    """On this thread, have torch's constructs run as ours even with no layer seated."""
    install()
    before, _constructs.are_own = getattr(_constructs, "are_own", False), True
    try:
        yield
    finally:
        _constructs.are_own = before


def _is_exporting() -> bool:
    return getattr(_constructs, "are_own", False)


def _run_construct(original: Any, fn: Any, args: Args, *rest: Any) -> Any:
    rewrite = REWRITES.get(getattr(fn, "__name__", None))
    return original(fn, args, *rest) if rewrite is None else rewrite(fn, *args)


# Grad mode. A jvp under `no_grad` records no graph on parameters, unless its function asks for one.


def _enter_grad_mode(original: Any, switch: Any) -> None:
    original(switch)
    for layer in current_stack() if torch.is_grad_enabled() else ():
        if layer.traits.uses_forward_ad:
            autograd_state(layer.token).marks_outside = True


# The deprecated `Variable`, which would set `requires_grad` with no call to be seen


def _make_variable(
    original: Any, cls: type, data: Any = None, requires_grad: bool = False, **options: Any
) -> Any:
    if not isinstance(data, Tensor):
        return original(cls, data, requires_grad, **options)
    return data.detach().requires_grad_(requires_grad)


# Recurrent modules, which on a GPU would move their weights into one buffer


def _flatten_parameters(original: Any, module: Any) -> None:
    """A transform's tensors have no memory to move, and cuDNN can do without."""


# Checkpointing


def _save_inputs(original: Any, frame: Any, *args: Any) -> None:
    if _front() is None:
        frame.recompute_fn, saved = with_view(current_view(), frame.recompute_fn), list(args)
    else:
        frame.recompute_fn, saved = prepare_region(frame.recompute_fn, args)
    original(frame, *saved)


def _run_reentrant(original: Any, ctx: Any, function: Any, *args: Any) -> Any:
    again = with_view(current_view(), function)
    result = original(ctx, function, *args)
    ctx.run_function = again
    return result


def _make_region_hooks(original: Any, hooks: Any, frame: Any) -> None:
    original(hooks, frame)
    hooks.pack_hook, hooks.unpack_hook = region_hooks((hooks.pack_hook, hooks.unpack_hook))


def _enter_beneath(original: Any, mode: Any) -> Any:
    """A selective checkpoint caches results, and must do so below every level's autograd."""
    return _beneath_ours(lambda: original(mode))


def _exit_beneath(original: Any, mode: Any, *error: Any) -> Any:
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
