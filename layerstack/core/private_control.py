"""The private names of torch that control flow and collectives use."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from layerstack.core import keys, private
from layerstack.core.private import DispatchKey, DispatchKeySet, _find

T = TypeVar("T")

below_autograd = _find("_C._AutoDispatchBelowAutograd")

# Fake tensors

_FakeTensorMode = _find("_subclasses.fake_tensor.FakeTensorMode")
_active_fake_mode = _find("_guards.active_fake_mode")
_no_modes = _find("utils._python_dispatch._disable_current_modes")
_pre_dispatch_mode = _find("_ops._get_dispatch_mode_pre_dispatch")
_PRE_DISPATCH = DispatchKeySet(DispatchKey.PreDispatch)


def fake_mode() -> Any:
    """Return the running mode of fake tensors, which knows the symbolic sizes, or a new one."""
    return _active_fake_mode() or _FakeTensorMode()


def with_only(mode: Any, fn: Callable[[], T]) -> T:
    """Run `fn` with no autograd, and seen by no mode but `mode`."""
    with private.no_torch_function(), private.force_keys(*keys.LocalKeys.current()), _no_modes():
        included, excluded = keys.SavedKeys.of_thread().front
        with private.force_keys(included - _PRE_DISPATCH, excluded), mode:
            return fn()


def symbols_in(value: Any) -> dict[object, Any]:
    """Return the sizes that a symbolic number is made of, each as a `SymInt`, by its symbol."""
    node = value.node
    symbols = sorted(node.expr.free_symbols, key=str)
    return {s: node.shape_env.create_symintnode(s, hint=None) for s in symbols if s.is_integer}


def expression_of(size: Any) -> object:
    return size if isinstance(size, int) else size.node.expr


def is_making_fx() -> bool:
    """Whether `make_fx` or `torch.export` is recording."""
    return bool(private.proxy_mode() or _pre_dispatch_mode(private._PROXY_MODE))


def is_faking() -> bool:
    return _active_fake_mode() is not None


# Torch's own control flow

cond_op = _find("ops.higher_order.cond")
while_loop_op = _find("ops.higher_order.while_loop")
scan_op = _find("ops.higher_order.scan")
# The function through which torch's constructs start Dynamo, and the module that has it.
DYNAMO_ENTRY = _find("_higher_order_ops.utils"), "_hop_compile_and_call"
_find("_higher_order_ops.utils._hop_compile_and_call")
# What each construct calls the function that it passes there.
COND_ENTRY, WHILE_ENTRY, SCAN_ENTRY = (
    "_cond_op_wrapper",
    "_while_loop_op_wrapper",
    "run_flattened_scan",
)


def unflattened_loop(flat_cond_fn: Any, flat_body_fn: Any, leaves: Any) -> tuple[Any, Any, Any]:
    """Recover the arguments of `torch.while_loop` from the flat ones that it makes."""
    test, body = (inspect.getclosurevars(fn).nonlocals for fn in (flat_cond_fn, flat_body_fn))
    return (
        test["cond_fn"],
        body["body_fn"],
        private.pytree.tree_unflatten(leaves, body["in_spec"])[0],
    )


def unflattened_scan(flat_fn: Any, init: Any) -> tuple[Any, Any]:
    """Recover from torch's `scan` a step that takes the carry and flat slices, and `init`."""

    def step(carry: Any, slices: Any) -> Any:
        return flat_fn(*private.pytree.tree_leaves(carry), *slices)

    return step, private.pytree.tree_unflatten(init, flat_fn.keywords["spec_init"])
