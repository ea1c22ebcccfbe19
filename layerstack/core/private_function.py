"""The private names of torch behind custom Functions, custom ops and checkpointing."""

from __future__ import annotations

import functools
import gc
import importlib
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from layerstack.core import private
from layerstack.core.private import OpOverload, _find

# Functions

# The attribute of a Function from which native `apply` makes its ctx.
CONTEXT_CLASS = "_backward_cls"
_ONCE = torch.autograd.function.once_differentiable(lambda ctx: None).__code__
# Makes native code that asks for a tensor's memory raise an error with these words.
forbid_pointer = _find("_C._set_throw_on_mutable_data_ptr")
NO_POINTER = "Cannot access data pointer"


def is_once_differentiable(backward: Any) -> bool:
    inner = inspect.unwrap(backward, stop=lambda fn: getattr(fn, "__code__", None) is _ONCE)
    return getattr(inner, "__code__", None) is _ONCE


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor of which autograd holds this one to be a view."""
    return tensor._base


# The method of `torch.utils.hooks.BackwardHook` that puts a module's hook into the graph.
ATTACH_MODULE_HOOK = "_apply_on_tensors"
_find(f"utils.hooks.BackwardHook.{ATTACH_MODULE_HOOK}")

# Saved-tensor hooks and checkpointing

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
_top_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
saved_tensors_hooks: Callable[[], Hooks | None] = functools.partial(_top_hooks, False)
push_saved_tensors_hooks = _find("_C._autograd._push_saved_tensors_default_hooks")
pop_saved_tensors_hooks = _find("_C._autograd._pop_saved_tensors_default_hooks")


def checkpoint_classes() -> tuple[Any, Any, tuple[Any, Any]]:
    """Return the classes of a region's record, of its hooks, and of the two selective modes."""
    importlib.import_module("torch.utils.checkpoint")
    frame, hooks, caching, cached = (
        _find(f"utils.checkpoint._{name}")
        for name in (
            "CheckpointFrame",
            "checkpoint_hook",
            "CachingTorchDispatchMode",
            "CachedTorchDispatchMode",
        )
    )
    _find("utils.checkpoint._CheckpointFrame.save_inputs")
    private.check_torch()
    return frame, hooks, (caching, cached)


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Return the dicts in which a module may keep a tensor."""
    return module._parameters, module._buffers, vars(module)


# Custom ops

_CUSTOM_OPS = _find("_library.custom_ops.OPDEFS")


def registered_autograd(op: OpOverload) -> tuple[Any, Any] | None:
    """Return the `backward` and `setup_context` that torch.library keeps for an op, if it does."""
    info = _CUSTOM_OPS.get(op.name())
    if info is None and private.has_kernel(op, "Autograd"):
        info = _autograd_info(op)
    return None if info is None else (info._backward_fn, info._setup_context_fn)


@functools.cache
def _autograd_info(op: OpOverload) -> Any:
    name = f"GeneratedBackwardFor_{op._namespace}_{op._opname}_{op._overloadname}"
    for generated in reversed(torch.autograd.Function.__subclasses__()):
        if generated.__name__ == name:
            names = _closed_over(generated.forward)
            return (_closed_over(names["orig_forward"]) if "orig_forward" in names else names)[
                "info"
            ]
    return None


def registered_vmap(op: OpOverload) -> Callable[..., Any] | None:
    """Return the rule that `torch.library.register_vmap` was given for an op."""
    if (definition := _CUSTOM_OPS.get(op.name())) is not None:
        rule: Callable[..., Any] | None = definition._vmap_fn
        return rule
    return _vmap_kernel(op) if private.has_kernel(op, "FuncTorchBatched") else None


@functools.cache
def _vmap_kernel(op: OpOverload) -> Callable[..., Any] | None:
    # Only the dispatcher refers to it, and that offers no way to get it back.
    for found in reversed(gc.get_objects()):
        is_kernel = type(found) is FunctionType and found.__name__ == "wrapped_func"
        if is_kernel and found.__module__ == "torch.library":
            names = _closed_over(found)
            if names.get("op_overload") is op:
                rule: Callable[..., Any] = names["func"]
                return rule
    return None


def _closed_over(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}
