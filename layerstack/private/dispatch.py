"""Torch's private names for dispatch keys, modes and ops."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import traceback
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch._C import DispatchKey as DispatchKey
from torch._C import DispatchKeySet as DispatchKeySet
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from layerstack.private.lookup import find, moved

if TYPE_CHECKING:
    OpOverload = torch._ops.OpOverload[..., Any]
else:
    OpOverload = torch._ops.OpOverload

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


# Thread-local dispatch keys

force_keys = find("_C._ForceDispatchKeyGuard")
included_keys: Callable[[], DispatchKeySet] = find("_C._dispatch_tls_local_include_set")
excluded_keys: Callable[[], DispatchKeySet] = find("_C._dispatch_tls_local_exclude_set")
is_key_excluded = find("_C._dispatch_tls_is_dispatch_key_excluded")
no_dispatch = find("_C._DisableTorchDispatch")
exclude_keys = find("_C._ExcludeDispatchKeyGuard")
# In this context views know their bases, even if autograd's keys are excluded around it.
tracking_views = functools.partial(
    find("_C._SetExcludeDispatchKeyGuard"), DispatchKey.ADInplaceOrView, False
)
below_autograd = find("_C._AutoDispatchBelowAutograd")
_PRE_DISPATCH = DispatchKeySet(DispatchKey.PreDispatch)


def _current_keys() -> tuple[DispatchKeySet, DispatchKeySet]:
    return included_keys(), excluded_keys()


# The two mode stacks

push_mode = find("_C._push_on_torch_dispatch_stack")
pop_mode = find("_C._pop_torch_dispatch_stack")
mode_count: Callable[[], int] = find("_C._len_torch_dispatch_stack")
mode_at = find("_C._get_dispatch_stack_at")
push_function_mode = find("_C._push_on_torch_function_stack")
pop_function_mode = find("_C._pop_torch_function_stack")
function_mode_count: Callable[[], int] = find("_C._len_torch_function_stack")
function_mode_at = find("_C._get_function_stack_at")
no_torch_function = find("_C.DisableTorchFunction")
no_subclass_function = find("_C.DisableTorchFunctionSubclass")
is_subclass_function_enabled: Callable[[], bool] = find("_C._is_torch_function_enabled")
is_function_mode_enabled: Callable[[], bool] = find("_C._is_torch_function_mode_enabled")
with_torch_function = find("_C._EnableTorchFunction")
DISABLED_TORCH_FUNCTION = find("_C._disabled_torch_function_impl")
is_any_autocast_enabled: Callable[[], bool] = find("_C._is_any_autocast_enabled")
_get_dispatch_mode = find("_C._get_dispatch_mode")
_PROXY_MODE = find("_C._TorchDispatchModeKey.PROXY")
are_functorch_transforms_active = find("_C._are_functorch_transforms_active")
_set_strategy = find("_C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy = find("_C._dynamo.eval_frame._FrameExecStrategy")
_SKIP = find("_C._dynamo.eval_frame._FrameAction.SKIP")
_no_modes = find("utils._python_dispatch._disable_current_modes")


def proxy_mode() -> object | None:
    """Return the mode of a running `make_fx`."""
    mode: object | None = _get_dispatch_mode(_PROXY_MODE)
    return mode


class LeanDispatchMode(TorchDispatchMode):
    """A mode whose handler is not wrapped for Dynamo, which costs a tenth of each op."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


_WHY_UNCOMPILED = "this part of layerstack runs between graphs, so leave out fullgraph=True"
# By id, the code that `uncompiled` has marked. Each transformed function has the same.
_skipped: dict[int, Any] = {}


def uncompiled(fn: F) -> F:
    """Have `torch.compile` run `fn`, and all that it calls, eagerly. Calls cost no more for it."""
    vars(fn).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_WHY_UNCOMPILED)
    return only_inlined(fn)


def only_inlined(fn: F) -> F:
    """Like `uncompiled`, but Dynamo may trace `fn` as a part of its caller."""
    if id(code := fn.__code__) not in _skipped and not moved:
        _set_strategy(code, _Strategy(_SKIP, _SKIP))
        _skipped[id(code)] = code
    return fn


def with_only(mode: Any, keys: tuple[Any, Any], fn: Callable[[], T]) -> T:
    """Run `fn` under `keys`, and seen by no mode but `mode`."""
    with no_torch_function(), force_keys(*_current_keys()), _no_modes():
        included, excluded = keys
        with force_keys(included - _PRE_DISPATCH, excluded), mode:
            return fn()


def put_back_lifted_modes(error: BaseException) -> None:
    """Torch lifts a function mode in a generator, which an interrupt may have left suspended.

    That would push the mode once the traceback is freed, long after its owner has cleaned up.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename == contextlib.__file__:
            generator = getattr(frame.f_locals.get("self"), "gen", None)
            if generator is not None and generator.__name__ == "_pop_mode_temporarily":
                generator.close()


def with_no_modes(fn: Callable[[], T]) -> T:
    """Run `fn` unseen by any tracer, so that real tensors give real results."""
    with force_keys(*_current_keys()), _no_modes():
        included, excluded = _current_keys()
        with force_keys(included - _PRE_DISPATCH, excluded):
            return fn()


# Ops

_has_kernel = find("_C._dispatch_has_kernel_for_dispatch_key")
_is_dispatched = find("_C._dispatch_has_kernel")
_all_op_names = find("_C._dispatch_get_all_op_names")
_bindings = find("_C._VariableFunctions")
# Where torch keeps the native functions that parse Python arguments and call one op.
BINDING_TABLES = tuple(
    find(f"_C.{name}")
    for name in ("TensorBase", "_VariableFunctions", "_nn", "_linalg", "_special", "_fft")
)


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


# Custom ops

_CUSTOM_OPS = find("_library.custom_ops.OPDEFS")


def registered_autograd(op: OpOverload) -> tuple[Any, Any] | None:
    """Return the `backward` and `setup_context` that torch.library keeps for an op, if it does."""
    info = _CUSTOM_OPS.get(op.name())
    if info is None and has_kernel(op, "Autograd"):
        info = _autograd_info(op)
    return None if info is None else (info._backward_fn, info._setup_context_fn)


@functools.cache
def _autograd_info(op: OpOverload) -> Any:
    name = f"GeneratedBackwardFor_{op._namespace}_{op._opname}_{op._overloadname}"
    for generated in reversed(torch.autograd.Function.__subclasses__()):
        if generated.__name__ == name:
            names = _closed_over(generated.forward)
            if "orig_forward" in names:
                names = _closed_over(names["orig_forward"])
            return names["info"]
    return None


def registered_vmap(op: OpOverload) -> Callable[..., Any] | None:
    """Return the rule that `torch.library.register_vmap` was given for an op."""
    if (definition := _CUSTOM_OPS.get(op.name())) is not None:
        rule: Callable[..., Any] | None = definition._vmap_fn
        return rule
    return _vmap_kernel(op) if has_kernel(op, "FuncTorchBatched") else None


@functools.cache
def _vmap_kernel(op: OpOverload) -> Callable[..., Any] | None:
    # Only the dispatcher refers to it, and that offers no way to get it back.
    for found in reversed(gc.get_objects()):
        is_kernel = type(found) is FunctionType and found.__name__ == "wrapped_func"
        if is_kernel and found.__module__ == "torch.library":
            names = _closed_over(found)
            if names.get("op_overload", names.get("op")) in (op, op.name()):
                rule: Callable[..., Any] = names["func"]
                return rule
    return None


def _closed_over(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def with_python_warnings(fn: Callable[[], T]) -> T:
    """Have the kernels that `fn` calls through `torch.ops` warn in Python, and not on stderr.

    Only torch's own bindings see to that, so `fn` is run from inside one.
    """
    results: list[T] = []
    with no_torch_function():
        carrier = torch.zeros((), device="cpu")
    carrier.apply_(lambda _: results.append(fn()) or 0)  # type: ignore[func-returns-value]
    return results.pop()
