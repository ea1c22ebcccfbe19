"""The private names of torch that `jit` uses."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import DeviceContext as DeviceContext

from layerstack.core.private import _find, _get_dispatch_mode

exclude_keys = _find("_C._ExcludeDispatchKeyGuard")
_TensorGuards = _find("_C._dynamo.guards.TensorGuards")
_graph_task_id = _find("_C._current_graph_task_id")
_saved_tensors_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
_set_versions = _find("_C._autograd._unsafe_set_version_counter")
_storage_uses = _find("_C._storage_Use_Count")
_storage_address = _find("_C._storage_address")
_use_count = _find("_C.TensorBase._use_count")
_FAKE_MODE = _find("_C._TorchDispatchModeKey.FAKE")
# Where torch keeps the native functions that parse Python arguments and call one op.
BINDING_TABLES = tuple(
    _find(f"_C.{name}")
    for name in ("TensorBase", "_VariableFunctions", "_nn", "_linalg", "_special", "_fft")
)
# The attributes in which a module keeps its tensors, its children and its hooks.
MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
MODULE_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a native test that tensors have the class, dispatch keys and metadata of these."""
    # It fails on a tensor that it is given twice. Which are the same is for the caller to check.
    places = list({id(tensor): i for i, tensor in enumerate(tensors)}.values())
    distinct = [tensors[i] for i in places]
    guards = _TensorGuards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    if len(distinct) == len(tensors):
        return check
    return lambda *given: check(*[given[i] for i in places])


def python_references(tensor: Tensor) -> int:
    """Count a tensor's references, less the one that stands for all its owners in C++."""
    return sys.getrefcount(tensor) - int(_use_count(tensor) > 1)


def is_only_owner(tensor: Tensor) -> bool:
    """Whether no other tensor and no Python object refers to a tensor's memory."""
    return bool(_storage_uses(_storage_address(tensor)) == 1)


def in_backward() -> bool:
    return bool(_graph_task_id() != -1)


def has_saved_tensors_hooks() -> bool:
    return _saved_tensors_hooks(True) is not None


def fake_mode() -> object | None:
    mode: object | None = _get_dispatch_mode(_FAKE_MODE)
    return mode


def relink_view(view: Tensor) -> None:
    """Have autograd connect a view to a base that has only now come to require grad."""
    version = view._version
    torch.autograd.graph.increment_version(view)
    assert view.grad_fn is not None  # Reading it is what rebuilds it.
    _set_versions((view,), (version,))


def drop_borrowed_weights(module: torch.nn.Module) -> None:
    """A recurrent layer keeps the weights of a `functional_call` until it is next called."""
    if isinstance(module, torch.nn.RNNBase):
        module._update_flat_weights()


def find_cpp_compiler() -> None:
    """Raise unless Inductor finds a C++ compiler."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    get_cpp_compiler()


def compile_with_inductor(module: torch.fx.GraphModule, examples: list[Tensor]) -> Any:
    """Compile a flat graph. The result takes the placeholders' values and returns the outputs."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx

    with config.patch(donated_buffer=False):  # Which would forbid `retain_graph`.
        return compile_fx(module, examples)
