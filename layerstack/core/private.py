"""Every private name of torch that layerstack uses.

A new torch release can break the package only through this module. A name that has moved does not
fail the import: `check_torch` reports it when the first transform starts.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._C import DispatchKey as DispatchKey
from torch._C import DispatchKeySet as DispatchKeySet
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from layerstack.errors import UnsupportedError

if TYPE_CHECKING:
    OpOverload = torch._ops.OpOverload[..., Any]
else:
    OpOverload = torch._ops.OpOverload

F = TypeVar("F", bound=Callable[..., Any])
SUPPORTED_TORCH = "2.13 to 2.16"
pytree = _pytree
_moved: list[str] = []


def check_torch() -> None:
    """Raise if this torch lacks any of the private names."""
    if _moved:
        _refuse_torch()


def _refuse_torch(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        f"layerstack cannot run on torch {torch.__version__}.",
        f"It relies on private names that this release does not have: {', '.join(_moved)}.",
        f"Install a torch from {SUPPORTED_TORCH}, or a newer layerstack.",
    )


def _find(path: str) -> Any:
    """Return `torch.<path>`, or note that it has moved."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        _moved.append(f"torch.{path}")
        return _refuse_torch


# Thread-local dispatch keys

force_keys = _find("_C._ForceDispatchKeyGuard")
included_keys: Callable[[], DispatchKeySet] = _find("_C._dispatch_tls_local_include_set")
excluded_keys: Callable[[], DispatchKeySet] = _find("_C._dispatch_tls_local_exclude_set")
is_key_excluded = _find("_C._dispatch_tls_is_dispatch_key_excluded")
no_dispatch = _find("_C._DisableTorchDispatch")

# The two mode stacks

push_mode = _find("_C._push_on_torch_dispatch_stack")
pop_mode = _find("_C._pop_torch_dispatch_stack")
mode_count: Callable[[], int] = _find("_C._len_torch_dispatch_stack")
mode_at = _find("_C._get_dispatch_stack_at")
push_function_mode = _find("_C._push_on_torch_function_stack")
pop_function_mode = _find("_C._pop_torch_function_stack")
function_mode_count: Callable[[], int] = _find("_C._len_torch_function_stack")
function_mode_at = _find("_C._get_function_stack_at")
no_torch_function = _find("_C.DisableTorchFunction")
with_torch_function = _find("_C._EnableTorchFunction")
DISABLED_TORCH_FUNCTION = _find("_C._disabled_torch_function_impl")
is_any_autocast_enabled: Callable[[], bool] = _find("_C._is_any_autocast_enabled")
_get_dispatch_mode = _find("_C._get_dispatch_mode")
_PROXY_MODE = _find("_C._TorchDispatchModeKey.PROXY")
are_functorch_transforms_active = _find("_C._are_functorch_transforms_active")


def proxy_mode() -> object | None:
    """Return the mode of a running `make_fx`."""
    mode: object | None = _get_dispatch_mode(_PROXY_MODE)
    return mode


class LeanDispatchMode(TorchDispatchMode):
    """A mode whose handler is not wrapped for Dynamo, which costs a tenth of each op."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


_set_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
_SKIP = _find("_C._dynamo.eval_frame._FrameAction.SKIP")


def uncompiled(fn: F) -> F:
    """Have `torch.compile` run `fn`, and all that it calls, eagerly. Calls cost no more for it."""
    if not _moved:
        _set_strategy(fn.__code__, _Strategy(_SKIP, _SKIP))
    vars(fn)["_torchdynamo_disable"] = True
    return fn


# Autograd

set_grad_enabled = _find("_C._set_grad_enabled")
is_fwd_grad_enabled: Callable[[], bool] = _find("_C._is_fwd_grad_enabled")
set_fwd_grad_enabled = _find("_C._set_fwd_grad_enabled")
is_multithreading_enabled: Callable[[], bool] = _find("_C._is_multithreading_enabled")
set_multithreading_enabled = _find("_C._set_multithreading_enabled")
inference_mode = _find("_C._InferenceMode")
run_backward = _find("autograd.graph._engine_run_backward")
make_dual = _find("_make_dual")
unpack_dual = _find("_unpack_dual")
_forward_ad: Any = torch.autograd.forward_ad


def dual_level() -> int:
    """Return the process's forward-AD level, or -1 if none is open."""
    level: int = _forward_ad._current_level
    return level


# Tensors

make_wrapper = _find("Tensor._make_wrapper_subclass")
has_storage: Callable[[Tensor], bool] = _find("_C._has_storage")
set_conj = _find("_C._set_conj")
set_neg = _find("_C._set_neg")
_data = _find("_C.TensorBase.data")


def copy_metadata(target: Tensor, source: Tensor) -> None:
    """Give `target` the sizes, strides and dtype of `source`, with no op dispatched."""
    with no_torch_function(), no_dispatch():
        _data.__set__(target, source)


def generator_id(generator: torch.Generator) -> int:
    return int(getattr(generator, "_cdata"))  # noqa: B009


def version_of(tensor: Tensor) -> int:
    """Count the writes to a tensor. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def storage_id(tensor: Tensor) -> int:
    """Return a number that two plain tensors share exactly when they share memory."""
    if tensor.layout is not torch.strided:
        return id(tensor)
    return int(tensor.untyped_storage()._cdata)


# Functionalization

to_functional = _find("_to_functional_tensor")
from_functional = _find("_from_functional_tensor")
sync_functional = _find("_sync")
replace_functional = _find("_functionalize_replace")
commit_functional = _find("_functionalize_commit_update")
reapplies_views: Callable[[], bool] = _find("_C._functionalization_reapply_views_tls")
set_reapply_views = _find("_functionalize_enable_reapply_views")

# Ops

_has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")
_is_dispatched = _find("_C._dispatch_has_kernel")
_all_op_names = _find("_C._dispatch_get_all_op_names")
_bindings = _find("_C._VariableFunctions")


def is_overload(op: object) -> bool:
    return isinstance(op, torch._ops.OpOverload)


def schema_of(op: OpOverload) -> Any:
    return op._schema


def has_kernel(op: OpOverload, key: str) -> bool:
    return bool(_is_dispatched(op.name()) and _has_kernel(op.name(), key))


def has_autocast_policy(op: OpOverload, device_type: str) -> bool:
    key = f"Autocast{device_type.upper()}"
    return hasattr(DispatchKey, key) and has_kernel(op, key)


def all_op_names() -> list[str]:
    """List the dispatcher's ops, as "aten::add.Tensor"."""
    return list(_all_op_names())


def boxed_call(op: OpOverload) -> Callable[..., Any]:
    """Return what `op.__call__` forwards to."""
    return op._op


def python_binding(name: str) -> Callable[..., Any] | None:
    """Return the native function behind `torch.<name>`, which parses arguments twice as fast."""
    return getattr(_bindings, name, None)


def composite_kernel(op: OpOverload) -> Callable[..., Any]:
    """Return the C++ kernel that writes `op` in terms of other ops."""
    return functools.partial(op._op_dk, DispatchKey.CompositeImplicitAutograd)


def torch_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """Return torch's Python decomposition of `op`."""
    table = importlib.import_module("torch._decomp").decomposition_table
    decomposition: Callable[..., Any] | None = table.get(op)
    return decomposition


# Containers and modules

PYTREE_NODES = _find("utils._pytree.SUPPORTED_NODES")
pytree_node_type = _find("utils._pytree._get_node_type")
BatchNorm = _find("nn.modules.batchnorm._BatchNorm")


def table_holding(module: Any, name: str) -> dict[str, Any] | None:
    """Return the module's dict of parameters or of buffers, if one of them has `name`."""
    tables = module._parameters, module._buffers
    return next((table for table in tables if name in table), None)


def named_tensors(module: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield every parameter and buffer under each of its names, in one pass."""
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None:
                yield f"{prefix}.{name}" if prefix else name, tensor
