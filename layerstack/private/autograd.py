"""Torch's private names for autograd, Functions and checkpoints."""

from __future__ import annotations

import functools
import importlib
import inspect
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from layerstack.private.dispatch import no_torch_function
from layerstack.private.lookup import check_torch, find
from layerstack.private.tensors import version_of

# Autograd

set_grad_enabled = find("_C._set_grad_enabled")
is_fwd_grad_enabled: Callable[[], bool] = find("_C._is_fwd_grad_enabled")
set_fwd_grad_enabled = find("_C._set_fwd_grad_enabled")
is_multithreading_enabled: Callable[[], bool] = find("_C._is_multithreading_enabled")
set_multithreading_enabled = find("_C._set_multithreading_enabled")
inference_mode = find("_C._InferenceMode")
_run_backward = find("autograd.graph._engine_run_backward")
_enter_dual_level = find("_C._enter_dual_level")
_exit_dual_level = find("_C._exit_dual_level")
make_dual = find("_make_dual")
unpack_dual = find("_unpack_dual")
_forward_ad: Any = torch.autograd.forward_ad
make_seeds = find("autograd._make_grads")
as_tuple_of = find("autograd._tensor_or_tensors_to_tuple")
current_autograd_node: Callable[[], Any] = find("_C._current_autograd_node")
_graph_task_id = find("_C._current_graph_task_id")
backward_keeps_graph: Callable[[], bool] = find("_C._autograd._get_current_graph_task_keep_graph")
function_from_graph = find("_C._create_function_from_graph")
optimized_execution = find("jit.optimized_execution")
_next_sequence_number = find("_C._autograd._get_sequence_nr")


def dual_level() -> int:
    """Return the process's forward-AD level, or -1 if none is open."""
    level: int = _forward_ad._current_level
    return level


def open_dual_level() -> None:
    """The public function spends most of its time looking for an export to tell."""
    _forward_ad._current_level = _enter_dual_level()


def close_dual_level() -> None:
    """Close the only level, even if an interrupt came between torch changing and noting it."""
    try:  # noqa: SIM105
        _exit_dual_level(level=0)
    except RuntimeError:  # It was not open.
        pass
    _forward_ad._current_level = -1


def run_backward(
    outputs: Iterable[Any],
    seeds: Iterable[Any],
    inputs: Iterable[Any],
    retain_graph: bool,
    create_graph: bool,
    accumulate: bool = False,
) -> tuple[Tensor | None, ...]:
    """Run autograd's engine in this thread, so that an error can name the user's line."""
    threaded = is_multithreading_enabled()
    try:
        set_multithreading_enabled(False)
        task = tuple(outputs), tuple(seeds), retain_graph, create_graph, tuple(inputs)
        return tuple(_run_backward(*task, allow_unreachable=True, accumulate_grad=accumulate) or ())
    finally:
        try:
            set_multithreading_enabled(threaded)
        except BaseException:  # A function mode hears that call, so an interrupt can land in it.
            set_multithreading_enabled(threaded)
            raise


def in_backward() -> bool:
    return bool(_graph_task_id() != -1)


def hooks_of(tensor: Tensor) -> list[Any]:
    """Return the gradient hooks that Python code has put on a tensor."""
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [hook for table in tables if table for hook in table.values()]


def last_autograd_node() -> int:
    """Return the number of the autograd node that this thread made last."""
    return int(_next_sequence_number()) - 1


def running_autograd_node() -> int | None:
    node = current_autograd_node()
    return None if node is None else int(node._sequence_nr())


# Functions

# The attribute of a Function from which native `apply` makes its ctx.
CONTEXT_CLASS = "_backward_cls"
_ONCE = torch.autograd.function.once_differentiable(lambda ctx: None).__code__


def is_once_differentiable(backward: Any) -> bool:
    inner = inspect.unwrap(backward, stop=lambda fn: getattr(fn, "__code__", None) is _ONCE)
    return getattr(inner, "__code__", None) is _ONCE


def function_of(node: Any) -> Any:
    """Return the `autograd.Function` that made a node, or None."""
    return getattr(node, "_forward_cls", None)


# The methods by which the engine calls the backward of a Function. One takes a list of gradients.
NODE_ENTRIES = [
    (torch.autograd.function.BackwardCFunction, name)
    for name in ("apply", "apply_boxed")
    if hasattr(torch.autograd.function.BackwardCFunction, name)
]


def is_compiled(node: Any) -> bool:
    """Whether a node runs a backward that `torch.compile` has made."""
    return str(getattr(function_of(node), "__module__", "")).startswith("torch._functorch._aot")


# Saved-tensor hooks and checkpointing

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
_top_hooks = find("_C._autograd._top_saved_tensors_default_hooks")
saved_tensors_hooks: Callable[[], Hooks | None] = functools.partial(_top_hooks, False)
push_saved_tensors_hooks = find("_C._autograd._push_saved_tensors_default_hooks")
pop_saved_tensors_hooks = find("_C._autograd._pop_saved_tensors_default_hooks")


def checkpoint_classes() -> tuple[Any, Any, tuple[Any, Any]]:
    """Return the classes of a region's record, of its hooks, and of the two selective modes."""
    importlib.import_module("torch.utils.checkpoint")
    frame, hooks, caching, cached = (
        find(f"utils.checkpoint._{name}")
        for name in (
            "CheckpointFrame",
            "checkpoint_hook",
            "CachingTorchDispatchMode",
            "CachedTorchDispatchMode",
        )
    )
    if not hasattr(frame, "save_inputs"):
        find("utils.checkpoint._NoopSaveInputs")
    check_torch()
    return frame, hooks, (caching, cached)


def old_input_saver() -> Any:
    """Return the Function by which torch 2.11 saves the inputs of a region, or else None."""
    return getattr(torch.utils.checkpoint, "_NoopSaveInputs", None)


class SavedInputs:
    """Stands for the result of that Function, which no layer could run. It holds the inputs."""

    saved_tensors = ()

    def __init__(self, kwargs: dict[str, Any]) -> None:
        # The Function is not given the region's record, so that is taken from its caller.
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        self.region = next(
            f.f_locals["new_frame"] for f in frames if "new_frame" in f.f_code.co_varnames
        )
        self.region.recompute_fn = functools.partial(self.region.recompute_fn, kwargs)

    @property
    def grad_fn(self) -> Any:
        return self

    def save(self, region: Any, *args: Any) -> None:
        self._args, self._versions = args, _versions(args)
        del self.region  # It will refer to this object.

    def get_args(self, _: Any) -> Any:
        if self._versions != _versions(self._args):
            raise RuntimeError("an input of a checkpoint has been modified by an inplace operation")
        return self._args


def _versions(args: Iterable[Any]) -> list[int]:
    with no_torch_function():
        return [version_of(x) for x in args if isinstance(x, Tensor)]


# Unlike `saved_tensors_hooks`, it shows them while a compiler is tracing too.
any_saved_tensors_hooks: Callable[[], Hooks | None] = functools.partial(_top_hooks, True)
