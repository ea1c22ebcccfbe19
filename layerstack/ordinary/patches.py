"""The only places where torch, or another library, is changed. The first transform installs them.

Each patch calls the original unless a layer is seated in the thread, or its own condition holds.
docs/limits.md says what each is for.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from inspect import getattr_static
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import FunctionMeta

from layerstack import private
from layerstack.core.modes import REWRITES, user_front
from layerstack.core.ops import Args
from layerstack.core.placeholder import with_real_tensors
from layerstack.core.requests import THREAD, interrupt, is_hearing, request
from layerstack.core.stack import current_stack
from layerstack.errors import UnsupportedError
from layerstack.interpreters.autodiff.dual_level import exit_when_unused
from layerstack.interpreters.autodiff.tracked import autograd_state
from layerstack.ordinary import (
    checkpoints,
    data_parallel,
    distributed_tensors,
    function_shell,
    hugging_face,
    subclasses,
)
from layerstack.ordinary.encoder import encode
from layerstack.ordinary.native import on_plain_memory
from layerstack.ordinary.scripted import run_unoptimized
from layerstack.ordinary.substitution import assign, is_substituting
from layerstack.private import (
    ATTACH_MODULE_HOOK,
    DYNAMO_ENTRY,
    NATIVE_METHODS,
    checkpoint_classes,
)

_lock = threading.Lock()
_constructs = threading.local()


class Patch(NamedTuple):
    """Under a transform, or if `also()`, a method becomes `replacement(original, *args)`."""

    owner: Any
    name: str
    replacement: Callable[..., Any]
    also: Callable[[], bool] | None = None


def torch_patches() -> list[Patch]:
    frame, hooks, selective_modes = checkpoint_classes()
    reentrant = torch.utils.checkpoint.CheckpointFunction
    switches = torch.enable_grad, torch.set_grad_enabled
    scripts = torch.jit.ScriptFunction, torch.ScriptMethod
    return [
        _on_values(frame, "save_inputs", checkpoints.save_inputs, is_substituting)
        if (saver := private.old_input_saver()) is None
        else _on_values(saver, "apply", checkpoints.save_inputs_by_function, is_substituting),
        _on_values(hooks, "__init__", checkpoints.make_region_hooks),
        Patch(reentrant, "forward", checkpoints.run_reentrant, is_substituting),
        *(Patch(mode, "__enter__", checkpoints.enter_beneath) for mode in selective_modes),
        *(Patch(mode, "__exit__", checkpoints.exit_beneath) for mode in selective_modes),
        _on_values(
            torch.utils.hooks.BackwardHook, ATTACH_MODULE_HOOK, function_shell.attach_module_hook
        ),
        Patch(*DYNAMO_ENTRY, _run_construct, _is_recorded)
        if hasattr(*DYNAMO_ENTRY)
        else Patch(torch, "compile", _compile_construct, _is_recorded),
        _on_values(type(torch.autograd.Variable), "__call__", _make_variable),
        _on_values(torch.utils, "swap_tensors", _refuse_swap),
        *(_on_values(owner, "to_dlpack", _lend) for owner in (torch, torch.utils.dlpack)),
        *(Patch(*entry, function_shell.run_node) for entry in private.NODE_ENTRIES),
        Patch(Tensor, "as_subclass", subclasses.as_subclass, is_hearing),
        Patch(Tensor, "__new__", subclasses.construct, is_hearing),
        Patch(Tensor, private.MAKE_SUBCLASS, subclasses.make_subclass, is_hearing),
        Patch(torch.nn.Parameter, "__new__", _make_parameter, is_hearing),
        Patch(torch.nn.RNNBase, "flatten_parameters", _flatten_parameters),
        Patch(torch.nn.TransformerEncoder, "forward", encode, _is_recorded),
        Patch(torch.nn.Module, "__setattr__", assign, is_substituting),
        *(_on_values(owner, name, on_plain_memory) for owner, name in NATIVE_METHODS),
        *(Patch(switch, "__enter__", _enter_grad_mode) for switch in switches),
        *(_on_values(script, "__call__", run_unoptimized) for script in scripts),
        Patch(forward_ad, "exit_dual_level", exit_when_unused, lambda: True),
        Patch(warnings, private.SHOW_WARNING, _show_warning, lambda: True),
    ]


def _on_values(owner: Any, name: str, replacement: Any, also: Any = lambda: False) -> Patch:
    """Make a patch for a method that goes round `jit`, and so cannot take its placeholders."""

    def on_values(original: Any, *args: Any, **kwargs: Any) -> Any:
        interrupt(f"it uses {owner.__name__}")
        values, options = with_real_tensors((args, kwargs))
        if user_front() is None and not also():
            return original(*values, **options)
        return replacement(original, *values, **options)

    return Patch(owner, name, on_values, lambda: is_hearing() or also())


def _lend(original: Any, *args: Any, **kwargs: Any) -> Any:
    for layer in current_stack():
        if layer.traits.traces:
            layer.handlers.stop_recording(layer, "it leaves PyTorch through to_dlpack")
    return original(*args, **kwargs)


def _make_parameter(original: Any, *args: Any, **kwargs: Any) -> Any:
    """It asks for the exact class of its data, which a placeholder does not have."""
    values, options = with_real_tensors((args, kwargs))
    return original(*values, **options)


def _hides_from_dynamo() -> bool:
    return is_substituting() or is_hearing()


# Each owner names a module that is slow to import, or "module:class". It is patched once imported.
LATE_PATCHES = (
    # Dynamo cannot see into a layer's tensors, a `functional_call` or `jit`. It would give up on
    # the compiled function for good, and with `fullgraph=True` make that an error.
    Patch(private.DYNAMO_FRAMES, private.FRAME_EVALUATOR, lambda *_: None, _hides_from_dynamo),
    Patch(private.DYNAMO_FRAMES, private.START_FRAME_COUNT, lambda *_: 0, _hides_from_dynamo),
    # It refuses derivatives on a CPU. Under a transform attention is made of ordinary ops.
    Patch(private.FLEX_ATTENTION, private.FLEX_DEVICE_CHECK, lambda *_: None),
    Patch(*private.JAGGED_ATTENTION, subclasses.attend_jagged),
    *(
        Patch(private.DTENSOR, name, getattr(distributed_tensors, name))
        for name in ("from_local", "to_local", "redistribute", "full_tensor")
    ),
    Patch(*private.DEFER_WAIT, lambda _, tensor: private.wait_for(tensor)),
    Patch(*private.REBUILD_BUCKETS, data_parallel.beneath_layers, is_hearing),
    Patch(*private.SYNC_BUFFERS, data_parallel.beneath_layers, is_hearing),
    Patch(private.REDUCER, "prepare_for_backward", data_parallel.beneath_layers, is_hearing),
    Patch(private.FSDP_MODULE, "__call__", data_parallel.call_sharded, is_substituting),
    Patch(*private.FSDP_FORWARD_HOOK, data_parallel.refuse_forward_method, is_substituting),
)
# These too wait for their modules. A given version of `transformers` has only some of the names.
HUGGING_FACE_PATCHES = (
    Patch(hugging_face.UTILITIES, "is_fake_tensor", hugging_face.is_fake_tensor, is_hearing),
    *(
        Patch(module, "is_torchdynamo_compiling", hugging_face.is_torchdynamo_compiling, is_hearing)
        for module in hugging_face.MASK_MODULES
    ),
)
_applied: set[tuple[Any, str]] = set()
_waiting = {patch: patch.owner.partition(":")[0] for patch in LATE_PATCHES + HUGGING_FACE_PATCHES}


def install() -> None:
    for patch in torch_patches():
        _apply(patch)
    setattr(FunctionMeta, "__getattribute__", function_shell.function_attribute)  # noqa: B010


def install_late() -> None:
    if sys.modules.keys().isdisjoint(list(_waiting.values())):
        return
    for patch, module in list(_waiting.items()):
        if module in sys.modules:
            inner = patch.owner.partition(":")[2]
            owner = getattr(sys.modules[module], inner, None) if inner else sys.modules[module]
            if owner is not None and hasattr(owner, patch.name):
                _apply(patch._replace(owner=owner))
                _waiting.pop(patch, None)


def _inherited(mixin: type, name: str) -> Any:
    """Return a method that goes on to the next class, for a mixin that has none."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(mixin, self), name)(*args, **kwargs)

    return method


def _apply(patch: Patch) -> None:
    owner, name, replacement, also = patch
    is_compiling, front = torch.compiler.is_dynamo_compiling, user_front

    def method(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (front() is None and not (also and also())):
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    with _lock:
        if (owner, name) not in _applied:
            is_lacking = isinstance(owner, type) and name not in dir(owner)
            original = _inherited(owner, name) if is_lacking else getattr(owner, name)
            # TorchScript compiles the original's source, but finds its names in our globals.
            scope = getattr(original, "__globals__", globals())
            scoped = FunctionType(method.__code__, scope, closure=method.__closure__)
            patched = functools.wraps(original)(scoped)
            is_static = name == "__new__" or type(getattr_static(owner, name)) is staticmethod
            setattr(owner, name, staticmethod(patched) if is_static else patched)
            _applied.add((owner, name))


# Control flow. Torch's own constructs start Dynamo, which cannot see into the layers' tensors.


@contextlib.contextmanager
def own_constructs() -> Iterator[None]:
    """On this thread, have torch's constructs run as ours even with no layer seated."""
    before, _constructs.are_own = getattr(_constructs, "are_own", False), True
    try:
        yield
    finally:
        _constructs.are_own = before


def _is_recorded() -> bool:
    return getattr(_constructs, "are_own", False) or is_hearing()


def _run_construct(original: Any, fn: Any, args: Args, *rest: Any) -> Any:
    rewrite = REWRITES.get(getattr(fn, "__name__", None))
    return original(fn, args, *rest) if rewrite is None else rewrite(fn, *args)


def _compile_construct(original: Any, *args: Any, **options: Any) -> Any:
    rewrite = REWRITES.get(getattr(args[0], "__name__", None)) if args else None
    return original(*args, **options) if rewrite is None else functools.partial(rewrite, args[0])


# Grad mode. A jvp under `no_grad` records no graph on parameters, unless its function asks for one.


def _enter_grad_mode(original: Any, switch: Any) -> None:
    original(switch)
    if torch.is_grad_enabled():
        _mark_outside_tensors()


@request()
def _mark_outside_tensors() -> None:
    for layer in current_stack():
        if layer.traits.uses_forward_ad:
            autograd_state(layer.token).marks_outside = True


# Warnings, which a replayed step must give as its call did


def _show_warning(original: Any, warning: warnings.WarningMessage) -> None:
    if THREAD.warnings is not None:
        # The module that it is blamed on keeps track of which warnings have been shown.
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        scope = next((f.f_globals for f in frames if f.f_code.co_filename == warning.filename), {})
        place = warning.filename, warning.lineno, scope.get("__name__", warning.filename)
        shown = scope.get("__warningregistry__")
        THREAD.warnings.append((str(warning.message), warning.category, *place, shown))
    if not THREAD.repeats_unseen:
        original(warning)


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


def _refuse_swap(original: Any, *tensors: Tensor, **named: Tensor) -> None:
    raise UnsupportedError(
        "A transform cannot run torch.utils.swap_tensors.",
        "It exchanges what two tensor objects hold with no op, so the layers would lose both.",
        "Swap the names (a, b = b, a), or write the values with copy_.",
    )
